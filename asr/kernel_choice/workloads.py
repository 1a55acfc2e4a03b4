"""Random inputs for each op, at the sizes of a recorded call. Trials, `asr doctor` and the benchmarks share them.

Batches are ragged, and where an op promises not to read its padding, the padding is NaN.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from asr import ops
from asr.ops import lfmmi
from asr.ops.kernels import Call
from asr.ops.lstm import LayerWeights, lstm
from asr.ops.norm_block import NormSettings, norm_block
from asr.ops.resample import resample
from asr.optim import Adam, Lamb, Pipeline, SgdMaxChange

_TOLERANCE = {torch.float32: 5e-3, torch.bfloat16: 4e-2}  # rounding stays well below these, and a fault far above
_SHORTEST = 0.68  # the shortest utterance of a batch, as a share of the longest

OPTIMIZER_RULES: dict[str, Callable[..., Pipeline]] = {
    "Adam": Adam,
    "Lamb": Lamb,
    "SgdMaxChange": partial(SgdMaxChange, momentum=0.9),
}


@dataclass(frozen=True)
class Workload:
    """One op on fixed inputs. The body that runs is the one that `use_kernels` has chosen when a function is called."""

    results: Callable[[], Sequence[Tensor]]  # outputs and gradients, which are the same at every call
    run: Callable[[], object]  # what a training step does with the op, to be timed
    tolerance: float  # the relative error that rounding can explain


def make_workload(call: Call, device: torch.device, dtype: torch.dtype) -> Workload:
    """Make the inputs of a call. `dtype` is that of the model's products: float32 or bfloat16."""
    torch.manual_seed(0)
    return _MAKERS[call.op](device, dtype, **call.sizes)


def ragged_lengths(batch: int, longest: int) -> Tensor:
    """Return lengths that fall from `longest` as those of a micro-batch do. They are on the CPU."""
    return torch.linspace(longest, _SHORTEST * longest, batch).ceil().long()


def _padded(lengths: Tensor, width: int, device: torch.device, padding: float = torch.nan) -> Tensor:
    values = torch.randn(len(lengths), int(lengths.max()), width, device=device)
    is_padding = torch.arange(values.shape[1]) >= lengths[:, None]
    return values.masked_fill_(is_padding[..., None].to(device), padding)


def _with_gradients(forward: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Return a function that gives `forward(*inputs)` and the gradients of a fixed random mix of its elements."""
    leaves = [x.requires_grad_() for x in inputs]
    mix: list[Tensor] = []

    def run() -> list[Tensor]:
        output = forward(*leaves)
        if not mix:
            mix.append(torch.rand(output.shape, device=output.device) + 0.5)
        return [output, *torch.autograd.grad(output, leaves, mix[0].to(output.dtype))]

    return run


def _joint(
    loss: Callable[..., Tensor], device: torch.device, dtype: torch.dtype, *, batch: int, frames: int, labels: int,
    width: int, classes: int, dropout: float, extra_rows: int = 0,
) -> Workload:  # fmt: skip
    frame_counts = ragged_lengths(batch, frames)
    label_counts = ragged_lengths(batch, labels)
    targets = torch.randint(1, classes, (batch, int(label_counts.max())), device=device)
    enc = _padded(frame_counts, width, device).to(dtype)
    pred = _padded(label_counts + 1, width, device).to(dtype)
    weight = torch.randn(classes + extra_rows, width, device=device) / width**0.5
    bias = torch.randn(classes + extra_rows, device=device)
    forward = partial(loss, targets=targets, frames=frame_counts, labels=label_counts, dropout=dropout, seed=7)
    run = _with_gradients(forward, [enc, pred, weight, bias])
    return Workload(run, run, _TOLERANCE[dtype])


def _joint_rnnt(device: torch.device, dtype: torch.dtype, *, monotonic: bool, **sizes: Any) -> Workload:
    if monotonic:
        sizes["labels"] = min(sizes["labels"], sizes["frames"])
    return _joint(partial(ops.joint_rnnt_loss, monotonic=monotonic), device, dtype, **sizes)


def _joint_tdt(
    device: torch.device, dtype: torch.dtype, *, durations: Sequence[int], sigma: float, **sizes: Any
) -> Workload:
    if shortest := min(durations):  # each label then takes frames, and the paths need room
        sizes["labels"] = min(sizes["labels"], sizes["frames"] // (2 * shortest))
    loss = partial(ops.joint_tdt_loss, durations=durations, sigma=sigma)
    return _joint(loss, device, dtype, extra_rows=len(durations), **sizes)


def _ctc(device: torch.device, dtype: torch.dtype, *, batch: int, frames: int, labels: int, classes: int) -> Workload:
    frame_counts = ragged_lengths(batch, frames)
    label_counts = ragged_lengths(batch, min(labels, frames // 2))  # so that every transcript fits
    targets = torch.randint(1, classes, (batch, int(label_counts.max())), device=device)
    logits = _padded(frame_counts, classes, device, padding=0).to(dtype)
    run = _with_gradients(lambda x: ops.ctc_loss(x, targets, frame_counts, label_counts)[0], [logits])
    return Workload(run, run, _TOLERANCE[dtype])


def _lstm(
    device: torch.device, dtype: torch.dtype, *, batch: int, frames: int, inputs: int, width: int, layers: int,
    dropout: float,
) -> Workload:  # fmt: skip
    lengths = ragged_lengths(batch, frames)
    weights = [weight.detach().to(device) for weight in torch.nn.LSTM(inputs, width, layers).parameters()]

    def forward(dropout: float, x: Tensor, *flat: Tensor) -> Tensor:
        by_layer = [LayerWeights(*flat[first : first + 4]) for first in range(0, len(flat), 4)]
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return lstm(x, lengths, by_layer, dropout)

    def with_dropout_undone(*tensors: Tensor) -> Tensor:
        """Run one layer with dropout, and fill in the dropped units. The result is the same for every mask."""
        torch.manual_seed(0)  # another mask would round differently
        dropped_out = forward(dropout, *tensors)
        return dropped_out * (1 - dropout) + forward(0.0, *tensors) * (dropped_out == 0)

    leaves = [_padded(lengths, inputs, device), *weights]
    # The two bodies draw different masks, yet dropout must be compared too: it is compiled into kernels of its own.
    comparable = [_with_gradients(partial(forward, 0.0), leaves)]
    if dropout:
        comparable.append(_with_gradients(with_dropout_undone, leaves[:5]))

    def results() -> list[Tensor]:
        return [tensor for compute in comparable for tensor in compute()]

    return Workload(results, _with_gradients(partial(forward, dropout), leaves), _TOLERANCE[dtype])


def _norm_block(
    device: torch.device, dtype: torch.dtype, *, batch: int, frames: int, width: int, relu: bool, bypass: bool
) -> Workload:
    lengths = ragged_lengths(batch, frames)
    mask = (torch.arange(frames) < lengths[:, None])[..., None].float().to(device)
    gain = torch.rand(batch, 1, width, device=device) + 0.5 if relu else None
    settings = NormSettings(relu, bypass_scale=0.66, momentum=0.1, eps=1e-5)
    statistics = torch.zeros(2, width, device=device)
    inputs = [torch.randn(batch, frames, width, device=device).to(dtype)]
    if bypass:
        inputs.append(torch.randn(batch, frames, width, device=device))

    def forward(x: Tensor, bypassed: Tensor | None = None) -> Tensor:
        return norm_block(x, mask, gain, bypassed, statistics[0], statistics[1], settings)

    run = _with_gradients(forward, inputs)

    def results() -> list[Tensor]:
        statistics.zero_()
        return [*run(), statistics.clone()]

    return Workload(results, run, _TOLERANCE[dtype])


def _path_sum(
    device: torch.device, path_sum: Callable[[Tensor, Tensor], lfmmi.PathSum], lengths: Tensor, pdfs: int
) -> Workload:
    run = _with_gradients(lambda x: path_sum(x, lengths).log_likelihood, [_padded(lengths, pdfs, device)])
    return Workload(run, run, _TOLERANCE[torch.float32])  # these sums are never in bf16


def _lfmmi_numerator(
    device: torch.device, _: torch.dtype, *, batch: int, frames: int, pdfs: int, graphs: Sequence[lfmmi.Graph]
) -> Workload:
    on_device = lfmmi.GraphBatch.of(graphs[:batch]).to(device)
    return _path_sum(device, partial(lfmmi.numerator, graphs=on_device), ragged_lengths(batch, frames), pdfs)


def _lfmmi_denominator(
    device: torch.device, _: torch.dtype, *, batch: int, frames: int, pdfs: int, graph: lfmmi.Graph, leak: float
) -> Workload:
    return _path_sum(device, partial(lfmmi.denominator, graph=graph, leak=leak), ragged_lengths(batch, frames), pdfs)


def _resample(device: torch.device, _: torch.dtype, *, batch: int, samples: int) -> Workload:
    lengths = ragged_lengths(batch, samples)
    audio = _padded(lengths, 1, device, padding=0)[..., 0]
    ratios = torch.linspace(0.85, 1.15, batch)

    def run() -> list[Tensor]:
        return [resample(audio, lengths, ratios)[0]]

    return Workload(run, run, _TOLERANCE[torch.float32])


def _edit_distance(device: torch.device, _: torch.dtype, *, batch: int, tokens: int) -> Workload:
    ref = torch.randint(30, (batch, tokens), device=device)
    mistaken = torch.rand(batch, tokens, device=device) < 0.2
    hyp = torch.where(mistaken, ref.roll(1, 1), ref)
    ref_lengths = ragged_lengths(batch, tokens)
    hyp_lengths = (ref_lengths - torch.randint(3, (batch,))).clamp(min=0)

    def run() -> list[Tensor]:
        return [ops.edit_distance(ref, hyp, ref_lengths, hyp_lengths)]

    return Workload(run, run, tolerance=0.0)


def _optimizer(device: torch.device, _: torch.dtype, *, rule: str, shapes: Sequence[Sequence[int]]) -> Workload:
    first_weights = [torch.randn(tuple(shape), device=device) / 10 for shape in shapes]
    gradients = [torch.randn_like(weight) for weight in first_weights]

    def fresh_optimizer() -> tuple[list[Tensor], Pipeline]:
        weights = [weight.clone() for weight in first_weights]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        bounds = dict(max_grad_norm=100.0, max_change_per_layer=0.75, max_change=2.0)
        return weights, OPTIMIZER_RULES[rule](weights, 0.05, weight_decay=0.01, **bounds)

    def results() -> list[Tensor]:
        weights, optimizer = fresh_optimizer()
        for _ in range(2):  # the second step uses the state that the first has left
            optimizer.step()
        changes = [(after - before).flatten() for after, before in zip(weights, first_weights, strict=True)]
        return [torch.cat(changes), optimizer.report.layer_change, optimizer.report.grad_norm]

    return Workload(results, fresh_optimizer()[1].step, _TOLERANCE[torch.float32])


_MAKERS: dict[str, Callable[..., Any]] = {
    "joint_rnnt": _joint_rnnt,
    "joint_tdt": _joint_tdt,
    "lfmmi_numerator": _lfmmi_numerator,
    "lfmmi_denominator": _lfmmi_denominator,
    "lstm": _lstm,
    "ctc": _ctc,
    "norm_block": _norm_block,
    "resample": _resample,
    "edit_distance": _edit_distance,
    "optimizer": _optimizer,
}
