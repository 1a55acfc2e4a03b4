"""The rules that run in stock torch. test_simulator.py runs this file on the simulated GPU."""

import math
from functools import partial

import pytest
import torch
from support import assert_close, weights

from asr.optim import Muon, Pipeline, ScaledAdam, Wrapped
from simulated_gpu import recording


class SignMomentum(Pipeline):
    def __init__(self, params, lr, **bounds):
        super().__init__(params, {"lr": lr}, **bounds)

    def init(self, weight, group):
        return {"momentum": torch.zeros_like(weight)}

    def direction(self, weight, gradient, state, group):
        return state["momentum"].lerp_(gradient, 0.1).sign()


def last_steps(rule, device):
    """The weights and the report after some steps, one of them skipped, and the waits after the first."""
    params = weights(device, [(4, 5), (4, 5), (6, 2, 2), (4,), ()])
    optimizer = rule(params, lr=0.1, max_grad_value=2.0, max_grad_norm=5.0, max_change=0.2)
    generator = torch.Generator().manual_seed(0)
    waits = []
    for scale in 1, 0.1, math.nan, 0.1, 3, 0.2:
        for param in params:
            param.grad = (scale * torch.randn(param.shape, generator=generator)).to(device)
        with recording() as records:
            optimizer.step()
        waits.append(len(records.waits))
    return [*(param.detach().cpu() for param in params), optimizer.report.values.cpu()], sum(waits[1:])


@pytest.mark.parametrize(
    ("rule", "tolerance", "waits"),
    [
        (Muon, 1e-2, False),
        (partial(Muon, ns_precision="float32"), 1e-5, False),
        (partial(ScaledAdam, size_update_period=2, clipping_update_period=2), 1e-5, False),
        (SignMomentum, 1e-5, False),
        (partial(Wrapped, optimizer_class=torch.optim.SGD, momentum=0.9), 1e-5, False),
        (partial(Wrapped, optimizer_class=torch.optim.RMSprop), 1e-5, True),  # it counts its steps on the host
    ],
)
def test_a_rule_steps_as_on_the_cpu_and_waits_only_for_state_on_the_host(rule, tolerance, waits):
    found, waited = last_steps(rule, "cuda")
    assert_close(found, last_steps(rule, "cpu")[0], tolerance)
    assert bool(waited) == waits


def test_a_capturable_class_does_not_wait():
    rule = partial(Wrapped, optimizer_class=torch.optim.AdamW)
    found, waited = last_steps(partial(rule, capturable=True), "cuda")
    assert_close(found, last_steps(rule, "cpu")[0], 1e-4)
    assert not waited
