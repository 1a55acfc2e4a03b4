"""Starts a model from another run's weights, and freezes some of them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import nn

from asr.errors import UserError, some, suggestion
from asr.families import Lang, SourceRun, family_class, family_of
from asr.families.transfer import copy_weights
from asr.models.layers import MaskedBatchNorm
from asr.progress import note
from asr.runs import RunFolder
from asr.stages.context import Context, once


def _locate_source(init_from: str) -> tuple[RunFolder, Path]:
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
    folder, _ = _locate_source(init_from)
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


def prepare_model(context: Context, model: nn.Module, lang: Lang) -> None:
    """Apply `train.init_from` and `train.freeze` to a new model."""
    train = context.settings.train
    if train.freeze and not train.init_from:
        raise UserError("train.freeze needs train.init_from: without it, the frozen weights would stay random")
    source = source_of_lang(context)
    still_random = _take_weights(context, source, model, lang) if source and not source.is_own else set()
    if train.freeze:
        freeze(model, train.freeze, still_random)


def _take_weights(context: Context, source: SourceRun, model: nn.Module, lang: Lang) -> set[str]:
    """Copy the source's averaged weights. Return the names of the tensors that stay random, in whole or in part."""
    folder = source.folder
    shared = context.family.shared_rows(lang, family_of(source.settings).read_lang(folder.lang))
    _, checkpoint = _locate_source(str(context.settings.train.init_from))
    try:
        weights = folder.read_weights(checkpoint)
    except KeyError:
        raise UserError(f"train.init_from: {checkpoint} holds no averaged weights. Name another checkpoint.") from None
    transfer = copy_weights(model, weights, shared, context.family.training_heads)
    if transfer.misfits:
        raise UserError(
            f"train.init_from: the weights of {checkpoint} do not fit this model, at {some(transfer.misfits)}. "
            "Leave out the overrides of model, encoder and features, and the run takes the source's."
        )
    note(f"starting from the averaged weights of {checkpoint}, which has learnt {shared.summary}")
    return transfer.still_random


def freeze(model: nn.Module, patterns: Sequence[str], still_random: set[str]) -> None:
    """Keep the matching parameters, and the running statistics of the matching normalisation layers, as they are."""
    parameters = dict(model.named_parameters())
    frozen = {name for pattern in patterns for name in _matching_tensors(model, pattern)}
    if frozen >= parameters.keys():
        raise UserError("train.freeze fits every parameter, so nothing could be learnt. Leave some layers out.")
    if frozen & still_random:
        names = some(sorted(frozen & still_random))
        raise UserError(f"train.freeze: {names} would stay random where the units are new. Leave them out.")
    for name in frozen & parameters.keys():
        parameters[name].requires_grad_(False)
    for name, module in model.named_modules():
        if f"{name}.running_mean" not in frozen:
            continue
        if isinstance(module, MaskedBatchNorm):
            module.frozen = True
        else:
            module.register_forward_pre_hook(_use_running_statistics)
    frozen_count = sum(param.numel() for param in parameters.values() if not param.requires_grad)
    note(f"{frozen_count:,} of {sum(param.numel() for param in parameters.values()):,} parameters are frozen")


def _use_running_statistics(norm: nn.Module, inputs: Any) -> None:
    """Put a normalisation layer into evaluation mode before each call, since `model.train()` would undo it."""
    norm.training = False


def _matching_tensors(model: nn.Module, pattern: str) -> list[str]:
    """Return the names of the tensors that match a pattern, or that lie in a module that matches it."""
    names = [name for name in model.state_dict() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not names:
        layers = list(dict.fromkeys(name.rpartition(".")[0] for name, _ in model.named_parameters()))
        hint = suggestion(pattern, layers) or f" The layers are {some(layers, 12)}."
        raise UserError(f"train.freeze: '{pattern}' fits no layer.{hint}")
    return names
