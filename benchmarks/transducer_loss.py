"""The joint and its loss, forward and backward, beside torchaudio, k2 and the bare products."""

from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
import torchaudio
from timing import DEVICE, header, race
from torch import Tensor

from asr.ops import joint_rnnt_loss

WIDTH, CLASSES = 512, 1024
ON_GPU = DEVICE.type == "cuda"
Contenders = dict[str, Callable[[], object]]


def peak_mib(work: Callable[[], object]) -> float:
    """The most that torch holds at once during `work`, above what it held before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]  # type: ignore[union-attr]
    return (
        float(torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())
        / 2**20
    )


class Workload:
    """On a GPU, LibriSpeech's lengths at 60 ms a frame, in bf16. On a CPU, four short utterances in float32."""

    def __init__(self, batch: int = 64) -> None:
        frames = torch.linspace(250, 170, batch).int() if ON_GPU else torch.tensor([120, 100, 90, 70]).int()
        labels = (frames / 3.8).int() if ON_GPU else torch.tensor([30, 28, 22, 20]).int()
        self.enc, self.pred = (
            torch.randn(len(frames), int(rows), WIDTH).to(DEVICE, torch.bfloat16 if ON_GPU else None).requires_grad_()
            for rows in (frames.max(), labels.max() + 1)
        )
        self.output = torch.nn.Linear(WIDTH, CLASSES, device=DEVICE)
        self.targets = torch.randint(1, CLASSES, (len(frames), int(labels.max())), dtype=torch.int32, device=DEVICE)
        self.host_lengths, self.lengths = (frames, labels), (frames.to(DEVICE), labels.to(DEVICE))
        self.cells = int((frames * (labels + 1)).sum())

    def ours(self, lengths: tuple[Tensor, Tensor], dropout: float = 0.0) -> None:
        weight, bias = self.output.weight, self.output.bias
        joint_rnnt_loss(self.enc, self.pred, weight, bias, self.targets, *lengths, dropout=dropout).sum().backward()

    def ours_at_worst(self) -> None:
        """As if paths visited every cell, so that the backward pass can leave none out."""
        with mock.patch("asr.ops.joint_rnnt.gpu_lattice.NEGLIGIBLE", 0.0):
            self.ours(self.lengths)

    def _logits(self, enc: Tensor, pred: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, ON_GPU):
            return self.output(F.relu(enc + pred))

    def torchaudio(self) -> None:
        logits = self._logits(self.enc[:, :, None], self.pred[:, None]).to(torch.float16 if ON_GPU else torch.float32)
        torchaudio.functional.rnnt_loss(logits, self.targets, *self.lengths, 0, reduction="sum").backward()

    def k2_losses(self) -> Contenders:
        try:
            import k2
        except ImportError:
            print("k2 does not import, so its losses are left out")
            return {}
        symbols, boundary = self.targets.long(), F.pad(torch.stack(self.lengths[::-1], 1).long(), (2, 0))
        from_enc, from_pred = (torch.nn.Linear(WIDTH, CLASSES, device=DEVICE) for _ in range(2))

        def full() -> None:
            logits = self._logits(self.enc[:, :, None], self.pred[:, None]).float()
            k2.rnnt_loss(logits, symbols, 0, boundary, reduction="sum").backward()

        def pruned() -> None:
            with torch.autocast(DEVICE.type, torch.bfloat16, ON_GPU):
                rough_logits = from_pred(self.pred).float(), from_enc(self.enc).float()
            rough, visits = k2.rnnt_loss_smoothed(
                *rough_logits, symbols, 0, 0.25, 0.0, boundary, reduction="sum", return_grad=True
            )
            band = k2.get_rnnt_prune_ranges(*visits, boundary, 5)
            logits = self._logits(*k2.do_rnnt_pruning(self.enc, self.pred, band)).float()
            (rough / 2 + k2.rnnt_loss_pruned(logits, symbols, band, 0, boundary, reduction="sum")).backward()

        return {"k2, full": full, "k2, pruned to 5": pruned}

    def bare_products(self) -> Callable[[], object]:
        shapes = (self.cells, WIDTH), (CLASSES, WIDTH), (self.cells, CLASSES)
        hidden, weight, d_logits = (torch.randn(shape, device=DEVICE, dtype=self.enc.dtype) for shape in shapes)
        return lambda: (hidden @ weight.T, d_logits @ weight, d_logits.T @ hidden)


def main() -> None:
    work = Workload()
    print(f"{header()}; {work.cells:,} cells, {WIDTH} -> {CLASSES}")
    ours: Contenders = {
        "ours": partial(work.ours, work.lengths),
        "ours, dropout 0.3": partial(work.ours, work.lengths, 0.3),
    }
    if ON_GPU:
        ours["ours, lengths on the CPU"] = partial(work.ours, work.host_lengths)
        ours["ours, every cell visited"] = work.ours_at_worst
    peers: Contenders = {"torchaudio": work.torchaudio, **work.k2_losses()}
    times = race({**ours, **peers, "the three bare products": work.bare_products()}, 10)
    floor = times["the three bare products"]
    print(f"{'the three bare products':26}{floor:8.2f} ms")
    for name, contender in (peers | ours).items():
        line = f"{name:26}{times[name]:8.2f} ms, peak up {peak_mib(contender):6.0f} MiB"
        if name in ours:
            versus = ", ".join(f"{times[peer] / times[name]:.2f}× {peer}" for peer in peers)
            line += f"; speed {versus}; time {times[name] / floor:.2f}× the bare products"
        print(line)


if __name__ == "__main__":
    main()
