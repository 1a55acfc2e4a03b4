"""NaturalGradientSgd in a user's own loop."""

import copy
import gc
import io
import pickle
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from optim.natural_gradient.restatement import ByFrames, ByGradient
from optim.natural_gradient.small_model import batch, loss_of, new_model, new_optimizer, plainly_trained, train, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

from asr.errors import UserError
from asr.optim import NaturalGradientSgd, SgdMaxChange

STEPS = range(16)  # these go past the first updates, to the one at step 14
NO_CAPS = dict(max_change=torch.inf, max_change_per_layer=torch.inf)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def plain():
    return plainly_trained(STEPS)


def assert_same(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def as_matrix(layer, of=lambda param: param):
    parts = [of(param).detach().reshape(len(param), -1) for param in layer.parameters()]
    return torch.cat(parts, 1).numpy()


def restated_steps(steps, rows_that_count):
    """Train with the restatement, at a falling learning rate, with a momentum of 0.5 and a weight decay of 0.3."""
    model = new_model()
    by_frames = {layer: ByFrames(3, 2) for layer in (model.temporal, model.spliced, model.first, model.second)}
    by_frames[model.output] = ByFrames(3, 1)
    by_gradient = ByGradient(3, 2)
    seen = {}

    def keep(layer, inputs, output):
        seen[layer] = [inputs[0].detach()]
        output.register_hook(seen[layer].append)
        return output.clone()  # the model changes it in place

    for layer in by_frames:
        layer.register_forward_hook(keep)
    buffers = dict.fromkeys(model.children(), 0)
    for step in steps:
        model.zero_grad()
        loss_of(model, step).backward()
        real = batch(step, model.output.weight)[2]
        for layer in model.children():
            direction = as_matrix(layer, lambda param: param.grad)
            if layer is model.planar:
                direction = by_gradient(direction)
            elif layer in by_frames:
                x, derivatives = seen[layer]
                counts = rows_that_count(real)
                if layer is model.temporal:  # the next layer reads it two frames past the end
                    x = F.unfold(x[:, :, None], (1, 3), dilation=(1, 2), padding=(0, 2)).mT
                    derivatives = derivatives.mT
                    counts = rows_that_count(F.pad(real, (2, -2), value=True))
                x = F.pad(x, (0, int(layer.bias is not None)), value=1)
                direction = by_frames[layer](x[counts].numpy(), derivatives[counts].numpy())
            buffers[layer] = 0.5 * buffers[layer] + 0.01 * 0.9**step * (direction + 0.3 * as_matrix(layer))
            changes = np.split(0.5 * buffers[layer], [layer.weight[0].numel()], 1)
            for param, change in zip(layer.parameters(), changes, strict=False):
                param.data -= torch.from_numpy(change).reshape(param.shape)
    return weights(model)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "says_all_are_real"),
    [(torch.float64, 1e-9, False), (torch.float32, 1e-5, False), slow(torch.float32, 1e-5, True)],
)
def test_steps_equal_a_restatement_on_the_real_rows(dtype, tolerance, says_all_are_real):
    model = new_model(dtype)
    optimizer = new_optimizer(model, momentum=0.5, weight_decay=0.3, **NO_CAPS)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in STEPS:
        with optimizer.real_rows(torch.ones(4, 12)) if says_all_are_real else nullcontext():
            train(model, optimizer, [step])
        schedule.step()
    expected = restated_steps(STEPS, torch.ones_like if says_all_are_real else lambda real: real)
    assert_same(weights(model).double(), expected, tolerance)


def in_micro_batches(model, step):
    for part in slice(0, 1), slice(1, 4):
        loss_of(model, step, part).backward()


def among_passes_that_do_not_count(model, step):
    loss_of(model, 100).backward()
    model.zero_grad()
    (torch.nan * loss_of(model, 100)).backward()
    loss = loss_of(model, step)
    model.zero_grad()  # many loops call it between the forward and the backward pass
    loss.backward()
    loss_of(model, 101)
    (0 * loss_of(model, 102)).backward()


def with_checkpointing(model, step):
    checkpoint(loss_of, model, step, use_reentrant=False).backward()


@pytest.mark.parametrize("backward", [in_micro_batches, among_passes_that_do_not_count, slow(with_checkpointing)])
def test_the_step_depends_only_on_the_batch(plain, backward):
    model = new_model()
    assert_same(train(model, new_optimizer(model), STEPS, backward), plain)


@pytest.mark.slow
def test_a_grad_scaler_whose_scale_grows_changes_nothing():
    model = new_model(torch.float32)
    optimizer = new_optimizer(model, max_grad_value=2.0)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    for step in STEPS:
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(weights(model), plainly_trained(STEPS, torch.float32, max_grad_value=2.0), 1e-6)


@pytest.mark.parametrize("settings", [{"momentum": 0.5}, slow({"backstitch": 0.3})])
def test_skipped_steps_leave_no_trace(settings):
    def trained(steps):
        model = new_model(torch.float32)
        optimizer = new_optimizer(model, **settings)
        for step in steps:
            optimizer.zero_grad()
            optimizer.step(
                lambda step=step: (loss_of(model, step or 0) * (torch.inf if step is None else 1)).backward()
            )
        return weights(model), int(optimizer.skipped_steps)

    found, skipped = trained([None, 0, 1, None, *range(2, 12), None, 12, 13, None, 14, 15])
    assert torch.equal(found, trained(STEPS)[0]) and skipped == 4


@pytest.mark.parametrize("stop", [slow(0), 13])
def test_a_saved_state_and_a_copy_both_go_on_exactly(stop):
    model = new_model(torch.float32)
    optimizer = new_optimizer(model, momentum=0.5)
    train(model, optimizer, range(stop))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    copies = copy.deepcopy((model, optimizer))
    expected = train(model, optimizer, STEPS[stop:])

    model = new_model(torch.float32)
    optimizer = new_optimizer(model)
    for each, state in zip((model, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(state)
    assert torch.equal(train(model, optimizer, STEPS[stop:]), expected)
    assert torch.equal(train(*copies, STEPS[stop:]), expected)


def test_the_report_and_the_clips_are_those_of_the_gradient_itself():
    bounds = dict(max_grad_value=1.0, max_grad_norm=2.0, layers="module")
    model, twin = new_model(torch.float32), new_model(torch.float32)
    optimizer, sgd = new_optimizer(model, **bounds), SgdMaxChange(twin.named_parameters(), 0.01, **bounds)
    before = weights(model)
    after = train(model, optimizer, [0])
    train(twin, sgd, [0])
    for figure in "grad_norm", "clip_factor", "clamped", "layer_grad_norm", "layer_weight_norm":
        torch.testing.assert_close(getattr(optimizer.report, figure), getattr(sgd.report, figure))
    assert sgd.report.clamped > 0 and sgd.report.clip_factor < 1
    torch.testing.assert_close(optimizer.report.change, (after - before).norm())
    torch.testing.assert_close(model.norm.weight, twin.norm.weight)
    assert optimizer.describe_layers()[-1] == "  2 tensors with plain SGD: norm.weight, norm.bias"


def test_copies_of_the_model_have_only_the_users_hooks_and_a_dropped_optimizer_leaves_none():
    model = new_model()
    model.first.register_forward_hook(print)
    optimizer = new_optimizer(model)
    assert b"natural_gradient.taps" not in pickle.dumps(model)
    assert list(copy.deepcopy(model).first._forward_hooks.values()) == [print]
    # In another process, a new hook could get a leftover id, and would then be called with one argument too many.
    assert not pickle.loads(pickle.dumps(model)).first._forward_hooks_with_kwargs
    assert len(model.first._forward_hooks) == 2
    del optimizer
    gc.collect()
    assert list(model.first._forward_hooks.values()) == [print]


@pytest.mark.slow
def test_a_layer_may_be_frozen_thawed_or_converted_after_the_optimizer_is_built(plain):
    model = new_model(torch.float32)
    optimizer = new_optimizer(model)
    assert_same(train(model.double(), optimizer, STEPS), plain)

    model = new_model()
    optimizer = new_optimizer(model)
    model.first.requires_grad_(False)
    train(model, optimizer, range(3))
    assert torch.equal(model.first.weight, new_model().first.weight)
    model.first.requires_grad_(True)
    train(model, optimizer, [3])
    assert all(layer["inputs"] for layer in optimizer.state_dict()["natural_gradient"]["layers"].values())


def test_bf16_autocast_stays_near_float32():
    def in_bf16(model, step):
        with torch.autocast("cpu", torch.bfloat16):
            loss_of(model, step).backward()

    model = new_model(torch.float32)
    start = weights(model)
    expected = plainly_trained(range(3), torch.float32)
    assert (train(model, new_optimizer(model), range(3), in_bf16) - expected).norm() < 0.05 * (expected - start).norm()


def test_backstitch_repeats_the_dropout_mask():
    model = nn.Sequential(nn.Linear(3, 30), nn.Dropout())
    optimizer = NaturalGradientSgd(model, 0.1, backstitch=0.3)
    dropped = []

    def closure():
        output = model(torch.randn(5, 3))
        dropped.append(output == 0)
        output.sum().backward()

    optimizer.step(closure)
    optimizer.step(closure)
    assert torch.equal(dropped[0], dropped[1]) and not torch.equal(dropped[1], dropped[2])


def test_a_weight_that_is_used_without_its_module_is_pointed_out():
    layer = nn.Sequential(nn.Linear(4, 4))
    optimizer = NaturalGradientSgd(layer, 0.1)
    F.linear(torch.randn(9, 4), layer[0].weight).sum().backward()
    with pytest.warns(UserWarning, match="0 got a gradient without being called"):
        optimizer.step()


def test_a_mask_that_fits_no_layer_is_pointed_out():
    layer = nn.Linear(4, 4)
    optimizer = NaturalGradientSgd(layer, 0.1)
    with warnings.catch_warnings(action="error"), optimizer.real_rows(torch.ones(2, 9)):
        layer(torch.ones(2, 9, 4))
    with pytest.warns(UserWarning, match=r"fits no layer.*such as \(2, 9\)"), optimizer.real_rows(torch.ones(2, 9, 1)):
        layer(torch.ones(2, 9, 4))


def test_wrong_uses_are_refused():
    model = new_model()
    with pytest.raises(UserError, match="pass the model itself"):
        NaturalGradientSgd(model.parameters(), 0.1)
    with pytest.raises(UserError, match="unless momentum is 0"):
        new_optimizer(model, momentum=0.5, backstitch=0.3)
    with pytest.raises(UserError, match="closure"):
        new_optimizer(model, backstitch=0.3).step()
    with pytest.raises(UserError, match=r"set optimizer\.sequences"):
        train(model, new_optimizer(model, l2=0.1), [0])
    optimizer = new_optimizer(model)
    train(model, optimizer, [0])
    with pytest.raises(ValueError, match="rank_in and rank_out"):
        new_optimizer(model, rank_in=2).load_state_dict(optimizer.state_dict())


def test_l2_is_a_weight_decay_that_counts_the_sequences():
    model, twin = new_model(torch.float32), new_model(torch.float32)
    optimizer = SgdMaxChange(model.parameters(), 0.01, l2=0.25, **NO_CAPS)
    optimizer.sequences = 4
    expected = train(twin, torch.optim.SGD(twin.parameters(), 0.01, weight_decay=2.0), range(2))
    assert_same(train(model, optimizer, range(2)), expected, 1e-6)


def test_a_pickle_from_before_l2_goes_on_without_it():
    model, twin = new_model(torch.float32), new_model(torch.float32)
    optimizer = SgdMaxChange(model.parameters(), 0.01)
    del optimizer.defaults["l2"], optimizer.param_groups[0]["l2"]
    found = train(*pickle.loads(pickle.dumps((model, optimizer))), [0])
    assert torch.equal(found, train(twin, SgdMaxChange(twin.parameters(), 0.01), [0]))
