"""What `asr doctor` runs on each device. A check returns its largest error, or raises."""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.compliance import kaldi

from asr import ops
from asr.compose import compose
from asr.features.fbank import Fbank, FeatureSettings
from asr.ops import lfmmi
from asr.ops.edit_distance import reference as edit_reference
from asr.ops.joint_rnnt import reference as rnnt_reference
from asr.ops.lfmmi import reference as lfmmi_reference
from asr.ops.lstm import LayerWeights, lstm
from asr.ops.resample import reference as resample_reference
from asr.ops.resample import resample
from asr.optim import Adam, Lamb, SgdMaxChange
from asr.stages import prepared_trainer
from asr.training.events import EventFile
from asr.training.step_log import StepLog


def _agree(found: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float) -> str:
    pairs = zip(found, expected, strict=True)
    worst = float(
        torch.stack([(a.detach().cpu().double() - b.detach()).norm() / b.detach().norm() for a, b in pairs]).max()
    )
    if not worst <= tolerance:
        raise AssertionError(f"relative error {worst:.1e} is over {tolerance:.0e}")
    return f"relative error {worst:.1e}"


def _with_gradients(loss: Callable[..., Tensor], inputs: Sequence[Tensor], device: torch.device | str) -> list[Tensor]:
    leaves = [x.detach().to(device).requires_grad_() for x in inputs]
    values = loss(*leaves)
    return [values, *torch.autograd.grad((values * torch.linspace(1, 2, len(values), device=device)).sum(), leaves)]


def _transducer_loss(device: torch.device, dtype: torch.dtype, monotonic: bool) -> str:
    torch.manual_seed(0)
    inputs = [
        x.to(dtype) for x in (torch.randn(3, 9, 40), torch.randn(3, 6, 40), torch.randn(37, 40) / 6, torch.randn(37))
    ]
    lengths = dict(frames=torch.tensor([9, 5 if monotonic else 2, 7]), labels=torch.tensor([3, 5, 0]))
    rest: dict[str, Any] = dict(lengths, targets=torch.randint(1, 37, (3, 5)), dropout=0.2, seed=7, monotonic=monotonic)
    found = _with_gradients(partial(ops.joint_rnnt_loss, **rest), inputs, device)
    expected = _with_gradients(partial(rnnt_reference.joint_rnnt_loss, **rest), inputs, "cpu")
    return _agree(found, expected, 2e-3 if dtype == torch.float32 else 3e-2)


def _ctc_loss(device: torch.device) -> str:
    torch.manual_seed(0)
    logits, rest = (
        [torch.randn(3, 50, 5)],
        (torch.randint(1, 5, (3, 20)), torch.tensor([50, 31, 8]), torch.tensor([20, 7, 0])),
    )
    found = _with_gradients(lambda x: ops.ctc_loss(x, *rest)[0], logits, device)
    expected = _with_gradients(
        lambda x: F.ctc_loss(x.log_softmax(2).transpose(0, 1), *rest, reduction="none"), logits, "cpu"
    )
    return _agree(found, expected, 1e-3)


def _lfmmi(device: torch.device) -> str:
    draw, frames, states, arcs = np.random.default_rng(0), torch.tensor([6, 2, 5]), 70, 400
    (source, target), (initial, final) = draw.integers(states, size=(2, arcs)), draw.normal(size=(2, states))
    graph = lfmmi.Graph(source, target, draw.integers(9, size=arcs), draw.normal(size=arcs), initial, final)

    def ours(x: Tensor) -> Tensor:
        sums = lfmmi.numerator(x, frames, [graph] * 3), lfmmi.denominator(x, frames, graph, 0.1)
        return torch.cat([each.log_likelihood for each in sums])

    def plain(x: Tensor) -> Tensor:
        rows = [row[:count] for row, count in zip(x, frames, strict=True)]
        return torch.stack([lfmmi_reference.log_likelihood(row, graph, leak) for leak in (0, 0.1) for row in rows])

    outputs = [torch.from_numpy(draw.normal(size=(3, 6, 9))).float()]
    return _agree(_with_gradients(ours, outputs, device), _with_gradients(plain, outputs, "cpu"), 1e-4)


def _lstm(device: torch.device) -> str:
    torch.manual_seed(0)
    peer, lengths, inputs = torch.nn.LSTM(5, 20, 2, batch_first=True), torch.tensor([4, 1, 3]), [torch.randn(3, 4, 5)]
    real = (torch.arange(4) < lengths[:, None])[..., None]
    layers = [LayerWeights(*(weight.detach().to(device) for weight in layer)) for layer in peer.all_weights]
    found = _with_gradients(lambda x: lstm(x, lengths, layers).square().sum((1, 2)), inputs, device)
    return _agree(found, _with_gradients(lambda x: (peer(x)[0] * real).square().sum((1, 2)), inputs, "cpu"), 2e-3)


def crowded_lstm(device: torch.device) -> str:
    """More tasks than a GPU runs at once, over several launches: a race would show, and would not repeat."""
    torch.manual_seed(0)
    peer, lengths = torch.nn.LSTM(64, 1024, 3, batch_first=True).to(device), torch.randint(1, 101, (200,))
    real = (torch.arange(100) < lengths[:, None]).to(device)[..., None]
    x, layers = (
        torch.randn(200, 100, 64, device=device, requires_grad=True),
        list(map(LayerWeights._make, peer.all_weights)),
    )

    def with_gradients(outputs: Tensor) -> list[Tensor]:
        return [outputs, *torch.autograd.grad(outputs.float().square().sum(), [x, *peer.parameters()])]

    with torch.autocast(device.type, torch.bfloat16):
        outputs = [lstm(x, lengths, layers) for _ in range(3)]
    first, *repeats = map(with_gradients, outputs)
    if not all(all(map(torch.equal, first, again)) for again in repeats):
        raise AssertionError("the same input gave different results")
    return _agree(first, [each.cpu() for each in with_gradients(peer(x)[0] * real)], 3e-2)


def _resampling(device: torch.device) -> str:
    torch.manual_seed(0)
    audio = torch.randn(1, 900)
    found, _ = resample(audio.to(device), torch.tensor([900]), torch.tensor([1.125]))
    return _agree(found, [resample_reference.resample(audio[0], 1.125)], 1e-4)


def _edit_distance(device: torch.device) -> str:
    torch.manual_seed(0)
    for pairs, width in (200, 12), (3, 1500):
        ref, hyp = torch.randint(3, (pairs, width)), torch.randint(3, (pairs, 15))
        sizes = torch.randint(width + 1, (pairs,)).index_fill(0, torch.tensor(0), width), torch.randint(16, (pairs,))
        found = ops.edit_distance(ref.to(device), hyp.to(device), *sizes).tolist()
        for counts, r, h, r_size, h_size in zip(found, ref.tolist(), hyp.tolist(), *sizes, strict=True):
            if tuple(counts) != (expected := edit_reference.edit_distance(r[:r_size], h[:h_size])):
                raise AssertionError(f"counted {counts} instead of {expected}")
    return "equal counts"


def _optimizer(device: torch.device, rule: Callable[..., Any]) -> str:
    outcomes = []
    # float64 parameters take the plain torch path, which is the reference.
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
    return _agree(found, [kaldi.fbank(audio, num_mel_bins=80, snip_edges=False, high_freq=-400)], 1e-4)


def steps_without_waiting(device: torch.device, scratch: Path) -> str:
    """Real steps of the demo, with torch set to raise at any wait for the GPU."""
    for overrides in (
        ["optim=adam"],
        ["optim=lamb", "features.train_from=audio"],
        ["optim=max_change", "model.monotonic=false"],
        ["model=chain_small", "loss=lfmmi", "decode=graph"],
        ["model=mlperf", "model.width=128", "features=mlperf", "augment=mlperf"],
    ):
        places = [f"cache_dir={scratch}", f"exp_dir={scratch / overrides[0]}"]
        with contextlib.redirect_stderr(io.StringIO()):
            settings = compose("demo", [*overrides, "corpus.train=dev", *places])
            trainer = prepared_trainer(settings, device)
        with contextlib.closing(EventFile(scratch / overrides[0], 1)) as events:
            log, batches = (
                StepLog(events, settings.log, False),
                trainer.dataset.load(trainer.sampler.batches(0), device),
            )
            trainer.step(next(batches), log)  # the first step compiles and allocates
            torch.cuda.set_sync_debug_mode("error")
            try:
                for batch in itertools.islice(batches, 5):
                    trainer.step(batch, log)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            if log.flush().reports.skipped.any():
                raise AssertionError(f"a gradient was not finite with {' '.join(overrides)}")
    return "none in 25 steps"


KERNELS: dict[str, Callable[[torch.device], str]] = {
    "transducer loss": partial(_transducer_loss, dtype=torch.float32, monotonic=False),
    "transducer loss, monotonic": partial(_transducer_loss, dtype=torch.float32, monotonic=True),
    "transducer loss, bf16": partial(_transducer_loss, dtype=torch.bfloat16, monotonic=False),
    "CTC loss": _ctc_loss,
    "LF-MMI": _lfmmi,
    "LSTM": _lstm,
    "resampling": _resampling,
    "edit distance": _edit_distance,
    "Adam": partial(_optimizer, rule=Adam),
    "LAMB": partial(_optimizer, rule=Lamb),
    "SGD with max-change": partial(_optimizer, rule=partial(SgdMaxChange, momentum=0.9, cap_momentum=True)),
    "filter bank": _filter_bank,
}
