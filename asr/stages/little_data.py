"""Replaces some values of custom/rnnt and custom/tdnn where there is little speech and new words keep coming.

docs/own-data.md lists these rules. A value stays if the command or a user's own recipe has chosen it.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from asr.errors import UserError
from asr.families.profile import Profile
from asr.progress import note
from asr.settings import flatten
from asr.settings.key_names import has_streaming_encoder
from asr.settings.keys import LITTLE_DATA, as_override, with_values

Tree = dict[str, Any]

KEY = LITTLE_DATA
_MOST_HOURS = 2
_ADAM = "asr.optim.Adam"
_TDNNF_TRANSDUCER = "asr.models.transducer.TdnnfTransducer"
_TRANSDUCER_LOSS = "asr.criteria.transducer.TransducerLoss"


class _Change(NamedTuple):
    """The value that the recipes give a key, which is None if they leave it out, and the value that replaces it."""

    usual: object
    better: object


# Many short masks, since a model can learn so little speech by heart.
_MASKS = {
    "augment.time_mask_share": _Change(0.05, 0.01),
    "augment.time_mask_frames": _Change(6, 10),
}
_FOR_CHAIN = _MASKS | {
    "augment.time_masks": _Change(2, 40),
    "augment.frequency_mask_share": _Change(0.1, 0.25),
}
_FOR_TRANSDUCER = _MASKS | {
    "augment.time_masks": _Change(2, 20),
    "augment.frequency_mask_share": _Change(0.15, 0.2),
    "augment.frequency_warp": _Change(0.08, 0.12),
    "decode.beam": _Change(4, 16),
    "decode.copies": _Change(None, 3),
    "lm.letter_order": _Change(None, 5),
}
# Frames short enough for letters, and a view too narrow to recognise a training sentence by its neighbouring words.
_FOR_TDNNF_TRANSDUCER = {
    "model.subsampling": _Change(None, 3),
    "model.dilations": _Change("auto", [1, 1, 1, 2]),
    "model.bottleneck": _Change("auto", 48),
    "model.joint_width": _Change("auto", 48),
    "model.dropout": _Change(0.05, 0.1),
}
_FOR_CTC_HEAD = {"loss.consistency_weight": _Change(None, 0.3)}
# Under so many masks, Adam is still far from its best when Muon has finished.
_MUON = {
    "optim._target_": _Change(_ADAM, "asr.optim.Muon"),
    "optim.adjust_lr_fn": _Change(None, "match_rms_adamw"),
    "optim.adam_for": _Change(None, ["*embedding.*", "*output.*"]),
}
_TRANSDUCERS_DECAY = _Change(0.05, 0.1)
_CHAINS_DECAY = _Change(0.05, 0.3)  # it has no CR-CTC to hold it back
_LEARNING_RATES = 3e-3, 5e-3  # Adam's and Muon's
_IN_MUONS_FILE = ("optim._target_", "optim.adjust_lr_fn", "optim.adam_for")
_ONLY_FOR_ADAM = ("bias_correction", "weight_decay_mode", "groups")


def suits(profile: Profile) -> bool:
    """Return whether these rules are for a model that is trained from scratch on this data."""
    return profile.has_open_vocabulary and profile.hours < _MOST_HOURS and not profile.is_unspaced


def refuse_change(stored: Tree, tree: Tree) -> None:
    """Refuse to turn the rules on or off in a run's stored settings, which no longer show the recipe's values."""
    if flatten(tree).get(KEY) != flatten(stored).get(KEY):
        raise UserError(
            f"{KEY} cannot be changed in the settings that a run has stored. Give the whole command, with its recipe "
            f"{stored['recipe']}, and with another exp_dir if training has started."
        )


def with_better_values(tree: Tree, decided: Collection[str], lr_scale: float) -> Tree:
    """Return the settings with the values for little data, and print those.

    Args:
        tree: The settings, which may still hold `auto`.
        decided: The keys and groups that the user has chosen, on the command line or in a file.
        lr_scale: The factor that the command puts on every learning rate.
    """
    values = flatten(tree)
    chosen = {
        key: change.better
        for key, change in _changes(tree, decided, lr_scale).items()
        if values.get(key) == change.usual and not _is_decided(key, decided)
    }
    if chosen:
        listed = " ".join(_as_overrides(chosen))
        note(
            f"for little data, these replace the recipe's values; an override replaces any of them, and {KEY}=false "
            f"all:\n  {listed}"
        )
    sections: Tree = {key.partition(".")[0]: {} for key in chosen}
    return with_values(sections | tree, chosen)


def _as_overrides(chosen: dict[str, object]) -> list[str]:
    """Return the overrides that give these values. Muon's own keys can be set only together with optim=muon."""
    words = [as_override(key, value) for key, value in chosen.items() if key not in _IN_MUONS_FILE]
    return ["optim=muon", *words] if "optim._target_" in chosen else words


def _changes(tree: Tree, decided: Collection[str], lr_scale: float) -> dict[str, _Change]:
    """Return the changes that fit the run's classes."""
    values = flatten(tree)
    is_transducer = values.get("loss._target_") == _TRANSDUCER_LOSS
    changes = dict(_FOR_TRANSDUCER if is_transducer else _FOR_CHAIN)
    if has_streaming_encoder(tree):  # a stream reads one copy, and the run's error rates should be a stream's
        changes.pop("decode.copies", None)
    if is_transducer and values.get("loss.ctc_weight") != 0:
        changes |= _FOR_CTC_HEAD
    if values.get("model._target_") == _TDNNF_TRANSDUCER and not values.get("train.init_from"):
        changes |= _FOR_TDNNF_TRANSDUCER
    is_tuned_for_adam = "tuned.adam" in decided or any(name in tree["optim"] for name in _ONLY_FOR_ADAM)
    if values.get("optim._target_") == _ADAM and not is_tuned_for_adam:
        rates = (float(f"{rate * lr_scale:.12g}") for rate in _LEARNING_RATES)
        changes |= _MUON | {"optim.lr": _Change(*rates)}
        changes["optim.weight_decay"] = _TRANSDUCERS_DECAY if is_transducer else _CHAINS_DECAY
    return changes


def _is_decided(key: str, decided: Collection[str]) -> bool:
    """Return whether the user has named a key, or chosen the file or the class of its section."""
    section = key.partition(".")[0]
    return key in decided or section in decided or f"{section}._target_" in decided
