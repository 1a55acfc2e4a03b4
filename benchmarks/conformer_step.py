"""Training steps of mini_librispeech/conformer with three sizes of encoder, in bf16 and in float32.

The batch is made up, with the length and the number of tokens of that corpus's usual utterances.
"""

import argparse
import statistics
import time

import torch
from timing import DEVICE, ON_GPU, header

from asr.compose import compose
from asr.models.transducer import Transducer
from asr.ops import ctc_loss

ENCODERS = "conformer_tiny", "conformer", "conformer_medium"
UTTERANCES = 8
FRAMES = 1400  # of 10 ms
TOKENS = 115


def audio_seconds_per_second(encoder: str, bf16: bool, steps: int) -> tuple[int, float]:
    """Return the model's number of parameters, and its speed by a GPU's wall time or by a CPU's processor time."""
    settings = compose("mini_librispeech/conformer", [f"encoder={encoder}"])
    bins = settings.features.dimension
    classes = settings.units.pieces
    model = settings.model.build(bins, classes, classes).to(DEVICE)
    assert isinstance(model, Transducer)
    optimizer = settings.optim.build(model.named_parameters())
    features = torch.randn(UTTERANCES, FRAMES, bins, device=DEVICE)
    tokens = torch.randint(1, classes, (UTTERANCES, TOKENS), device=DEVICE)
    lengths = torch.full((UTTERANCES,), FRAMES)
    labels = torch.full((UTTERANCES,), TOKENS)
    clock = time.perf_counter if ON_GPU else time.process_time
    seconds = []
    for _ in range(1 + steps):
        start = clock()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
            enc, frames, ctc_logits = model.encode(features, lengths)
            assert ctc_logits is not None
            pred = model.predictor(model.predictor.contexts(tokens))
            losses = model.joint(enc, pred, tokens, frames, labels) + ctc_loss(ctc_logits, tokens, frames, labels)[0]
        (losses.sum() / int(frames.sum())).backward()
        optimizer.step()
        optimizer.zero_grad()
        if ON_GPU:
            torch.cuda.synchronize()
        seconds.append(clock() - start)
    parameters = sum(param.numel() for param in model.parameters())
    return parameters, UTTERANCES * FRAMES / 100 / statistics.median(seconds[1:])  # the first step warms up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--encoders", nargs="+", default=ENCODERS)
    options = parser.parse_args()
    torch.set_flush_denormal(True)  # as `asr run` does
    print(f"{header()}; seconds of audio in a second of training")
    for encoder in options.encoders:
        parameters, in_bf16 = audio_seconds_per_second(encoder, True, options.steps)
        _, in_float32 = audio_seconds_per_second(encoder, False, options.steps)
        print(f"  {encoder}, {parameters:,} parameters: bf16 {in_bf16:.0f}, float32 {in_float32:.0f}", flush=True)


if __name__ == "__main__":
    main()
