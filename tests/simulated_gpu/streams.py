"""Streams, events, the clock and the host's waits.

All work is done at once, but an asynchronous copy counts as unfinished until someone has waited for it. Until then
its source must not change, no other stream may use its result, and a result on the host is poison.
"""

import threading
import warnings
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from simulated_gpu import memory, records, settings

MICROSECONDS_A_LAUNCH = 5  # of a torch op or of a Triton kernel, whatever its size
_MICROSECONDS_A_SLOW_LAUNCH = 10 * 10**6
_QUEUE_LENGTH = 256  # a real queue is finite too, so the oldest copy finishes when there are more


class Clock:
    microseconds = 0


class _ThisThread(threading.local):
    stream = None


_this_thread = _ThisThread()
_sync_debug_mode = 0
_unfinished = deque()


def tick(launches=1, slow=False):
    """Advance the clock by the time of some launches."""
    if slow or ("slow_stock" in settings.current().faults and records.inside_stock_body()):
        Clock.microseconds += _MICROSECONDS_A_SLOW_LAUNCH
    else:
        Clock.microseconds += launches * MICROSECONDS_A_LAUNCH


class Stream:
    device = memory.DEVICE
    cuda_stream = 0

    def __init__(self, device=None, priority=0):
        self._waited_for = {}  # for each other stream, the time up to which its work comes before this one's

    def progress(self):
        """Give, for each stream, the time up to which its work is finished when this stream's present work is."""
        return self._waited_for | {self: Clock.microseconds}

    def wait_event(self, event):
        for other, time in event.progress.items():
            self._waited_for[other] = max(time, self._waited_for.get(other, 0))

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        host_waits("Stream.synchronize", self.progress())

    def query(self):
        return self.record_event().query()

    def is_capturing(self):
        return False


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._enable_timing = enable_timing
        self._time = None
        self.progress = {}

    def record(self, stream=None):
        self._time = Clock.microseconds
        self.progress = (stream or current_stream()).progress()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        # torch's sync debug mode does not see this wait.
        records.count("waits", records.site("Event.synchronize"))
        _finish_copies(self.progress)

    def query(self):
        _finish_copies(self.progress)
        return True

    def elapsed_time(self, end_event):
        if not (self._enable_timing and end_event._enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) / 1000


_default_stream = Stream()


def default_stream(device=None):
    return _default_stream


def current_stream(device=None):
    return _this_thread.stream or _default_stream


@contextmanager
def using_stream(stream):
    before = _this_thread.stream
    _this_thread.stream = stream or before
    try:
        yield
    finally:
        _this_thread.stream = before


def set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = ["default", "warn", "error"].index(mode) if isinstance(mode, str) else mode


def get_sync_debug_mode():
    return _sync_debug_mode


def host_waits(what, progress=None):
    """Record that the host waits: for the current stream, unless `progress` says for what else."""
    site = records.site(what)
    records.count("waits", site)
    message = f"called a synchronizing CUDA operation: {what} at {site.file}:{site.line}"
    if _sync_debug_mode == 2:
        raise RuntimeError(message)
    if _sync_debug_mode == 1:
        warnings.warn(message, stacklevel=2)
    _finish_copies(progress or current_stream().progress())


def synchronize(device=None):
    host_waits("synchronize", {copy.stream: Clock.microseconds for copy in list(_unfinished)})


@dataclass(eq=False)
class _Copy:
    stream: Stream
    time: int
    site: records.Site
    to_device: bool
    host_tensor: torch.Tensor | None  # None once the copy has finished
    values: torch.Tensor | None

    def comes_before(self, progress):
        return self.time <= progress.get(self.stream, -1)

    def finish(self):
        host_tensor = self.host_tensor
        values = self.values
        self.host_tensor = self.values = None
        if not self.to_device:
            host_tensor.data.copy_(values)
        elif _as_bytes(host_tensor) != _as_bytes(values):
            raise RuntimeError(f"the source of the copy at {self.site.file}:{self.site.line} changed in flight")


def _as_bytes(tensor):
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def _finish_copies(progress):
    for copy in list(_unfinished):
        if copy.comes_before(progress):
            _unfinished.remove(copy)
            copy.finish()


def start_copy(source, destination):
    """Take note of an asynchronous copy between pinned memory and the device, whose values have been moved already."""
    host_tensor = destination if source.is_cuda else source
    site = records.site("copy")
    copy = _Copy(current_stream(), Clock.microseconds, site, destination.is_cuda, host_tensor, host_tensor.clone())
    if destination.is_cuda:
        memory.allocation_of(destination).filled_by = copy
    else:
        memory.poison(destination)
    _unfinished.append(copy)
    if len(_unfinished) > _QUEUE_LENGTH:
        _unfinished.popleft().finish()


def check_arrived(tensor):
    """Raise if a copy on another stream fills this tensor, and the current stream has not waited for it."""
    copy = memory.allocation_of(tensor).filled_by
    if copy is None or copy.host_tensor is None or copy.comes_before(current_stream().progress()):
        return
    raise RuntimeError(f"no wait for the stream of the copy at {copy.site.file}:{copy.site.line} before its use")
