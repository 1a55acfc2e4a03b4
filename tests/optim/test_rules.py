"""A rule for each parameter group, and rules in plain torch that run before a step is known to be finite."""

import copy
import io
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import assert_close, take_steps, weights
from torch import nn

from asr.compose import compose
from asr.errors import UserError
from asr.optim import Adam, Lamb, Muon, NaturalGradientSgd, Pipeline, ScaledAdam, SgdMaxChange, Wrapped
from asr.training.bounds import BoundTally, describe_bounds, describe_rules

UNBOUNDED = dict(max_grad_norm=math.inf, max_change_per_layer=math.inf, max_change=math.inf)


class Normalised(Pipeline):
    """Its direction is not a number where the gradient is 0."""

    def __init__(self, params, lr, decay=0.5, **bounds):
        super().__init__(params, {"lr": lr, "decay": decay}, **bounds)

    def init(self, weight, group):
        return {"mean": torch.zeros_like(weight), "last": torch.zeros_like(weight)}

    def direction(self, weight, gradient, state, group):
        state["mean"].lerp_(gradient / gradient.norm(), 1 - group["decay"])
        before, state["last"] = state["last"], gradient
        return state["mean"] + before / state["step"]


class CountingOnTheHost(Normalised):
    def direction(self, weight, gradient, state, group):
        state["calls"] = state.get("calls", 0) + 1
        return super().direction(weight, gradient, state, group) / state["calls"]


@pytest.mark.parametrize(
    ("rule", "alone"),
    [
        ("lamb", Lamb),
        ("sgd", SgdMaxChange),
        ("muon", partial(Muon, weight_decay=0.2)),
        ("scaled_adam", partial(ScaledAdam, clipping_scale=None, betas=(0.9, 0.999))),
        (Normalised, Normalised),
    ],
)
def test_each_group_steps_as_its_rule_would_alone_and_resumes(rule, alone):
    def build(params):
        groups = [{"params": params[:2], "rule": rule}, {"params": params[2:], "lr": 0.3}]
        return Adam(groups, 0.1, weight_decay=0.2, weight_decay_mode="l2")

    def steps(params, numbers, *optimizers):
        for number in numbers:
            take_steps(optimizers[0], params, [number])
            for other in optimizers[1:]:
                other.step()

    mixed, apart = weights(), weights()
    inherited = {"lamb": dict(weight_decay=0.2, eps=1e-8), "sgd": dict(weight_decay=0.2)}.get(rule, {})
    peers = (
        alone(apart[:2], 0.1, **inherited, **UNBOUNDED),
        Adam(apart[2:], 0.3, weight_decay=0.2, weight_decay_mode="l2"),
    )
    steps(apart, range(5), *peers)

    optimizer = build(mixed)
    steps(mixed, range(3), optimizer)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    optimizer = build(mixed)
    optimizer.load_state_dict(torch.load(file, weights_only=True))
    mixed, optimizer = copy.deepcopy((mixed, optimizer))
    steps(mixed, range(3, 5), optimizer)
    assert_close(mixed, apart)
    assert_close(optimizer.report.change.item(), math.hypot(*(peer.report.change.item() for peer in peers)))


def test_a_run_names_each_tensors_rule_and_counts_the_bounds_of_a_groups_rule():
    matrix, vector, other = params = weights()
    groups = [{"params": [("w", matrix), ("b", vector)]}, {"params": [("o", other)], "rule": "lamb", "ratio_max": 0.01}]
    optimizer = Muon(groups)
    assert describe_rules(optimizer) == [
        "Muon updates 1 of the tensors: w",
        "AdamW updates 1 of the tensors: b",
        "Lamb updates 1 of the tensors: o",
    ]
    assert "  ratio_max = 0.01" in describe_bounds(optimizer)
    take_steps(optimizer, params, [0])
    tally = BoundTally(optimizer, 0)
    tally.add([1], replace(optimizer.report, values=optimizer.report.values[None]))
    assert tally.counts()["acted"] == {"ratio_max": {"steps": 1, "layers": {"o": 1}}}


def test_rules_that_cannot_share_an_optimizer_are_refused():
    layer = nn.Linear(2, 2)
    named = list(layer.named_parameters())
    with pytest.raises(UserError, match="Did you mean 'muon'"):
        Adam([{"params": named, "rule": "moun"}], 0.1)
    with pytest.raises(UserError, match="a subclass of Pipeline"):
        Adam([{"params": named, "rule": torch.optim.SGD}], 0.1)
    with pytest.raises(UserError, match="clipping_scale spans all parameter groups"):
        Adam([{"params": named, "rule": "scaled_adam", "clipping_scale": 3.0}], 0.1)
    with pytest.raises(UserError, match="RMSprop updates all parameter groups itself"):
        Wrapped([{"params": named, "rule": "adam"}], torch.optim.RMSprop)
    with pytest.raises(UserError, match=r"rule.* is not allowed"):
        NaturalGradientSgd(layer, 0.1, params=[{"params": named, "rule": "adam"}])
    with pytest.raises(ValueError, match="a saved group has the rule lamb"):
        Adam(named, 0.1).load_state_dict(Adam([{"params": named, "rule": "lamb"}], 0.1).state_dict())


def test_a_recipes_group_takes_a_rule_and_that_rules_keys():
    group = ["optim.groups.biases.match=*.bias", "optim.groups.biases.rule=sgd"]
    settings = compose("demo", [*group, "optim.groups.biases.momentum=0.5"])
    layer = nn.Sequential(nn.Linear(2, 2))
    optimizer = settings.optim.build(layer.named_parameters())
    take_steps(optimizer, list(layer.parameters()), [0])
    assert optimizer.param_groups[1]["momentum"] == 0.5
    assert "exp_avg" in optimizer.state[layer[0].weight] and "momentum_buffer" in optimizer.state[layer[0].bias]
    with pytest.raises(UserError, match=r"optim\.groups\.biases\.betas"):
        compose("demo", [*group, "optim.groups.biases.betas=[0.1,0.2]"])


@pytest.mark.parametrize(
    "rule",
    [
        Normalised,
        CountingOnTheHost,
        partial(Wrapped, optimizer_class=torch.optim.Adam),
        partial(Wrapped, optimizer_class=torch.optim.SGD, momentum=0.9, dampening=0.5),
    ],
    ids=["on_the_device", "on_the_host", "adam", "sgd"],
)
def test_a_step_that_ran_ahead_of_a_bad_gradient_is_taken_back(rule, monkeypatch):
    expected = weights()
    peer = rule(expected, lr=0.1)
    take_steps(peer, expected, range(3))
    for module in "_undo", "_rule", "wrapped":  # as on a GPU
        monkeypatch.setattr(f"asr.optim.{module}.is_at_hand", lambda value: False)
    found = weights()
    optimizer = rule(found, lr=0.1)
    for step in range(3):
        take_steps(optimizer, found, [step], math.nan)
        take_steps(optimizer, found, [step])
    assert_close([found, optimizer.state_dict()["state"]], [expected, peer.state_dict()["state"]], 0)
