"""One optimizer step with clipping and the full report, beside what stock torch offers."""

from collections.abc import Callable
from functools import partial

import torch
from timing import DEVICE, header, race
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from asr.doctor.peers import clipped_adamw, parameters_with_gradients
from asr.optim import Adam, Lamb, SgdMaxChange

Shapes = list[tuple[int, ...]]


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


def foreach_lamb(params: list[Tensor]) -> Callable[[], object]:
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


def looped_max_change(params: list[Tensor]) -> Callable[[], object]:
    """Return a step of SGD with max-change as a loop over tensors. It does not clip, so it does less than ours."""
    pairs = [(torch.zeros_like(param), param.grad) for param in params if param.grad is not None]

    def step() -> None:
        sizes = [1e-3 * buffer.mul_(0.9).add_(gradient).norm().item() for buffer, gradient in pairs]
        overall = min(1.0, 1.5 / sum(min(size, 0.75) ** 2 for size in sizes) ** 0.5)
        for param, (buffer, _), size in zip(params, pairs, sizes, strict=True):
            param.sub_(buffer, alpha=1e-3 * overall * min(1.0, 0.75 / size))

    return step


@torch.no_grad()
def main() -> None:
    print(header())
    without_report = "clip + fused AdamW"
    for model, shapes in MODELS.items():
        fresh = partial(parameters_with_gradients, shapes, DEVICE)
        ours = {
            "Adam": Adam(fresh(), 1e-3, weight_decay=0.01, max_grad_norm=1.0).step,
            "Lamb": Lamb(fresh(), 1e-3).step,
            "SgdMaxChange": SgdMaxChange(fresh(), 1e-3, momentum=0.9, max_grad_norm=1.0).step,
        }
        peers = {
            "clip + fused AdamW + each tensor's change": clipped_adamw(fresh(), True),
            "clip + foreach LAMB": foreach_lamb(fresh()),
            "max-change as a loop": looped_max_change(fresh()),
        }
        times = race({**ours, **peers, without_report: clipped_adamw(fresh(), False)}, 30)
        print(f"\n{model}: {sum(torch.Size(shape).numel() for shape in shapes):,} parameters")
        for name, peer in zip(ours, peers, strict=True):
            versus = ", ".join(
                f"{times[key] / times[name]:.2f}× {key} ({times[key]:.2f} ms)" for key in (without_report, peer)
            )
            print(f"  {name:13}{times[name]:8.2f} ms: {versus}")


if __name__ == "__main__":
    main()
