"""Having lhotse compute the audio of mixed cuts, and of recordings with transforms such as a change of speed.

Each result is stored once as a file, which is then checked and read like any other.
"""

import copy
import io
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from lhotse import Recording
from lhotse.cut import MixedCut
from numpy.typing import NDArray
from scipy.io import wavfile

from asr.audio.faults import AudioFault
from asr.audio.probe import Probe
from asr.corpora.checks import OVERSHOOT_SECONDS
from asr.corpora.lhotse_backend import preferring_libsndfile
from asr.corpora.made_files import MadeFiles, made_from
from asr.corpora.probe_store import Audio, probe_all, short_hash
from asr.corpora.sources.lhotse_manifests import sources_in
from asr.corpora.sources.locate import Locator
from asr.corpora.sources.rows import Rendered, Row, Source
from asr.integrity import Stamp
from asr.progress import bar

MAX_SECONDS = 3600  # of audio that is computed at once
_FLAC_CHANNELS = 8
_FULL_SCALE = 2**15

_Written = tuple[str, str]  # the type of an audio source, and its path or command as the manifest has it


class _CannotRender(Exception):
    """The audio of one row cannot be computed."""


def render_cuts(source: Source, root: str | None, store: Path) -> None:
    """Compute the audio that the rows need into `store`, unless it is there, and point the rows at it.

    A row whose audio cannot be computed gets a fault. Commands in the manifest are run.
    """
    jobs = [(row, row.made_from) for row in source.rows if isinstance(row.made_from, Rendered)]
    if not jobs:
        return
    inputs = _find_inputs(source, [rendered for _, rendered in jobs], root, store)
    with made_from(source.path, store) as made, preferring_libsndfile():
        for row, rendered in bar("rendering cuts", len(jobs), "cut", iterable=jobs, delay=2):
            row.is_command = False
            try:
                row.audio = str(_render(row, rendered, inputs, made))
            except _CannotRender as fault:
                row.audio = None
                row.fault = str(fault)
            if rendered.channels is not None:  # the file holds just this row
                row.start = row.end = None


def _written(source: dict[str, Any]) -> _Written:
    return source["type"], str(source["source"]).strip()


def _find_inputs(
    source: Source, jobs: list[Rendered], root: str | None, store: Path
) -> dict[_Written, tuple[str, list[int]] | AudioFault]:
    """Find and check the audio that the jobs draw on. Each gets the file to read with its stamp, or its fault."""
    find = cache(Locator(source.folder, root).find)
    written = dict.fromkeys(_written(each) for job in jobs for each in sources_in(job.description))
    names = {(kind, text): text if kind == "command" else find(text) for kind, text in written}
    audio = {key: Audio(name, key[0] == "command") for key, name in names.items() if name}
    # The probes of the manifest's own name are those of the rows, which would push these out.
    probes = probe_all(store, source.path.absolute().with_name(f"{source.path.name} inputs"), audio.values())
    inputs: dict[_Written, tuple[str, list[int]] | AudioFault] = {}
    for key in written:
        probe = probes[audio[key]] if key in audio else None
        if isinstance(probe, Probe):
            stamp = list(Stamp.of(probe.path))
            # Making a cache read-only changes the last value of the stamp of each decoded copy.
            inputs[key] = probe.path, stamp if probe.path == audio[key].name else stamp[:-1]
        else:
            inputs[key] = AudioFault(f"{key[1]}: {probe}" if probe else f"{key[1]} is missing")
    return inputs


def _render(
    row: Row, rendered: Rendered, inputs: Mapping[_Written, tuple[str, list[int]] | AudioFault], made: MadeFiles
) -> Path:
    description = copy.deepcopy(rendered.description)
    stamps = []
    for source in sources_in(description):
        found = inputs[_written(source)]
        if isinstance(found, AudioFault):
            raise _CannotRender(found)
        path, stamp = found
        source |= {"type": "file", "source": path}
        stamps += stamp
    span = [] if rendered.channels is None else [rendered.channels, row.start, row.end]
    name = short_hash([description, span])
    if not made.has(name, stamps):
        made.write(name, stamps, _encode(*_load(description, row, rendered.channels)))
    return made.folder / name


def _load(description: dict[str, Any], row: Row, channels: list[int] | None) -> tuple[NDArray, int]:
    """Return the samples of a whole mixed cut, or of a row's span of a recording, with their sample rate."""
    try:
        if channels is None:
            mix = MixedCut.from_dict(description)
            _check_length(mix.duration)
            samples, sample_rate = mix.load_audio(), mix.sampling_rate
        else:
            recording = Recording.from_dict(description)
            start, duration = _span(row, recording.duration)
            _check_length(duration)
            samples, sample_rate = recording.load_audio(channels, start, duration), recording.sampling_rate
    except _CannotRender:
        raise
    except Exception as error:  # lhotse's transforms raise errors of any class
        reason = str(error).strip().partition("\n")[0][:200]
        raise _CannotRender(f"lhotse cannot load its audio: {reason or type(error).__name__}") from None
    if not np.isfinite(samples).all():
        raise _CannotRender("lhotse gives samples that are not finite for it")
    return samples, sample_rate


def _span(row: Row, length: float) -> tuple[float, float]:
    """Return the start and the duration of a row in a recording of this length."""
    start = row.start or 0.0
    end = length if row.end is None else row.end
    if not 0 <= start < min(end, length) or end > length + OVERSHOOT_SECONDS:
        raise _CannotRender(f"the segment from {start:g} to {end:g} s is not within its audio of {length:g} s")
    return start, min(end, length) - start


def _check_length(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise _CannotRender(f"its cut lasts {seconds:.0f} s, over the limit of {MAX_SECONDS} s for computed audio")


def _encode(samples: NDArray, sample_rate: int) -> bytes:
    """Encode channels of samples as 16-bit FLAC or, if that would clip them, as a WAV file of floats."""
    content = io.BytesIO()
    rounded = np.round(samples.T * _FULL_SCALE)
    if len(samples) <= _FLAC_CHANNELS and np.abs(rounded).max(initial=0) < _FULL_SCALE:
        soundfile.write(content, rounded.astype(np.int16), sample_rate, format="FLAC")
    else:
        # libsndfile would put the time of day into the header, and a run knows its data by the bytes.
        wavfile.write(content, sample_rate, samples.T.astype(np.float32))
    return content.getvalue()
