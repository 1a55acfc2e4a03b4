import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close

from asr.models.layers import splice, spliced_linear
from asr.ops.norm_block import NormSettings, norm_block


def by_torchs_batch_norm(x, mask, gain, bypass, running_mean, running_var, options):
    """torch's own batch norm, on the real frames alone."""
    real = mask[..., 0] != 0
    rows = x[real].relu() if options.relu else x[real]
    running_mean.lerp_(rows.detach().mean(0), options.momentum)
    running_var.lerp_(rows.detach().var(0, correction=0), options.momentum)
    out = torch.zeros_like(x).index_put((real,), F.batch_norm(rows, None, None, training=True, eps=options.eps))
    return out * (1 if gain is None else gain) + (0 if bypass is None else options.bypass_scale * bypass)


def outcome(op, lengths, width, relu, extras, device="cpu", dtype=torch.float32, offset=0.3):
    draw = torch.Generator().manual_seed(sum(lengths))
    x, bypass, grad = torch.randn(3, len(lengths), max(lengths), width, generator=draw).to(device, dtype)
    x = (x + offset).requires_grad_()
    bypass = bypass.requires_grad_() if extras else None
    gain = torch.rand(len(lengths), 2, width, generator=draw).to(x)[:, :1] if extras else None  # not contiguous
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None])[..., None].float().to(device)
    running = torch.rand(2, width, generator=draw).to(x)
    out = op(x, mask, gain, bypass, *running, NormSettings(relu, 0.66, 0.1, 1e-2))
    return out, running, *torch.autograd.grad(out, [x, bypass] if extras else [x], grad)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 40), max_size=3), st.sampled_from([1, 5, 70]), st.booleans(), st.booleans())
def test_matches_torchs_batch_norm_over_the_real_frames(device, monkeypatch, lengths, width, relu, extras):
    monkeypatch.setattr("asr.ops.norm_block.gpu.MOST_PARTS", 2)  # so that a program merges several tiles
    case = [*lengths, 4], width, relu, extras
    assert_close(outcome(norm_block, *case, device), outcome(by_torchs_batch_norm, *case, dtype=torch.float64), 1e-4)


def test_a_bf16_input_gives_a_float32_result(device):
    def in_bf16(x, *rest):
        out = norm_block(x.bfloat16(), *rest)
        assert out.dtype == torch.float32
        return out

    case = [40, 7], 70, True, True
    assert_close(outcome(in_bf16, *case, device), outcome(by_torchs_batch_norm, *case, dtype=torch.float64), 3e-2)


def test_a_mean_far_above_the_deviation_loses_no_precision(device):
    case = [50, 31], 3, False, False
    expected = outcome(by_torchs_batch_norm, *case, dtype=torch.float64, offset=1000)
    assert_close(outcome(norm_block, *case, device, offset=1000), expected, 1e-3)


def test_a_nan_shows_in_its_channel_and_spares_the_running_statistics(device):
    x = torch.randn(2, 5, 3, device=device)
    x[0, 1, 2] = torch.nan
    running = torch.ones(2, 3, device=device)
    out = norm_block(x, torch.ones(2, 5, 1, device=device), None, None, *running, NormSettings(True, 0.66, 0.1, 1e-5))
    assert out.isnan().all(1).all(0).tolist() == [False, False, True]
    assert (running == 1).all(0).tolist() == [False, False, True]


def test_the_number_of_threads_changes_nothing(monkeypatch):
    monkeypatch.setattr("asr.ops.norm_block.cpu._ELEMENTS_A_THREAD", 1)
    found = []
    for threads in 1, 3:
        monkeypatch.setattr("torch.get_num_threads", lambda threads=threads: threads)
        found.append(outcome(norm_block, [9, 4, 7, 8], 5, True, True))
    assert_close(*found, 0)


@pytest.mark.parametrize(("frames", "dilation"), [(9, 1), (9, 3), (2, 3)])
def test_multiplying_before_the_splice_gives_the_same(frames, dilation):
    layer = torch.nn.Linear(12, 2, bias=False)
    x = torch.randn(2, frames, 4, requires_grad=True)
    grad = torch.randn(2, frames, 2)
    found, expected = (
        (y, *torch.autograd.grad(y, [x, layer.weight], grad))
        for y in (spliced_linear(layer, x, dilation), layer(splice(x, dilation)))
    )
    assert_close(found, expected)
