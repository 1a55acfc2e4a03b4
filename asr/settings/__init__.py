"""A run's settings as typed objects, which are checked before any work starts. Nothing here reads data."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Protocol, Self

from torch import nn

from asr.data.corpus import Corpus
from asr.devices import DEVICES
from asr.errors import UserError, check_choice, check_range
from asr.features import FrontEndSettings
from asr.features.augment import AugmentSettings
from asr.graphs.chain_lang import LangSettings
from asr.kernel_choice import KernelSettings
from asr.models.encoders import EncoderSettings
from asr.optim.schedules import Schedule
from asr.parallel.settings import ParallelSettings
from asr.search import DecodeSettings
from asr.settings.key_names import suggesting_other_sections
from asr.settings.keys import affects_training, flatten
from asr.settings.schema import Field, checked
from asr.settings.sections import SECTIONS, TOP_FIELDS, build_section, section_fields, section_values
from asr.text.lm_settings import LmSettings
from asr.text.units import UnitSettings
from asr.training.optimizer_setup import OptimizerSettings
from asr.training.settings import LogSettings, TrainSettings

__all__ = [
    "ModelSettings",
    "Settings",
    "affects_training",
    "flatten",
    "section_fields",
    "training_values",
]


class ModelSection(Protocol):
    """What the class that `model._target_` names must have, whatever its family."""

    @property
    def subsampling(self) -> int:
        """The number of feature frames for each output frame."""

    def build(self, input_dim: int, classes: int, second_head_classes: int, /) -> nn.Module:
        """Return a new model with random weights. With `second_head_classes` of 0, it has no second head."""


class LossSection(Protocol):
    """What the class that `loss._target_` names must have, whatever its family."""

    @property
    def family(self) -> str:
        """The name of the model family that the loss is for."""


@dataclass(frozen=True)
class ModelSettings:
    """The part of a run's settings that building its model and decoding with it need.

    `values` holds the same settings as plain data, with the defaults filled in. Every other attribute is a key or a
    section of the same name. `encoder` is None for a model that has its encoder built in.
    """

    values: dict[str, Any]
    recipe: str
    device: str
    backend: str
    cache_dir: str
    features: FrontEndSettings
    units: UnitSettings
    lang: LangSettings
    lm: LmSettings
    encoder: EncoderSettings | None
    model: ModelSection
    loss: LossSection
    decode: DecodeSettings
    kernels: KernelSettings

    @property
    def family(self) -> str:
        """The name of the model family, which the class of the loss gives."""
        return self.loss.family

    @property
    def cache_path(self) -> Path:
        return Path(self.cache_dir).expanduser()

    @classmethod
    def parse(cls, tree: dict[str, Any]) -> Self:
        """Check plain settings and build their objects. Sections that this class lacks are not looked at."""
        with suggesting_other_sections(tree):
            return cls._parse(tree)

    @classmethod
    def _parse(cls, tree: dict[str, Any]) -> Self:
        given = checked("", tree, TOP_FIELDS | dict.fromkeys(SECTIONS, Field(Any, {})))
        check_choice("device", given["device"], *DEVICES)
        check_choice("backend", given["backend"], "native", "k2")
        check_range("seed", given["seed"], 0)
        wanted = {each.name for each in fields(cls)}
        values = {name: value for name, value in given.items() if name in wanted}
        objects = dict(values)
        if not values["encoder"]:
            del values["encoder"]
            objects["encoder"] = None
        for name in SECTIONS:
            if name in values:
                values[name] = section_values(name, given[name])
                objects[name] = build_section(name, values[name], objects["encoder"] if name == "model" else None)
        return cls(values, **objects)


@dataclass(frozen=True)
class Settings(ModelSettings):
    """All settings of a run: those of its model, and those of its data and its training.

    `overrides` is no key: it holds the overrides that these settings were composed from, as they were typed.
    """

    seed: int
    exp_dir: str | None
    corpus: Corpus
    augment: AugmentSettings
    optim: OptimizerSettings
    schedule: Schedule
    train: TrainSettings
    log: LogSettings
    parallel: ParallelSettings
    overrides: tuple[str, ...] = field(default=(), compare=False, kw_only=True)

    def __post_init__(self) -> None:
        self.optim.check_layout(self.parallel.layout)
        for section in self.model, self.encoder:
            obstacle = getattr(section, "tensor_parallel_obstacle", None)
            if obstacle and self.parallel.splits_layers:
                raise UserError(
                    f"parallel={self.parallel.layout} cannot split {obstacle}. Use parallel=fsdp or parallel=ddp."
                )

    @property
    def reads_training_audio(self) -> bool:
        """Whether training computes its features from audio, and so needs none in the cache."""
        return self.features.train_from == "audio" or self.augment.mixes_sounds

    def in_folder(self, exp_dir: Path | str) -> "Settings":
        """Return the same settings with another `exp_dir`."""
        return replace(self, exp_dir=str(exp_dir), values=self.values | {"exp_dir": str(exp_dir)})


def training_values(settings: Settings) -> dict[str, Any]:
    """Return the settings that affect training, by dotted key."""
    return {key: value for key, value in flatten(settings.values).items() if affects_training(key)}
