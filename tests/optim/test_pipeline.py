"""What holds for every rule."""

import copy
import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, take_steps, weights
from torch import nn

from asr.optim import Adam, Lamb, Muon, ScaledAdam, SgdMaxChange, Wrapped

RULES = [
    partial(Adam, weight_decay=0.1, weight_decay_mode="after_update"),
    Lamb,
    partial(SgdMaxChange, momentum=0.9, cap_momentum=True),
    partial(Muon, ns_precision="float32"),
    ScaledAdam,
    partial(Wrapped, optimizer_class=torch.optim.RMSprop, momentum=0.5),
]
every_rule = pytest.mark.parametrize("rule", RULES, ids=["adam", "lamb", "sgd", "muon", "scaled_adam", "wrapped"])
a_bound = st.sampled_from([math.inf, 0.05, 0.3, 2.0])
bounds = st.fixed_dictionaries(
    dict.fromkeys(["max_grad_value", "max_grad_norm", "max_change_per_layer", "max_change"], a_bound)
)
shapes = st.lists(st.lists(st.integers(0, 6), max_size=2), min_size=2, max_size=3)


@settings(max_examples=16)
@given(st.sampled_from(RULES), bounds, shapes, st.sampled_from([1e-2, 1.0, 1e3]))
def test_the_report_is_what_happened_and_no_cap_is_exceeded(device, rule, bounds, shapes, scale):
    params = weights(device, shapes)
    optimizer = rule(params, lr=0.2, **bounds)
    for step in range(2):
        before = [param.detach().double() for param in params]
        take_steps(optimizer, params, [step], scale)
        report, moved = (
            optimizer.report,
            torch.stack([(new - old).norm() for new, old in zip(params, before, strict=True)]),
        )
        gradients = torch.stack(
            [p.grad.clamp(-bounds["max_grad_value"], bounds["max_grad_value"]).norm() for p in params]
        )
        assert_close([report.layer_change, report.change], [moved, moved.norm()])
        assert_close([report.layer_grad_norm, report.grad_norm], [gradients, gradients.norm()])
        assert_close(report.layer_weight_norm, torch.stack([old.norm() for old in before]))
        assert_close(report.layer_change, report.layer_proposed_change * report.layer_factor * report.model_factor)
        assert_close(report.proposed_change, report.layer_proposed_change.norm())
        assert moved.max() <= bounds["max_change_per_layer"] + 1e-5 and moved.norm() <= bounds["max_change"] + 1e-5
        assert report.change <= bounds["max_change"]


@pytest.mark.slow
@settings(max_examples=8)
@given(st.sampled_from(RULES), bounds, shapes)
def test_splitting_into_groups_changes_nothing(device, rule, bounds, shapes):
    whole, split = weights(device, shapes), weights(device, shapes)
    take_steps(rule(whole, lr=0.2, **bounds), whole, range(2))
    take_steps(rule([{"params": [param]} for param in reversed(split)], lr=0.2, **bounds), split, range(2))
    assert_close(split, whole, 1e-6)


def test_a_module_is_one_layer_and_a_group_may_have_its_own_cap(device):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)).to(device)
    w0, b0, w1, b1 = model.named_parameters()
    groups = [{"params": [w0]}, {"params": [w1, b1], "max_change_per_layer": 1.5}, {"params": [b0]}]
    optimizer = SgdMaxChange(groups, 100.0, max_change=2.0, layers="module")
    before = copy.deepcopy(model)
    take_steps(optimizer, list(model.parameters()), [0])
    flat = [nn.utils.parameters_to_vector(layer.parameters()) for layer in (*model, *before)]
    assert optimizer.report.layer_names == ("0", "1")
    assert_close([(flat[0] - flat[2]).norm().item(), (flat[1] - flat[3]).norm().item()], [0.75, 1.5])
    assert_close(optimizer.report.layer_change.tolist(), [0.75, 1.5])


def test_lambs_ratio_stays_per_tensor_in_a_module(device):
    models = [nn.Linear(3, 3).to(device)]
    models.append(copy.deepcopy(models[0]))
    for model, layers in zip(models, ["tensor", "module"], strict=True):
        take_steps(Lamb(model.named_parameters(), 0.1, layers=layers), list(model.parameters()), range(2))
    assert_close(*(model.state_dict() for model in models), 0)


@every_rule
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_bad_gradient_changes_nothing_and_is_counted(device, rule, bad):
    params = weights(device)
    optimizer = rule(params, lr=0.1, max_grad_value=5.0)
    optimizer.constrain(params[:1])
    take_steps(optimizer, params, [0])
    before = copy.deepcopy([params, optimizer.state_dict()["state"]])
    params[1].grad[2] = bad
    optimizer.step()
    assert_close([params, optimizer.state_dict()["state"]], before, 0)
    report = optimizer.report
    assert report.skipped and not report.grad_norm.isfinite() and report.clip_factor == 1
    assert report.change == report.proposed_change == report.constraint_change == 0 and not report.layer_change.any()
    take_steps(optimizer, params, [1])
    assert not optimizer.report.skipped and optimizer.skipped_steps == 1


@every_rule
def test_a_huge_gradient_is_clipped_like_any_other(device, rule):
    huge, usual = weights(device), weights(device)
    optimizers = [rule(params, lr=0.1, max_grad_norm=1.0) for params in (huge, usual)]
    take_steps(optimizers[0], huge, range(2), 1e30)
    take_steps(optimizers[1], usual, range(2))
    assert_close([*huge, optimizers[0].report.grad_norm / 1e30], [*usual, optimizers[1].report.grad_norm])


@pytest.mark.parametrize("rule", RULES[:5], ids=["adam", "lamb", "sgd", "muon", "scaled_adam"])
def test_the_largest_finite_gradient_leaves_the_state_finite(device, rule):
    params = weights(device)
    optimizer = rule(params, lr=0.1, max_grad_norm=math.inf, max_change=1.0)
    for param in params:
        param.grad = torch.full_like(param, 3e38)
    for _ in range(3):
        optimizer.step()
    assert 0 < optimizer.report.change <= 1 and all(param.isfinite().all() for param in params)
    assert all(value.isfinite().all() for state in optimizer.state.values() for value in state.values())


def test_equal_names_from_several_models_are_separate_layers():
    optimizer = Adam([item for _ in range(3) for item in nn.Linear(1, 1).named_parameters()], 0.1, layers="module")
    assert len(set(optimizer.layer_names)) == 3 and len(set(optimizer.tensor_names)) == 6


def test_max_change_alone_tames_a_huge_gradient(device):
    params = weights(device)
    optimizer = SgdMaxChange(params, 1.0)
    take_steps(optimizer, params, [0], 1e30)
    assert_close([(new - old).norm().item() for new, old in zip(params, weights(device), strict=True)], [0.75] * 3)


@every_rule
def test_gradients_stay_as_they_were(device, rule):
    params = weights(device)
    optimizer = rule(params, lr=10.0, max_grad_value=0.5, max_grad_norm=0.1, max_change=0.1)
    for param in params:
        param.grad = torch.full_like(param, 3.0)
    optimizer.step()
    assert all((param.grad == 3).all() for param in params)


def test_large_tensors_on_several_threads_give_the_plain_paths_result(monkeypatch):
    monkeypatch.setattr("asr.optim._fused_cpu._ELEMENTS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    fused, plain = (
        weights(shapes=[(150_000,), (7,), (2**16,)], dtype=dtype) for dtype in (torch.float32, torch.float64)
    )
    for params in fused, plain:
        take_steps(Lamb(params, 0.1, max_change=1.0), params, range(3))
    assert_close(fused, plain)


@pytest.mark.parametrize(
    ("rule", "arguments"),
    [
        (Adam, dict(betas=(0.9, 1))),
        (Adam, dict(lr=-1)),
        (Adam, dict(lr=math.nan)),
        (Adam, dict(eps=0)),
        (Adam, dict(weight_decay=-0.1)),
        (Adam, dict(weight_decay_mode="l1")),
        (Adam, dict(max_grad_norm=0)),
        (Adam, dict(max_grad_value=-1)),
        (Adam, dict(layers="module")),
        (Lamb, dict(ratio_min=3, ratio_max=2)),
        (Lamb, dict(max_change=math.nan)),
        (SgdMaxChange, dict(max_change_per_layer=0)),
        (SgdMaxChange, dict(momentum=1)),
        (SgdMaxChange, dict(nesterov=True)),
        (Muon, dict(adjust_lr_fn="adamw")),
        (Muon, dict(adam_for="*output.*")),
        (Muon, dict(ns_steps=0)),
        (ScaledAdam, dict(clipping_scale=0)),
        (ScaledAdam, dict(size_update_period=2.5)),
    ],
)
def test_bad_settings_are_refused_at_construction(rule, arguments):
    name = next(iter(arguments))
    with pytest.raises(ValueError, match=name):
        rule(weights(), **{"lr": 0.1} | arguments)
    with pytest.raises(ValueError, match=name):
        rule([{"params": weights(), **arguments}], 0.1)


def test_groups_cannot_disagree_on_a_whole_model_bound():
    first, *rest = weights()
    with pytest.raises(ValueError, match="max_grad_norm spans all parameter groups"):
        Lamb([{"params": rest}, {"params": [first], "max_grad_norm": 5.0}], 0.1)
