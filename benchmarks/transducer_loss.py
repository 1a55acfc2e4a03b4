"""The joint and its loss, forward and backward, beside torchaudio on the whole logits."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import torchaudio
from timing import DEVICE, header, race

from asr.ops import joint_rnnt_loss

WIDTH, CLASSES = 512, 1024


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


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    frames = torch.linspace(250, 170, 64).int() if on_gpu else torch.tensor([120, 100, 90, 70]).int()
    labels = (frames / 3.8).int() if on_gpu else torch.tensor([30, 28, 22, 20]).int()
    enc, pred = (
        torch.randn(
            len(frames), int(rows), WIDTH, device=DEVICE, dtype=torch.bfloat16 if on_gpu else None, requires_grad=True
        )
        for rows in (frames.max(), labels.max() + 1)
    )
    output = torch.nn.Linear(WIDTH, CLASSES, device=DEVICE)
    targets = torch.randint(1, CLASSES, (len(frames), int(labels.max())), dtype=torch.int32, device=DEVICE)
    lengths = frames.to(DEVICE), labels.to(DEVICE)

    def ours() -> None:
        joint_rnnt_loss(enc, pred, output.weight, output.bias, targets, frames, labels).sum().backward()

    def peer() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, on_gpu):
            logits = output(F.relu(enc[:, :, None] + pred[:, None]))
        torchaudio.functional.rnnt_loss(
            logits.half() if on_gpu else logits, targets, *lengths, 0, reduction="sum"
        ).backward()

    times = race({"ours": ours, "peer": peer}, 10)
    print(f"{header()}; {int((frames * (labels + 1)).sum()):,} cells, {WIDTH} -> {CLASSES}")
    print(
        f"time: {times['ours']:.1f} ms, torchaudio {times['peer']:.1f} ms: {times['peer'] / times['ours']:.2f}× as fast"
    )
    mine, theirs = peak_mib(ours), peak_mib(peer)
    print(f"rise in peak memory: {mine:.0f} MiB, torchaudio {theirs:.0f} MiB: {mine / theirs:.2f} of it")


if __name__ == "__main__":
    main()
