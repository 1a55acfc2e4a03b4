"""A trial sees faults in every form of a kernel that a run uses. Here the faults are planted in the op's results."""

import pytest
import torch

from asr.kernel_choice import workloads
from asr.kernel_choice.trial import try_op_for_run
from asr.ops.kernels import FUSED, Call, current_choices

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
