"""From a run's settings and cached data to its model, data sets and trainer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from asr.data.batch import SpeechDataset
from asr.data.sampler import BucketSampler
from asr.data.utterance_table import durations_of
from asr.errors import UserError
from asr.features.front_end import TrainingFrontEnd
from asr.files import write_text
from asr.parallel.model import ParallelModel
from asr.progress import warn
from asr.seeds import derive_seed
from asr.stages import features, fine_tuning, prepare
from asr.stages.context import Context
from asr.stages.families import family_of
from asr.stages.validation import validate
from asr.training.invariance import plain_front_end
from asr.training.trainer import Trainer, Validation


def build_model(context: Context, lang: Any) -> Any:
    torch.manual_seed(derive_seed(context.settings.seed, "weights"))
    return family_of(context).model(lang).to(context.device)


def evaluation_set(context: Context, name: str, lang: Any) -> SpeechDataset:
    utterances = prepare.utterances(context, name)
    return family_of(context).dataset(lang, utterances, features.reader(context, name, utterances), training=False)


def build_trainer(context: Context, lang: Any) -> Trainer:
    settings, train = context.settings, context.settings.train
    model = build_model(context, lang)
    fine_tuning.prepare_model(context, model, lang)
    parallel = ParallelModel(model, settings.parallel, context.ranks)
    optimizer = settings.optim.build((name, param) for name, param in model.named_parameters() if param.requires_grad)
    optimizer.constrain(weight for weight in model.semi_orthogonal_weights() if weight.requires_grad)
    dataset = _training_set(context, lang)
    if train.rank_invariant:
        front_end = plain_front_end(settings.features)
    else:
        front_end = TrainingFrontEnd(settings.features, settings.augment)
    return Trainer(
        parallel=parallel,
        criterion=family_of(context).criterion(lang),
        optimizer=optimizer,
        schedule=settings.schedule,
        front_end=front_end.to(context.device),
        dataset=dataset,
        sampler=_sampler(context, dataset),
        validate=_validation(context, lang),
        settings=train,
        log_settings=settings.log,
        loss_per=settings.optim.loss_per,
        seed=settings.seed,
        device=context.device,
    )


def _sampler(context: Context, dataset: SpeechDataset) -> BucketSampler:
    train, durations = context.settings.train, durations_of(dataset.utterances)
    sampler = BucketSampler(
        durations, context.settings.seed, train.buckets, train.batch_seconds, train.global_batch, train.last_batch
    )
    if not len(sampler):
        size = "global_batch" if train.global_batch else "batch_seconds"
        raise UserError(
            f"the {len(durations)} training utterances do not fill one batch, so train.last_batch=drop leaves nothing. "
            f"Lower train.{size}, or set train.last_batch=keep."
        )
    return sampler


def _validation(context: Context, lang: Any) -> Callable[[Any], Validation]:
    """The ranks' parts of dev are uneven, or empty, rather than padded: each utterance counts once."""
    family, dev, ranks = family_of(context), prepare.utterances(context, "dev"), context.ranks
    own = np.sort(np.argsort(dev.durations, kind="stable")[ranks.rank :: ranks.count])
    read = partial(_read_kept, features.reader(context, "dev", dev), own)
    validator = family.validator(lang, family.dataset(lang, dev.select(own), read, training=False))
    return partial(validate, context, dev, validator)


def _training_set(context: Context, lang: Any) -> SpeechDataset:
    train, everything = context.settings.train, prepare.utterances(context, "train")
    short, long = everything.durations < train.min_seconds, everything.durations > train.max_seconds
    kept, aside = np.flatnonzero(~(short | long)), []
    for index in np.flatnonzero(short | long).tolist():
        each, limit = everything[index], "under train.min_seconds" if short[index] else "over train.max_seconds"
        aside.append(f"{each.id} {each.duration:.2f} s is {limit}\n")
    if not len(kept):
        raise UserError(
            "no training utterance lasts between train.min_seconds and train.max_seconds. Widen that range."
        )
    if aside and context.ranks.is_rank_zero:
        listing = context.folder.path / "set_aside.txt"
        write_text(listing, "".join(aside))
        warn(f"{len(aside)} of {len(everything)} training utterances are set aside for their length: see {listing}")
    read = partial(_read_kept, features.reader(context, "train", everything), kept)
    return family_of(context).dataset(lang, everything.select(kept), read, training=True)


def _read_kept(read: Callable[[int], torch.Tensor], kept: NDArray, index: int) -> torch.Tensor:
    return read(int(kept[index]))
