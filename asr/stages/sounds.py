"""Part of stage 2: decode the folders of `augment.noise` and `augment.reverb` into the cache."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from asr.audio.recordings import BadAudio, open_file
from asr.corpora.sources.folders import is_in_the_cache
from asr.corpora.sources.rows import AUDIO_SUFFIXES, has_audio_suffix
from asr.data.manifests import files_under
from asr.errors import UserError, some
from asr.features.front_end import Sounds
from asr.features.sound_bank import Clips, SoundBank, impulse_response, noise_clips, write_bank
from asr.features.store import HALF_FRAMES
from asr.integrity import DamagedFile, FileState
from asr.progress import bar, note, warn
from asr.runs.cache import Entry, fingerprint
from asr.runs.cache_digests import file_states
from asr.settings import Settings
from asr.settings.keys import NOISE, REVERB
from asr.stages.context import Context, once

VERSION = 2
_CLIPS: dict[str, Clips] = {NOISE: noise_clips, REVERB: impulse_response}


def check_folders(settings: Settings) -> None:
    """Refuse a path that is no folder. This is quick, and so can come before the stages that take hours."""
    for key, folder in _folders(settings).items():
        if not folder.is_dir():
            fault = "is a file. Name the folder that holds it" if folder.exists() else "does not exist. Check the path"
            raise UserError(f"{key}={folder} {fault}.")


def run(context: Context) -> None:
    """Fill the cache, say what each folder gives, and name the files that are left out."""
    fill(context)
    for key, folder in _folders(context.settings).items():
        files = _files(context, key)
        faults = _faults(files, _entry(context, key).result()["faults"])
        seconds = _bank(context, key).samples / context.settings.features.sample_rate
        note(f"{key}={folder} gives {seconds:,.1f} s from {len(files) - len(faults)} file(s)")
        if faults:
            listing = context.folder.write_listing(f"unusable_{key.removeprefix('augment.')}", faults)
            warn(f"{key} leaves out {len(faults)} of {len(files)} audio files: {some(faults)}. All are in {listing}")


def fill(context: Context) -> None:
    """Decode each folder into the cache, unless it is there."""
    for key in _folders(context.settings):
        stamps = {file: state.stamp for file, state in _files(context, key).items()}
        _entry(context, key).fill(partial(_build, context, key), sources=stamps)


def contents(context: Context) -> dict[str, str]:
    """Return the fingerprint of each folder's usable recordings, by key. Their names and places have no part in it."""
    return {key: _entry(context, key).result()["content"] for key in _folders(context.settings)}


def load(context: Context) -> Sounds:
    """Return the readers of the run's noise and impulse responses."""
    banks = {key: _bank(context, key) for key in _folders(context.settings)}
    return Sounds(noise=banks.get(NOISE), responses=banks.get(REVERB))


def _folders(settings: Settings) -> dict[str, Path]:
    paths = {NOISE: settings.augment.noise, REVERB: settings.augment.reverb}
    return {key: Path(path).expanduser() for key, path in paths.items() if path is not None}


@once
def _files(context: Context, key: str) -> Mapping[str, FileState]:
    """Return the state of each audio file under a folder, but for hidden ones."""
    check_folders(context.settings)
    folder = _folders(context.settings)[key].resolve()
    files = []
    for file in filter(has_audio_suffix, files_under(folder)):
        inner_path = file.removeprefix(str(folder))
        if f"{os.sep}." not in inner_path and not is_in_the_cache(inner_path):
            files.append(Path(file))
    if not files:
        raise UserError(
            f"{key}={folder} holds no audio: no file's name ends in any of {', '.join(AUDIO_SUFFIXES)}. "
            "Check the path, and unpack any archives."
        )
    return file_states(context.cache_dir, folder, files)


@once
def _entry(context: Context, key: str) -> Entry:
    digests = sorted(state.digest for state in _files(context, key).values())
    sample_rate = context.settings.features.sample_rate
    inputs = {"version": VERSION, "sounds": key, "sample_rate": sample_rate, "files": fingerprint(digests)}
    return Entry(context.cache_dir, "features", inputs, sampled=(HALF_FRAMES,))


def _build(context: Context, key: str, folder: Path) -> dict[str, Any]:
    files = _files(context, key)
    by_digest = {state.digest: Path(file) for file, state in files.items()}
    faults: dict[str, str] = {}
    write_bank(folder, _all_clips(key, by_digest, context.settings.features.sample_rate, faults))
    usable = sorted(by_digest.keys() - faults.keys())
    if not usable:
        raise UserError(f"{key} has no usable recording: {some(_faults(files, faults))}. Name another folder.")
    if key == REVERB and len(faults) > len(usable):  # then the others are likely to be noises that happen to fade
        raise UserError(
            f"{key}: {len(faults)} of its {len(by_digest)} recordings are unusable: {some(_faults(files, faults))}. "
            f"Name a folder of impulse responses. One of noise belongs in {NOISE}."
        )
    return {"content": fingerprint(usable), "faults": faults}


def _all_clips(key: str, files: Mapping[str, Path], sample_rate: int, faults: dict[str, str]) -> Iterator[NDArray]:
    """Yield the clips of all files in the order of their digests, and enter why any file gives none in `faults`."""
    for digest in bar(f"decoding {key}", len(files), "file", iterable=sorted(files), delay=2):
        is_used = False
        try:
            with open_file(files[digest]) as recording:
                for clip in _CLIPS[key](recording, sample_rate):
                    is_used = True
                    yield clip
        except BadAudio as error:
            if is_used:  # its first clips are stored by now, so it can no longer be left out
                raise UserError(f"{error}. Restore the file, or take it out of {key}.") from None
            faults[digest] = str(error).removeprefix(f"{files[digest]}: ")
        if not is_used:
            faults.setdefault(digest, "is silent")


def _faults(files: Mapping[str, FileState], by_digest: Mapping[str, str]) -> list[str]:
    return [f"{file} ({by_digest[state.digest]})" for file, state in files.items() if state.digest in by_digest]


def _bank(context: Context, key: str) -> SoundBank:
    entry = _entry(context, key)
    entry.result()  # which says so if this stage has not run
    return _CachedBank(entry)


class _CachedBank(SoundBank):
    """A bank that has its entry made again if a clip is damaged."""

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry.folder)
        self._entry = entry

    def clip(self, index: int) -> Tensor:
        try:
            return super().clip(index)
        except DamagedFile as damage:
            self._entry.discard()
            raise UserError(
                f"{damage.finding}. Run with --stage features, which makes it again; if the cache is read-only, set "
                "another cache_dir."
            ) from None
