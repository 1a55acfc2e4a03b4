"""One training step of MLPerf's RNN-T, beside stock torch and torchaudio."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
import torchaudio
from timing import DEVICE, header, race
from torch import nn

from asr.criteria.transducer import TransducerLoss
from asr.data.batch import Batch, Padded
from asr.models.lstm import LstmTransducer
from asr.optim import Lamb

ON_GPU = DEVICE.type == "cuda"
BINS, CLASSES, FEATURES_PER_FRAME = 80, 1024, 6
MLPERF = LstmTransducer() if ON_GPU else LstmTransducer(width=128, predictor_width=64, joint_width=64)
NO_DROPOUT = replace(MLPERF, dropout=0.0, predictor_dropout=0.0, joint_dropout=0.0)
LONGEST = 250 if ON_GPU else 25

Step = Callable[[Batch], None]


def random_batch(size: int, longest: int = LONGEST) -> Batch:
    """Sizes like LibriSpeech's: 170 to 250 frames of 60 ms, and a label for every 3.8 of them."""
    frames = torch.linspace(longest, 0.68 * longest, size).long()
    labels = (frames / 3.8).long()
    features = torch.randn(size, FEATURES_PER_FRAME * longest, BINS, device=DEVICE)
    tokens = torch.randint(1, CLASSES, (size, int(labels.max())), device=DEVICE)
    return Batch([""] * size, Padded(features, FEATURES_PER_FRAME * frames), Padded(tokens, labels))


def our_step(settings: LstmTransducer) -> Step:
    model, criterion = settings.build(BINS, CLASSES, 0).to(DEVICE), TransducerLoss(ctc_weight=0.0)
    optimizer = Lamb(model.parameters(), 1e-5, eps=1e-9, weight_decay=1e-3)

    def step(batch: Batch) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, ON_GPU):
            loss = criterion(model, batch, 1.0)
        optimizer.zero_grad()
        loss.total.backward()
        optimizer.step()

    return step


def stock_step() -> Step:
    """nn.LSTM, torchaudio's loss on the logits of 64 utterances at a time, the clip and fused AdamW. No dropout."""
    width, small, joint = MLPERF.width, MLPERF.predictor_width, MLPERF.joint_width
    lower, upper = nn.LSTM(3 * BINS, width, 2, batch_first=True), nn.LSTM(2 * width, width, 3, batch_first=True)
    embedding, predictor = nn.Embedding(CLASSES - 1, small), nn.LSTM(small, small, 2, batch_first=True)
    from_enc, from_pred, output = nn.Linear(width, joint), nn.Linear(small, joint), nn.Linear(joint, CLASSES)
    model = nn.ModuleList([lower, upper, embedding, predictor, from_enc, from_pred, output]).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(batch: Batch) -> None:
        size, tokens = len(batch.ids), batch.tokens.values.int()
        lengths = torch.stack([batch.inputs.lengths // FEATURES_PER_FRAME, batch.tokens.lengths]).int()
        on_device, losses = lengths.to(DEVICE), []
        with torch.autocast(DEVICE.type, torch.bfloat16, ON_GPU):
            x = lower(batch.inputs.values.view(size, -1, 3 * BINS))[0]
            enc = from_enc(upper(x.reshape(size, -1, 2 * width))[0])
            pred = from_pred(predictor(F.pad(embedding(tokens - 1), (0, 0, 1, 0)))[0])
            for part in (slice(first, first + 64) for first in range(0, size, 64)):
                frames, labels = lengths[:, part].amax(1).tolist()
                logits = output(F.relu(enc[part, :frames, None] + pred[part, None, : labels + 1])).float()
                targets = tokens[part, :labels].contiguous()
                losses.append(torchaudio.functional.rnnt_loss(logits, targets, *on_device[:, part], 0, reduction="sum"))
        optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    return step


def rate_on_new_shapes(step: Step, size: int) -> float:
    """Utterances a second over batches whose size and length were never seen before, as in training."""
    spread = range(-9, 10, 2) if ON_GPU else (-1, 1)
    batches = [random_batch(size + offset, LONGEST - offset) for offset in sorted(spread, key=abs, reverse=True)]
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    start = time.perf_counter()
    for batch in batches:
        step(batch)
    wait()
    return size * len(batches) / (time.perf_counter() - start)


def main() -> None:
    print(f"{header()}; LSTMs of {MLPERF.width}, up to {LONGEST} frames")
    steps = {"ours": our_step(NO_DROPOUT), "dropout": our_step(MLPERF), "stock": stock_step()}
    for size in (192, 64) if ON_GPU else (4,):
        batch = random_batch(size)
        times = race({name: partial(step, batch) for name, step in steps.items()}, 7)
        print(
            f"whole step, {size} utterances: {times['ours']:.1f} ms ({1e3 * size / times['ours']:,.0f} a second), "
            f"stock torch {times['stock']:.1f} ms: {times['stock'] / times['ours']:.2f}× as fast"
        )
        print(f"  with MLPerf's dropout: {times['dropout']:.1f} ms: {times['stock'] / times['dropout']:.2f}× as fast")
        ours, stock = (rate_on_new_shapes(steps[name], size) for name in ("dropout", "stock"))
        print(
            f"  and a new shape each step: {ours:,.0f} a second, stock torch {stock:,.0f}: {ours / stock:.2f}× as fast"
        )


if __name__ == "__main__":
    main()
