"""Compares each op on a small input with a slow, plain reference. A check describes its error, or raises one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.compliance import kaldi

from asr import ops
from asr.features.fbank import Fbank, FeatureSettings
from asr.kernel_choice.measuring import relative_error
from asr.ops import lfmmi
from asr.ops.edit_distance import reference as edit_reference
from asr.ops.joint_rnnt import reference as rnnt_reference
from asr.ops.joint_tdt import reference as tdt_reference
from asr.ops.lfmmi import reference as lfmmi_reference
from asr.ops.lstm import LayerWeights, lstm
from asr.ops.norm_block import NormSettings, norm_block
from asr.ops.resample import reference as resample_reference
from asr.ops.resample import resample
from asr.optim import Adam, Lamb, Pipeline, SgdMaxChange

Check = Callable[[torch.device], str]


def check_on_gpu(device: torch.device, kernels: str, check: Check) -> str:
    """Run a check on one GPU, with the "fused" kernels or with stock "torch"."""
    with torch.cuda.device(device), ops.use_kernels(kernels):
        return check(device)


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str:
    error = relative_error(found, expected)
    if not error <= tolerance:
        raise AssertionError(f"relative error {error:.1e} is over {tolerance:.0e}")
    return f"relative error {error:.1e}"


def _with_gradients(loss: Callable[..., Tensor], inputs: Sequence[Tensor], device: torch.device | str) -> list[Tensor]:
    leaves = [x.detach().to(device).requires_grad_() for x in inputs]
    values = loss(*leaves)
    total = (values * torch.linspace(1, 2, len(values), device=device)).sum()
    return [values, *torch.autograd.grad(total, leaves)]


def _joint_loss(
    ours: Callable[..., Tensor], plain: Callable[..., Tensor], device: torch.device, dtype: torch.dtype, **options: Any
) -> str:
    torch.manual_seed(0)
    inputs = [torch.randn(3, 9, 40), torch.randn(3, 6, 40), torch.randn(37, 40) / 6, torch.randn(37)]
    inputs = [x.to(dtype) for x in inputs]
    options |= dict(targets=torch.randint(1, 32, (3, 5)), labels=torch.tensor([3, 5, 0]), dropout=0.2, seed=7)
    found = _with_gradients(partial(ours, **options), inputs, device)
    expected = _with_gradients(partial(plain, **options), inputs, "cpu")
    return _agree(found, expected, 2e-3 if dtype == torch.float32 else 3e-2)


def _transducer_loss(device: torch.device, dtype: torch.dtype, monotonic: bool) -> str:
    losses = ops.joint_rnnt_loss, rnnt_reference.joint_rnnt_loss
    return _joint_loss(*losses, device, dtype, frames=torch.tensor([9, 5 if monotonic else 2, 7]), monotonic=monotonic)


def _tdt_loss(device: torch.device, dtype: torch.dtype) -> str:
    losses = ops.joint_tdt_loss, tdt_reference.joint_tdt_loss
    return _joint_loss(*losses, device, dtype, frames=torch.tensor([9, 2, 7]), durations=(0, 1, 2, 4), sigma=0.05)


def _ctc_loss(device: torch.device) -> str:
    torch.manual_seed(0)
    logits = torch.randn(3, 50, 5)
    targets = torch.randint(1, 5, (3, 20))
    frames = torch.tensor([50, 31, 8])
    labels = torch.tensor([20, 7, 0])

    def torchs(x: Tensor) -> Tensor:
        return F.ctc_loss(x.log_softmax(2).transpose(0, 1), targets, frames, labels, reduction="none")

    found = _with_gradients(lambda x: ops.ctc_loss(x, targets, frames, labels)[0], [logits], device)
    return _agree(found, _with_gradients(torchs, [logits], "cpu"), 1e-3)


def _lfmmi(device: torch.device) -> str:
    generator = np.random.default_rng(0)
    frames = torch.tensor([6, 2, 5])
    states = 70
    arcs = 400
    source, target = generator.integers(states, size=(2, arcs))
    initial, final = generator.normal(size=(2, states))
    graph = lfmmi.Graph(source, target, generator.integers(9, size=arcs), generator.normal(size=arcs), initial, final)

    def ours(x: Tensor) -> Tensor:
        sums = lfmmi.numerator(x, frames, [graph] * 3), lfmmi.denominator(x, frames, graph, 0.1)
        return torch.cat([each.log_likelihood for each in sums])

    def plain(x: Tensor) -> Tensor:
        rows = [row[:count] for row, count in zip(x, frames, strict=True)]
        return torch.stack([lfmmi_reference.log_likelihood(row, graph, leak) for leak in (0, 0.1) for row in rows])

    outputs = [torch.from_numpy(generator.normal(size=(3, 6, 9))).float()]
    return _agree(_with_gradients(ours, outputs, device), _with_gradients(plain, outputs, "cpu"), 1e-4)


def _lstm(device: torch.device) -> str:
    torch.manual_seed(0)
    peer = torch.nn.LSTM(5, 20, 2, batch_first=True)
    inputs = [torch.randn(3, 4, 5)]
    lengths = torch.tensor([4, 1, 3])
    real = (torch.arange(4) < lengths[:, None])[..., None]
    layers = [LayerWeights(*(weight.detach().to(device) for weight in layer)) for layer in peer.all_weights]
    found = _with_gradients(lambda x: lstm(x, lengths, layers).square().sum((1, 2)), inputs, device)
    return _agree(found, _with_gradients(lambda x: (peer(x)[0] * real).square().sum((1, 2)), inputs, "cpu"), 2e-3)


def crowded_lstm(device: torch.device) -> str:
    """Run the LSTM with more tasks than a GPU runs at once. A race between them would show, and would not repeat."""
    torch.manual_seed(0)
    peer = torch.nn.LSTM(64, 1024, 3, batch_first=True).to(device)
    layers = list(map(LayerWeights._make, peer.all_weights))
    x = torch.randn(200, 100, 64, device=device, requires_grad=True)
    lengths = torch.randint(1, 101, (200,))
    real = (torch.arange(100) < lengths[:, None]).to(device)[..., None]

    def with_gradients(outputs: Tensor) -> list[Tensor]:
        return [outputs, *torch.autograd.grad(outputs.float().square().sum(), [x, *peer.parameters()])]

    with torch.autocast(device.type, torch.bfloat16):
        outputs = [lstm(x, lengths, layers) for _ in range(3)]
    first, *repeats = map(with_gradients, outputs)
    if not all(all(map(torch.equal, first, again)) for again in repeats):
        raise AssertionError("the same input gave different results")
    return _agree(first, with_gradients(peer(x)[0] * real), 3e-2)


def _norm_block(device: torch.device) -> str:
    torch.manual_seed(0)
    inputs = [torch.randn(3, 7, 20)]
    mix = torch.randn(3, 7, 20)
    real = torch.arange(7) < torch.tensor([7, 2, 5])[:, None]
    settings = NormSettings(relu=True, bypass_scale=0.0, momentum=0.1, eps=1e-5)

    def ours(x: Tensor) -> Tensor:
        mean, variance = torch.zeros(2, 20, device=device)
        normalised = norm_block(x, real[..., None].float().to(device), None, None, mean, variance, settings)
        return (normalised * mix.to(device)).sum((0, 1))

    def torchs(x: Tensor) -> Tensor:
        return (F.batch_norm(x[real].relu(), None, None, training=True) * mix[real]).sum(0)

    return _agree(_with_gradients(ours, inputs, device), _with_gradients(torchs, inputs, "cpu"), 1e-4)


def _resampling(device: torch.device) -> str:
    torch.manual_seed(0)
    audio = torch.randn(1, 900)
    found, _ = resample(audio.to(device), torch.tensor([900]), torch.tensor([1.125]))
    return _agree([found[0]], [resample_reference.resample(audio[0], 1.125)], 1e-4)


def _edit_distance(device: torch.device) -> str:
    torch.manual_seed(0)
    for pairs, width in (200, 12), (3, 1500):
        ref = torch.randint(3, (pairs, width))
        hyp = torch.randint(3, (pairs, 15))
        ref_lengths = torch.randint(width + 1, (pairs,))
        ref_lengths[0] = width
        hyp_lengths = torch.randint(16, (pairs,))
        found = ops.edit_distance(ref.to(device), hyp.to(device), ref_lengths, hyp_lengths).tolist()
        for row, counts in enumerate(found):
            pair = ref[row, : ref_lengths[row]].tolist(), hyp[row, : hyp_lengths[row]].tolist()
            expected = edit_reference.edit_distance(*pair)
            if tuple(counts) != expected:
                raise AssertionError(f"counted {counts} instead of {expected}")
    return "equal counts"


def _optimizer(device: torch.device, rule: Callable[..., Pipeline]) -> str:
    outcomes = []
    # float64 parameters take the stock path, which is the reference.
    for where, dtype in (device, torch.float32), ("cpu", torch.float64):
        torch.manual_seed(0)
        params = [torch.randn(size).to(where, dtype) for size in (70_001, 33, 8192)]
        optimizer = rule(params, 0.01, weight_decay=0.1, max_grad_norm=100.0, max_change_per_layer=0.5, max_change=0.55)
        for _ in range(3):
            for param in params:
                param.grad = torch.randn(len(param)).to(where, dtype)
            optimizer.step()
        outcomes.append([*params, optimizer.report.layer_change, optimizer.report.values])
    return _agree(outcomes[0], outcomes[1], 1e-5)


def _filter_bank(device: torch.device) -> str:
    torch.manual_seed(0)
    audio = torch.randn(1, 8000) / 10
    found, _ = Fbank(FeatureSettings()).to(device)(audio.to(device), torch.tensor([8000]))
    return _agree([found[0]], [kaldi.fbank(audio, num_mel_bins=80, snip_edges=False, high_freq=-400)], 1e-4)


KERNELS: dict[str, Check] = {
    "transducer loss": partial(_transducer_loss, dtype=torch.float32, monotonic=False),
    "transducer loss, monotonic": partial(_transducer_loss, dtype=torch.float32, monotonic=True),
    "transducer loss, bf16": partial(_transducer_loss, dtype=torch.bfloat16, monotonic=False),
    "TDT loss": partial(_tdt_loss, dtype=torch.float32),
    "TDT loss, bf16": partial(_tdt_loss, dtype=torch.bfloat16),
    "CTC loss": _ctc_loss,
    "LF-MMI": _lfmmi,
    "LSTM": _lstm,
    "batch norm": _norm_block,
    "resampling": _resampling,
    "edit distance": _edit_distance,
    "Adam": partial(_optimizer, rule=Adam),
    "LAMB": partial(_optimizer, rule=Lamb),
    "SGD with max-change": partial(_optimizer, rule=partial(SgdMaxChange, momentum=0.9, cap_momentum=True)),
    "filter bank": _filter_bank,
}
