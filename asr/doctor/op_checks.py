"""The parts of the report that try the ops: against stock torch, with other tile sizes, and on a crowded GPU."""

import importlib
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from asr.doctor.finding import Finding
from asr.doctor.sizes import Sizes, op_call
from asr.kernel_choice.calls import describe
from asr.kernel_choice.measuring import race, relative_error
from asr.kernel_choice.trial import DTYPES, error_of, run_with, try_op
from asr.kernel_choice.workloads import make_workload
from asr.ops.kernels import FUSED, TORCH, body_name, use_kernels

TILED_OPS = ("joint_rnnt", "lstm")
WAITING_OPS = ("lstm", "lfmmi_denominator")  # their programs wait for each other
_CROWDING_PRODUCTS = 50


def precision_on(device: torch.device) -> str:
    """Return the precision in which a large model trains on this device."""
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"


def against_stock(op: str, device: torch.device, sizes: Sizes) -> Finding:
    """Compare an op's fused body with stock torch, and time both."""
    call = op_call(op, sizes)
    precision = precision_on(device)
    trial = try_op([(call, 1)], device, precision, sizes.rounds)
    figures = asdict(trial) | {"agrees": trial.agrees, "precision": precision, "sizes": describe(call)}
    with use_kernels(FUSED):
        if body_name(op, device) == "stock":
            return Finding.of(trial.agrees, "both choices run torch's own kernel on a CPU", **figures)
    return Finding.of(trial.agrees, f"relative error {trial.error:.1e}, of {trial.tolerance:.0e} allowed", **figures)


def stock_alone(op: str, device: torch.device, sizes: Sizes) -> Finding:
    """Time an op in stock torch, on a GPU where the fused kernels cannot run."""
    call = op_call(op, sizes)
    precision = precision_on(device)
    workload = make_workload(call, device, DTYPES[precision])
    times = race({TORCH: partial(run_with, TORCH, workload.run)}, device, sizes.rounds)
    summary = "the fused kernel cannot run here"
    return Finding.of(True, summary, torch_ms=times[TORCH], precision=precision, sizes=describe(call))


def tile_sizes(op: str, device: torch.device, sizes: Sizes) -> Finding:
    """Check and time an op's kernels with each tile size that fits this GPU."""
    body = importlib.import_module(f"asr.ops.{op}.gpu")
    workload = make_workload(op_call(op, sizes), device, torch.bfloat16)

    def with_tiles(name: str, work: Callable[[], Any]) -> Any:
        with body.using_tiles(name), use_kernels(FUSED):
            return work()

    names = body.usable_tiles(device)
    errors = {name: with_tiles(name, partial(error_of, workload, 1)) for name in names}
    times = race({name: partial(with_tiles, name, workload.run) for name in names}, device, sizes.rounds)
    default = body.default_tiles(device)
    wrong = [name for name in names if not errors[name] <= workload.tolerance]
    entries = []
    for name in names:
        remark = " (the default)" if name == default else ""
        entries.append(f"{name}{remark} {times[name]:.3g} ms{', WRONG' if name in wrong else ''}")
    return Finding.of(not wrong, "; ".join(entries), default=default, ms=times, errors=errors)


def beside_busy_stream(op: str, device: torch.device, sizes: Sizes) -> Finding:
    """Run an op while matrix products crowd the GPU from another stream, as NCCL's kernels would."""
    workload = make_workload(op_call(op, sizes), device, torch.bfloat16)
    matrix = torch.randn(4 * sizes.width, 4 * sizes.width, device=device, dtype=torch.bfloat16)
    with use_kernels(FUSED):
        alone = workload.results()
        torch.cuda.synchronize(device)
        with torch.cuda.stream(torch.cuda.Stream(device)):
            for _ in range(_CROWDING_PRODUCTS):
                torch.mm(matrix, matrix)
        crowded = workload.results()
    torch.cuda.synchronize(device)
    error = relative_error(crowded, alone)
    return Finding.of(error <= 1e-5, f"the results differ by {error:.1e} from those on an idle GPU", error=error)
