import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close

from asr.models.chain import TdnnfChain
from asr.models.layers import frame_mask, masked_linear, splice, spliced_linear
from asr.ops import unpadded_linear as op


@pytest.fixture(autouse=True, scope="module")
def at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(op, "_FEWEST_WEIGHTS", 0)
        patch.setattr(op, "_FEWEST_FRAMES_A_THREAD", 0)
        yield


@given(lengths=st.lists(st.integers(0, 6), min_size=1, max_size=4), has_bias=st.booleans())
def test_real_frames_and_gradients_are_torchs_and_padding_is_never_read(lengths, has_bias):
    torch.manual_seed(sum(lengths))
    x = torch.randn(len(lengths), 6, 3, requires_grad=True)
    weight = torch.randn(5, 3, requires_grad=True)
    bias = torch.randn(5, requires_grad=True) if has_bias else None
    leaves = [x, weight, bias] if has_bias else [x, weight]
    mask = frame_mask(torch.tensor(lengths), x)
    grad = torch.randn(len(lengths), 6, 5)
    poison = torch.where(mask == 0, torch.nan, 0.0)
    found, expected = (
        (y, *torch.autograd.grad(y, leaves, grad))
        for y in (op.unpadded_linear(x + poison, weight, bias, mask), F.linear(x, weight, bias) * mask)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("front", [dict(channels=2, full_rate_layers=0), dict(channels=0, full_rate_layers=1)])
def test_a_chain_model_trains_as_it_does_with_the_padding_multiplied(front, monkeypatch):
    model = TdnnfChain(8, 4, 6, dilations=(0, 1, 3), dropout=0.2, **front).build(5, 7, 7).double()
    features = torch.randn(3, 30, 5, dtype=torch.float64)

    def outcome():
        torch.manual_seed(0)
        outputs, frames, xent_logits = model(features, torch.tensor([30, 4, 20]), 0.5)
        real = (outputs + xent_logits.sin()) * frame_mask(frames, outputs)
        return real, *torch.autograd.grad(real.square().sum(), list(model.parameters()))

    found = outcome()
    monkeypatch.setattr(op, "_FEWEST_WEIGHTS", 10**9)
    assert_close(found, outcome())


def test_a_layer_of_a_users_class_is_called():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer = Doubling(3, 2, bias=False)
    x = torch.randn(2, 4, 3)
    mask = torch.ones(2, 4, 1)
    assert_close(masked_linear(layer, x, mask), layer(x))
    assert_close(spliced_linear(layer, x[..., :1], 1, mask), layer(splice(x[..., :1], 1)))


def test_a_backward_hook_fires():
    layer = torch.nn.Linear(3, 2)
    calls = []
    layer.register_full_backward_hook(lambda *arguments: calls.append(arguments))
    masked_linear(layer, torch.randn(2, 4, 3, requires_grad=True), torch.ones(2, 4, 1)).sum().backward()
    assert len(calls) == 1


def test_a_layer_with_a_hook_is_called():
    layer = torch.nn.Linear(3, 2)
    layer.register_forward_hook(lambda _layer, _inputs, output: output + 1)
    x = torch.randn(2, 4, 3)
    assert_close(masked_linear(layer, x, torch.ones(2, 4, 1)), F.linear(x, layer.weight, layer.bias) + 1)
