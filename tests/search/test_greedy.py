import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from asr.models.lstm import LstmTransducer
from asr.models.transducer import TdnnfTransducer
from asr.search import greedy, greedy_search

CLASSES, WIDTH = 6, 8


def talkative(stateless, monotonic):
    shared = dict(width=4, joint_width=WIDTH, monotonic=monotonic)
    settings = TdnnfTransducer(dilations=(1,), **shared) if stateless else LstmTransducer(predictor_width=8, **shared)
    model = settings.build(4, CLASSES, 0).double().eval().requires_grad_(False)
    for param in *model.joint.parameters(), *([] if stateless else model.predictor.parameters()):
        nn.init.normal_(param)
    return model


def plain_loop(model, frames, max_symbols, blank_penalty, max_tokens):
    """It takes the predictor's output from the path of training, over the whole transcript so far."""

    def predict(tokens):
        return model.predictor(model.predictor.contexts(torch.tensor([tokens], dtype=torch.int64)))[0, -1]

    tokens, pred = [], predict([])
    for frame in frames:
        if max_tokens is not None and len(tokens) > max_tokens:
            break
        for _ in range(1 if model.joint.monotonic else max_symbols):
            logits = model.joint.logits(frame, pred) - blank_penalty * (torch.arange(CLASSES) == 0)
            if logits.argmax() < 2:
                break
            tokens.append(int(logits.argmax()))
            pred = predict(tokens)
    return tokens


@pytest.mark.parametrize("stateless", [True, False])
@given(
    seed=st.integers(0, 999),
    monotonic=st.booleans(),
    frames=st.lists(st.integers(0, 25), min_size=1, max_size=4),
    max_symbols=st.integers(1, 4),
    blank_penalty=st.sampled_from([0.0, -3.0, -7.0, 2.0]),
    max_tokens=st.none() | st.integers(1, 12),
)
def test_the_transcripts_are_a_plain_loops(stateless, seed, monotonic, frames, max_symbols, blank_penalty, max_tokens):
    torch.manual_seed(seed)
    model, enc = talkative(stateless, monotonic), 2 * torch.randn(len(frames), max(frames), WIDTH).double()
    limits = max_symbols, blank_penalty, max_tokens
    expected = [plain_loop(model, row[:count], *limits) for row, count in zip(enc, frames, strict=True)]
    assert greedy_search(model, enc, torch.tensor(frames), *limits) == expected


@pytest.mark.parametrize(("monotonic", "counts"), [(False, [330, 300, 30, 0]), (True, [301, 10, 1, 0])])
def test_mlperfs_limits_stop_a_model_that_never_says_blank(monotonic, counts):
    model = talkative(True, monotonic)
    model.joint.output.bias[3] = 1e3
    found = greedy_search(model, torch.zeros(4, 400, WIDTH).double(), torch.tensor([400, 10, 1, 0]), 30, 0.0, 300)
    assert found == [[3] * count for count in counts]


def test_a_gpu_is_not_waited_for_in_each_frame(monkeypatch):
    model, fetches = talkative(False, False), []
    model.joint.output.bias[0] = 1e3
    monkeypatch.setitem(greedy._ROUNDS_PER_FETCH, "cpu", greedy._ROUNDS_PER_FETCH["cuda"])
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: fetches.append(tensor) or tensor)
    assert greedy_search(model, torch.zeros(2, 250, WIDTH).double(), torch.tensor([250, 9]), 30) == [[], []]
    assert [len(fetched) for fetched in fetches] == [2, 1]
