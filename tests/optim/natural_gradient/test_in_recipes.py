"""optim=natural_gradient in the trainer: both families, micro-batches, ranks, resuming and the simulated GPU."""

from contextlib import closing

import jobs
import pytest
import torch
from optim.natural_gradient import small_model
from processes import on_ranks
from simulated_gpu import call_on_simulated_gpu, recording, simulating
from support import scalars, tone_chain_recipe, write_tone_corpus
from training.trainers import take_steps, tone_trainer

from asr.board.events import EventFile
from asr.compose import compose
from asr.errors import UserError
from asr.ops import use_kernels
from asr.training import checkpoints
from asr.training.step_log import StepLog

# The tiny models' data spans few directions, and any further ones of an estimate would be rounding noise.
NATURAL = "optim=natural_gradient", "optim.rank_in=2", "optim.rank_out=2"
BACKSTITCH = "optim.backstitch=0.3", "optim.backstitch_interval=2"


@pytest.mark.parametrize("layout", ["fsdp", "tp", "hybrid"])
def test_a_layout_that_splits_layers_is_refused_with_the_settings(layout):
    with pytest.raises(UserError, match="Use parallel=ddp"):
        compose("an4/tdnn", ["optim=natural_gradient", f"parallel={layout}"])


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("chain", BACKSTITCH),
        pytest.param("transducer", ["optim.loss_per=frame", "optim.lr=0.1"], marks=pytest.mark.slow),
        pytest.param("lstm", [], marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("error:.*without being called")
def test_micro_batches_and_checkpointing_leave_the_steps_as_they_are(tmp_path, model, overrides):
    common = *NATURAL, *overrides, "train.rank_invariant=true"
    whole = take_steps(tone_trainer(tmp_path, model, *common), 3)
    split = tone_trainer(tmp_path, model, *common, "train.pass_utterances=3", "train.activation_checkpointing=true")
    torch.testing.assert_close(take_steps(split, 3)["state"], whole["state"], atol=2e-5, rtol=0)
    layers = split.optimizer.state_dict()["natural_gradient"]["layers"].values()
    assert all(layer["inputs"] and layer["outputs"] for layer in layers)


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one_process(tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    # With five utterances, one rank accumulates two micro-batches, and the other one and a filler.
    common = *NATURAL, *BACKSTITCH, "train.rank_invariant=true", "train.max_steps=4", "train.global_batch=5"
    common += "optim.loss_per=frame", "optim.lr=0.1", "--stop-stage", "train"
    assert jobs.command(tone_chain_recipe(tmp_path, *common, exp="single")) == 0
    on_two = tone_chain_recipe(tmp_path, "parallel=ddp", "train.pass_utterances=2", *common, exp="ddp")
    (first, second), err = on_ranks(2, small_model.command_and_own_loop, on_two, range(16))
    assert first == second and first[1] == 0, err
    assert first[2] == ["bypassed"]
    assert first[0] == pytest.approx(small_model.plainly_trained(range(16)).tolist(), abs=1e-9)
    assert "preconditioned by their gradient: input.first, input.second" in err
    found, expected = (checkpoints.load(tmp_path / exp / "checkpoints/final.pt")["model"] for exp in ("ddp", "single"))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@pytest.mark.slow
def test_a_run_resumes_exactly(tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    common = "optim=natural_gradient", *BACKSTITCH, "train.epochs=9", "train.max_steps=14", "train.checkpoint_steps=9"
    whole, resumed = (tone_chain_recipe(tmp_path, *common, "--stop-stage", "train", exp=exp) for exp in "ab")
    assert jobs.command(whole) == 0
    assert jobs.command(resumed, ("asr.training.trainer.Trainer.step", [11], jobs.interrupt)) != 0
    assert jobs.command(resumed) == 0
    assert scalars(tmp_path / "a")["train/loss"] == scalars(tmp_path / "b")["train/loss"]
    torch.testing.assert_close(
        *(checkpoints.load(tmp_path / exp / "checkpoints/final.pt") for exp in "ab"), atol=0, rtol=0
    )


def step_of_bf16_weights(device):
    layer = torch.nn.Linear(4, 3, device=device, dtype=torch.bfloat16)
    torch.nn.init.zeros_(layer.weight)
    optimizer = small_model.new_optimizer(layer)
    x = torch.randn(9, 4, generator=torch.Generator().manual_seed(0)).to(layer.weight)
    (layer(x) * x[:, 1:]).sum().backward()
    optimizer.step()
    return layer.weight.detach().cpu()


def on_the_gpu(folder):
    """Return the steps of a recipe that wait, and the float32 and bf16 weights after steps in a user's own loop."""
    waiting = []
    with use_kernels("torch", optimizer="fused"):
        model = small_model.new_model(torch.float32)
        optimizer = small_model.new_optimizer(model, momentum=0.5)
        weights = small_model.train(model.cuda(), optimizer, range(2))
        bf16_weights = step_of_bf16_weights("cuda")
    trainer = tone_trainer(folder, "chain", *NATURAL, "train.epochs=9", "train.precision=bf16", device="cuda")
    state = trainer.optimizer.state_dict()
    state["natural_gradient"]["passes"] = 10
    trainer.optimizer.load_state_dict(state)
    log = StepLog(EventFile(None, 1), trainer.log_settings, trust_ratios=False)
    with use_kernels("fused"), simulating(run_kernels=False), closing(trainer.updates()) as updates:
        for step in range(10, 15):
            with recording() as records:
                trainer.step(next(updates), log)
            waiting += [step] if records.waits else []
            trainer.optimizer._preconditioners._expect(step + 1)  # without kernels, a step may count as skipped
    return waiting, weights, bf16_weights


@pytest.mark.slow
def test_a_gpu_takes_the_steps_of_the_cpu_and_waits_only_to_update_the_estimates(tmp_path):
    waiting, weights, bf16_weights = call_on_simulated_gpu(on_the_gpu, tmp_path)
    assert waiting == [10, 14]
    torch.testing.assert_close(weights, small_model.plainly_trained(range(2), torch.float32, momentum=0.5))
    torch.testing.assert_close(bf16_weights, step_of_bf16_weights("cpu"))
