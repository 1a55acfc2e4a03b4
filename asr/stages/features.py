"""Stage 2: compute and cache the features of dev and test, and those of train unless training computes its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from asr.audio.segments import has_digital_silence
from asr.data.utterance import SETS, Utterance
from asr.data.watched_audio import WatchedAudio
from asr.errors import UserError
from asr.features import FrontEndSettings
from asr.features.fbank import FeatureSettings
from asr.features.front_end import read_input
from asr.features.store import FRAMES, FeatureStore, add_checksums, write_features
from asr.features.whole_set import features_of
from asr.integrity import DamagedFile
from asr.memos import read_shared_memo, write_shared_memo
from asr.progress import bar
from asr.runs.cache import Entry
from asr.stages import prepare, quick_start, sounds
from asr.stages.context import Context, once

VERSION = 1
_SILENCE_FORMAT = 1  # of the memo that says whether a set has digital silence
_Read = TypeVar("_Read")


def run(context: Context) -> None:
    for name in _cached_sets(context):
        fill(context, name)
    sounds.run(context)


def fill(context: Context, name: str) -> None:
    """Compute the features of a set, unless they are cached."""
    settings = context.settings.features
    may_be_zero = partial(_has_nothing_to_normalise, prepare.utterances(context, name), settings)
    adopt = partial(add_checksums, bins=settings.dimension, may_be_zero=may_be_zero)
    entry(context, name).fill(partial(_build, context, name), adopt=adopt)


def identity(context: Context, name: str) -> dict[str, Any]:
    """Return all that a set's features depend on, for the key of what is computed from them."""
    return _inputs(context, name) | {"cuts_silence": context.settings.features.cuts_silence}


def _inputs(context: Context, name: str) -> dict[str, Any]:
    features = context.settings.features.cache_identity()
    return {"version": VERSION, "features": features, "set": prepare.contents(context)[name]}


@once
def entry(context: Context, name: str) -> Entry:
    """Return the cache entry of a set's features.

    An entry in which digital silence was kept, as in all of the first release, also serves if the set has none.
    """
    inputs = _inputs(context, name)
    kept = Entry(context.cache_dir, "features", inputs, sampled=(FRAMES,))
    if not context.settings.features.cuts_silence:
        return kept
    cut = replace(kept, inputs=inputs | {"digital_silence": "cut"})
    if cut.folder.exists() or not kept.folder.exists() or _has_digital_silence(context, name):
        return cut
    return kept


def _has_digital_silence(context: Context, name: str) -> bool:
    """Tell whether any utterance of a set has digital silence. The audio is read only the first time."""
    memo = context.cache_dir / "digests" / f"silence-{prepare.contents(context)[name]}.json"
    stored = read_shared_memo(memo)
    if stored.get("format") == _SILENCE_FORMAT:
        return bool(stored["found"])
    utterances = prepare.utterances(context, name)
    verdicts = _watched(context, name, utterances, has_digital_silence)
    indices = bar(f"looking for silence in {name}", len(utterances), "utt", iterable=range(len(utterances)), delay=2)
    found = any(verdicts[index] for index in indices)
    write_shared_memo(memo, {"format": _SILENCE_FORMAT, "found": found})
    return found


def reader(context: Context, name: str, utterances: Sequence[Utterance]) -> Callable[[int], Tensor]:
    """Return a function from an utterance's index in a set to its features, or to its audio if they are not cached."""
    if name not in _cached_sets(context):
        return _audio(context, name, utterances, compact=True).__getitem__
    cached = entry(context, name)
    cached.result()  # which says so if this stage has not run
    settings = context.settings.features
    store = FeatureStore(cached.folder, settings.dimension, partial(_has_nothing_to_normalise, utterances, settings))
    return stored_reader(cached, store, utterances)


def stored_reader(cached: Entry, store: FeatureStore, utterances: Sequence[Utterance]) -> Callable[[int], Tensor]:
    """Return a function that reads from an entry's store, and has the entry made again if it is damaged."""
    return partial(_features_at, cached, store, utterances)


def each_utterance(context: Context, name: str) -> Iterator[Tensor]:
    """Yield the features of each utterance of a set, which are computed now unless they are cached."""
    if name not in _cached_sets(context):
        return _computed(context, name)
    utterances = prepare.utterances(context, name)
    return map(reader(context, name, utterances), range(len(utterances)))


def _has_nothing_to_normalise(utterances: Sequence[Utterance], settings: FrontEndSettings, index: int) -> bool:
    """Tell whether an utterance's frames can all be alike, in which case MLPerf's normalisation makes them zeros."""
    if not isinstance(settings, FeatureSettings) or settings.kind != "mlperf":
        return False
    audio = read_input(utterances[index], settings)
    return len(audio) < settings.shift_samples or bool((audio == audio[0]).all())


def _cached_sets(context: Context) -> tuple[str, ...]:
    return ("dev", "test") if context.settings.reads_training_audio else SETS


def _audio(context: Context, name: str, utterances: Sequence[Utterance], compact: bool) -> WatchedAudio[Tensor]:
    read = partial(read_input, settings=context.settings.features, compact=compact)
    return _watched(context, name, utterances, read)


def _watched(
    context: Context, name: str, utterances: Sequence[Utterance], read: Callable[[Utterance], _Read]
) -> WatchedAudio[_Read]:
    return WatchedAudio(utterances, prepare.audio_states(context, name), read, quick_start.forgetting(context))


def _features_at(cached: Entry, store: FeatureStore, utterances: Sequence[Utterance], index: int) -> Tensor:
    try:
        return store[index]
    except DamagedFile as damage:
        cached.discard()
        raise UserError(
            f"{damage.finding}, at the features of '{utterances[index].id}'. Run with --stage features, which makes "
            "them again; if the cache is read-only, set another cache_dir."
        ) from None


def _computed(context: Context, name: str) -> Iterator[Tensor]:
    utterances = prepare.utterances(context, name)
    audio = _audio(context, name, utterances, compact=False)
    return features_of(utterances, audio.__getitem__, context.settings.features, context.device, name)


def _build(context: Context, name: str, folder: Path) -> dict[str, Any]:
    write_features(folder, _computed(context, name))
    return {}
