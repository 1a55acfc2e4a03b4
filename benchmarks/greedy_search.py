"""Times greedy search with MLPerf's predictor and joint network, beside a plain loop over utterances and frames."""

import torch
from timing import DEVICE, header, race
from torch import Tensor

from asr.models.lstm import LstmTransducer
from asr.models.transducer import Transducer
from asr.search import greedy_search
from asr.text.units import BLANK, UNKNOWN

MAX_SYMBOLS = 30
MAX_TOKENS = 300
FRAMES_PER_TOKEN = 3.8


def plain_loop(model: Transducer, enc: Tensor, frames: Tensor) -> list[list[int]]:
    """Search one utterance and one frame at a time, running the predictor only after a token."""
    transcripts = []
    for utterance, count in zip(enc, frames.tolist(), strict=True):
        state = model.predictor.start(1, DEVICE)
        pred = model.predictor.output(state)
        tokens: list[int] = []
        for frame in utterance[:count]:
            if len(tokens) > MAX_TOKENS:
                break
            for _ in range(MAX_SYMBOLS):
                best = model.joint.logits(frame, pred).argmax(1)
                token = int(best)
                if token in (BLANK, UNKNOWN):
                    break
                tokens.append(token)
                state = model.predictor.advance(state, best)
                pred = model.predictor.output(state)
        transcripts.append(tokens)
    return transcripts


def talk_like_speech(model: Transducer, enc: Tensor, frames: Tensor) -> None:
    """Make a random model emit tokens about as often as speech does.

    A random model would repeat one token up to the limit. So each token is made unlikely after itself, and blank's bias
    is found by bisection.
    """
    predictor = model.predictor
    tokens = torch.arange(model.joint.output.out_features, device=DEVICE)
    for name, param in predictor.named_parameters():
        param.mul_(6 if "weight_ih" in name else 1)
    after = predictor.output(predictor.advance(predictor.start(len(tokens), DEVICE), tokens))
    model.joint.output.weight[:] = -torch.nn.functional.normalize(after - after.mean(0))
    low, high = 0.0, 8.0
    for _ in range(9):
        middle = (low + high) / 2
        model.joint.output.bias[BLANK] = middle
        count = sum(map(len, greedy_search(model, enc, frames, MAX_SYMBOLS, 0.0, MAX_TOKENS)))
        low, high = (middle, high) if count * FRAMES_PER_TOKEN > frames.sum() else (low, middle)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    size, longest = (64, 250) if DEVICE.type == "cuda" else (8, 50)
    settings = LstmTransducer(width=1)  # search does not run the encoder
    model = settings.build(1, 1024, 0).to(DEVICE).eval()
    frames = torch.linspace(longest, 0.68 * longest, size).long()
    enc = torch.randn(size, longest, settings.joint_width).to(DEVICE)
    talk_like_speech(model, enc, frames)
    found: dict[str, list[list[int]]] = {}
    times = race(
        {
            "ours": lambda: found.update(ours=greedy_search(model, enc, frames, MAX_SYMBOLS, 0.0, MAX_TOKENS)),
            "plain": lambda: found.update(plain=plain_loop(model, enc, frames)),
        },
        3,
    )
    same = sum(ours == plain for ours, plain in zip(found["ours"], found["plain"], strict=True))
    counts = [len(tokens) for tokens in found["ours"]]
    print(f"{header()}; {size} utterances, {int(frames.sum()):,} frames, {sum(counts):,} tokens, at most {max(counts)}")
    print(
        f"greedy search: {times['ours']:.1f} ms, a plain loop {times['plain']:.1f} ms: "
        f"{times['plain'] / times['ours']:.1f}× as fast; {same} of {size} transcripts are the same"
    )


if __name__ == "__main__":
    main()
