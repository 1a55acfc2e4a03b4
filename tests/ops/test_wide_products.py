from unittest import mock

import pytest
import torch
from support import assert_close
from torch import nn

from asr.ops.joint_rnnt import cpu_products
from asr.ops.wide_products import fast_wide_products


@pytest.mark.parametrize("shape", [(1024,), (2, 5, 1024), (2, 0, 1024)])
@pytest.mark.parametrize("bias", [True, False])
def test_only_wide_layers_without_a_gradient_are_taken_over_and_give_the_same(shape, bias):
    model = nn.Sequential(nn.Linear(1024, 1024, bias), nn.Linear(1024, 3))
    x = torch.randn(*shape, 2)[..., 0]  # which is not contiguous
    expected = model(x)
    with mock.patch.object(cpu_products, "linear", wraps=cpu_products.linear) as linear, fast_wide_products(model):
        assert model(x).requires_grad and not linear.called
        with torch.no_grad():
            assert_close(model(x), expected)
    assert linear.call_count == (x.numel() > 0)


def test_a_wide_lstm_cell_gives_the_same():
    cell, x, state = nn.LSTMCell(512, 512), torch.randn(3, 512), torch.randn(3, 2, 512).unbind(1)
    with torch.no_grad(), mock.patch.object(cpu_products, "linear", wraps=cpu_products.linear) as linear:
        expected = cell(x, state)
        with fast_wide_products(cell):
            assert_close(torch.stack(cell(x, state)), torch.stack(expected))
    assert linear.call_count == 2
