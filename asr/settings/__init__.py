"""A run's settings as typed objects, checked before any work starts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from asr.data.corpus import Corpus
from asr.devices import DEVICES
from asr.errors import UserError, check_choice, check_range, suggestion
from asr.features.augment import AugmentSettings
from asr.features.fbank import FeatureSettings
from asr.graphs.chain_lang import LangSettings
from asr.graphs.hclg import LmSettings
from asr.kernel_choice import KernelSettings
from asr.models.lstm import LstmTransducer
from asr.optim import Pipeline
from asr.optim.schedules import Schedule
from asr.parallel.settings import ParallelSettings
from asr.search import DecodeSettings
from asr.settings.schema import REQUIRED, Field, UnknownKey, checked, fields_of, import_class
from asr.text.units import UnitSettings
from asr.training.optimizer_setup import OptimizerSettings
from asr.training.settings import TrainSettings
from asr.training.step_log import LogSettings

# These say where and how a run is computed, not what. The corpus's files are compared by content, wherever they lie.
_NOT_TRAINING = (
    "recipe", "device", "exp_dir", "cache_dir", "parallel", "decode", "lm", "log", "kernels",
    "train.compile", "train.activation_checkpointing", "train.deterministic",
    "train.workers", "train.validate_epochs", "train.checkpoint_steps", "train.keep_checkpoints",
    "train.pass_utterances", "train.pass_seconds", "train.pass_cells", "train.max_skipped_steps",
    "corpus.root", "corpus.url", "corpus.sha256", "corpus.content_sha256", "corpus.test",
)  # fmt: skip


_TOP = {
    "recipe": Field(str, REQUIRED),
    "seed": Field(int, 1),
    "device": Field(str, "auto"),
    "backend": Field(str, "native"),
    "exp_dir": Field(str | None, None),
    "cache_dir": Field(str, "data"),
}
_FIXED: dict[str, type] = {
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
# Sections whose `_target_` names the class, and an attribute that the class must have.
_PLUGGABLE = {"corpus": "prepare", "model": "build", "loss": "family", "optim": "step", "schedule": "rate"}


@dataclass(frozen=True)
class Settings:
    values: dict[str, Any]  # everything below as plain data, defaults filled in
    recipe: str
    seed: int
    device: str
    backend: str
    exp_dir: str | None
    cache_dir: str
    corpus: Corpus
    features: FeatureSettings
    augment: AugmentSettings
    units: UnitSettings
    lang: LangSettings
    lm: LmSettings
    model: Any  # these two are of the same `family`
    loss: Any
    optim: OptimizerSettings
    schedule: Schedule
    train: TrainSettings
    decode: DecodeSettings
    log: LogSettings
    parallel: ParallelSettings
    kernels: KernelSettings

    @property
    def family(self) -> str:
        return str(self.loss.family)

    @classmethod
    def parse(cls, tree: dict[str, Any]) -> "Settings":
        try:
            return cls._parse(tree)
        except UnknownKey as error:
            # The right name in the wrong place, such as lr or train.lr for optim.lr.
            name = error.key.rpartition(".")[2]
            homes = [key for key in flatten(tree) if key.rpartition(".")[2] == name and key != error.key]
            if homes and not error.key.startswith("optim.groups."):
                raise UnknownKey(error.key, suggestion(homes[0], homes), error.known) from None
            raise

    @classmethod
    def _parse(cls, tree: dict[str, Any]) -> "Settings":
        values = checked("", tree, _TOP | {name: Field(Any, {}) for name in (*_PLUGGABLE, *_FIXED)})
        check_choice("device", values["device"], *DEVICES)
        check_choice("backend", values["backend"], "native", "k2")
        check_range("seed", values["seed"], 0)
        objects = dict(values)
        for name in (*_PLUGGABLE, *_FIXED):
            values[name], build = _section(name, values[name])
            try:
                objects[name] = build()
            except ValueError as error:
                raise UserError(f"{name}.{error}") from None
        settings = cls(values, **objects)
        _check_together(settings)
        return settings


def _check_together(settings: Settings) -> None:
    chain = {
        "model": getattr(settings.model, "family", "transducer") == "chain",
        "loss": settings.family == "chain",
        "decode": settings.decode.method == "graph",
    }
    if len(set(chain.values())) > 1:
        kinds = ", ".join(
            f"{name} is for {'a chain model' if flag else 'a transducer'}" for name, flag in chain.items()
        )
        raise UserError(
            f"{kinds}. A model=chain_* needs loss=lfmmi and decode=graph, and only it can use them: "
            "start from a recipe that ends in /tdnn for these, or in /rnnt for a transducer."
        )
    if settings.parallel.splits_layers and isinstance(settings.model, LstmTransducer):
        raise UserError(
            f"parallel={settings.parallel.layout} cannot split an LSTM, whose ranks would have to meet at every frame. "
            "Use parallel=fsdp or parallel=ddp."
        )
    if getattr(settings.loss, "prune_range", None) and settings.backend != "k2":
        raise UserError("loss.prune_range needs backend=k2: the native loss is exact, and prunes nothing")


def section_fields(name: str, target: object) -> dict[str, Field]:
    """The keys of a pluggable section whose `_target_` is `target`."""
    cls = import_class(name, target)
    if not hasattr(cls, _PLUGGABLE[name]) or (name == "optim" and not issubclass(cls, torch.optim.Optimizer)):
        raise UserError(f"{name}._target_={target} is not a class for {name}. See conf/{name} for some that are.")
    fields = {"_target_": Field(str, REQUIRED)} | fields_of(cls)
    if name == "optim":
        fields = fields | fields_of(Pipeline) | fields | {"loss_per": Field(str, "frame"), "groups": Field(dict, {})}
        del fields["params"], fields["defaults"]
    return fields


def _section(name: str, given: Any) -> tuple[dict[str, Any], Callable[[], Any]]:
    if name in _FIXED or not isinstance(given, dict):
        values = checked(name, given, fields_of(_FIXED.get(name, object)))
        return values, lambda: _FIXED[name](**values)
    if given.get("_target_") in (None, "???"):
        raise UserError(f"{name}._target_ has no value: choose one with {name}=NAME, or name a class")
    fields, cls = section_fields(name, given["_target_"]), import_class(name, given["_target_"])
    values = checked(name, given, fields)
    arguments = {key: value for key, value in values.items() if key != "_target_"}
    if name != "optim":
        return values, lambda: cls(**arguments)
    del arguments["loss_per"], arguments["groups"]
    allowed = {key: fields[key] for key in arguments if key != "layers"} | {"match": Field(str, REQUIRED)}
    groups = {
        label: checked(f"optim.groups.{label}", own, allowed, fill=False) for label, own in values["groups"].items()
    }
    values["groups"] = groups
    return values, lambda: OptimizerSettings(cls, arguments, values["loss_per"], groups)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def affects_training(key: str) -> bool:
    return not any(key == name or key.startswith(f"{name}.") for name in _NOT_TRAINING)


def training_values(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in flatten(settings.values).items() if affects_training(key)}
