"""Runs the parts of the acceptance report one after another, each in a child process under a time limit."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from asr.child_process import ChildFailed, ChildProcess
from asr.devices import device_name
from asr.doctor import environment, markdown, op_checks, peers, reference_checks, training_runs
from asr.doctor.finding import Finding
from asr.doctor.sizes import SIZES, Sizes
from asr.doctor.whole_step import whole_step
from asr.files import write_json, write_text
from asr.kernel_choice.hardware import describe_hardware
from asr.ops.kernels import FUSED, OPS, TORCH, obstacle, use_kernels

FORMAT = 1
_UNMEASURED_OP = {"agrees": None, "fused_ms": None, "torch_ms": None}
_OUT_OF_TIME = "the report had run out of time: allow more with --minutes"
_OUT_OF_MEMORY = "it does not fit into this GPU's free memory: try --sizes small"
_SECTIONS_THAT_START_RUNS = ("demo", "ranks")


@dataclass(frozen=True)
class Part:
    """One line of the report."""

    section: str
    name: str
    check: Callable[[torch.device, Sizes], Finding]
    share_of_time: float  # the most of the report's whole time that this part may take
    fused_ops: tuple[str, ...] = ()  # without whose fused kernels it has nothing to show


class Report:
    """The report of one device. Its two files are rewritten after every part, so that a cut-off report still tells."""

    def __init__(self, folder: Path, device: torch.device, sizes: str, seconds: float, started: float) -> None:
        self._folder = folder
        self._device = device
        self._sizes = SIZES[sizes]
        self._seconds = seconds
        self._started = started
        self._child = ChildProcess()
        self._choices = dict.fromkeys(OPS, FUSED)
        packages = (*environment.REQUIRED_PACKAGES, "triton", "k2")
        self.contents: dict[str, Any] = {
            "format": FORMAT,
            "device": device_name(device),
            "hardware": describe_hardware(device),
            "platform": environment.describe_platform(),
            "packages": {package: environment.installed_version(package) for package in packages},
            "sizes": sizes,
            "complete": False,
            "passed": False,
            "fused_kernels_unavailable": None,
            "ops": {},
        }

    def run(self, scratch: Path, skipped_sections: Collection[str]) -> bool:
        """Run every part, and return whether none has failed."""
        self._write()
        try:
            self._check_triton()
            statuses = [self._run_part(part, skipped_sections) for part in self._parts(scratch)]
        finally:
            self._child.close()
        self.contents["complete"] = True
        self.contents["passed"] = "failed" not in statuses
        self._write()
        return "failed" not in statuses

    def _check_triton(self) -> None:
        if self._device.type != "cuda":
            return
        try:
            reason = self._call(obstacle, self._device, share_of_time=0.15)
        except ChildFailed as error:
            reason = f"a process that tried the smallest Triton kernel failed: {error}"
        if reason:
            print(f"The fused kernels cannot run, since {reason}.", flush=True)
            self.contents["fused_kernels_unavailable"] = reason
            self._choices = dict.fromkeys(OPS, TORCH)

    def _parts(self, scratch: Path) -> Iterator[Part]:
        """Yield the parts, with the most telling first, in case the time runs out."""
        check_op = op_checks.stock_alone if self.contents["fused_kernels_unavailable"] else op_checks.against_stock
        for op in OPS:
            yield Part("ops", op, partial(check_op, op), 0.15)
        yield Part("demo", "stop, resume and WER", partial(training_runs.demo, scratch), 0.5)
        for op in peers.CONTENDERS:
            yield Part("peers", op, partial(peers.against_peers, op), 0.1, (op,))
        for utterances in self._sizes.step_batches:
            yield Part("step", f"{utterances} utterances", partial(whole_step, utterances), 0.15)
        yield Part("ranks", "DDP and FSDP with one rank", partial(training_runs.one_rank, scratch), 0.3)
        if self._device.type == "cuda":
            for op in op_checks.WAITING_OPS:
                yield Part("crowding", op, partial(op_checks.beside_busy_stream, op), 0.05, (op,))
            for op in op_checks.TILED_OPS:
                yield Part("tiles", op, partial(op_checks.tile_sizes, op), 0.15, (op,))
            yield Part("waits", "fused training steps", partial(training_runs.waits, scratch), 0.2, OPS)
        for label in reference_checks.KERNELS:
            yield Part("references", label, partial(_reference_check, label), 0.1)

    def _run_part(self, part: Part, skipped_sections: Collection[str]) -> str:
        finding = self._finding(part, skipped_sections)
        entry = {"status": finding.status, "summary": finding.summary, **finding.figures}
        if part.section == "ops":
            entry = _UNMEASURED_OP | entry
            if finding.status == "failed":
                entry["agrees"] = None if finding.summary in (_OUT_OF_TIME, _OUT_OF_MEMORY) else False
                self._choices[part.name] = TORCH  # so that the same fault does not spoil the later parts too
        self.contents.setdefault(part.section, {})[part.name] = entry
        self._write()
        print(f"  {markdown.STATUS_WORDS[finding.status]:8}{part.section}, {part.name}: {finding.summary}", flush=True)
        return finding.status

    def _finding(self, part: Part, skipped_sections: Collection[str]) -> Finding:
        if part.section in skipped_sections:
            return Finding("skipped", "left out by --skip")
        if missing := [op for op in part.fused_ops if self._choices[op] != FUSED]:
            return Finding("skipped", f"it needs the fused kernel of {missing[0]}")
        if part.section in _SECTIONS_THAT_START_RUNS:
            self._child.close()  # a card in exclusive-process mode admits the run only if no other process holds it
        try:
            arguments = part.check, self._device, self._sizes, self._choices
            finding: Finding = self._call(_run_check, *arguments, share_of_time=part.share_of_time)
        except ChildFailed as error:
            return Finding("failed", str(error))
        if part.section == "ops" and finding.summary == _OUT_OF_MEMORY:  # a report that proves no op must not pass
            return Finding("failed", _OUT_OF_MEMORY)
        return finding

    def _call(self, function: Callable[..., Any], *arguments: Any, share_of_time: float) -> Any:
        if self._seconds_left() > 0:
            self._child.start(self._seconds_left())
        if self._seconds_left() <= 0:
            raise ChildFailed(_OUT_OF_TIME)
        return self._child.call(function, *arguments, seconds=min(share_of_time * self._seconds, self._seconds_left()))

    def _seconds_left(self) -> float:
        return self._started + self._seconds - time.monotonic()

    def _write(self) -> None:
        self.contents["seconds"] = round(time.monotonic() - self._started)
        write_json(self._folder / "report.json", _without_infinities(self.contents))
        write_text(self._folder / "report.md", markdown.render(self.contents))


def _run_check(
    check: Callable[[torch.device, Sizes], Finding], device: torch.device, sizes: Sizes, choices: Mapping[str, str]
) -> Finding:
    """Run one part. This function runs in the child."""
    try:
        with use_kernels(**choices):
            return check(device, sizes)
    except torch.OutOfMemoryError:
        return Finding("skipped", _OUT_OF_MEMORY)
    finally:
        torch.cuda.empty_cache()  # the demo's process needs the memory


def _reference_check(label: str, device: torch.device, _: Sizes) -> Finding:
    return Finding.of(True, reference_checks.KERNELS[label](device))


def _without_infinities(value: Any) -> Any:
    """Replace numbers that are not finite by None, since strict JSON has no way to write them."""
    if isinstance(value, dict):
        return {key: _without_infinities(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
