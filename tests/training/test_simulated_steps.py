"""The trainer's GPU branches, on the simulated GPU. For each tier of tests, one process makes all observations."""

import io
from contextlib import closing, redirect_stderr
from unittest import mock

import pytest
import torch
from simulated_gpu import call_on_simulated_gpu, recording, simulating
from training.trainers import take_steps, tone_trainer

from asr.board.events import EventFile
from asr.devices import choose_device
from asr.errors import UserError
from asr.ops import use_kernels
from asr.ops.transfer import sent_together, to_device
from asr.training.block_wrappers import BlockWrappers
from asr.training.step_log import StepLog

pytestmark = pytest.mark.xdist_group("simulated steps")
CHAIN_STEPS = {"from features": (), "from audio, by workers": ("features.train_from=audio", "train.workers=1")}
NO_DROPOUT = "model.dropout=0", "model.predictor_dropout=0", "model.predictor_masking=0"


def second_step(trainer):
    """Record the second step, since the first also sends the tables that stay on the device."""
    with closing(EventFile(None, 1)) as events, closing(trainer.updates()) as updates:
        log = StepLog(events, trainer.log_settings, trust_ratios=False)
        trainer.step(next(updates), log)
        with recording() as records:
            trainer.step(next(updates), log)
    return records


def transfers():
    gpu = torch.device("cuda", 0)
    tensors = [
        torch.tensor([True, False, True]),
        torch.randn(70, 90).T,
        torch.randn(5).bfloat16(),
        torch.zeros(3, 0, dtype=torch.int64),
        torch.tensor(7),
        torch.arange(9, dtype=torch.int16),
        torch.tensor([3, 1, 2]),
    ]
    changed = torch.tensor([5, 6])
    with recording() as together, sent_together([*tensors, changed], gpu):
        arrived = [to_device(tensor, gpu) for tensor in [*tensors, torch.tensor([3, 1, 2])]]
    with sent_together([changed], gpu):
        changed += 1
        arrived.append(to_device(changed, gpu))
    expected = [*tensors, tensors[-1], changed]
    return [tensor.cpu() for tensor in arrived], expected, together.copies_to_device.total(), list(together.waits)


def on_old_cards(folder):
    with simulating(capability=(7, 5)), pytest.raises(UserError) as refusal:
        tone_trainer(folder, "transducer", "train.precision=bf16", device="cuda")
    with simulating(capability=(7, 0)), redirect_stderr(io.StringIO()) as printed:
        return str(refusal.value), choose_device("auto").type, printed.getvalue()


class DropoutBlock(torch.nn.Dropout):
    def list_blocks(self):
        return [self]


def dropout_called_by_keyword():
    """Return the output and the gradient, which for an input of ones are the same mask."""
    block = DropoutBlock(0.5)
    ones = torch.ones(64, device="cuda", requires_grad=True)
    with BlockWrappers(block, compile=False, activation_checkpointing=True).applied():
        output = block(input=ones)
    output.sum().backward()
    return output.detach().cpu(), ones.grad.cpu()


def observe_quickly(folder):
    found = {"transfers": transfers(), "old cards": on_old_cards(folder), "by keyword": dropout_called_by_keyword()}
    with use_kernels("fused"), simulating(run_kernels=False):
        found["step"] = second_step(tone_trainer(folder, "transducer", device="cuda"))
        regularisers = "loss.intermediate_weight=0.3", "loss.consistency_weight=0.2"
        found["two copies"] = second_step(tone_trainer(folder, "ctc", *regularisers, device="cuda"))
    return found


def observe_at_length(folder):
    found = {}
    with use_kernels("fused"), simulating(run_kernels=False), mock.patch("asr.data.workers._LARGE_INPUTS", 2**30):
        for name, overrides in CHAIN_STEPS.items():
            found[name] = second_step(tone_trainer(folder, "chain", *overrides, device="cuda"))
        with mock.patch("asr.data.workers._LARGE_INPUTS", 0):
            found["large inputs"] = second_step(tone_trainer(folder, "chain", "train.workers=1", device="cuda"))
    with use_kernels("torch"):
        for model, overrides in ("transducer", NO_DROPOUT), ("chain", NO_DROPOUT[:1]):
            for device in "cpu", "cuda":
                trainer = tone_trainer(folder, model, *overrides, "optim=sgd", "optim.lr=0.01", device=device)
                shapes = []
                first = next(module for module in trainer.model.modules() if isinstance(module, torch.nn.Conv2d))
                first.register_forward_pre_hook(lambda _, inputs, shapes=shapes: shapes.append(inputs[0].shape[2]))
                found[model, device] = take_steps(trainer, 3), shapes
        for checkpointing in "false", "true":
            overrides = f"train.activation_checkpointing={checkpointing}", "train.precision=bf16", "model.dropout=0.3"
            found["checkpointing", checkpointing] = take_steps(
                tone_trainer(folder, "chain", *overrides, device="cuda"), 2
            )
    return found


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    return call_on_simulated_gpu(observe_quickly, tmp_path_factory.mktemp("simulated"))


@pytest.fixture(scope="module")
def observed_at_length(tmp_path_factory):
    return call_on_simulated_gpu(observe_at_length, tmp_path_factory.mktemp("simulated"))


def test_tensors_of_every_kind_arrive_whole_in_one_copy(observed):
    arrived, expected, copies, waits = observed["transfers"]
    torch.testing.assert_close(arrived, expected, atol=0, rtol=0)
    assert (copies, waits) == (1, [])


def copies_of_the_micro_batch(records):
    return [site for site in records.copies_to_device.elements() if "GradientAccumulator.accumulate" in site.callers]


@pytest.mark.parametrize("name", ["step", "two copies"])
def test_a_micro_batch_takes_one_copy_and_a_step_never_waits(observed, name):
    assert len(copies_of_the_micro_batch(observed[name])) == 1, observed[name].copies_to_device
    assert not observed[name].waits


def test_checkpointing_repeats_the_dropout_of_a_block_that_is_called_by_keyword(observed):
    assert torch.equal(*observed["by keyword"])


@pytest.mark.parametrize("name", CHAIN_STEPS)
@pytest.mark.slow
def test_a_chain_models_graphs_travel_in_the_same_copy(observed_at_length, name):
    assert len(copies_of_the_micro_batch(observed_at_length[name])) == 1, observed_at_length[name].copies_to_device
    assert not observed_at_length[name].waits


@pytest.mark.slow
def test_large_inputs_go_straight_from_the_loaders_pinned_memory(observed_at_length):
    assert len(copies_of_the_micro_batch(observed_at_length["large inputs"])) == 2
    assert not observed_at_length["large inputs"].waits


@pytest.mark.parametrize("model", ["transducer", "chain"])
@pytest.mark.slow
def test_rounded_padding_gives_the_steps_of_the_cpu(observed_at_length, model):
    on_gpu, padded_frames = observed_at_length[model, "cuda"]
    on_cpu, frames = observed_at_length[model, "cpu"]
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-4, rtol=1e-3)
    assert padded_frames != frames and len({count % 16 for count in padded_frames}) == 1


@pytest.mark.slow
def test_checkpointing_repeats_the_devices_dropout(observed_at_length):
    torch.testing.assert_close(
        observed_at_length["checkpointing", "true"], observed_at_length["checkpointing", "false"], atol=0, rtol=0
    )


def test_old_cards_get_a_refusal_of_bf16_or_the_cpu(observed):
    refusal, device, printed = observed["old cards"]
    assert "train.precision=bf16 needs GPUs of sm_80 or later" in refusal
    assert device == "cpu" and "has no kernels for Simulated GPU (sm_70)" in printed
