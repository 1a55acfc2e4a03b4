"""Records a few training steps with torch's profiler, for `log.profile`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from asr.board import dashboard
from asr.board.events import EventFile
from asr.progress import note
from asr.training.settings import LogSettings

_WARMUP_STEPS = 10  # the first steps of a process compile kernels and allocate memory
_TABLE_ROWS = 30


class StepProfiler:
    """Writes a trace beside the event files, and a table of the slowest operators into them. Only rank 0 records.

    Args:
        events: The file to write to.
        settings: The `log` section.
        remaining: The steps that training has yet to take.
        device: The device of the model.
    """

    def __init__(self, events: EventFile, settings: LogSettings, remaining: range, device: torch.device) -> None:
        self._events = events
        self._on_gpu = device.type == "cuda"
        self._profile: profile | None = None
        self._steps = range(0)
        self._steps_recorded = range(0)
        if settings.profile and events.folder is not None:
            self._steps = remaining[: _WARMUP_STEPS + settings.profile_steps][-settings.profile_steps :]

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        """Record the block if `step` is one of the profiled steps."""
        if step not in self._steps:
            yield
            return
        if self._profile is None:
            activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if self._on_gpu else [ProfilerActivity.CPU]
            self._profile = profile(activities=activities, record_shapes=True)
            self._profile.start()
        with record_function(f"step {step}"):
            yield
        self._steps_recorded = range(self._steps.start, step + 1)
        if step == self._steps[-1]:
            self.close()

    def close(self) -> None:
        """Stop recording, and write the steps that have been recorded, if any."""
        recording, self._profile = self._profile, None
        if recording is None:
            return
        recording.stop()
        if not self._steps_recorded:
            return
        assert self._events.folder is not None
        first, last = self._steps_recorded[0], self._steps_recorded[-1]
        trace = self._events.folder / f"steps-{first}-{last}.pt.trace.json"
        recording.export_chrome_trace(str(trace))
        order = "self_device_time_total" if self._on_gpu else "self_cpu_time_total"
        table = recording.key_averages().table(sort_by=order, row_limit=_TABLE_ROWS)
        self._events.add_summary(last, dashboard.preformatted("profile", f"Steps {first} to {last}\n{table}"))
        self._events.flush()
        note(f"profiled steps {first} to {last}: see TensorBoard's Text tab, or open {trace} in Perfetto")
