"""Stage 2: compute and cache the features of dev and test, and those of train unless training computes its own."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from asr.data.utterance import SETS, Utterance
from asr.data.watched_audio import WatchedAudio
from asr.errors import UserError
from asr.features.front_end import read_input
from asr.features.store import FRAMES, FeatureStore, add_checksums, write_features
from asr.features.whole_set import features_of
from asr.integrity import DamagedFile
from asr.runs.cache import Entry
from asr.stages import prepare
from asr.stages.context import Context

VERSION = 1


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
    utterances = prepare.utterances(context, name)
    audio = _audio(context, utterances, compact=False)
    write_features(folder, features_of(utterances, audio.__getitem__, context.settings.features, context.device, name))
    return {}
