"""Chooses how a large pretrained model is fine-tuned, in place of a recipe's values for training from scratch.

docs/fine-tuning.md lists these rules. A key or a group that the command spells out always wins.
"""

import copy
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from asr.families import SourceRun, family_of
from asr.families.profile import Profile
from asr.models.blocks import blocks_of
from asr.models.frozen import obstacle_to_storing
from asr.optim import Adam, SgdMaxChange
from asr.progress import note
from asr.runs.weights import SkippingInitialisation
from asr.settings import Settings, flatten
from asr.settings.keys import NOISE, REVERB, as_override, is_under
from asr.settings.schema import import_class
from asr.settings.sections import section_values
from asr.stages import freezing
from asr.text.units import UnitSettings
from asr.training.settings import ALL_LAYERS

Tree = dict[str, Any]

KEY = "train.pretrained"
LENGTH = ("train.epochs", "train.validate_epochs", "train.batch_seconds")
_LARGE = 100_000_000  # parameters
_MOST_HOURS_TO_CACHE = 100  # Parakeet's output takes 0.2 GB an hour
_MOST_LAYERS_WITH_ACTIVATIONS = 4

_OPTIMIZER = {"_target_": "asr.optim.Adam", "betas": [0.9, 0.98], "weight_decay": 0.01, "max_grad_norm": 5.0}
_STAND_IN_OPTIMIZER = _OPTIMIZER | {"lr": 1.0}  # until it is known which layers learn, and so which rates there are
_SCHEDULE = {"_target_": "asr.optim.schedules.Cosine", "warmup": 0.1}
_MASKS = {"frequency_masks": 2, "frequency_mask_share": 0.1, "time_masks": 2, "time_mask_share": 0.05}
# On little text, an LSTM predictor learns the transcripts by heart. This one mostly has to do without them.
_NEW_TRANSDUCER_HEAD = {
    "_target_": "asr.models.transducer.TransducerHead",
    "embedding": 64,
    "joint_width": 256,
    "predictor_masking": 0.5,
    "joint_dropout": 0.1,
    "blank_prior": 0.5,
}
_OWN_SECTIONS = ("optim", "schedule", "augment")  # nothing of the recipe's is left in these
_RATES = ("optim.lr", "optim.groups.encoder")
_INTERMEDIATE_WEIGHT = "loss.intermediate_weight"
_UNDER_ANY_CLASS = (*_RATES, _INTERMEDIATE_WEIGHT)  # these are chosen even if the command picks their section's class
_OTHER_KEYS = (
    "loss.ctc_weight", "loss.ramp", "loss.intermediate_weight", "loss.consistency_weight", "decode.max_symbols",
    "train.freeze", "train.tune_layers", "train.cache_frozen", "train.activation_checkpointing", "train.pass_seconds",
    *LENGTH, KEY,
)  # fmt: skip


@dataclass(frozen=True)
class _Course:
    """How hard one kind of fine-tuning trains.

    Attributes:
        rates: The head's peak learning rate, by the class of the optimizer.
        other_share: Any other optimizer gets this fraction of the recipe's learning rate.
        encoder_share: The learning rate of the encoder's layers, as a fraction of the head's.
        tuned_layers: The number of the encoder's top layers that learn, from each number of hours on.
        epochs_of_an_hour: The number of epochs on one hour of speech. It falls with the root of the hours.
        epoch_range: The fewest and the most epochs.
    """

    rates: dict[type, float]
    other_share: float
    encoder_share: float
    tuned_layers: dict[float, int]
    epochs_of_an_hour: float
    epoch_range: tuple[int, int]

    def layers(self, hours: float) -> int:
        return self.tuned_layers[max(least for least in self.tuned_layers if least <= hours)]

    def epochs(self, hours: float) -> int:
        fewest, most = self.epoch_range
        return round(min(max(self.epochs_of_an_hour / math.sqrt(hours), fewest), most))


_KEPT_HEAD = _Course({Adam: 1e-3, SgdMaxChange: 0.2}, 0.3, 0.03, {0: 0}, 4, (3, 20))
_NEW_HEAD = _Course({Adam: 2e-3}, 1.0, 0.15, {0: 1, 1: 4, 10: 16}, 8, (5, 30))


def is_large(source: SourceRun) -> bool:
    """Return whether a run's model is of a size that only pretraining on much speech makes use of."""
    return int(source.folder.read_info().get("parameters", 0)) >= _LARGE


def applies(tree: Tree, source: SourceRun | None, earlier: Tree | None) -> bool:
    """Return whether these rules are for a run. `earlier` holds the settings with which it has started, if it has."""
    asked = flatten(tree).get(KEY)
    if asked is False:
        return False
    if earlier is not None:
        return flatten(earlier).get(KEY) is True
    return source is not None and (asked is True or source.folder.origin() is not None or is_large(source))


def as_started(tree: Tree, earlier: Tree, overridden: Collection[str], rate_factor: float) -> Tree:
    """Return the settings with the values that were chosen when the run started.

    `rate_factor` is this command's `optim.lr_scale` over that of the first. It changes the learning rates, so that
    another scale is refused like any other change of a training setting.
    """
    names = (*_OWN_SECTIONS, *_OTHER_KEYS)
    chosen = {key: value for key, value in flatten(earlier).items() if any(is_under(key, name) for name in names)}
    for key in "optim.lr", "optim.groups.encoder.lr":
        if chosen.get(key) and rate_factor != 1:
            chosen[key] = float(f"{chosen[key] * rate_factor:.6g}")
    return _with_choices(tree, chosen, overridden)


def without_own_choices(tree: Tree, source: SourceRun) -> Tree:
    """Return settings that can be checked before `choose` has run, whatever the command sets in what it chooses."""
    return tree | {"model": source.settings.values["model"], "optim": _STAND_IN_OPTIMIZER}


def choose(
    tree: Tree, source: SourceRun, overridden: Collection[str], profile: Profile | None, lr_scale: float
) -> Tree:
    """Return the settings with the choices for this source, and print those.

    Args:
        tree: The settings, with the source's model and without any `auto`.
        source: The run that is fine-tuned.
        overridden: The keys and groups on the command line.
        profile: The figures of the training data. Without them, the length stays the recipe's.
        lr_scale: The factor that the command puts on every learning rate.
    """
    has_new_head = not _keeps_units(tree, source)
    course = _NEW_HEAD if has_new_head else _KEPT_HEAD
    chosen = flatten({"optim": _OPTIMIZER, "schedule": _SCHEDULE, "augment": _MASKS})
    chosen |= _head(source, has_new_head)
    if _INTERMEDIATE_WEIGHT in flatten(tree):
        chosen[_INTERMEDIATE_WEIGHT] = 0.0
    chosen |= _length(profile, course) if profile else {}
    chosen |= {KEY: True}
    if "train.freeze" not in overridden:
        # A few speakers in small batches would give worse statistics than the source's.
        chosen["train.freeze"] = ["encoder.*.running_*"] if _has_batch_norm(source) else []
        chosen["train.tune_layers"] = min(course.layers(profile.hours if profile else 1), _depth(tree))
    if has_new_head and is_large(source) and source.folder.is_imported():
        chosen |= _fewer_layers(source, _with_choices(tree, chosen, overridden)["train"].get("tune_layers"))

    so_far = _with_choices(tree, chosen, overridden)
    settings = Settings.parse(so_far | {"optim": _STAND_IN_OPTIMIZER})
    model = _outline(settings)
    chosen |= _savings(settings, model, profile, overridden)
    encoder_learns = any(name.startswith("encoder.") and p.requires_grad for name, p in model.named_parameters())
    chosen |= _rates(tree, so_far["optim"]["_target_"], overridden, course, encoder_learns, lr_scale)

    result = _with_choices(tree, chosen, overridden)
    _announce(result, chosen, overridden, has_new_head)
    return result


def _keeps_units(tree: Tree, source: SourceRun) -> bool:
    units = UnitSettings(**section_values("units", tree["units"]))
    theirs = source.settings.units
    return units == theirs if units.kind == "sentencepiece" else units.kind == theirs.kind


def _head(source: SourceRun, is_new: bool) -> dict[str, Any]:
    """Return the choices for the layers above the encoder, and for the loss that trains them."""
    chosen: dict[str, Any] = {"loss.consistency_weight": 0.0}
    fields = source.settings.values["loss"]
    if not is_new:
        chosen |= {"loss.ctc_weight": fields.get("ctc_weight"), "loss.ramp": 0.0}
        chosen["decode.max_symbols"] = source.settings.decode.max_symbols
    elif "ctc_weight" in fields and source.settings.encoder:
        chosen |= {"loss.ctc_weight": 1.0, "loss.ramp": 0.1} | flatten({"model": _NEW_TRANSDUCER_HEAD})
    lacking = {key for key in chosen if is_under(key, "loss") and key.removeprefix("loss.") not in fields}
    return {key: value for key, value in chosen.items() if key not in lacking}


def _fewer_layers(source: SourceRun, tuned: object) -> dict[str, Any]:
    """Keep the lowest third of the encoder, and above it only the layers that learn.

    That third tells the sounds of any language apart. Higher layers have given that up for the source's own words.
    """
    depth = _depth(source.settings.values)
    if not isinstance(tuned, int | None):
        return {}
    return {"encoder.layers": min(depth, math.ceil(depth / 3) + max(0, tuned or 0))}


def _length(profile: Profile, course: _Course) -> dict[str, Any]:
    epochs = course.epochs(profile.hours)
    mean_seconds = profile.seconds / len(profile.durations)
    batch_seconds = min(max(8 * mean_seconds, 30 * math.sqrt(profile.hours)), profile.seconds / 10, 600)
    return {
        "train.epochs": epochs,
        "train.validate_epochs": max(1, epochs // 4),
        "train.batch_seconds": max(1, round(batch_seconds)),
    }


def _has_batch_norm(source: SourceRun) -> bool:
    with torch.device("meta"), SkippingInitialisation():
        model = family_of(source.settings).build_model(2, 2)
    return any(name.startswith("encoder.") and ".running_" in name for name in model.state_dict())


def _depth(tree: Tree) -> int:
    return int(tree.get("encoder", {}).get("layers", 0))


def _outline(settings: Settings) -> torch.nn.Module:
    """Return the run's model without any memory, frozen as the settings say."""
    with torch.device("meta"), SkippingInitialisation():
        model = family_of(settings).build_model(2, 2)  # the parameters' names do not depend on the data
    freezing.hold(model, freezing.tensors_to_freeze(model, settings.train))
    return model


def _savings(
    settings: Settings, model: torch.nn.Module, profile: Profile | None, overridden: Collection[str]
) -> dict[str, Any]:
    """Return the choices that save time or memory, given which layers learn."""
    changes_audio = settings.augment.speed or settings.augment.frequency_warp or settings.augment.mixes_sounds
    fits_the_disk = profile is None or profile.hours < _MOST_HOURS_TO_CACHE
    needs_middle_layer = getattr(settings.loss, "intermediate_weight", 0)
    caches = obstacle_to_storing(model) is None and fits_the_disk and not changes_audio and not needs_middle_layer
    if "train.cache_frozen" in overridden:
        caches = settings.train.cache_frozen
    blocks = blocks_of(getattr(model, "encoder", model))
    learning = sum(any(param.requires_grad for param in block.parameters()) for block in blocks)
    chosen: dict[str, Any] = {"train.cache_frozen": caches, "train.pass_seconds": 150.0}
    if learning > _MOST_LAYERS_WITH_ACTIVATIONS or settings.train.tune_layers == ALL_LAYERS:
        chosen["train.activation_checkpointing"] = True
    return chosen if caches else chosen | {"augment.speed": 0.1}


def _rates(
    tree: Tree, target: str, overridden: Collection[str], course: _Course, encoder_learns: bool, lr_scale: float
) -> dict[str, Any]:
    """Return the learning rates under the optimizer whose class is `target`."""
    rule = import_class("optim", target)
    rate = tree["optim"].get("lr")
    if type(rate) not in (int, float):
        return {"optim.lr": rate}  # checking the settings will say what is wrong with it
    if "optim.lr" not in overridden:
        rate = course.rates[rule] * lr_scale if rule in course.rates else rate * course.other_share
    chosen = {"optim.lr": float(f"{rate:.6g}")}
    if encoder_learns:
        encoder_rate = float(f"{rate * course.encoder_share:.6g}")
        return chosen | {"optim.groups.encoder.match": "encoder.*", "optim.groups.encoder.lr": encoder_rate}
    return chosen


def _is_users(key: str, overridden: Collection[str]) -> bool:
    """Return whether the command decides a key, by naming it or by choosing the file or the class of its section."""
    if key.startswith((NOISE, REVERB)):  # these name the user's own recordings, also where a recipe sets them
        return True
    if any(is_under(key, name) for name in overridden if "." in name):
        return True
    section = key.partition(".")[0]
    is_section_chosen = section in overridden or f"{section}._target_" in overridden
    return is_section_chosen and section != "decode" and not any(is_under(key, name) for name in _UNDER_ANY_CLASS)


def _with_choices(tree: Tree, chosen: dict[str, Any], overridden: Collection[str]) -> Tree:
    """Return the settings with the chosen values, but for those that the command decides."""
    result = copy.deepcopy(tree)
    replaced = [name for name in (*_OWN_SECTIONS, "model") if name in _OWN_SECTIONS or f"{name}._target_" in chosen]
    for section in replaced:
        if not _is_users(f"{section}._target_", overridden):
            result[section] = {}
    typed = {key: value for key, value in flatten(tree).items() if _is_users(key, overridden)}
    free = {key: value for key, value in chosen.items() if not _is_users(key, overridden)}
    for key, value in (free | typed).items():
        *sections, name = key.split(".")
        place = result
        for each in sections:
            place = place.setdefault(each, {})
        place[name] = value
    return result


def _announce(result: Tree, chosen: dict[str, Any], overridden: Collection[str], has_new_head: bool) -> None:
    values = flatten(result)
    keys = sorted(key for key in chosen if key != KEY and not _is_users(key, overridden))
    listed = " ".join(as_override(key, values[key]) for key in keys)
    head = "gets a new head for the new units" if has_new_head else "keeps its head and its units"
    note(
        f"the pretrained model {head}. These replace the recipe's values; an override replaces any of them, and "
        f"{KEY}=false all:\n  {listed}"
    )
