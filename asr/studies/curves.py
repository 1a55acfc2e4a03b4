"""Reads a run's curves from its TensorBoard files.

TensorBoard's own reader is not used, because it makes an object of every scalar, and a run logs hundreds at each step.
"""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from asr.runs import RunFolder

SAMPLES = "train/samples"
SECONDS = "seconds"  # of training; this curve comes from the events' clock times
_HEADER_BYTES = 12
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class Curve:
    """The values of one TensorBoard tag, and the steps at which they were logged."""

    steps: NDArray
    values: NDArray

    def at(self, steps: NDArray) -> NDArray:
        """Return the curve's values at these steps, interpolated between the logged ones."""
        return np.interp(steps, self.steps, self.values)


def read_curves(run: Path, prefixes: Sequence[str] = ()) -> dict[str, Curve]:
    """Read the curves SAMPLES and SECONDS, and those whose tag starts with one of `prefixes`.

    The result is empty if the run has taken no step.
    """
    wanted = (SAMPLES, *prefixes)
    steps: dict[str, array[int]] = defaultdict(lambda: array("q"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    # Most events hold the same tags in the same order, so the wanted ones are looked for once in each layout.
    places: dict[tuple[int, str, str], list[tuple[int, str]]] = {}
    for path in RunFolder(run).event_files():
        clock = None  # so that the time between a stop and a restart does not count
        for event in _events(path):
            clock = event.wall_time if clock is None else clock
            if event.session_log.status == SessionLog.START:  # a restart replaces the steps after its checkpoint
                for tag, known in steps.items():
                    kept = int(np.searchsorted(known, event.step))
                    del known[kept:], values[tag][kept:]
            row = event.summary.value
            if not row:
                continue
            layout = len(row), row[0].tag, row[-1].tag
            if layout not in places:
                places[layout] = [
                    (index, entry.tag)
                    for index, entry in enumerate(row)
                    if entry.tag.startswith(wanted) and entry.HasField("simple_value")
                ]
            for index, tag in places[layout]:
                steps[tag].append(event.step)
                values[tag].append(row[index].simple_value)
                if tag == SAMPLES:
                    steps[SECONDS].append(event.step)
                    values[SECONDS].append(max(event.wall_time - clock, 0))
                    clock = event.wall_time
    curves = {tag: Curve(np.array(steps[tag]), np.array(values[tag])) for tag in steps if steps[tag]}
    if SAMPLES not in curves:
        return {}
    return curves | {SECONDS: Curve(curves[SECONDS].steps, curves[SECONDS].values.cumsum())}


def _events(path: Path) -> Iterator[Event]:
    """Yield a file's events up to the first broken one, since a killed run leaves half an event."""
    remaining = path.stat().st_size
    with path.open("rb") as file:
        while remaining >= _HEADER_BYTES:
            (length,) = struct.unpack("<Q4x", file.read(_HEADER_BYTES))
            remaining -= _HEADER_BYTES + length + _CHECKSUM_BYTES
            if not length or remaining < 0:
                return
            try:
                yield Event.FromString(file.read(length + _CHECKSUM_BYTES)[:length])
            except DecodeError:
                return
