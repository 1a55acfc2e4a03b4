"""Gives a new model the weights that its run starts from, and freezes some of them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr.errors import UserError, some
from asr.families import Lang, SourceRun, family_class, family_of
from asr.families.transfer import copy_weights
from asr.models.encoders.base import Encoder, EncoderSettings
from asr.progress import note
from asr.runs import RunFolder, frozen_weights
from asr.runs.weights import SkippingInitialisation
from asr.seeds import derive_seed
from asr.stages import freezing
from asr.stages.context import Context, once

_ENCODER = "encoder."


def locate_source(init_from: str) -> tuple[RunFolder, Path]:
    """Return the run and the checkpoint that `train.init_from` names. A run's folder stands for its final model."""
    path = Path(init_from).expanduser()
    if path.is_file():
        if path.suffix != ".pt":
            raise UserError(f"train.init_from: {path} is not a checkpoint. Name a .pt file of a run, or its exp_dir.")
        owner = RunFolder.holding(path)
        if owner is None:
            raise UserError(
                f"train.init_from: {path} is not in the checkpoints/ of a run. Its weights need that run's config.yaml "
                "and lang/, which say what its layers and its output units are. Name the file inside its run's folder."
            )
        return owner, path
    if path.suffix == ".pt" and not path.exists():
        beside = sorted(each.name for each in path.parent.glob("*.pt"))
        hint = f"Choose from {some(beside)}." if beside else "Name a checkpoint of a run, or its exp_dir."
        raise UserError(f"train.init_from: {path} does not exist. {hint}")
    folder = RunFolder(path)
    if not folder.config.is_file():
        raise UserError(
            f"train.init_from: {path} has no config.yaml. Name the exp_dir of a trained run, or one of its checkpoints."
        )
    if not folder.model.is_file():
        held = list(folder.stored_checkpoints().values())
        other = f", or name one of its checkpoints: {some(held)}" if held else ""
        raise UserError(f"train.init_from: {path} has no checkpoints/final.pt. Finish its training first{other}.")
    return folder, folder.model


def read_source(init_from: str, family: str) -> SourceRun:
    """Open the run that `train.init_from` names, or whose checkpoint it names. It must be of the given family."""
    folder, _ = locate_source(init_from)
    try:
        settings = folder.read_model_settings()
    except UserError as error:
        raise UserError(f"train.init_from={folder.path}: {error}") from None
    theirs = family_class(settings.family)
    if theirs is not family_class(family):
        raise UserError(
            f"train.init_from: {folder.path} is {theirs.description}, and this run {family_class(family).description}. "
            f"Fine-tune it with a recipe such as {theirs.example_recipe}."
        )
    return SourceRun(folder, settings)


@once
def source_of_lang(context: Context) -> SourceRun | None:
    """Return the run whose lang a fine-tuned run may keep, or None for a run from scratch.

    Once the run has a checkpoint of its own, that is the run itself, since the source may be gone by then.
    """
    settings = context.settings
    if not settings.train.init_from:
        return None
    if context.folder.can_resume():
        return SourceRun(context.folder, settings, is_own=True)
    return read_source(settings.train.init_from, settings.family)


def initial_model(context: Context, lang: Lang, state: Mapping[str, Any] | None) -> nn.Module:
    """Return the run's model on its device, after `train.init_from`, `train.freeze` and `train.tune_layers`.

    `state` is the checkpoint that the run goes on from, if any. The model then holds at least its frozen weights.
    """
    train = context.settings.train
    asked = {"freeze": train.freeze, "tune_layers": train.tune_layers is not None, "cache_frozen": train.cache_frozen}
    for key, is_set in asked.items():
        if is_set and not train.init_from:
            raise UserError(f"train.{key} needs train.init_from: without it, the frozen weights would stay random")
    source = source_of_lang(context)
    model = _new_model(context, lang)
    frozen = freezing.tensors_to_freeze(model, train)
    freezing.hold(model, frozen)
    if state and "frozen" in state:
        weights = context.folder.read_frozen(context.folder.checkpoints / state["frozen"])
        frozen_weights.load_sharing_memory(model, weights | state["model"])
    elif state and train.cache_frozen:
        model.load_state_dict(state["model"])
    elif source and not source.is_own:
        _take_weights(context, source, model, lang, frozen)
    if count := sum(param.numel() for param in model.parameters() if not param.requires_grad):
        note(f"{count:,} of {sum(param.numel() for param in model.parameters()):,} parameters are frozen")
    return model.to(context.device)


class _UninitialisedEncoder(EncoderSettings):
    """The settings of an encoder whose weights will all be replaced, so that drawing them would only take time."""

    def __init__(self, settings: EncoderSettings) -> None:
        vars(self).update(settings=settings, subsampling=settings.subsampling)

    def build(self, input_dim: int) -> Encoder:
        with SkippingInitialisation():
            return vars(self)["settings"].build(input_dim)  # type: ignore[no-any-return]


def _new_model(context: Context, lang: Lang) -> nn.Module:
    """Return the run's model on the CPU, with the initial weights that its seed gives."""
    settings = context.settings
    family = context.family
    if settings.train.init_from and settings.train.pretrained and settings.encoder:
        head = replace(settings.model, encoder=_UninitialisedEncoder(settings.encoder))  # type: ignore[type-var]
        family = family_of(replace(settings, model=head))
    torch.manual_seed(derive_seed(settings.seed, "weights"))
    return family.build_model(*family.output_sizes(lang))  # type: ignore[no-any-return]


def _take_weights(context: Context, source: SourceRun, model: nn.Module, lang: Lang, frozen: set[str]) -> None:
    """Give the model the source's averaged weights. None of the `frozen` tensors may stay random."""
    folder = source.folder
    source_lang = family_of(source.settings).read_lang(folder.lang)
    shared = context.family.shared_rows(lang, source_lang)
    _, checkpoint = locate_source(str(context.settings.train.init_from))
    try:
        weights = folder.read_weights(checkpoint, mapped=True)
    except KeyError:
        raise UserError(f"train.init_from: {checkpoint} holds no averaged weights. Name another checkpoint.") from None
    optional = list(context.family.training_heads)
    summary = f"which has learnt {shared.summary}"
    if context.settings.train.pretrained:
        weights = _without_dropped_layers(weights, context, source)
        if _has_new_head(context, source, lang, source_lang):
            weights = {name: tensor for name, tensor in weights.items() if name.startswith(_ENCODER)}
            optional = [name for name, _ in model.named_children() if f"{name}." != _ENCODER]
            weights |= _output_norm_rescaled(weights, context)
            summary = "of which only the encoder is taken"
    frozen_weights.share_memory(model, {name: tensor for name, tensor in weights.items() if name.startswith(_ENCODER)})
    transfer = copy_weights(model, weights, shared, optional)
    if transfer.misfits:
        raise UserError(
            f"train.init_from: the weights of {checkpoint} do not fit this model, at {some(transfer.misfits)}. "
            "Leave out the overrides of model, encoder and features, and the run takes the source's."
        )
    if random := sorted(frozen & transfer.still_random):
        raise UserError(f"train.freeze: {some(random)} would stay random where the units are new. Leave them out.")
    note(f"starting from the averaged weights of {checkpoint}, {summary}")


def _has_new_head(context: Context, source: SourceRun, lang: Lang, source_lang: Lang) -> bool:
    """Return whether the model has another class of head than its source, or other sizes together with other units.

    A head that has lost the encoder's top layers counts as one of other sizes.
    """
    own = context.settings.values["model"]
    theirs = source.settings.values["model"]
    if not context.settings.encoder or (own == theirs and not _dropped_layers(context, source)):
        return False
    has_same_units = context.family.spelling(lang).symbols == context.family.spelling(source_lang).symbols
    return own["_target_"] != theirs["_target_"] or not has_same_units


def _output_norm_rescaled(weights: dict[str, Tensor], context: Context) -> dict[str, Tensor]:
    """Return the weights of a Conformer's last norm, scaled so that its output suits a new head, if it does not yet.

    Parakeet's layers put out values of about 10, and its last one values of about 0.01.
    """
    norm = f"{_ENCODER}layers.{getattr(context.settings.encoder, 'layers', 0) - 1}.final_norm"
    if f"{norm}.weight" not in weights:
        return {}
    size = weights[f"{norm}.weight"].abs().median()
    return {} if 0.5 < size < 2 else {name: weights[name] / size for name in (f"{norm}.weight", f"{norm}.bias")}


def _without_dropped_layers(weights: dict[str, Tensor], context: Context, source: SourceRun) -> dict[str, Tensor]:
    """Leave out the source's top layers, if `encoder.layers` is lower than the source's."""
    numbers = _dropped_layers(context, source)
    if numbers:
        note(f"the top {len(numbers)} of the source's {numbers.stop} layers are left out (encoder.layers={numbers[0]})")
    dropped = tuple(f"{_ENCODER}layers.{number}." for number in numbers)
    return {name: tensor for name, tensor in weights.items() if not name.startswith(dropped)}


def _dropped_layers(context: Context, source: SourceRun) -> range:
    """Return the numbers of the source's encoder layers that the run's model lacks."""
    return range(getattr(context.settings.encoder, "layers", 0), getattr(source.settings.encoder, "layers", 0))
