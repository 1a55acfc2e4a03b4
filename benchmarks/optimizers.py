"""One optimizer step with clipping and the full report, beside what stock torch offers."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from timing import DEVICE, ON_GPU, header, race
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from asr.doctor.peers import clipped_adamw, parameters_with_gradients
from asr.optim import Adam, Lamb, Muon, ScaledAdam, SgdMaxChange

Shapes = list[tuple[int, ...]]
Work = Callable[[], object]


def _lstm(inputs: int, width: int, layers: int) -> Shapes:
    gates = 4 * width
    return [
        shape
        for size in [inputs] + [width] * (layers - 1)
        for shape in ((gates, size), (gates, width), (gates,), (gates,))
    ]


def _affine(inputs: int, outputs: int) -> Shapes:
    return [(outputs, inputs), (outputs,)]


MODELS: dict[str, Shapes] = {
    "MLPerf's RNN-T": [
        *_lstm(240, 1024, 2), *_lstm(2048, 1024, 3), (1023, 512), *_lstm(512, 512, 2),
        *_affine(1024, 512), *_affine(512, 512), *_affine(512, 1024),
    ],
    "Kaldi's TDNN-F": [
        *_affine(120, 1024), *[(128, 3072), *_affine(128, 1024)] * 12, (256, 1024),
        *[*_affine(256, 1024), (256, 1024), *_affine(256, 4000)] * 2,
    ],
}  # fmt: skip


def foreach_lamb(params: list[Tensor]) -> Work:
    """Return a step of torch's clipping and of LAMB, written with torch's foreach functions."""
    means = [torch.zeros_like(param) for param in params]
    squares = [torch.zeros_like(param) for param in params]
    gradients = [param.grad for param in params if param.grad is not None]

    def step() -> None:
        clip_grad_norm_(params, 1.0)
        torch._foreach_lerp_(means, gradients, 0.1)
        torch._foreach_mul_(squares, 0.999)
        torch._foreach_addcmul_(squares, gradients, gradients, 0.001)
        spreads = torch._foreach_sqrt(squares)
        torch._foreach_add_(spreads, 1e-6)
        moves = torch._foreach_div(means, spreads)
        torch._foreach_add_(moves, params, alpha=0.01)
        torch._foreach_mul_(moves, torch._foreach_div(torch._foreach_norm(params), torch._foreach_norm(moves)))
        torch._foreach_sub_(params, moves, alpha=1e-3)

    return step


def looped_max_change(params: list[Tensor]) -> Work:
    """Return a step of SGD with max-change as a loop over tensors. It does not clip, so it does less than ours."""
    pairs = [(torch.zeros_like(param), param.grad) for param in params if param.grad is not None]

    def step() -> None:
        sizes = [1e-3 * buffer.mul_(0.9).add_(gradient).norm().item() for buffer, gradient in pairs]
        overall = min(1.0, 1.5 / sum(min(size, 0.75) ** 2 for size in sizes) ** 0.5)
        for param, (buffer, _), size in zip(params, pairs, sizes, strict=True):
            param.sub_(buffer, alpha=1e-3 * overall * min(1.0, 0.75 / size))

    return step


def torchs_muon(params: list[Tensor]) -> Work:
    """Return a step of torch's clipping, its Muon and its fused AdamW, which also measures each tensor's change."""
    muon = torch.optim.Muon([param for param in params if param.dim() == 2])
    adamw = torch.optim.AdamW([param for param in params if param.dim() != 2], fused=True)

    def step() -> None:
        before = [param.clone() for param in params]
        clip_grad_norm_(params, 1.0)
        muon.step()
        adamw.step()
        torch._foreach_sub_(before, params)
        torch.stack(torch._foreach_norm(before))

    return step


def looped_scaled_adam(params: list[Tensor]) -> Work:
    """Return a step of ScaledAdam as a loop over tensors, with its clipping and each tensor's change.

    It leaves out the bias corrections and the bounds on the scale, so it does a little less than ours.
    """
    states = [
        (param, param.grad, torch.zeros_like(param), torch.zeros_like(param), param.new_zeros(4), param.new_zeros(()))
        for param in params
        if param.grad is not None
    ]
    rms = [param.square().mean().sqrt() for param in params]
    norms: list[float] = []

    def step() -> None:
        phase = len(norms) % 4
        norms.append(float(torch.stack([r * state[1].norm() for r, state in zip(rms, states, strict=True)]).norm()))
        clip = 2 * statistics.median(norms[-100:]) / norms[-1]
        changes = []
        for r, (param, gradient, mean, square, scale_gradients, scale_square) in zip(rms, states, strict=True):
            if clip < 1:
                gradient.mul_(clip)
            scale_gradients[phase] = param.flatten() @ gradient.flatten()
            square.mul_(0.98).addcmul_(gradient, gradient, value=0.02)
            mean.mul_(0.9).addcdiv_(gradient, square.sqrt().add_(1e-8).div_(r), value=0.1 * 1e-3)
            if phase == 3:
                r.copy_(param.norm() / param.numel() ** 0.5)
                scale_square.lerp_(scale_gradients.square().mean(), 1 - 0.98**4)
                mean.addcmul_(param, scale_gradients.sum() / (scale_square.sqrt() + 1e-8), value=0.1 * 1e-4)
            param.sub_(mean)
            changes.append(mean.norm())
        torch.stack(changes)

    return step


# For each rule: our optimizer, and the name and the step of a peer that does the same job.
RULES: dict[str, tuple[Callable[[list[Tensor]], torch.optim.Optimizer], str, Callable[[list[Tensor]], Work]]] = {
    "Adam": (
        partial(Adam, lr=1e-3, weight_decay=0.01, max_grad_norm=1.0),
        "clip + fused AdamW + each tensor's change",
        partial(clipped_adamw, with_changes=True),
    ),
    "Lamb": (partial(Lamb, lr=1e-3), "clip + foreach LAMB", foreach_lamb),
    "SgdMaxChange": (
        partial(SgdMaxChange, lr=1e-3, momentum=0.9, max_grad_norm=1.0),
        "max-change as a loop",
        looped_max_change,
    ),
    "ScaledAdam": (partial(ScaledAdam, lr=1e-3), "ScaledAdam as a loop", looped_scaled_adam),
    "Muon": (partial(Muon, max_grad_norm=1.0), "clip + torch's Muon + each tensor's change", torchs_muon),
}


def race_in_processor_time(contenders: dict[str, Work], rounds: int) -> dict[str, float]:
    """Return each contender's median processor time in ms, which other work on the machine hardly changes."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, work in contenders.items():
            started = time.process_time()
            work()
            times[name].append(1e3 * (time.process_time() - started))
    return {name: statistics.median(own[1:]) for name, own in times.items()}


@torch.no_grad()
def main() -> None:
    on_one_thread = not ON_GPU and torch.get_num_threads() == 1
    measure = race_in_processor_time if on_one_thread else race
    print(f"{header()}, {'processor time on one thread' if on_one_thread else 'wall time'}")
    without_report = "clip + fused AdamW"
    for model, shapes in MODELS.items():
        fresh = partial(parameters_with_gradients, shapes, DEVICE)
        size = sum(torch.Size(shape).numel() for shape in shapes)
        print(f"\n{model}: {size:,} parameters")
        baseline = clipped_adamw(fresh(), False)
        for name, (ours, peer_name, peer) in RULES.items():
            takes_seconds = name == "Muon" and not ON_GPU
            if takes_seconds and size > 20e6:
                print(f"  {name:13}is left out, since its matrices need a trillion operations a step")
                continue
            contenders: dict[str, Work] = {name: ours(fresh()).step, peer_name: peer(fresh()), without_report: baseline}
            times = measure(contenders, 2 if takes_seconds else 16)
            versus = ", ".join(
                f"{times[key] / times[name]:.2f}× {key} ({times[key]:.2f} ms)" for key in (without_report, peer_name)
            )
            print(f"  {name:13}{times[name]:8.2f} ms: {versus}", flush=True)


if __name__ == "__main__":
    main()
