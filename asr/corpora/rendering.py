"""Having lhotse compute the audio of mixed cuts, and of recordings with transforms such as a change of speed.

Each result is stored once as a file, which is then checked and read like any other.
"""

import copy
import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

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
from asr.corpora.sources.stored_rows import StoredRows
from asr.integrity import Stamp
from asr.processes import map_slow

MAX_SECONDS = 3600  # of audio that is computed at once
_ROWS_AT_A_TIME = 1000
_FLAC_CHANNELS = 8
_FULL_SCALE = 2**15

_Written = tuple[str, str]  # the type of an audio source, and its path or command as the manifest has it
_Inputs = dict[_Written, tuple[str, list[int]] | AudioFault]  # the file to read with its stamp, or its fault


class _CannotRender(Exception):
    """The audio of one row cannot be computed."""


class _Job(NamedTuple):
    """One file to compute."""

    name: str
    stamps: list[int]  # of its inputs
    description: dict[str, Any]  # in which each source is a file's full path
    channels: list[int] | None
    start: float | None
    end: float | None


def render_cuts(source: Source, root: str | None, store: Path) -> Source:
    """Compute the audio that the rows need into `store`, unless it is there, and return rows that point at it.

    A row whose audio cannot be computed gets a fault. Commands in the manifest are run.
    """
    if Rendered not in StoredRows.of(source.rows).made_from:
        return source
    inputs, drawn_on = _find_inputs(source, root, store)
    with made_from(source.path, store) as made:
        rows = StoredRows(_rendered(iter(source.rows), inputs, made))
    return replace(source, rows=rows, drawn_on=drawn_on)


def _rendered(rows: Iterator[Row], inputs: _Inputs, made: MadeFiles) -> Iterator[Row]:
    while chunk := list(islice(rows, _ROWS_AT_A_TIME)):
        jobs = [(row, _job(row, row.made_from, inputs)) for row in chunk if isinstance(row.made_from, Rendered)]
        faults = _do((job for _, job in jobs if isinstance(job, _Job)), made)
        for row, job in jobs:
            row.fault = str(job) if isinstance(job, AudioFault) else faults.get(job.name)
            row.audio = str(made.folder / job.name) if isinstance(job, _Job) and not row.fault else None
            row.is_command = False
            if isinstance(row.made_from, Rendered) and row.made_from.channels is not None:
                row.start = row.end = None  # the file holds just this row
            row.made_from = None
        yield from chunk


def _do(jobs: Iterable[_Job], made: MadeFiles) -> dict[str, str]:
    """Compute the files that are lacking, on all cores. Returns the fault of each that fails, by its name."""
    lacking = list({job.name: job for job in jobs if not made.has(job.name, job.stamps)}.values())
    faults = {}
    for job, content in zip(lacking, map_slow("rendering cuts", _content, lacking), strict=True):
        if isinstance(content, _CannotRender):
            faults[job.name] = str(content)
        else:
            made.write(job.name, job.stamps, [content])
    return faults


def _written(source: dict[str, Any]) -> _Written:
    return source["type"], str(source["source"]).strip()


def _find_inputs(source: Source, root: str | None, store: Path) -> tuple[_Inputs, list[str]]:
    """Find and check the audio that the rows draw on. Returns that, and the user's files that it comes from."""
    jobs = (row.made_from for row in source.rows if isinstance(row.made_from, Rendered))
    find = cache(Locator(source.folder, root).find)
    written = dict.fromkeys(_written(each) for job in jobs for each in sources_in(job.description))
    names = {(kind, text): text if kind == "command" else find(text) for kind, text in written}
    audio = {key: Audio(name, key[0] == "command") for key, name in names.items() if name}
    # The probes of the manifest's own name are those of the rows, which would push these out.
    probes = probe_all(store, source.path.absolute().with_name(f"{source.path.name} inputs"), audio.values())
    inputs: _Inputs = {}
    for key in written:
        probe = probes[audio[key]] if key in audio else None
        if isinstance(probe, Probe):
            stamp = list(Stamp.of(probe.path))
            # Making a cache read-only changes the last value of the stamp of each decoded copy.
            inputs[key] = probe.path, stamp if probe.path == audio[key].name else stamp[:-1]
        else:
            inputs[key] = AudioFault(f"{key[1]}: {probe}" if probe else f"{key[1]} is missing")
    return inputs, [file for each in audio.values() for file in each.files()]


def _job(row: Row, rendered: Rendered, inputs: _Inputs) -> _Job | AudioFault:
    description = copy.deepcopy(rendered.description)
    stamps = []
    for source in sources_in(description):
        found = inputs[_written(source)]
        if isinstance(found, AudioFault):
            return found
        path, stamp = found
        source |= {"type": "file", "source": path}
        stamps += stamp
    span = [] if rendered.channels is None else [rendered.channels, row.start, row.end]
    return _Job(short_hash([description, span]), stamps, description, rendered.channels, row.start, row.end)


def _content(job: _Job) -> bytes | _CannotRender:
    """Compute a file. A fault is returned, so that the other files are still computed."""
    try:
        with preferring_libsndfile():
            return _encode(*_load(job))
    except _CannotRender as fault:
        return fault


def _load(job: _Job) -> tuple[NDArray, int]:
    """Return the samples of a whole mixed cut, or of a span of a recording, with their sample rate."""
    try:
        if job.channels is None:
            mix = MixedCut.from_dict(job.description)
            _check_length(mix.duration)
            samples, sample_rate = mix.load_audio(), mix.sampling_rate
        else:
            recording = Recording.from_dict(job.description)
            start, duration = _span(job, recording.duration)
            _check_length(duration)
            samples, sample_rate = recording.load_audio(job.channels, start, duration), recording.sampling_rate
    except _CannotRender:
        raise
    except Exception as error:  # lhotse's transforms raise errors of any class
        reason = str(error).strip().partition("\n")[0][:200]
        raise _CannotRender(f"lhotse cannot load its audio: {reason or type(error).__name__}") from None
    if not np.isfinite(samples).all():
        raise _CannotRender("lhotse gives samples that are not finite for it")
    return samples, sample_rate


def _span(job: _Job, length: float) -> tuple[float, float]:
    """Return the start and the duration of a row in a recording of this length."""
    start = job.start or 0.0
    end = length if job.end is None else job.end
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
