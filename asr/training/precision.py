"""Decides whether a run trains in bf16 or in float32."""

import math
import time
from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.devices import device_name, has_bf16_instructions
from asr.errors import UserError
from asr.parallel.ranks import Ranks
from asr.progress import warn
from asr.training.settings import TrainSettings

BF16 = "bf16"
FLOAT32 = "float32"

# In a smaller model the casts cost more than the faster products save: a GPU is then waiting for the host anyway.
_FEWEST_PARAMETERS_ON_GPU = 5_000_000
_FEWEST_PARAMETERS_ON_CPU = 500_000
_CLEARLY_FASTER = 1.5  # times
_TIMED_SHAPES = 3
_TIMED_FRAMES = 1024
_TIMED_ROUNDS = 4


def precision_for_new_run(settings: TrainSettings, model: nn.Module, device: torch.device, ranks: Ranks) -> str:
    """Return "bf16" or "float32". Rank 0 decides, and all ranks must call this together."""
    all_have_bf16 = all(ranks.gather(has_bf16_instructions(device)))
    if settings.precision == BF16 and device.type == "cuda" and not all_have_bf16:
        raise UserError(
            f"train.precision=bf16 needs GPUs of sm_80 or later, such as an A100 or an RTX 30, and this run is on "
            f"{device_name(device)}. Set train.precision=auto or train.precision=float32."
        )
    if settings.precision != "auto":
        return settings.precision
    gains = ranks.is_rank_zero and all_have_bf16 and _gains_from_bf16(model, device, settings.deterministic)
    return BF16 if ranks.gather(gains)[0] else FLOAT32


def precision_for_resumed_run(saved: str | None, settings: TrainSettings, device: torch.device, ranks: Ranks) -> str:
    """Return the precision `saved` in the checkpoint, unless the GPU lacks it. All ranks must call this together."""
    if settings.precision != "auto":
        return settings.precision
    all_have_bf16 = all(ranks.gather(has_bf16_instructions(device)))
    if saved is None:  # the run began before checkpoints named a precision, when the device alone decided it
        return BF16 if device.type == "cuda" and all_have_bf16 else FLOAT32
    if saved == BF16 and not all_have_bf16:
        if device.type == "cuda":
            warn(f"this run has trained in bf16, which {device_name(device)} lacks, so it goes on in float32")
            return FLOAT32
        warn("this run goes on in bf16, as it began. This CPU has no bf16 instructions, so its steps will be slow")
    return saved


def _gains_from_bf16(model: nn.Module, device: torch.device, must_repeat: bool) -> bool:
    parameters = sum(param.numel() for param in model.parameters())
    if device.type == "cuda":
        return parameters >= _FEWEST_PARAMETERS_ON_GPU
    if must_repeat or parameters < _FEWEST_PARAMETERS_ON_CPU:  # a timing may come out otherwise the next time
        return False
    weights_by_shape = Counter[tuple[int, int]]()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            weights_by_shape[layer.out_features, layer.in_features] += layer.weight.numel()
    if weights_by_shape.total() < parameters / 2:  # as in an LSTM, which a CPU computes in float32 in any case
        return False
    return bf16_speedup([shape for shape, _ in weights_by_shape.most_common(_TIMED_SHAPES)]) >= _CLEARLY_FASTER


def bf16_speedup(weight_shapes: Sequence[tuple[int, int]]) -> float:
    """Measure how many times faster this CPU runs linear layers forward and backward in bf16, casts included."""
    layers = [
        (torch.ones(_TIMED_FRAMES, inputs, requires_grad=True), torch.ones(outputs, inputs, requires_grad=True))
        for outputs, inputs in weight_shapes
    ]
    in_float32 = in_bf16 = math.inf
    for _ in range(_TIMED_ROUNDS):  # in turns, so that a busy moment falls on both
        in_float32 = min(in_float32, _seconds(layers, bf16=False))
        in_bf16 = min(in_bf16, _seconds(layers, bf16=True))
    return in_float32 / in_bf16


@torch.enable_grad()
def _seconds(layers: Sequence[tuple[Tensor, Tensor]], bf16: bool) -> float:
    start = time.perf_counter()
    for frames, weight in layers:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            result = F.linear(frames, weight)
        torch.autograd.grad(result, (frames, weight), result.detach())
    return time.perf_counter() - start
