"""Writes TensorBoard event files.

torch's SummaryWriter makes an event of each scalar and checksums it in Python, which at a few hundred
scalars a step costs more than a small model's step. Here a step is one event, filled in from a template.
"""

import os
import struct
import time
from collections.abc import Sequence
from pathlib import Path

import google_crc32c
import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from asr.errors import explaining_full_disk

_MARK = b"\xff\xfe\xfd\x7e"  # a finite float32 whose bytes cannot occur in a UTF-8 tag


def _checksum(data: bytes) -> bytes:
    """Return the masked CRC-32C that the TFRecord format puts after a length and after a record."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


class ScalarTemplate:
    """A serialised event with a scalar for each of some tags, whose values can be overwritten in place."""

    def __init__(self, tags: Sequence[str]) -> None:
        mark = struct.unpack("<f", _MARK)[0]
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=mark) for tag in tags])
        data = Event(summary=summary).SerializeToString()
        value_ends = np.cumsum([len(piece) + len(_MARK) for piece in data.split(_MARK)[:-1]])
        self._bytes = np.frombuffer(data, np.uint8).copy()
        self._value_offsets = (value_ends[:, None] + np.arange(-len(_MARK), 0)).ravel()

    def fill(self, values: NDArray) -> bytes:
        """Return the serialised event with these values, one for each tag."""
        self._bytes[self._value_offsets] = np.ascontiguousarray(values, "<f4").view(np.uint8)
        return self._bytes.tobytes()


class EventFile:
    """A new event file in `folder`. Without a folder, as on all ranks but rank 0, nothing is kept.

    It tells TensorBoard to discard what earlier files hold from `first_step` on, since a resumed run logs those steps
    again.
    """

    def __init__(self, folder: Path | None, first_step: int) -> None:
        self.folder = folder
        path = Path(os.devnull)
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            # Readers take the files in the order of their names.
            number = len(list(folder.glob("events.out.tfevents.*")))
            path = folder / f"events.out.tfevents.{number:06}.{time.time_ns()}"
        self._file = path.open("wb")
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        start = SessionLog(status=SessionLog.START)
        self._write(Event(wall_time=time.time(), step=first_step, session_log=start).SerializeToString())

    def add_scalars(self, step: int, wall_time: float, template: ScalarTemplate, values: NDArray) -> None:
        # Serialised protocol buffers merge when they are joined.
        self._write(Event(wall_time=wall_time, step=step).SerializeToString() + template.fill(values))

    def add_summary(self, step: int, summary: Summary, wall_time: float | None = None) -> None:
        self._write(Event(wall_time=wall_time or time.time(), step=step, summary=summary).SerializeToString())

    def flush(self) -> None:
        with explaining_full_disk(self._file.name):
            self._file.flush()

    def sync(self) -> None:
        """Wait until all events are on the disk."""
        self.flush()
        if self.folder is not None:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with explaining_full_disk(self._file.name):
            self._file.close()

    def _write(self, event: bytes) -> None:
        length = struct.pack("<Q", len(event))
        with explaining_full_disk(self._file.name):
            self._file.write(length + _checksum(length) + event + _checksum(event))
