"""One training step of MLPerf's RNN-T, as we take it and as stock torch with torchaudio does."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
import torchaudio
from torch import nn

from asr.criteria.transducer import TransducerLoss
from asr.data.batch import Batch, Padded
from asr.doctor.finding import Finding
from asr.doctor.op_checks import precision_on
from asr.doctor.peers import OURS, Contenders, timing_finding
from asr.doctor.sizes import FRAMES_PER_LABEL, MEL_BINS, Sizes
from asr.kernel_choice.trial import run_with
from asr.kernel_choice.workloads import ragged_lengths
from asr.ops.kernels import TORCH
from asr.optim import Lamb

Step = Callable[[Batch], None]

_FEATURES_PER_FRAME = 6
_UTTERANCES_PER_LOSS = 64  # torchaudio's loss needs all the logits at once, and indexes them with 32 bits


def random_batch(utterances: int, longest: int, classes: int, device: torch.device) -> Batch:
    """Return random features and tokens with lengths like LibriSpeech's. `longest` counts frames of 60 ms."""
    frames = ragged_lengths(utterances, longest)
    labels = (frames / FRAMES_PER_LABEL).long()
    features = torch.randn(utterances, _FEATURES_PER_FRAME * longest, MEL_BINS, device=device)
    tokens = torch.randint(1, classes, (utterances, int(labels.max())), device=device)
    return Batch([""] * utterances, Padded(features, _FEATURES_PER_FRAME * frames), Padded(tokens, labels))


def _autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision_on(device) == "bf16")


def our_step(device: torch.device, sizes: Sizes, dropout: bool = False) -> Step:
    """Return the step of our model, loss and LAMB with its report."""
    settings = sizes.transducer
    if not dropout:
        settings = replace(settings, dropout=0.0, predictor_dropout=0.0, joint_dropout=0.0)
    model = settings.build(MEL_BINS, sizes.classes, 0).to(device)
    criterion = TransducerLoss(ctc_weight=0.0)
    optimizer = Lamb(model.parameters(), 1e-5, eps=1e-9, weight_decay=1e-3)

    def step(batch: Batch) -> None:
        with _autocast(device):
            loss = criterion(model, batch, 1.0)
        optimizer.zero_grad()
        loss.total.backward()
        optimizer.step()

    return step


def stock_step(device: torch.device, sizes: Sizes) -> Step:
    """Return the step of nn.LSTM, torchaudio's loss, torch's clipping and fused AdamW, without dropout."""
    wide = sizes.width
    narrow = sizes.width // 2
    lower = nn.LSTM(3 * MEL_BINS, wide, 2, batch_first=True)
    upper = nn.LSTM(2 * wide, wide, 3, batch_first=True)
    embedding = nn.Embedding(sizes.classes - 1, narrow)
    predictor = nn.LSTM(narrow, narrow, 2, batch_first=True)
    from_enc = nn.Linear(wide, narrow)
    from_pred = nn.Linear(narrow, narrow)
    output = nn.Linear(narrow, sizes.classes)
    model = nn.ModuleList([lower, upper, embedding, predictor, from_enc, from_pred, output]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(batch: Batch) -> None:
        utterances = len(batch.ids)
        tokens = batch.tokens.values.int()
        lengths = torch.stack([batch.inputs.lengths // _FEATURES_PER_FRAME, batch.tokens.lengths]).int()
        lengths_on_device = lengths.to(device)
        losses = []
        with _autocast(device):
            x = lower(batch.inputs.values.view(utterances, -1, 3 * MEL_BINS))[0]
            enc = from_enc(upper(x.reshape(utterances, -1, 2 * wide))[0])
            pred = from_pred(predictor(F.pad(embedding(tokens - 1), (0, 0, 1, 0)))[0])
            for first in range(0, utterances, _UTTERANCES_PER_LOSS):
                rows = slice(first, first + _UTTERANCES_PER_LOSS)
                frames, labels = lengths[:, rows].amax(1).tolist()
                logits = output(F.relu(enc[rows, :frames, None] + pred[rows, None, : labels + 1])).float()
                transcripts = tokens[rows, :labels].contiguous(), *lengths_on_device[:, rows]
                losses.append(torchaudio.functional.rnnt_loss(logits, *transcripts, blank=0, reduction="sum"))
        optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    return step


def whole_step(utterances: int, device: torch.device, sizes: Sizes) -> Finding:
    """Time the step with the kernels that are in force, with our stock bodies, and in stock torch with torchaudio."""
    batch = random_batch(utterances, sizes.frames, sizes.classes, device)
    ours = partial(our_step(device, sizes), batch)
    contenders: Contenders = {
        OURS: ours,
        "ours with kernels=torch": partial(run_with, TORCH, ours),
        "torch and torchaudio": partial(stock_step(device, sizes), batch),
    }
    return timing_finding(contenders, device, sizes.rounds)
