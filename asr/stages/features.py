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
from asr.devices import full_precision
from asr.features import FrontEndSettings
from asr.features.front_end import read_input
from asr.features.store import FeatureStore, write_features
from asr.progress import bar
from asr.runs.cache import Entry
from asr.stages import prepare
from asr.stages.context import Context

VERSION = 1
_BATCH_SECONDS = 100


def run(context: Context) -> None:
    for name in _cached_sets(context):
        entry(context, name).fill(partial(_build, context, name))


def entry(context: Context, name: str) -> Entry:
    """Return the cache entry of a set's features."""
    identity = context.settings.features.cache_identity()
    inputs = {"version": VERSION, "features": identity, "set": prepare.contents(context)[name]}
    return Entry(context.cache_dir, "features", inputs)


def reader(context: Context, name: str, utterances: Sequence[Utterance]) -> Callable[[int], Tensor]:
    """Return a function from an utterance's index in a set to its features, or to its audio if they are not cached."""
    settings = context.settings.features
    if name not in _cached_sets(context):
        return partial(_audio_at, utterances, settings)
    cached = entry(context, name)
    cached.result()  # which says so if this stage has not run
    return FeatureStore(cached.folder, settings.dimension).__getitem__


def _cached_sets(context: Context) -> tuple[str, ...]:
    return SETS if context.settings.features.train_from == "cache" else ("dev", "test")


def _audio_at(utterances: Sequence[Utterance], settings: FrontEndSettings, index: int) -> Tensor:
    return read_input(utterances[index], settings, compact=True)


def _build(context: Context, name: str, folder: Path) -> dict[str, Any]:
    with torch.no_grad(), full_precision():
        write_features(folder, _compute(context, name))
    return {}


def _compute(context: Context, name: str) -> Iterator[Tensor]:
    settings = context.settings.features
    utterances = prepare.utterances(context, name)
    front_end = settings.build().to(context.device)
    read = partial(read_input, settings=settings)
    batch_size = max(1, int(_BATCH_SECONDS / max(0.1, utterances.durations.max())))
    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        bar(f"features of {name}", len(utterances), "utt") as progress,
    ):
        for start in range(0, len(utterances), batch_size):
            audio = Padded.of(list(pool.map(read, utterances[start : start + batch_size]))).to(context.device)
            features, frames = front_end(audio.values, audio.lengths)
            yield from (matrix[:count] for matrix, count in zip(features.cpu(), frames.tolist(), strict=True))
            progress.update(len(frames))
