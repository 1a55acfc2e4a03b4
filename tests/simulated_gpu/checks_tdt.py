"""The TDT loss, whose every load and store is checked here. test_simulator.py runs this file on the simulated GPU."""

import pytest
import torch
from joint_support import outcome, problem

from asr.ops import joint_tdt_loss, use_kernels
from asr.ops.joint_tdt import reference
from simulated_gpu import recording


@pytest.mark.parametrize(
    ("kernels", "dtype", "lengths_on"),
    [("fused", torch.float32, "cuda"), ("fused", torch.bfloat16, "cpu"), ("torch", torch.bfloat16, "cuda")],
)
def test_it_matches_the_reference_without_a_wait(kernels, dtype, lengths_on):
    options = dict(durations=(1, 3, 50), blank=-1, sigma=0.02, dropout=0.2, seed=3)
    floats, integers = problem([5, 2, 3], [2, 2, 0], classes=15, blank=14, durations=options["durations"])
    floats = [(x / 2).bfloat16().float() for x in floats]
    leaves = [x.to("cuda").requires_grad_() for x in floats]
    given = [x.to(lengths_on) for x in integers]
    mix = torch.linspace(-1, 2, 3).to("cuda")
    with recording() as records, use_kernels(kernels), torch.autocast("cuda", torch.bfloat16, dtype != torch.float32):
        losses = joint_tdt_loss(*leaves, *given, **options)
        gradients = torch.autograd.grad(losses, leaves, mix)
    assert not records.waits
    tolerance = 2e-4 if dtype == torch.float32 else 0.03
    found = [x.detach().cpu() for x in (losses, *gradients)]
    expected = outcome(reference.joint_tdt_loss, floats, integers, **options)
    assert expected[0].isinf().tolist() == [False, True, False]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
