"""Starting from another run's weights, and freezing some of them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr.errors import UserError, some, suggestion
from asr.graphs.chain_lang import ChainLang
from asr.graphs.pronouncer import NO_PHONE
from asr.graphs.tree import UNSEEN
from asr.models.layers import MaskedBatchNorm
from asr.progress import note
from asr.settings.automatic import read_source_run
from asr.stages import prepare
from asr.stages.context import Context, once
from asr.text.transducer_lang import Lang
from asr.text.units import UNKNOWN, Units
from asr.training import checkpoints

_Rows = dict[int, int]  # a row of the new model -> the source's row for the same unit
_TOKEN_LAYERS = ("predictor.embedding", "joint.output", "additive_joint.from_encoder", "additive_joint.from_predictor")
_TRAINING_HEADS = ("ctc_output.", "additive_joint.", "xent.")  # either run may do without these


def prepare_model(context: Context, model: nn.Module, lang: Any) -> None:
    train, untrained = context.settings.train, set[str]()
    if train.freeze and not train.init_from:
        raise UserError("train.freeze needs train.init_from: without it, the frozen weights would stay random")
    if train.init_from and not _has_begun(context):
        untrained = _take_weights(context, model, lang)
    if train.freeze:
        _freeze(model, train.freeze, untrained)


@once
def kept_units(context: Context) -> Units | None:
    """A transducer keeps the source's units if it asks for the same kind, and they spell all of its training text."""
    settings = context.settings
    if not settings.train.init_from or settings.family == "chain":
        return None
    if _has_begun(context):
        return Units.load(context.folder.lang, settings.units.kind)
    source = read_source_run(settings).units
    if source.kind != settings.units.kind or (source.kind == "sentencepiece" and source != settings.units):
        return None
    units = Units.load(_source(context) / "lang", source.kind)
    words = {word for each in prepare.utterances(context, "train") for word in each.text.split()}
    return None if UNKNOWN in units.encode(" ".join(words)) else units


def _source(context: Context) -> Path:
    return Path(str(context.settings.train.init_from)).expanduser()


def _has_begun(context: Context) -> bool:
    """The run's own checkpoint then has the weights, and the source may be gone."""
    return checkpoints.has_begun(context.folder.checkpoints)


def _take_weights(context: Context, model: nn.Module, lang: Any) -> set[str]:
    """Returns the names of the tensors that are random still, in whole or in part."""
    folder, source = _source(context), read_source_run(context.settings)
    saved: dict[str, Tensor] = checkpoints.load(folder / "checkpoints/final.pt")["average"]
    if isinstance(lang, ChainLang):
        shared, total = _pdf_rows(lang, ChainLang.load(folder / "lang")), f"{lang.pdfs} pdfs"
        rows = dict.fromkeys(("chain.output", "xent.output"), shared)
    else:
        old = Lang.load(folder / "lang", source.units.kind)
        shared, total = _same_names(lang.units.symbols, old.units.symbols), f"{len(lang.units)} units"
        rows = dict.fromkeys(_TOKEN_LAYERS, shared) | {"ctc_output": _same_names(_ctc_names(lang), _ctc_names(old))}
    own, untrained, misfits = model.state_dict(), set(), []
    for name, tensor in own.items():
        given, by_unit = saved.get(name), rows.get(name.rpartition(".")[0])
        if given is None and name.startswith(_TRAINING_HEADS):
            untrained.add(name)
        elif given is None or given.shape[by_unit is not None :] != tensor.shape[by_unit is not None :]:
            misfits.append(name)
        elif by_unit is None:
            tensor.copy_(given)
        else:
            tensor[list(by_unit)] = given[list(by_unit.values())].to(tensor)
            untrained.update([name] * (len(by_unit) < len(tensor)))
    if misfits := misfits + [name for name in saved if name not in own and not name.startswith(_TRAINING_HEADS)]:
        raise UserError(
            f"train.init_from: the weights of {folder} do not fit this model, at {some(misfits)}. "
            "Leave out the overrides of model and features, and the run takes the source's."
        )
    note(f"starting from the averaged weights of {folder}, which has learnt {len(shared)} of the {total}")
    return untrained


def _same_names(new: Sequence[str], old: Sequence[str]) -> _Rows:
    """In another case, if not in the same."""
    places = {name.casefold(): row for row, name in enumerate(old)} | {name: row for row, name in enumerate(old)}
    found = {row: places.get(name, places.get(name.casefold())) for row, name in enumerate(new)}
    return {row: place for row, place in found.items() if place is not None}


def _ctc_names(lang: Lang) -> list[str]:
    return [lang.units.symbols[0], *(f"/{x}/" for x in lang.lexicon.phone_ids)] if lang.lexicon else lang.units.symbols


def _pdf_rows(new: ChainLang, old: ChainLang) -> _Rows:
    """A pair of pdfs takes the pair that the source uses for that phone in most of the same contexts."""
    phones, graph = _same_names(new.pronouncer.phones, old.pronouncer.phones), new.denominator
    columns = (column.tolist() for column in (graph.source, graph.target, graph.pdf, new.begun))
    arcs = [arc for arc in zip(*columns, strict=True) if arc[3] != NO_PHONE]  # those that begin a phone
    last_phone, votes = {target: phone for _, target, _, phone in arcs}, defaultdict[int, Counter[int]](Counter)
    for state, _, pdf, phone in arcs:
        if phone in phones and old.tree[NO_PHONE, phones[phone]] != UNSEEN:
            votes[pdf][int(old.tree[phones.get(last_phone.get(state, NO_PHONE), NO_PHONE), phones[phone]])] += 1
    return {pdf + later: count.most_common(1)[0][0] + later for pdf, count in votes.items() for later in (0, 1)}


def _freeze(model: nn.Module, patterns: Sequence[str], untrained: set[str]) -> None:
    def fits(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

    parameters, names = dict(model.named_parameters()), list(model.state_dict())
    for pattern in patterns:
        if not any(fits(name, pattern) for name in names):
            layers = list(dict.fromkeys(name.rpartition(".")[0] for name in parameters))
            hint = suggestion(pattern, layers) or f" The layers are {some(layers, 12)}."
            raise UserError(f"train.freeze: '{pattern}' fits no layer.{hint}")
    frozen = {name for name in names if any(fits(name, pattern) for pattern in patterns)}
    if frozen >= parameters.keys():
        raise UserError("train.freeze fits every parameter, so nothing could be learnt. Leave some layers out.")
    if random := sorted(frozen & untrained):
        raise UserError(f"train.freeze: {some(random)} would stay random where the units are new. Leave them out.")
    for name in frozen & parameters.keys():
        parameters[name].requires_grad_(False)
    for name, module in model.named_modules():
        if isinstance(module, MaskedBatchNorm) and f"{name}.running_mean" in frozen:
            module.frozen = True
    count = sum(param.numel() for param in parameters.values() if not param.requires_grad)
    note(f"{count:,} of {sum(map(torch.numel, parameters.values())):,} parameters are frozen")
