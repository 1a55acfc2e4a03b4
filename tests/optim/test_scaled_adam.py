"""ScaledAdam and Eden against their definitions, written out in float64."""

import copy
import math

import numpy as np
import pytest
import torch
from support import assert_close, take_steps, weights

from asr.optim import ScaledAdam
from asr.optim.schedules import Eden, Horizon
from asr.training.bounds import BoundTally, describe_bounds


def restated(thetas, gradients_by_step, rates, period, clipping_period):
    """The weights after all steps, and each step's clipping factor."""
    thetas = [theta.copy() for theta in thetas]
    states = [dict(v=0.0, m=0.0, w=0.0, h=[], r=np.sqrt(np.mean(theta**2))) for theta in thetas]
    norms, factors, limit = [], [], math.inf
    for k, (gradients, lr) in enumerate(zip(gradients_by_step, rates, strict=True)):
        weighted = [(0.1 if g.size == 1 else s["r"]) * g for g, s in zip(gradients, states, strict=True)]
        norm = math.sqrt(sum(np.sum(g**2) for g in weighted))
        if k > 0:
            norms = [*norms, norm][-clipping_period:]
            is_early = k in (10, 20, 40) and k < clipping_period
            if is_early or k % clipping_period == 0:
                limit = (4 if is_early else 2) * sorted(norms)[len(norms) // 4 * 2]
        factors.append(min(1, limit / norm))
        for theta, gradient, s in zip(thetas, gradients, states, strict=True):
            g = gradient * factors[-1]
            s["v"] = 0.98 * s["v"] + 0.02 * g**2
            correction = 1 - 0.98 ** (k + 1)
            delta = -lr * g / (np.sqrt(s["v"] / (correction if correction < 0.99 else 1)) + 1e-8)
            s["h"] = [*s["h"], np.sum(theta * g)][-period:]
            is_due = (k + 1) % period == 0
            if is_due:
                s["r"] = np.sqrt(np.mean(theta**2))
            delta = delta * (0.1 if theta.size == 1 else max(s["r"], 1e-5))
            if is_due and k > 0 and theta.size > 1:
                beta = 0.98**period
                s["w"] = beta * s["w"] + (1 - beta) * np.mean(np.square(s["h"]))
                size = -0.1 * lr * math.sqrt(1 - beta ** ((k + 1) // period)) * sum(s["h"]) / (np.sqrt(s["w"]) + 1e-8)
                size = 0 if s["r"] < 1e-5 else np.clip(size, -0.1, 0.1)
                delta = delta + min(size, (3 - s["r"]) / s["r"]) * theta
            s["m"] = 0.9 * s["m"] + 0.1 * delta
            theta += s["m"]
            if theta.size == 1:
                np.clip(theta, -10, 10, out=theta)
    return thetas, factors


@pytest.mark.parametrize(
    ("dtype", "steps", "period", "clipping_period", "peak", "tolerance"),
    [  # float32 takes the fused kernels, and float64 stock torch
        (torch.float32, 45, 4, 15, 0.05, 2e-5),
        (torch.float64, 12, 1, 5, 2.0, 1e-9),
        pytest.param(torch.float64, 240, 4, 100, 0.05, 1e-9, marks=pytest.mark.slow),
    ],
)
def test_equals_its_definition(dtype, steps, period, clipping_period, peak, tolerance):
    random = np.random.default_rng(0)
    # An ordinary tensor, one of zeros, one above the largest RMS, and two scalars, of which one meets its bound.
    thetas = [random.normal(size=(4, 5)), np.zeros(3), 5 * random.normal(size=(2, 3, 2)), np.array([9.99]), np.ones(())]
    gradients_by_step = [
        [(random.normal(size=theta.shape) - 0.5) * (30 if k % 7 == 4 else 1) for theta in thetas] for k in range(steps)
    ]
    gradients_by_step = [list(map(np.asarray, gradients)) for gradients in gradients_by_step]
    rates = [peak / (1 + k / 20) for k in range(steps)]
    expected, expected_factors = restated(thetas, gradients_by_step, rates, period, clipping_period)

    params = [torch.tensor(theta, dtype=dtype, requires_grad=True) for theta in thetas]
    optimizer = ScaledAdam(params, size_update_period=period, clipping_update_period=clipping_period)
    factors = []
    for gradients, rate in zip(gradients_by_step, rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = torch.tensor(gradient, dtype=dtype)
        optimizer.step()
        factors.append(optimizer.report.clip_factor.item())
    assert min(expected_factors) < 0.5
    assert_close([params, factors], [list(map(torch.tensor, expected)), list(map(float, expected_factors))], tolerance)


def test_the_median_survives_resuming_and_ignores_a_skipped_step():
    straight, resumed = weights(), weights()
    optimizer = ScaledAdam(straight, clipping_update_period=5)
    other = ScaledAdam(resumed, clipping_update_period=5)
    for step, scale in enumerate([1, 1, 2, 1, 3, 1, 50, 1]):
        take_steps(optimizer, straight, [step], scale)
        take_steps(other, resumed, [step], math.nan)
        state = copy.deepcopy(other.state_dict())
        other = ScaledAdam(resumed)
        other.load_state_dict(state)
        take_steps(other, resumed, [step], scale)
        assert_close([resumed, other.report.values], [straight, optimizer.report.values], 0)
        assert (optimizer.report.clip_factor < 1) == (scale == 50)


def test_a_run_tells_the_two_clips_apart():
    params = weights()
    optimizer = ScaledAdam(params, clipping_update_period=2, max_grad_norm=1000.0)
    tally = BoundTally(optimizer, 0)
    for step, scale in enumerate([1e4, 1, 1, 50, 1]):
        take_steps(optimizer, params, [step], scale)
        report = optimizer.report
        tally.add([step + 1], type(report)(report.values[None], report.layer_names, report.tensor_names))
    acted = tally.counts()["acted"]
    assert (acted["max_grad_norm"]["steps"], acted["clipping_scale"]["steps"]) == (1, 1)
    assert "  clipping_scale = 2" in describe_bounds(optimizer)


@pytest.mark.parametrize(("step", "finished_epochs"), [(1, 0), (250, 0), (500, 0), (501, 1), (7500, 14)])
def test_eden(step, finished_epochs):
    warmup = min(1, 0.1 + 0.9 * step / 500)
    expected = 0.045 * ((1 + (step / 7500) ** 2) * (1 + (finished_epochs / 3.5) ** 2)) ** -0.25 * warmup
    assert Eden().rate(0.045, step, Horizon(500, 10_000)) == pytest.approx(expected, rel=1e-12)


def test_a_start_without_any_gradient_sets_no_limit():
    params = weights()
    optimizer = ScaledAdam(params)
    take_steps(optimizer, params, range(11), scale=0.0)
    take_steps(optimizer, params, [11])
    assert optimizer.report.clip_factor == 1 and optimizer.report.change > 0
