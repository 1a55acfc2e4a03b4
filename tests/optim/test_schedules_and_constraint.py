import copy
import math

import numpy as np
import pytest
import torch
from support import assert_close, take_steps, weights

from asr.optim import SgdMaxChange, Wrapped, semi_orthogonal
from asr.optim.schedules import Cosine, EpochDecay, Horizon, InverseRoot, WarmupHoldDecay, WarmupStableDecay

HORIZON = Horizon(steps_per_epoch=10, total_steps=2000)


def test_mlperfs_schedule():
    rates = {step: WarmupHoldDecay().rate(0.004, step, HORIZON) for step in (1, 59, 60, 460, 461, 471, 2000)}
    expected = [0.004 * 2 / 61, 0.004 * 60 / 61, 0.004, 0.004, 0.004 * 0.935, 0.004 * 0.935**2, 1e-5]
    assert list(rates.values()) == pytest.approx(expected)


def test_the_inverse_root_schedule():
    rates = [InverseRoot(peak_step=100).rate(2.0, step, HORIZON) for step in (1, 50, 100, 400, 10000)]
    assert rates == pytest.approx([0.02, 1, 2, 1, 0.2])


def test_kaldis_schedule():
    assert [EpochDecay().rate(1e-3, step, HORIZON) for step in (1, 10, 11, 21)] == pytest.approx(
        [1e-3, 1e-3, 4e-4, 1.6e-4]
    )


def test_cosine_matches_torch_after_a_linear_rise():
    schedule, optimizer = Cosine(warmup=0.05, final=0.1), torch.optim.SGD(weights(), 2.0)
    assert [schedule.rate(2.0, step, HORIZON) for step in (1, 50, 100)] == pytest.approx([0.02, 1, 2])
    peer = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1899, 0.2)
    for step in range(101, 2001):
        assert schedule.rate(2.0, step, HORIZON) == pytest.approx(peer.get_last_lr()[0])
        optimizer.step()
        peer.step()
    assert schedule.rate(2.0, 1, Horizon(1, 1)) == 2


def test_warmup_stable_decay_joins_its_corners_by_straight_lines():
    schedule = WarmupStableDecay(warmup_epochs=2.5, decay_share=0.2, final=0.1)
    steps = range(1, 2001)
    expected = np.interp(steps, [0, 25, 1600, 2000], [0, 2, 2, 0.2])
    assert [schedule.rate(2.0, step, HORIZON) for step in steps] == pytest.approx(expected)
    longer = Horizon(steps_per_epoch=10, total_steps=3000)
    assert all(schedule.rate(2.0, step, longer) == schedule.rate(2.0, step, HORIZON) for step in range(1, 1601))
    assert WarmupStableDecay(warmup_epochs=0, decay_share=0).rate(2.0, 1, Horizon(1, 1)) == 2


@pytest.mark.parametrize("shape", [(6, 40), (40, 6), (6, 10, 3)])
def test_the_constraint_evens_out_the_singular_values(shape):
    stack = torch.randn(2, *shape, dtype=torch.float64) * torch.tensor([1, 50]).view(2, *[1] * len(shape))
    moved = semi_orthogonal(stack) - stack
    assert_close((moved * stack).flatten(1).sum(1), torch.zeros(2), 1e-6)  # the scale floats
    for _ in range(40):
        stack = semi_orthogonal(stack)
    values = torch.linalg.svdvals(stack.flatten(2))
    assert_close(values / values[:, :1], torch.ones(2, 6))


@pytest.mark.parametrize(("second", "speed"), [(1.1, 1 / 8), (1.3, 1 / 16), (2.0, 1 / 32)])
def test_the_constraints_speed_is_kaldis(second, speed):
    values = torch.tensor([1.0, second])
    scale = (values**4).sum() / (values**2).sum()
    assert_close(
        semi_orthogonal(values.diag()[None])[0].diag(), values - 4 * speed / scale * (values**2 - scale) * values
    )


def test_the_constraints_change_is_reported_apart_from_the_step():
    bound, free = weights(), weights()
    optimizer, peer = SgdMaxChange(bound, 1.0), SgdMaxChange(free, 1.0)
    optimizer.constrain(bound[:1])
    take_steps(optimizer, bound, [0])
    take_steps(peer, free, [0])
    assert optimizer.report.change == peer.report.change
    assert_close(bound, [semi_orthogonal(free[0][None])[0], *free[1:]])
    assert math.isclose(optimizer.report.constraint_change, (bound[0] - free[0]).norm().item(), rel_tol=1e-5)


@pytest.mark.parametrize("period", [2, 3])
@pytest.mark.parametrize("rule", [SgdMaxChange, lambda params, lr: Wrapped(params, torch.optim.SGD, lr=lr)])
def test_a_constraint_with_a_period_keeps_its_rhythm_when_resumed(rule, period):
    params, expected = weights(), weights()
    peer = torch.optim.SGD(expected, 0.1)
    state = None
    for step in range(5):
        optimizer = rule(params, 0.1)
        optimizer.constrain(params[:1], period=period)
        if state:
            optimizer.load_state_dict(state)
        take_steps(optimizer, params, [step])
        state = copy.deepcopy(optimizer).state_dict()
        take_steps(peer, expected, [step])
        due = step in {2: (0, 2, 4), 3: (0, 3)}[period]
        if due:
            expected[0].data = semi_orthogonal(expected[0].data[None])[0]
        assert_close(params, expected)
        assert (optimizer.report.constraint_change > 0) == due
