"""The RNN-T and TDT losses with their joint, forward and backward, in processor time on one thread.

At Parakeet's size the peer is the joint and the loss of `transformers`. With a small vocabulary it is our stock body.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
import torchaudio
from timing import peak_cpu_mib
from torch import Tensor

from asr.kernel_choice.measuring import Work
from asr.kernel_choice.trial import run_with
from asr.ops import joint_rnnt_loss, joint_tdt_loss

DURATIONS = (0, 1, 2, 3, 4)
ROUNDS = 3
Loss = Callable[..., Tensor]


class Batch:
    """Random inputs of a joint whose blank is its last token."""

    def __init__(self, frames: Sequence[int], labels: Sequence[int], width: int, tokens: int, durations: int) -> None:
        torch.manual_seed(0)
        enc = torch.randn(len(frames), max(frames), width, requires_grad=True)
        pred = torch.randn(len(frames), max(labels) + 1, width, requires_grad=True)
        output = torch.nn.Linear(width, tokens + durations)
        targets = torch.randint(tokens - 1, (len(frames), max(labels)))
        self.floats = enc, pred, output.weight, output.bias
        self.integers = targets.int(), torch.tensor(frames).int(), torch.tensor(labels).int()

    def step(self, loss: Loss, bf16: bool = False) -> None:
        """Compute a loss and its gradients."""
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            losses = loss(*self.floats, *self.integers)
        torch.autograd.grad(losses.sum(), self.floats)


def all_logits(enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute the joint as Parakeet's class in `transformers` does."""
    return F.linear((enc[:, :, None] + pred[:, None]).relu(), weight, bias)


def transformers_tdt(enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, *integers: Tensor) -> Tensor:
    """Compute the TDT loss as `ParakeetForTDT` does."""
    peer = importlib.import_module("transformers.loss.loss_tdt")
    logits = all_logits(enc, pred, weight, bias)
    tokens = len(bias) - len(DURATIONS)
    return peer.tdt_loss(logits[..., :tokens], logits[..., tokens:], *integers, tokens - 1, DURATIONS, reduction="none")


def torchaudio_rnnt(enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, *integers: Tensor) -> Tensor:
    """Compute the RNN-T loss from all logits."""
    return torchaudio.functional.rnnt_loss(all_logits(enc, pred, weight, bias), *integers, reduction="none")


def with_setting(name: str, value: object, work: Work) -> None:
    """Do `work` with another value for a global of the RNN-T's package."""
    with mock.patch(f"asr.ops.joint_rnnt.{name}", value):
        work()


def compare(title: str, peer: str, contenders: Mapping[str, Work]) -> None:
    """Print each contender's median time and its rise in memory, also relative to those of `peer`."""
    mib = {name: peak_cpu_mib(work) for name, work in contenders.items()}  # this also warms up
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, work in contenders.items():
            started = time.process_time()
            work()
            rounds[name].append(1e3 * (time.process_time() - started))
    ms = {name: statistics.median(times) for name, times in rounds.items()}
    print(title)
    for name in contenders:
        versus = f"{ms[peer] / ms[name]:5.2f}× as fast as {peer}, in {mib[name] / mib[peer]:.2f} of its memory"
        print(f"  {name:28}{ms[name]:6.0f} ms {mib[name]:5.0f} MiB  {'' if name == peer else versus}", flush=True)


def at_parakeets_size(title: str, loss: Loss, durations: int, peer: str, peer_loss: Loss) -> None:
    """Time a loss in float32 and bf16, and show what the skipping and oneDNN each give."""
    batch = Batch([90, 75, 60], [28, 22, 18], width=640, tokens=8193, durations=durations)
    ours = partial(batch.step, partial(loss, blank=-1))
    contenders: dict[str, Work] = {
        peer: partial(batch.step, peer_loss),
        "ours": ours,
        "ours, no cell skipped": partial(with_setting, "cpu.NEGLIGIBLE_STEPS", 0.0, ours),
        "ours, products in MKL": partial(with_setting, "cpu_products._HAS_MKL_AND_ONEDNN", False, ours),
        "ours, bf16": partial(ours, bf16=True),
    }
    compare(f"{title} at Parakeet's size, in float32", peer, contenders)


def with_small_vocabulary(width: int, tokens: int) -> None:
    """Time the monotonic RNN-T loss with dropout, as a small model has it."""
    batch = Batch([350] * 2, [100] * 2, width, tokens, durations=0)
    ours = partial(batch.step, partial(joint_rnnt_loss, blank=-1, dropout=0.1, monotonic=True))
    contenders: dict[str, Work] = {
        "kernels=torch": partial(run_with, "torch", ours),
        "ours": ours,
        "ours, bf16": partial(ours, bf16=True),
    }
    compare(f"RNN-T, 2 utterances of 350 frames and 100 labels, {width} -> {tokens}", "kernels=torch", contenders)


def main() -> None:
    torch.set_num_threads(1)
    print(f"CPU, 1 thread, torch {torch.__version__}")
    if importlib.util.find_spec("transformers"):
        at_parakeets_size("TDT", joint_tdt_loss, len(DURATIONS), "transformers", transformers_tdt)
    else:
        print("TDT is left out, since its peer is not installed: pip install transformers")
    at_parakeets_size("RNN-T", joint_rnnt_loss, 0, "torchaudio", torchaudio_rnnt)
    with_small_vocabulary(width=128, tokens=30)
    with_small_vocabulary(width=320, tokens=200)


if __name__ == "__main__":
    main()
