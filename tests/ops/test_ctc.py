import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from asr.ops import ctc_loss


@settings(max_examples=15)
@given(sizes=st.lists(st.tuples(st.integers(1, 12), st.integers(0, 6)), min_size=1, max_size=3))
def test_matches_torch_and_leaves_out_what_does_not_fit(device, sizes):
    frames, labels = torch.tensor(sizes).T
    logits = torch.randn(len(sizes), int(frames.max()), 3, requires_grad=True)
    targets, weights = torch.randint(1, 3, (len(sizes), 6)), torch.rand(len(sizes))
    arguments = logits.log_softmax(2).transpose(0, 1), targets, frames, labels
    expected = F.ctc_loss(*arguments, reduction="none", zero_infinity=True)
    found, fits = ctc_loss(logits.to(device), targets[:, : int(labels.max())], frames, labels)
    assert fits.tolist() == F.ctc_loss(*arguments, reduction="none").isfinite().tolist()
    torch.testing.assert_close(found.cpu(), expected)
    gradients = [torch.autograd.grad(loss.cpu(), logits, weights) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)


def test_matches_brute_force(device):
    logits = torch.randn(1, 5, 3)
    probs, total = logits[0].softmax(1), 0
    for path in itertools.product(range(3), repeat=5):
        if [symbol for symbol, _ in itertools.groupby(path) if symbol] == [1, 1, 2]:
            total += probs[range(5), path].prod()
    loss, _ = ctc_loss(logits.to(device), torch.tensor([[1, 1, 2]]), torch.tensor([5]), torch.tensor([3]))
    assert loss.item() == pytest.approx(-total.log().item(), rel=1e-5)


def test_a_logit_that_is_not_a_number_spoils_the_gradient_of_its_own_utterance_alone(device):
    logits = torch.randn(2, 4, 3, device=device)
    logits[0, 1, 2] = torch.nan
    losses, _ = ctc_loss(logits.requires_grad_(), torch.tensor([[1], [2]]), torch.tensor([4, 4]), torch.tensor([1, 1]))
    losses.sum().backward()
    assert losses.isfinite().tolist() == logits.grad.isfinite().flatten(1).all(1).tolist() == [False, True]
