"""Stage 5: transcribe dev and test with the trained model. Where the decoder sweeps weights, dev chooses them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from asr.errors import UserError
from asr.families import Lang
from asr.inference.decoding import Decoder, Weights
from asr.inference.sets import Sweep
from asr.integrity import file_sha256
from asr.progress import note, warn
from asr.runs.lattices import decode_keeping_lattices
from asr.runs.used_checkpoint import UsedCheckpoint
from asr.scoring import score
from asr.stages import download, prepare
from asr.stages.assembly import Reader, evaluation_set, scoring_rule, trained_model
from asr.stages.context import Context, once
from asr.stages.same_data import accept_data
from asr.stages.train import keep_for_transcribing

VERSION = 1
DECODED_SETS = ("dev", "test")


def run(context: Context) -> None:
    accept_data(context)
    _model_digest(context)  # which says so if there is no model yet
    lang = context.family.read_lang(context.folder.lang)
    decoder = None
    for name in DECODED_SETS:
        record = _model_and_settings(context, name) | _data(context, name, lang)
        if context.folder.decoded(name).was_decoded_from(record):
            note(f"reusing {context.folder.decoded(name).path}")
        else:
            decoder = decoder or context.family.decoder(lang, prepare.prepared_corpus(context))
            _decode(context, name, lang, decoder, record)
    keep_for_transcribing(context, lang)


def is_up_to_date(context: Context) -> bool:
    """Return whether dev and test were decoded with the present model, settings and data."""
    lang = context.family.read_lang(context.folder.lang)
    return all(
        context.folder.decoded(name).was_decoded_from(_model_and_settings(context, name) | _data(context, name, lang))
        for name in DECODED_SETS
    )


def check_done(context: Context) -> None:
    """Refuse transcripts of another model or of other settings and, where the corpus is at hand, of other data."""
    _model_digest(context)  # which says so if there is no model yet
    try:
        download.corpus_root(context)
    except UserError:
        note(f"the corpus is not at hand, so each ref.txt under {context.folder.decodings} is taken as it is")
        lang = None
    else:
        lang = context.family.read_lang(context.folder.lang)
    for name in DECODED_SETS:
        record = _model_and_settings(context, name)
        if lang is not None:
            record |= _data(context, name, lang)
        if not context.folder.decoded(name).was_decoded_from(record):
            raise UserError(f"{name} has not been decoded with these settings and data. Run with --stage decode.")


def lm_in_use(context: Context) -> dict[str, Any] | None:
    """Return the keys of the `lm` section that transcripts depend on, if decoding uses that section."""
    if not context.family.uses_lm():
        return None
    return context.settings.lm.record()


def _checkpoint(context: Context) -> Path:
    return context.folder.find_checkpoint(context.settings.decode.checkpoint)


@once
def _model_digest(context: Context) -> str:
    return file_sha256(_checkpoint(context))


@once
def _model(context: Context) -> tuple[nn.Module, Reader]:
    return trained_model(context, context.family.read_lang(context.folder.lang), _checkpoint(context))


def _model_and_settings(context: Context, name: str) -> dict[str, Any]:
    """Return what a set's transcripts depend on, as far as that can be known without the corpus."""
    return {
        "version": VERSION,
        "decode": asdict(context.settings.decode),
        "model": _model_digest(context),
        "part": getattr(context.settings.corpus, name),
        "lm": lm_in_use(context),
    }


def _data(context: Context, name: str, lang: Lang) -> dict[str, Any]:
    """Return the rest of what a set's transcripts depend on: its content, the language model and dev's weights."""
    corpus = prepare.prepared_corpus(context)
    data: dict[str, Any] = {"content": corpus.fingerprints[name], **context.family.decoding_data(lang, corpus)}
    weights = None if name == "dev" else context.folder.decoded("dev").chosen_weights()
    if weights:
        data["weights"] = list(weights)
        data["first_pass_weights"] = context.folder.decoded("dev").first_pass().chosen_weights()
    return data


def _decode(context: Context, name: str, lang: Lang, decoder: Decoder, record: dict[str, Any]) -> None:
    settings = context.settings.decode
    model, reader = _model(context)
    note(f"decoding {name} with {UsedCheckpoint.of(context.folder, _checkpoint(context), settings.averaged)}")
    dataset = evaluation_set(context, name, lang, reader)
    decoded = context.folder.decoded(name)
    found = decode_keeping_lattices(
        decoder, model, dataset, settings.batch_seconds, context.device, name, lambda key: [decoded.lattices]
    )
    rule = scoring_rule(context)
    if rule.normalise:
        note(str(rule))
    found = found.under(rule)
    references = rule({utterance.id: utterance.text.split() for utterance in dataset.utterances})
    speakers = {utterance.id: utterance.speaker for utterance in dataset.utterances}
    if name == "dev":
        chosen, ties = _choose_weights(context, references, found.sweep)
        if ties:
            record = record | {"ties": ties}
        chosen_first, _ = _choose_weights(context, references, found.first_pass, "before rescoring, ")
    else:
        dev = context.folder.decoded("dev")
        chosen = dev.chosen_weights()
        chosen_first = dev.first_pass().chosen_weights()
    context.folder.discard_results()  # the earlier scores must not stand beside the new transcripts
    first_pass = (found.first_pass, chosen_first) if found.first_pass else None
    decoded.write(found.sweep, chosen, references, speakers, record, first_pass)


def _choose_weights(
    context: Context, references: dict[str, list[str]], sweep: Sweep, when: str = ""
) -> tuple[Weights | None, int]:
    """Return the weights with the fewest errors, and the number of other pairs that tie with them.

    A tie, common on a small dev set, goes to the most even weights.
    """
    if len(sweep) <= 1:
        return next(iter(sweep), None), 0
    settings = context.settings.decode
    errors = {
        weights: score(references, hypotheses, settings.choose_by == "cer", device=context.device).errors
        for weights, hypotheses in sweep.items()
        if weights
    }
    even_weight = context.family.even_lm_weight
    chosen = min(errors, key=lambda each: (errors[each], abs(each[0] - even_weight), abs(each[1])))
    lm_weight, penalty = chosen
    ties = list(errors.values()).count(errors[chosen]) - 1
    tie = f", the most even of {ties + 1} pairs that tie" if ties else ""
    note(f"{when}dev chooses the LM weight {lm_weight} and the insertion penalty {penalty}{tie}")
    edges = min(settings.lm_weights), max(settings.lm_weights)
    fewest_inside = min((count for (weight, _), count in errors.items() if weight not in edges), default=0)
    if errors[chosen] < fewest_inside:
        warn(f"{when}the LM weight {lm_weight} is at the edge of the sweep: widen decode.lm_weights")
    return chosen, ties
