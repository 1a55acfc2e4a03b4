"""Tries one op's fused body against stock torch: whether they agree, and how long each takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from asr.devices import full_precision
from asr.kernel_choice.measuring import Work, peak_gpu_mib, race, relative_error
from asr.kernel_choice.workloads import Workload, make_workload
from asr.ops.kernels import FUSED, TORCH, Call, use_kernels

DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}  # by the names that train.precision has for them
_COMPARISONS = 3  # a race between a kernel's programs need not show the first time
_OPS_OF_VALIDATION = ("joint_rnnt", "joint_tdt", "ctc", "lstm")  # they have other kernels for float32 than for bf16
_FLOAT32_BATCH = 8  # few enough utterances that float32 fits wherever bf16 does


@dataclass(frozen=True)
class Trial:
    """What a trial found. `torch_ms` is None where stock torch ran out of memory, and the MiB are None on a CPU."""

    error: float
    tolerance: float
    fused_ms: float
    torch_ms: float | None
    fused_mib: float | None
    torch_mib: float | None

    @property
    def agrees(self) -> bool:
        """Whether rounding can explain the difference between the two bodies."""
        return self.error <= self.tolerance


def try_op(calls: Sequence[tuple[Call, int]], device: torch.device, precision: str, rounds: int = 5) -> Trial:
    """Try each call of one op. Its time counts as often as the number beside it says, and the worst error counts."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        trials = [_try_call(call, device, DTYPES[precision], rounds) for call, _ in calls]
        torch.cuda.empty_cache()
    counted = [(trial, count) for trial, (_, count) in zip(trials, calls, strict=True)]
    torch_times = [trial.torch_ms * count for trial, count in counted if trial.torch_ms is not None]
    return Trial(
        error=max(trial.error for trial in trials),
        tolerance=trials[0].tolerance,
        fused_ms=sum(trial.fused_ms * count for trial, count in counted),
        torch_ms=sum(torch_times) if len(torch_times) == len(trials) else None,
        fused_mib=max((trial.fused_mib for trial in trials if trial.fused_mib is not None), default=None),
        torch_mib=max((trial.torch_mib for trial in trials if trial.torch_mib is not None), default=None),
    )


def try_op_for_run(calls: Sequence[tuple[Call, int]], device: torch.device, precision: str) -> Trial:
    """Try an op as training uses it. It must agree in float32 too, since validation and decoding always use that."""
    trial = try_op(calls, device, precision)
    if precision == "float32" or calls[0][0].op not in _OPS_OF_VALIDATION or not trial.agrees:
        return trial
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for call, _ in calls:
            workload = make_workload(_as_in_validation(call), device, torch.float32)
            error = error_of(workload)
            if not error <= workload.tolerance:
                return replace(trial, error=error, tolerance=workload.tolerance)
    return trial


def _as_in_validation(call: Call) -> Call:
    sizes = call.sizes | {"batch": min(call.sizes["batch"], _FLOAT32_BATCH)}
    if "dropout" in sizes:
        sizes["dropout"] = 0.0
    return Call(call.op, sizes)


def run_with(choice: str, work: Work) -> object:
    """Do `work` with every op computed by the "fused" kernels or by stock "torch"."""
    with use_kernels(choice):
        return work()


def error_of(workload: Workload, comparisons: int = _COMPARISONS) -> float:
    """Return the fused body's worst error against stock torch over several runs."""
    with full_precision():
        with use_kernels(TORCH):
            expected = workload.results()
        with use_kernels(FUSED):
            return max(relative_error(workload.results(), expected) for _ in range(comparisons))


def _try_call(call: Call, device: torch.device, dtype: torch.dtype, rounds: int) -> Trial:
    workload = make_workload(call, device, dtype)
    comparisons = min(rounds, _COMPARISONS)
    contenders = {choice: partial(run_with, choice, workload.run) for choice in (FUSED, TORCH)}
    fused_mib = peak_gpu_mib(contenders[FUSED], device)
    try:
        torch_mib = peak_gpu_mib(contenders[TORCH], device)
        error = error_of(workload, comparisons)
    except torch.OutOfMemoryError:
        if call.sizes.get("batch", 1) == 1:
            raise
    else:
        times = race(contenders, device, rounds)
        return Trial(error, workload.tolerance, times[FUSED], times[TORCH], fused_mib, torch_mib)

    # Only the fused body fits, so the two are compared on half of the batch.
    fused_ms = race({FUSED: contenders[FUSED]}, device, rounds)[FUSED]
    smaller = _try_call(Call(call.op, call.sizes | {"batch": call.sizes["batch"] // 2}), device, dtype, rounds)
    return Trial(smaller.error, smaller.tolerance, fused_ms, None, fused_mib, None)
