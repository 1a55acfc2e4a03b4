"""Builds a run's model, data sets and trainer from its settings and its cached data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from asr.data.batch import SpeechDataset
from asr.data.utterance import Utterance
from asr.data.utterance_table import durations_of
from asr.errors import UserError
from asr.families import Lang
from asr.features.front_end import TrainingFrontEnd
from asr.parallel.model import ParallelModel
from asr.progress import note, warn
from asr.runs import RunFolder
from asr.runs.frozen_weights import load_sharing_memory
from asr.runs.weights import SkippingInitialisation, load_weights
from asr.stages import features, fine_tuning, freezing, further_sets, prepare, sounds
from asr.stages.context import Context
from asr.stages.encoder_cache import EncoderCache
from asr.stages.sampling import build_sampler
from asr.text.scoring_rule import ScoringRule
from asr.training.trainer import Trainer
from asr.training.validation import Validator

# Given a set's context, its name and its utterances, this returns a function from an index to the model's input.
Reader = Callable[[Context, str, Sequence[Utterance]], Callable[[int], torch.Tensor]]


def trained_model(context: Context, lang: Lang, checkpoint: Path) -> tuple[nn.Module, Reader]:
    """Return the run's model with a checkpoint's weights, ready to decode, and the reader of its input."""
    settings = context.settings
    with SkippingInitialisation():
        model = context.family.build_model(*context.family.output_sizes(lang)).eval()
    if not settings.train.cache_frozen or settings.decode.copies > 1:  # the copies are made of the features
        load_weights(model, context.folder, checkpoint, settings.decode.averaged)
        return model.to(context.device), features.reader
    freezing.hold(model, freezing.tensors_to_freeze(model, settings.train))
    load_sharing_memory(model, context.folder.read_weights(checkpoint, settings.decode.averaged, mapped=True))
    return model, EncoderCache(context, model.to(context.device)).reader


def evaluation_set(context: Context, name: str, lang: Lang, reader: Reader) -> SpeechDataset:
    """Return the whole of dev or test."""
    utterances = prepare.utterances(context, name)
    return context.family.dataset(lang, utterances, reader(context, name, utterances), training=False)


def build_trainer(context: Context, lang: Lang, state: Mapping[str, Any] | None = None) -> Trainer:
    """Return a trainer that stands before its first step. All ranks must call this together.

    `state` is the checkpoint that the caller will have it load, if any.
    """
    settings = context.settings
    model = fine_tuning.initial_model(context, lang, state)
    further = further_sets.contexts(context)
    cache = EncoderCache(context, model) if settings.train.cache_frozen else None
    if cache:
        for own, name in (context, "train"), (context, "dev"), *((own, further_sets.SET) for own in further.values()):
            context.ranks.on_rank_zero(partial(cache.fill, own, name), takes_long=True)
    reader: Reader = cache.reader if cache else features.reader
    parallel = ParallelModel(model, settings.parallel, context.ranks)
    trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    optimizer = settings.optim.build(trained, model)
    semi_orthogonal: list[torch.Tensor] = getattr(model, "semi_orthogonal_weights", list)()
    period = getattr(settings.model, "constraint_period", 1)
    optimizer.constrain((weight for weight in semi_orthogonal if weight.requires_grad), period=period)
    dataset, kept = _training_set(context, lang, reader)
    longest = dataset.utterances[int(np.argmax(durations_of(dataset.utterances)))]
    context.family.check_longest(lang, longest.id, longest.duration / (1 - settings.augment.speed))
    validator = _validator(context, lang, reader)
    return Trainer(
        parallel=parallel,
        criterion=context.family.criterion(lang),
        optimizer=optimizer,
        schedule=settings.schedule,
        front_end=_front_end(context, cache).to(context.device),
        dataset=dataset,
        sampler=build_sampler(context, kept),
        validate=validator,
        further_validations={name: _on_further_set(validator, own, lang, reader) for name, own in further.items()},
        settings=settings.train,
        log_settings=settings.log,
        loss_per=settings.optim.loss_per,
        seed=settings.seed,
        device=context.device,
    )


def _front_end(context: Context, cache: EncoderCache | None) -> TrainingFrontEnd:
    settings = context.settings
    if cache:
        return cache.front_end()
    if settings.train.rank_invariant:
        train_from = "audio" if settings.reads_training_audio else "cache"
        return TrainingFrontEnd.without_randomness(replace(settings.features, train_from=train_from))
    return TrainingFrontEnd(settings.features, settings.augment, sounds=sounds.load(context))


def _own_part_of_dev(context: Context, lang: Lang, reader: Reader) -> SpeechDataset:
    dev = prepare.utterances(context, "dev")
    # The ranks' parts of dev are uneven, or empty, rather than padded, so that each utterance counts once.
    by_duration = np.argsort(dev.durations, kind="stable")
    own = np.sort(by_duration[context.ranks.rank :: context.ranks.count])
    read = partial(_read_selected, reader(context, "dev", dev), own)
    return context.family.dataset(lang, dev.select(own), read, training=False)


def _on_further_set(validator: Validator, own: Context, lang: Lang, reader: Reader) -> Validator:
    """Return the same validation for the further set whose context is `own`."""
    utterances = prepare.utterances(own, further_sets.SET)
    own_part = _own_part_of_dev(own, lang, reader)
    return replace(validator, dev=utterances, own_part=own_part, report_unalignable=lambda ids: None)


def _validator(context: Context, lang: Lang, reader: Reader) -> Validator:
    family = context.family
    dev = prepare.utterances(context, "dev")
    return Validator(
        dev=dev,
        own_part=_own_part_of_dev(context, lang, reader),
        decoder=family.validation_decoder(lang, prepare.prepared_corpus(context)),
        losses=partial(family.validation_losses, lang),
        batch_seconds=context.settings.decode.batch_seconds,
        shown_transcripts=context.settings.log.transcripts,
        report_unalignable=partial(_list_unalignable_dev, context.folder, len(dev)),
        ranks=context.ranks,
        device=context.device,
        scoring_rule=scoring_rule(context),
    )


def scoring_rule(context: Context) -> ScoringRule:
    """Return what is done to the references and the hypotheses of the run's own sets before they are scored."""
    corpus = context.settings.corpus
    return context.family.scoring_rule(corpus.normalise, corpus.normalisation())


def _list_unalignable_dev(folder: RunFolder, dev_size: int, ids: list[str]) -> None:
    """List the dev utterances that the loss leaves out. They are the same at every validation, so once is enough."""
    if not folder.listing("unalignable_dev").exists():
        listing = folder.write_listing("unalignable_dev", ids)
        note(f"dev/loss leaves out {len(ids)} of {dev_size} utterances, which have no path: see {listing}")


def _training_set(context: Context, lang: Lang, reader: Reader) -> tuple[SpeechDataset, NDArray]:
    """Return the utterances that training keeps, and their indices in the whole set."""
    train = context.settings.train
    everything = prepare.utterances(context, "train")
    too_short = everything.durations < train.min_seconds
    too_long = everything.durations > train.max_seconds
    kept = np.flatnonzero(~(too_short | too_long))
    if not len(kept):
        raise UserError(
            "no training utterance lasts between train.min_seconds and train.max_seconds. Widen that range."
        )
    set_aside = []
    for index in np.flatnonzero(too_short | too_long).tolist():
        utterance = everything[index]
        limit = "under train.min_seconds" if too_short[index] else "over train.max_seconds"
        set_aside.append(f"{utterance.id} {utterance.duration:.2f} s is {limit}")
    if set_aside and context.ranks.is_rank_zero:
        listing = context.folder.write_listing("set_aside", set_aside)
        warn(f"{len(set_aside)} of {len(everything)} training utterances are set aside for their length: see {listing}")
    read = partial(_read_selected, reader(context, "train", everything), kept)
    return context.family.dataset(lang, everything.select(kept), read, training=True), kept


def _read_selected(read: Callable[[int], torch.Tensor], selected: NDArray, index: int) -> torch.Tensor:
    """Read an utterance by its index in a selection. `read` takes its index in the whole set."""
    return read(int(selected[index]))
