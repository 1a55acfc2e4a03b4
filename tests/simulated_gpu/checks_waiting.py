"""The kernels whose programs wait for each other, with those programs interleaved at random."""

import pytest
import torch
from lfmmi_support import graph_with_hubs
from support import assert_close
from torch import nn

from asr.ops.lfmmi import denominator, reference
from asr.ops.lstm import LayerWeights, gpu, gpu_steps, lstm
from asr.ops.lstm.gpu_tiles import Tile, Tiles
from simulated_gpu import Deadlock, interleaved, simulating


@pytest.fixture
def six_lstm_programs(monkeypatch):
    with simulating(multiprocessors=6):
        monkeypatch.setattr(gpu, "CHUNK", 2)
        tile = Tile(rows=2, units=8, depth=16, warps=4, stages=1, programs=1)
        monkeypatch.setattr(gpu, "tiles_for", lambda *_: Tiles(tile, tile))
        yield


def lstm_results(device):
    torch.manual_seed(0)
    peer = nn.LSTM(3, 16, 2).to(device)
    x = torch.randn(3, 4, 3).to(device).requires_grad_()
    outputs = lstm(x, torch.tensor([4, 2, 3]), [LayerWeights(*layer) for layer in peer.all_weights])
    return [outputs, *torch.autograd.grad(outputs.square().sum(), [x, *peer.parameters()])]


def check_denominator():
    graph = graph_with_hubs()
    outputs = torch.randn(3, 7, dtype=torch.float64, requires_grad=True)
    found = denominator(outputs[None].float().cuda(), torch.tensor([3]), graph, leak=0.1)
    expected = reference.log_likelihood(outputs, graph, 0.1)
    assert_close(found.log_likelihood[0], expected)
    assert_close(found.posteriors[0], torch.autograd.grad(expected, outputs)[0])


@pytest.mark.parametrize("resident", [None, 2])
def test_the_lstm_is_right_however_few_of_its_programs_are_resident(six_lstm_programs, resident):
    with interleaved(seed=0, resident=resident):
        assert_close(lstm_results("cuda"), lstm_results("cpu"))


def test_the_lstm_is_wrong_without_its_wait(six_lstm_programs, monkeypatch):
    monkeypatch.setattr(gpu_steps, "_wait", lambda counter, target: None)
    with interleaved(seed=0):
        assert lstm_results("cuda")[0].isnan().any()


def test_the_denominator_is_right_with_three_programs():
    with simulating(multiprocessors=3, large_blocks=False), interleaved(seed=0):
        check_denominator()


def test_the_denominator_would_deadlock_without_its_cooperative_launch():
    with simulating(multiprocessors=3, large_blocks=False), interleaved(seed=0, resident=2), pytest.raises(Deadlock):
        check_denominator()
