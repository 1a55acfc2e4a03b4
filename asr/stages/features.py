"""Stage 2: filter banks of dev and test, and of train unless training computes its own."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asr.data.batch import Padded
from asr.data.utterance import SETS, Utterance
from asr.features.fbank import FeatureSettings
from asr.features.front_end import filter_bank, read_input
from asr.features.store import FeatureStore, write_features
from asr.progress import bar
from asr.stages import prepare
from asr.stages.cache import Entry
from asr.stages.context import Context

VERSION = 1
_BATCH_SECONDS = 100


def _cached_sets(context: Context) -> tuple[str, ...]:
    return SETS if context.settings.features.train_from == "cache" else SETS[1:]


def entry(context: Context, name: str) -> Entry:
    settings = {key: value for key, value in asdict(context.settings.features).items() if key != "train_from"}
    return Entry(
        context.cache_dir,
        "features",
        {"version": VERSION, "features": settings, "set": prepare.contents(context)[name]},
    )


def reader(context: Context, name: str, utterances: Sequence[Utterance]) -> Callable[[int], Tensor]:
    """From an utterance's place in the set to its features, or to its audio if they are not cached."""
    settings = context.settings.features
    if name not in _cached_sets(context):
        return partial(_audio_at, utterances, settings)
    cached = entry(context, name)
    cached.result()
    return FeatureStore(cached.folder, settings.num_mel_bins).__getitem__


def _audio_at(utterances: Sequence[Utterance], settings: FeatureSettings, index: int) -> Tensor:
    return read_input(utterances[index], settings, compact=True)


def run(context: Context) -> None:
    for name in _cached_sets(context):
        entry(context, name).fill(partial(_build, context, name))


def _build(context: Context, name: str, folder: Path) -> dict[str, Any]:
    write_features(folder, _compute(context, name))
    return {}


def _compute(context: Context, name: str) -> Iterator[Tensor]:
    settings, utterances = context.settings.features, prepare.utterances(context, name)
    fbank, read = filter_bank(settings).to(context.device), partial(read_input, settings=settings)
    size = max(1, int(_BATCH_SECONDS / max(0.1, utterances.durations.max())))
    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        bar(f"features of {name}", len(utterances), "utt") as progress,
    ):
        for start in range(0, len(utterances), size):
            audio = Padded.of(list(pool.map(read, utterances[start : start + size]))).to(context.device)
            features, frames = fbank(audio.values, audio.lengths)
            yield from (matrix[:count] for matrix, count in zip(features.cpu(), frames.tolist(), strict=True))
            progress.update(len(frames))
