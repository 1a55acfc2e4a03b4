"""Taking the audio out of Parquet files, byte for byte, so that it is checked and read like any other."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import wavfile

from asr.audio.faults import AudioFault
from asr.audio.probe import Probe
from asr.corpora.made_files import made_from
from asr.corpora.probe_store import Audio, probe_all, short_hash
from asr.corpora.sources.parquet import open_parquet
from asr.corpora.sources.rows import Embedded, Row, Source, has_audio_suffix
from asr.corpora.sources.stored_rows import StoredRows
from asr.integrity import Stamp
from asr.progress import bar

_ROWS_AT_ONCE = 16
_OVERSHOOT_SECONDS = 0.05


def extract_embedded(source: Source, store: Path) -> Source:
    """Write the audio that the rows embed into `store`, unless it is there, and return rows that point at it.

    A row whose cell holds only a path keeps that.
    """
    if Embedded not in StoredRows.of(source.rows).made_from:
        return source
    rows = StoredRows(_extracted(source.rows, store))
    if any(row.made_from and row.start is not None for row in rows):
        # The checks that follow ask for the same probes, and find them stored.
        probes = probe_all(store, source.path.absolute(), (Audio(str(row.audio)) for row in rows if row.made_from))
        rows = StoredRows(_with_own_times(row, probes.get(Audio(str(row.audio)))) for row in rows)
    return replace(source, rows=rows)


def _extracted(rows: Iterable[Row], store: Path) -> Iterator[Row]:
    """Extract the audio of one file after another. Only rows that embed some keep their `made_from`."""
    for place, group in groupby(rows, lambda row: row.made_from[:2] if isinstance(row.made_from, Embedded) else None):
        alike = list(group)
        if place:
            by_position = {row.made_from.position: row for row in alike if isinstance(row.made_from, Embedded)}
            for position in _extract(*place, by_position, store):
                by_position[position].made_from = None
        yield from alike


def _extract(file: Path, column: str, rows: dict[int, Row], store: Path) -> set[int]:
    """Extract the audio of one file's rows, which are given by their position. Returns the positions without any."""
    inputs = list(Stamp.of(file))
    names = {position: _file_name(column, position, row) for position, row in rows.items()}
    with made_from(file, store) as made:
        lacking = {position for position, name in names.items() if not made.has(name, inputs)}
        cells = bar(f"extracting {file.name}", len(rows), "file", iterable=_cells(file, column), delay=2)
        for position, cell in enumerate(cells if lacking else ()):
            if position not in lacking:
                continue
            try:
                content = _content(cell)
            except (TypeError, ValueError, OverflowError) as error:
                rows[position].fault = f"its column '{column}' holds no audio: {error}"
                continue
            if content:
                made.write(names[position], inputs, [content])
                lacking.remove(position)
        cells.close()
    for position in rows.keys() - lacking:
        rows[position].audio = str(made.folder / names[position])
    return lacking


def _file_name(column: str, position: int, row: Row) -> str:
    """Name the copy of a cell. Of the name that the data set gives, only the suffix is trusted."""
    suffix = Path(row.audio).suffix.lower() if row.audio and has_audio_suffix(row.audio) else ""
    return f"{short_hash(column)[:4]}-{position:07}{suffix}"


def _cells(file: Path, column: str) -> Iterator[Any]:
    with open_parquet(file) as parquet:
        for batch in parquet.iter_batches(_ROWS_AT_ONCE, columns=[column], use_threads=False):
            yield from batch.column(0).to_pylist()


def _content(cell: Any) -> bytes | None:
    """Return the audio file that a cell holds. Samples that were stored as a list of numbers become a WAV file."""
    if not isinstance(cell, dict):
        return None if cell is None else bytes(cell)
    if cell.get("bytes") or not cell.get("array"):
        return _content(cell.get("bytes"))
    samples = np.array(cell["array"])
    if samples.dtype.kind != "f":
        raise ValueError("its samples must be floating-point numbers")
    sample_rate = int(cell["sampling_rate"])
    if not 0 < sample_rate < 2**24:
        raise ValueError(f"its sample rate is {sample_rate}")
    content = io.BytesIO()
    by_frame = samples.T if len(samples) < samples.shape[-1] else samples  # Hugging Face puts the channels first
    wavfile.write(content, sample_rate, by_frame.astype(np.float32))
    return content.getvalue()


def _with_own_times(row: Row, probe: Probe | AudioFault | None) -> Row:
    """Use a row's audio whole if its times lie outside it. They then tell where it was cut from a longer recording."""
    if row.start is None or not isinstance(probe, Probe):
        return row
    units_per_second = probe.sample_rate if row.in_samples else 1
    last_time = max(row.start, row.end or 0.0) / units_per_second
    if last_time > probe.samples / probe.sample_rate + _OVERSHOOT_SECONDS:
        row.stated_seconds = None if row.end is None else (row.end - row.start) / units_per_second
        row.start = row.end = None
        row.in_samples = row.start_is_blank = False
    return row
