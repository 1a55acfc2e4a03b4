"""A run that has wrecked its model ends as diverged, whatever shows it, and a rough but healthy run does not."""

import json
import math

import pytest
import torch
from support import tone_chain_recipe, tone_recipe, write_tone_corpus

from asr.errors import TrainingDiverged
from asr.optim import SgdMaxChange
from asr.training import health
from asr.training.step_log import Fetched

NO_CAPS = "optim.max_change=inf optim.max_change_per_layer=inf"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tone_corpus(tmp_path_factory.mktemp("divergence") / "corpus").parent


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        (tone_recipe, "optim.lr=1e30"),
        pytest.param(tone_recipe, "optim=lamb optim.lr=1e30 train.max_steps=1", marks=pytest.mark.slow),
        pytest.param(tone_recipe, f"optim=max_change {NO_CAPS} optim.lr=1e30", marks=pytest.mark.slow),
        pytest.param(tone_recipe, "optim=adam optim.lr=1e5 kernels=torch", marks=pytest.mark.slow),
        pytest.param(tone_chain_recipe, "optim=adam optim.lr=1e30", marks=pytest.mark.slow),
        pytest.param(tone_chain_recipe, "optim=sgd optim.lr=1e30", marks=pytest.mark.slow),
    ],
)
def test_a_huge_learning_rate_ends_as_diverged_and_leaves_no_weights(asr_command, folder, tmp_path, recipe, overrides):
    status, out, err = asr_command(*recipe(folder, *overrides.split(), exp=tmp_path))
    assert (status, out) == (2, "") and "training diverged: step 1 moved the weights by" in err
    assert json.loads((tmp_path / "run.json").read_text())["failure"]["kind"] == "diverged"
    assert not list(tmp_path.glob("checkpoints/*")) and not (tmp_path / "results.json").exists()


def test_a_model_whose_outputs_are_absurd_is_not_handed_on(asr_command, folder, tmp_path, monkeypatch):
    def blow_up(average, step, skipped):
        for tensor in average.model.parameters():
            tensor.mul_(1e6)

    monkeypatch.setattr("asr.training.average.MovingAverage.update", blow_up)
    status, _, err = asr_command(*tone_recipe(folder, "train.max_steps=1", exp=tmp_path))
    assert status == 2 and "training diverged: after step 1, the model's outputs give a dev loss of" in err
    assert not list(tmp_path.glob("checkpoints/*"))


def check(gradients, losses, weight=1.0, limit=3):
    """Check steps of plain SGD, with a learning rate of 1, on one weight."""
    param = torch.tensor([weight], requires_grad=True)
    optimizer = SgdMaxChange([param], lr=1, momentum=0, max_change=math.inf, max_change_per_layer=math.inf)
    position = health.Position()
    for gradient, loss in zip(gradients, losses, strict=True):
        param.grad = torch.tensor([float(gradient)])
        optimizer.step()
        position.step += 1
        report = type(optimizer.report)(optimizer.report.values[None], optimizer.layer_names, optimizer.tensor_names)
        health.check_steps(Fetched([position.step], {}, torch.tensor([loss]), report, [["a"]], []), position, limit)
    health.check_end(position, None)


@pytest.mark.parametrize(
    ("gradients", "losses", "symptom"),
    [
        ([0, 1000], [1, 1], "step 2 moved the weights by 1e"),
        ([-(10.0**power) for power in range(1, 15)], [1] * 14, "the weights had a norm of 1.11e"),
        ([0] * 4, [1, 1e5, 1e5, 1e5], "absurd for 3 steps, and is 1e.05 per frame at step 4"),
        ([0] * 3, [math.nan, -math.inf, math.inf], "absurd for 3 steps"),
        ([math.nan] * 2, [1, 1], "the gradients of steps 1 to 2 were not finite"),  # fewer than the limit, but all
    ],
)
def test_each_symptom_is_named(gradients, losses, symptom):
    with pytest.raises(TrainingDiverged, match=symptom):
        check(gradients, losses)


def test_spikes_skipped_steps_and_weights_that_start_at_zero_raise_no_alarm():
    check([5, -5, math.nan, 0, 0, 0, math.inf], [1e9, 1e9, math.nan, 2, 1e9, 2, 2], weight=0.0)
