import copy

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from asr.ops.lstm import LayerWeights, lstm

pytest.importorskip("triton")
from asr.ops.lstm import gpu
from asr.ops.lstm.gpu_tiles import Tile, Tiles


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch, request):
    """So that a few steps already make several launches, with layers at different chunks."""
    monkeypatch.setattr(gpu, "CHUNK", 2)
    # The interpreter's time goes by the number of tiles.
    if not torch.cuda.is_available() and "shipped" not in request.node.name:
        monkeypatch.setattr(gpu, "ALIGNMENT", 16)
        tile = Tile(rows=4, units=8, depth=16, warps=4, stages=1, programs=2)
        monkeypatch.setattr(gpu, "tiles_for", lambda *_: Tiles(tile, tile))


def weights_of(peer):
    return [LayerWeights(*layer) for layer in peer.all_weights]


def with_gradients(outputs, x, peer):
    factors = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1)).to(outputs.device)
    return [outputs, *torch.autograd.grad((outputs * factors).sum(), [x, *peer.parameters()])]


def compare(device, lengths, inputs, width, layers, dtype=torch.float32, tolerance=1e-5):
    peer = nn.LSTM(inputs, width, layers, batch_first=True)
    real = (torch.arange(max(lengths) + 1) < torch.tensor(lengths)[:, None])[..., None]
    x = torch.randn(*real.shape[:2], inputs)
    mine, padded = copy.deepcopy(peer).to(device), x.masked_fill(~real, torch.nan).to(device).requires_grad_()
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        outputs = lstm(padded, torch.tensor(lengths), weights_of(mine))
    x = x.double().requires_grad_()
    expected = with_gradients(peer.double()(x)[0] * real, x, peer)
    for found, wanted in zip(with_gradients(outputs, padded, mine), expected, strict=True):
        assert (found.cpu() - wanted).norm() <= tolerance * wanted.norm()


@settings(max_examples=5, phases=[Phase.generate])
@given(st.lists(st.integers(0, 5), min_size=1, max_size=4).filter(any), st.integers(1, 9), st.integers(1, 3))
def test_outputs_and_gradients_are_torchs_whatever_the_padding_holds(device, lengths, inputs, layers):
    compare(device, lengths, inputs, 16, layers)


def test_a_width_that_no_tile_divides_and_tiles_that_finish_early(device):
    compare(device, [2, 5, 1, 0, 1, 3, 3], 3, 9, 3)


def test_autocast(device):
    compare(device, [3, 4], 5, 16, 2, torch.bfloat16, 2e-2)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("tiles", [pytest.param(name, marks=pytest.mark.slow) for name in gpu.TILE_CANDIDATES])
def test_the_shipped_tiles_in_bf16(device, tiles):
    if tiles not in gpu.usable_tiles(device):
        pytest.skip("this card has too little shared memory for these tiles")
    with gpu.using_tiles(tiles):
        compare(device, [1] * 30 + [3] * 40, 5, 128, 1, torch.bfloat16, 1e-2)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float32, 1e-5)])
def test_the_shipped_default_tiles_of_each_dtype(device, dtype, tolerance):
    compare(device, [2, 1], 5, 100, 1, dtype, tolerance)


def test_dropout_follows_the_last_layer_and_spares_the_recurrence(device):
    peer, x = nn.LSTM(3, 16).to(device), torch.randn(8, 4, 3, device=device)
    plain, dropped = (lstm(x, torch.full([8], 4), weights_of(peer), dropout) for dropout in (0.0, 0.25))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.06)
    torch.testing.assert_close(dropped, plain * (dropped != 0) / 0.75)


def test_gradients_under_dropout_match_finite_differences(device):
    peer, x = nn.LSTM(3, 16, 2).to(device), torch.randn(2, 3, 3, device=device)
    weight, direction = peer.weight_ih_l0, torch.randn_like(peer.weight_ih_l0)

    def loss(shift):
        torch.manual_seed(5)
        first, second = weights_of(peer)
        layers = [first._replace(weight_ih=weight + shift * direction), second]
        return lstm(x, torch.tensor([2, 3]), layers, 0.5).sum()

    slope = (torch.autograd.grad(loss(0), weight)[0] * direction).sum()
    assert slope.item() == pytest.approx((loss(0.005) - loss(-0.005)).item() / 0.01, rel=5e-3)


def test_a_batch_without_frames(device):
    layers = weights_of(nn.LSTM(3, 4).to(device))
    assert torch.equal(
        lstm(torch.ones(2, 1, 3, device=device), torch.tensor([0, 0]), layers).cpu(), torch.zeros(2, 1, 4)
    )


@pytest.mark.parametrize(
    ("shape", "lengths", "message"),
    [
        ((2, 5, 3), torch.tensor([5, 6]), "between 0 and 5; see utterance 1"),
        ((2, 5, 3), torch.tensor([5]), "must hold 2 integers"),
        ((2, 5, 3), torch.tensor([5, 5], device="meta"), "must be on the CPU"),
        ((2, 5, 7), torch.tensor([5, 5]), r"layer 0 must have the shapes \[\(16, 7\)"),
        ((5, 3), torch.tensor([5]), r"expected x \(B, T, I\)"),
    ],
)
def test_bad_input_is_refused(shape, lengths, message):
    with pytest.raises(ValueError, match=message):
        lstm(torch.zeros(shape), lengths, weights_of(nn.LSTM(3, 4)))
