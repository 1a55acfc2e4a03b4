"""Runs trials in a child process, and keeps their outcomes in the cache folder."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from asr.child_process import ChildFailed, ChildProcess
from asr.files import check_format, read_memo, unless_read_only, write_json
from asr.kernel_choice.calls import describe_roughly
from asr.kernel_choice.hardware import describe_hardware
from asr.kernel_choice.trial import Trial, try_op_for_run
from asr.ops.kernels import Call, launch_obstacle
from asr.progress import note

FORMAT = 1


class CannotLaunch(RuntimeError):
    """No fused kernel can be tried on this GPU. The message says why."""


@dataclass(frozen=True)
class Outcome:
    """A finished trial, or the reason why it did not finish."""

    trial: Trial | None
    failure: str | None
    path: Path  # of the file in the cache


class TrialRunner:
    """Gives the outcome of an op's trial on one GPU, from the cache if it is there."""

    def __init__(self, device: torch.device, precision: str, cache_dir: Path, seconds: float) -> None:
        self._device = device
        self._precision = precision
        self._folder = cache_dir / "kernels"
        self._seconds = seconds
        self._child = ChildProcess()
        self._has_launched = False

    def outcome(self, op: str, calls: Sequence[tuple[Call, int]]) -> Outcome:
        """Try the calls of one op. Raises `CannotLaunch` if Triton does not work at all."""
        conditions = {
            "hardware": describe_hardware(self._device),
            "precision": self._precision,
            "calls": [describe_roughly(call) for call, _ in calls],
            "seconds": self._seconds,
        }
        key = hashlib.sha256(json.dumps([FORMAT, conditions], sort_keys=True).encode()).hexdigest()[:16]
        path = self._folder / f"{op}-{key}.json"
        stored = read_memo(path)  # a damaged outcome is tried again
        if "trial" in stored:
            check_format(path, stored.get("format"), FORMAT)
            return Outcome(Trial(**stored["trial"]), None, path)

        outcome = self._run(calls, path)
        # A trial that did not finish is not kept, since the card may only have been busy for a while.
        if outcome.trial is not None:
            with unless_read_only():
                write_json(path, {"format": FORMAT, "op": op, **conditions, "trial": asdict(outcome.trial)})
        return outcome

    def close(self) -> None:
        """End the child process, which frees its memory on the GPU."""
        self._child.close()

    def _run(self, calls: Sequence[tuple[Call, int]], path: Path) -> Outcome:
        if not self._has_launched:
            self._first_launch()
        try:
            trial = self._child.call(try_op_for_run, calls, self._device, self._precision, seconds=self._seconds)
        except ChildFailed as error:
            return Outcome(None, str(error), path)
        return Outcome(trial, None, path)

    def _first_launch(self) -> None:
        note(f"trying the fused kernels against stock torch; the outcomes are kept in {self._folder}")
        torch.cuda.empty_cache()  # the child needs the memory
        try:
            obstacle = self._child.call(launch_obstacle, self._device, seconds=max(self._seconds, 60))
        except ChildFailed as error:
            raise CannotLaunch(f"a process that tried the smallest Triton kernel failed: {error}") from None
        if obstacle:
            raise CannotLaunch(obstacle)
        self._has_launched = True
