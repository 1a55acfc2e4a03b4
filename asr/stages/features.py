"""Stage 2: compute and cache the features of dev and test, and those of train unless training computes its own."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asr.data.batch import Padded
from asr.data.utterance import SETS, Utterance
from asr.data.watched_audio import WatchedAudio
from asr.devices import full_precision
from asr.errors import UserError
from asr.features.front_end import read_input
from asr.features.store import FRAMES, FeatureStore, add_checksums, write_features
from asr.integrity import DamagedFile
from asr.progress import bar
from asr.runs.cache import Entry
from asr.stages import prepare
from asr.stages.context import Context

VERSION = 1
_BATCH_SECONDS = 100


def run(context: Context) -> None:
    adopt = partial(add_checksums, bins=context.settings.features.dimension)
    for name in _cached_sets(context):
        entry(context, name).fill(partial(_build, context, name), adopt=adopt)


def entry(context: Context, name: str) -> Entry:
    """Return the cache entry of a set's features."""
    identity = context.settings.features.cache_identity()
    inputs = {"version": VERSION, "features": identity, "set": prepare.contents(context)[name]}
    return Entry(context.cache_dir, "features", inputs, sampled=(FRAMES,))


def reader(context: Context, name: str, utterances: Sequence[Utterance]) -> Callable[[int], Tensor]:
    """Return a function from an utterance's index in a set to its features, or to its audio if they are not cached."""
    if name not in _cached_sets(context):
        return _audio(context, utterances, compact=True).__getitem__
    cached = entry(context, name)
    cached.result()  # which says so if this stage has not run
    return partial(_features_at, cached, FeatureStore(cached.folder, context.settings.features.dimension), utterances)


def _cached_sets(context: Context) -> tuple[str, ...]:
    return SETS if context.settings.features.train_from == "cache" else ("dev", "test")


def _audio(context: Context, utterances: Sequence[Utterance], compact: bool) -> WatchedAudio:
    read = partial(read_input, settings=context.settings.features, compact=compact)
    return WatchedAudio(utterances, prepare.files(context), read)


def _features_at(cached: Entry, store: FeatureStore, utterances: Sequence[Utterance], index: int) -> Tensor:
    try:
        return store[index]
    except DamagedFile as damage:
        cached.discard()
        raise UserError(
            f"{damage.finding}, at the features of '{utterances[index].id}'. Run with --stage features, which makes "
            "them again; if the cache is read-only, set another cache_dir."
        ) from None


def _build(context: Context, name: str, folder: Path) -> dict[str, Any]:
    with torch.no_grad(), full_precision():
        write_features(folder, _compute(context, name))
    return {}


def _compute(context: Context, name: str) -> Iterator[Tensor]:
    settings = context.settings.features
    utterances = prepare.utterances(context, name)
    front_end = settings.build().to(context.device)
    watched = _audio(context, utterances, compact=False)
    batch_size = max(1, int(_BATCH_SECONDS / max(0.1, utterances.durations.max())))
    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        bar(f"features of {name}", len(utterances), "utt") as progress,
    ):
        for start in range(0, len(utterances), batch_size):
            indices = range(start, min(start + batch_size, len(utterances)))
            audio = Padded.of(list(pool.map(watched.__getitem__, indices))).to(context.device)
            features, frames = front_end(audio.values, audio.lengths)
            yield from (matrix[:count] for matrix, count in zip(features.cpu(), frames.tolist(), strict=True))
            progress.update(len(frames))
