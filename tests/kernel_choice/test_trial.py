"""A trial sees faults in every form of a kernel that a run uses. Here the faults are planted in the op's results."""

import pytest
import torch

from asr.kernel_choice import workloads
from asr.kernel_choice.trial import try_op_for_run
from asr.ops import joint_tdt_loss
from asr.ops.kernels import FUSED, Call, current_choices, recording_calls

CALL = Call("lstm", dict(batch=3, frames=6, inputs=8, width=16, layers=2, dropout=0.3))


def unmasked_backward(output, dropout):
    """Let the gradient reach the dropped units too."""
    return output + (output - output.detach()).roll(1, -1) * (output == 0) * dropout


@pytest.mark.parametrize(
    ("fault", "agrees"),
    [
        (lambda output, dropout: output, True),
        (lambda output, dropout: output * (1 - dropout), False),
        (unmasked_backward, False),
        (lambda output, dropout: output if torch.is_autocast_enabled("cpu") else output * 1.02, False),
    ],
    ids=["none", "dropout is not rescaled", "gradient of dropped units", "only in float32"],
)
def test_the_trial_of_a_bf16_run(monkeypatch, fault, agrees):
    real_lstm = workloads.lstm

    def faulty_lstm(x, lengths, layers, dropout):
        output = real_lstm(x, lengths, layers, dropout)
        return fault(output, dropout) if current_choices()["lstm"] == FUSED else output

    monkeypatch.setattr(workloads, "lstm", faulty_lstm)
    assert try_op_for_run([(CALL, 1)], torch.device("cpu"), "bf16").agrees == agrees


@pytest.mark.parametrize("durations", [(0, 1, 2), (2, 3)], ids=str)
def test_a_recorded_tdt_call_is_tried_on_lattices_that_have_paths(durations, monkeypatch):
    rows = 20 + len(durations)
    floats = torch.randn(2, 30, 8), torch.randn(2, 26, 8), torch.randn(rows, 8), torch.randn(rows)
    integers = torch.ones(2, 25, dtype=torch.int64), torch.tensor([30, 20]), torch.tensor([25, 3])
    with recording_calls() as calls:
        joint_tdt_loss(*floats, *integers, durations, sigma=0.05, dropout=0.1)
    cpu = torch.device("cpu")
    assert workloads.make_workload(calls[0], cpu, torch.float32).results()[0].isfinite().all()
    assert try_op_for_run([(calls[0], 1)], cpu, "bf16").agrees
    monkeypatch.setattr("asr.ops.joint_rnnt.cpu.NEGLIGIBLE_STEPS", 1e6)
    assert not try_op_for_run([(calls[0], 1)], cpu, "float32").agrees
