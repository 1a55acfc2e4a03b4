"""Builds a run's sampler, and says what an epoch holds if the training set has shards or weights."""

import numpy as np
from numpy.typing import NDArray

from asr.data.mixing import repeats_for
from asr.data.reading_order import NO_SHARD
from asr.data.sampler import BucketSampler, Sampler
from asr.data.shard_sampler import SHARDS_AT_ONCE, ShardSampler
from asr.errors import UserError
from asr.progress import note
from asr.stages import prepare
from asr.stages.context import Context


def build_sampler(context: Context, kept: NDArray) -> Sampler:
    """Return the sampler for those utterances of the training set whose indices are in `kept`."""
    sampler = _sampler(context, kept)
    if not len(sampler):
        size = "global_batch" if context.settings.train.global_batch else "batch_seconds"
        raise UserError(
            f"the {len(kept)} training utterances do not fill one batch, so train.last_batch=drop leaves nothing. "
            f"Lower train.{size}, or set train.last_batch=keep."
        )
    return sampler


def _sampler(context: Context, kept: NDArray) -> Sampler:
    settings = context.settings
    train = settings.train
    durations = prepare.utterances(context, "train").durations[kept]
    batching = train.buckets, train.batch_seconds, train.global_batch, train.last_batch
    layout = prepare.layout(context)
    if layout is None:
        return BucketSampler(durations, settings.seed, *batching)
    shards, sources = (column[kept] for column in layout)
    mixture = settings.corpus.mixture()
    repeats = _repeats(mixture, durations, sources) if mixture else [1.0]
    at_once = settings.values["corpus"].get("shards_at_once", SHARDS_AT_ONCE)
    sampler = ShardSampler(durations, shards, sources, repeats, settings.seed, at_once, *batching)
    shard_count = len(np.unique(shards[shards != NO_SHARD]))
    if shard_count:
        note(f"an epoch reads {shard_count} shard(s) in {sampler.windows} window(s) (corpus.shards_at_once={at_once})")
    if mixture:
        note(_account(mixture, durations, sources, sampler.utterances(0)))
    return sampler


def _repeats(mixture: list[tuple[str, float]], durations: NDArray, sources: NDArray) -> list[float]:
    seconds = np.bincount(sources, durations, len(mixture)).tolist()
    for (name, _), own in zip(mixture, seconds, strict=True):
        if not own:
            raise UserError(
                f"{name} has a weight, but all of its utterances are held out or set aside. Take it out of "
                "corpus.train and corpus.weights, or see the data report for the reasons."
            )
    return repeats_for([weight for _, weight in mixture], seconds)


def _account(mixture: list[tuple[str, float]], durations: NDArray, sources: NDArray, epoch: NDArray) -> str:
    """Return a table of what each corpus has, and of what the first epoch takes from it."""
    lines = [
        "with corpus.weights, an epoch holds:",
        f"{'weight':>8}{'share':>8}{'hours':>11}{'of':>11}{'utterances':>12}{'of':>12}{'passes':>9}  corpus",
    ]
    for source, (name, weight) in enumerate(mixture):
        own = durations[sources == source]
        drawn = durations[epoch[sources[epoch] == source]]
        share = drawn.sum() / durations[epoch].sum()
        hours = f"{drawn.sum() / 3600:>11.3f}{own.sum() / 3600:>11.3f}"
        counts = f"{len(drawn):>12}{len(own):>12}{len(drawn) / len(own):>9.2f}"
        lines.append(f"{weight:>8g}{share:>8.1%}{hours}{counts}  {name}")
    return "\n".join(lines)
