"""Lists the sections of the settings, and builds the object of each from its plain values."""

import inspect
from typing import Any

import torch

from asr.errors import UserError
from asr.features import FrontEndSettings
from asr.features.augment import AugmentSettings
from asr.features.fbank import FeatureSettings
from asr.graphs.chain_lang import LangSettings
from asr.kernel_choice import KernelSettings
from asr.models.encoders.base import EncoderSettings, check_encoder_settings
from asr.optim import NaturalGradientSgd, Pipeline
from asr.optim.group_rules import rule_class
from asr.parallel.settings import ParallelSettings
from asr.search import DecodeSettings
from asr.settings.schema import REQUIRED, Field, checked, fields_of, import_class
from asr.text.lm_settings import LmSettings
from asr.text.units import UnitSettings
from asr.training.optimizer_setup import OptimizerSettings
from asr.training.settings import LogSettings, TrainSettings

TOP_FIELDS = {
    "recipe": Field(str, REQUIRED, "The name of the recipe. It is the first word after `asr run`, not an override."),
    "seed": Field(int, 1, "The seed of the initial weights, the order of the batches, augmentation and dropout."),
    "device": Field(str, "auto", "Where to compute: `cpu`, `cuda`, or `auto` for a GPU if torch sees one."),
    "backend": Field(str, "native", "What computes the transducer and LF-MMI losses: `native` (asr itself) or `k2`."),
    "exp_dir": Field(
        str | None,
        None,
        "The run's folder. If unset, it is exp/RECIPE/NAME, where NAME lists the overrides that affect training.",
    ),
    "cache_dir": Field(str, "data", "The folder for the downloads, manifests, features and graphs that runs share."),
}

# Sections whose `_target_` names their class, each with an attribute that such a class must have.
# `encoder` is optional, and comes before the model that is built around it.
PLUGGABLE_SECTIONS = {
    "corpus": "prepare",
    "encoder": "build",
    "model": "build",
    "loss": "family",
    "optim": "step",
    "schedule": "rate",
}

# Sections that need no `_target_`, each with its class. `features` may have one, which names another front end.
FIXED_SECTIONS: dict[str, type] = {
    "features": FeatureSettings,
    "augment": AugmentSettings,
    "units": UnitSettings,
    "lang": LangSettings,
    "lm": LmSettings,
    "train": TrainSettings,
    "decode": DecodeSettings,
    "log": LogSettings,
    "parallel": ParallelSettings,
    "kernels": KernelSettings,
}
SECTIONS = (*PLUGGABLE_SECTIONS, *FIXED_SECTIONS)

_DEFAULT_FRONT_END = f"{FeatureSettings.__module__}.{FeatureSettings.__name__}"
_BASE_CLASSES: dict[str, type] = {
    "encoder": EncoderSettings,
    "features": FrontEndSettings,
    "optim": torch.optim.Optimizer,
}
_TARGET_FIELD = Field(str, REQUIRED, "The class, as package.module.Class. Its arguments are the section's other keys.")

# The keys that `optim` has under every optimizer, beside the arguments of its class.
OPTIM_FIELDS = {
    "loss_per": Field(
        str,
        "frame",
        "What the batch's summed loss is divided by: its output frames (`frame`), its utterances (`utterance`), "
        "or nothing (`sum`).",
    ),
    "groups": Field(
        dict,
        {},
        "Parameter groups with settings of their own. `optim.groups.NAME.match` is a pattern of parameter names, such "
        "as `*.bias`, and `optim.groups.NAME.KEY` replaces `optim.KEY` for the parameters that match it.",
    ),
}

# This key is applied while the settings are put together, so no class has it.
LR_SCALE_FIELD = Field(
    float | None,
    None,
    "A factor on `optim.lr` and on the learning rate of every parameter group. Only the products are stored.",
)


def section_fields(name: str, target: object = None) -> dict[str, Field]:
    """Return the keys of a section. `target` is the section's `_target_`, if it has one."""
    if target is None:
        return fields_of(FIXED_SECTIONS[name])
    cls = import_class(name, target)
    lacks_attribute = name in PLUGGABLE_SECTIONS and not hasattr(cls, PLUGGABLE_SECTIONS[name])
    if lacks_attribute or not issubclass(cls, _BASE_CLASSES.get(name, object)) or inspect.isabstract(cls):
        raise UserError(f"{name}._target_={target} is not a class for {name}. See conf/{name} for some that are.")
    fields = {"_target_": _TARGET_FIELD} | fields_of(cls)
    if name == "optim":
        for key, field in fields_of(Pipeline).items():
            fields.setdefault(key, field)
        del fields["params"], fields["defaults"]
        if issubclass(cls, NaturalGradientSgd):
            del fields["model"]
        fields |= OPTIM_FIELDS
    if name == "model" and takes_encoder(target):
        del fields["encoder"]
    return fields


def takes_encoder(model_target: object) -> bool:
    """Return whether a model's class is a head, whose argument `encoder` is supplied by the `encoder` section."""
    field = fields_of(import_class("model", model_target)).get("encoder")
    return field is not None and isinstance(field.kind, type) and issubclass(field.kind, EncoderSettings)


def family_name(loss_target: object) -> str:
    """Return the name of the model family that a loss's class is for."""
    section_fields("loss", loss_target)  # which refuses a class that is no loss
    return str(import_class("loss", loss_target).family)  # type: ignore[attr-defined]


def section_values(name: str, given: object) -> dict[str, Any]:
    """Check the keys and the types of a section, and return its values with the defaults filled in."""
    if not isinstance(given, dict):
        raise UserError(f"{name}={given} is not allowed: {name} is a section, so set {name}.KEY=VALUE")
    if name == "features" and given.get("_target_") in (None, _DEFAULT_FRONT_END):
        given = {key: value for key, value in given.items() if key != "_target_"}  # so that it has one spelling
    if name in FIXED_SECTIONS and not (name == "features" and "_target_" in given):
        return checked(name, given, section_fields(name))
    if given.get("_target_") in (None, "???"):
        raise UserError(f"{name}._target_ has no value: choose one with {name}=NAME, or name a class")
    fields = section_fields(name, given["_target_"])
    values = checked(name, given, fields)
    if name == "optim":
        values["groups"] = _group_values(values["groups"], fields)
    return values


def _group_values(groups: dict[str, Any], optim_fields: dict[str, Field]) -> dict[str, Any]:
    shared_by_all_groups = ("_target_", "layers", *OPTIM_FIELDS)
    fields = {key: field for key, field in optim_fields.items() if key not in shared_by_all_groups}
    fields["match"] = Field(str, REQUIRED)
    fields.setdefault("rule", Field(str | None, None))
    values = {}
    for label, group in groups.items():
        section = f"optim.groups.{label}"
        has_rule = isinstance(group, dict) and group.get("rule") is not None and "rule" not in optim_fields
        values[label] = checked(section, group, _rule_fields(section, group) if has_rule else fields, fill=False)
    return values


def _rule_fields(section: str, group: dict[str, Any]) -> dict[str, Field]:
    """Return the keys of a parameter group that has a rule of its own."""
    try:
        fields = fields_of(rule_class(str(group["rule"])))
    except UserError as error:
        raise UserError(f"{section}.{error}") from None
    del fields["params"], fields["defaults"], fields["layers"]
    return fields | {"match": Field(str, REQUIRED), "rule": Field(str, REQUIRED)}


def build_section(name: str, values: dict[str, Any], encoder: EncoderSettings | None = None) -> Any:
    """Build a section's object from its `section_values`, whose ranges the class checks. A model gets `encoder`."""
    arguments = dict(values)
    target = arguments.pop("_target_", None)
    cls = import_class(name, target) if target else FIXED_SECTIONS[name]
    if name == "model":
        arguments |= _encoder_argument(target, encoder)
    try:
        if name == "optim":
            loss_per = arguments.pop("loss_per")
            groups = arguments.pop("groups")
            return OptimizerSettings(cls, arguments, loss_per, groups)
        return cls(**arguments)
    except ValueError as error:
        raise UserError(f"{name}.{error}") from None


def _encoder_argument(model_target: str, encoder: EncoderSettings | None) -> dict[str, EncoderSettings]:
    model = model_target.rpartition(".")[2]
    if takes_encoder(model_target):
        if encoder is None:
            raise UserError(f"the model {model} is a head without an encoder. Add one, such as encoder=tdnnf.")
        check_encoder_settings(encoder)
        return {"encoder": encoder}
    if encoder is not None:
        raise UserError(
            f"the model {model} has its own encoder built in, and takes no other. To choose the encoder, use "
            "model=transducer, model=ctc with loss=ctc, or model=chain with loss=lfmmi."
        )
    return {}
