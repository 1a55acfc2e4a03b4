import random

import kaldialign
import pytest
import torch

from asr.ops import edit_distance
from asr.ops.edit_distance import reference


def count(pairs, device):
    sides = [[torch.tensor(pair[side], dtype=torch.int64) for pair in pairs] for side in (0, 1)]
    padded = [torch.nn.utils.rnn.pad_sequence(side, batch_first=True).to(device) for side in sides]
    return edit_distance(*padded, *(torch.tensor([len(x) for x in side]) for side in sides)).tolist()


def random_pairs(number, longest_ref, longest_hyp):
    draw = random.Random(number)
    return [
        [draw.choices(range(3), k=draw.randint(0, most)) for most in (longest_ref, longest_hyp)] for _ in range(number)
    ]


def assert_exact(pairs, device):
    for (ref, hyp), counts in zip(pairs, count(pairs, device), strict=True):
        assert tuple(counts) == reference.edit_distance(ref, hyp)
        assert sum(counts) == kaldialign.edit_distance(ref, hyp)["total"]


def test_random_pairs_with_many_ties(device):
    assert_exact([*random_pairs(60, 9, 9), ([], []), ([1], []), ([], [1, 2])], device)


def test_references_longer_than_one_strip(device, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("asr.ops.edit_distance.gpu"), "MAX_BLOCK", 4)
    assert_exact(random_pairs(25, 14, 12), device)


def test_ties_follow_compute_wer(device):
    assert count([([0, 1], [1, 0])], device) == [[1, 1, 0]]


def test_lengths_beyond_the_input_are_refused():
    tokens = torch.zeros(1, 2, dtype=torch.int64)
    with pytest.raises(ValueError, match="hyp_lengths must lie between 0 and 2"):
        edit_distance(tokens, tokens, torch.tensor([2]), torch.tensor([3]))
