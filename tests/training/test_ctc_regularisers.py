"""Intermediate CTC and CR-CTC, under both families that have a CTC head."""

import copy
from dataclasses import replace

import jobs
import pytest
import torch
import torch.nn.functional as F
from processes import on_ranks
from support import assert_close, scalars, tone_ctc_recipe, tone_recipe, write_tone_corpus
from training.trainers import take_steps, tone_trainer

from asr.compose import compose
from asr.criteria.ctc import CtcLoss
from asr.criteria.transducer import TransducerLoss
from asr.errors import UserError
from asr.training import checkpoints
from asr.training.trainer import Trainer

BOTH = "loss.intermediate_weight=0.3", "loss.consistency_weight=0.2", "augment.time_masks=2"
PLAIN = {
    "ctc": (CtcLoss, "encoder.dropout=0 encoder.dilations=[1,2]"),
    "transducer": (
        TransducerLoss,
        "model.dropout=0 model.dilations=[1,2] model.predictor_dropout=0 model.predictor_masking=0 loss.ctc_weight=0.5",
    ),
}
PARTS = "train/ctc_loss", "train/intermediate_ctc_loss", "train/consistency_loss"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regularisers")
    write_tone_corpus(folder / "corpus")
    return folder


def record_batches(monkeypatch, loss_class):
    batches = []
    call = loss_class.__call__

    def recording(self, model, batch, progress):
        batches.append(batch)
        return call(self, model, batch, progress)

    monkeypatch.setattr(loss_class, "__call__", recording)
    return batches


def restated_parts(model, batch):
    """The papers' formulas, one utterance at a time. Also returns the utterances' frames."""
    middles = []
    hook = model.encoder.layers[0].register_forward_hook(lambda layer, inputs, output: middles.append(output))
    encoded, frames = model.encoder(batch.inputs.values, batch.inputs.lengths)
    hook.remove()
    targets = batch.ctc_targets or batch.tokens
    count = len(batch.ids)
    parts = dict.fromkeys(PARTS, 0)
    for row in range(count):
        length = int(frames[row])
        target = targets.values[row, : targets.lengths[row]]
        for tag, hidden in zip(PARTS, (encoded, middles[0]), strict=False):
            for each in row, row + count:
                log_probs = model.ctc_output(hidden[each, :length]).log_softmax(1)
                parts[tag] += F.ctc_loss(log_probs, target, [length], [len(target)], reduction="sum") / 2
        a, b = (model.ctc_output(encoded[each, :length]).softmax(1) for each in (row, row + count))
        from_b = (b.detach() * (b.detach() / a).log()).sum()
        from_a = (a.detach() * (a.detach() / b).log()).sum()
        parts["train/consistency_loss"] += (from_a + from_b) / 2
    if hasattr(model, "joint"):
        tokens = batch.tokens.values[:count]
        pred = model.predictor(model.predictor.contexts(tokens))
        halves = model.to_joint(encoded).chunk(2)
        losses = [model.joint(half, pred, tokens, frames[:count], batch.tokens.lengths[:count]) for half in halves]
        parts["train/transducer_loss"] = sum(losses).sum() / 2
    return parts, int(frames[:count].sum())


@pytest.mark.parametrize("family", PLAIN)
def test_a_step_of_micro_batches_has_the_losses_and_gradients_of_the_papers(folder, monkeypatch, family):
    loss_class, plain = PLAIN[family]
    more = "train.pass_utterances=2", "train.global_batch=5", "train.max_steps=4", "loss.consistency_ramp=0.5"
    trainer = tone_trainer(folder, family, *BOTH, *plain.split(), *more, "optim=sgd", "train.precision=float32")
    model = copy.deepcopy(trainer.model)
    batches = record_batches(monkeypatch, loss_class)
    found = take_steps(trainer, 1)

    restated = [restated_parts(model, batch) for batch in batches]
    frames = sum(count for _, count in restated)
    parts = {tag: sum(each[tag] for each, _ in restated) / frames for tag in restated[0][0]}
    ramp = 0.5  # after one step of four
    total = 0.7 * parts[PARTS[0]] + 0.3 * parts[PARTS[1]] + 0.2 * ramp * parts[PARTS[2]]
    if family == "transducer":
        total = parts["train/transducer_loss"] + 0.5 * total
    total.backward()
    assert (len(batches), trainer.position.samples) == (3, 5)
    assert parts["train/consistency_loss"] > 1e-3
    for tag, expected in (parts | {"train/loss": total}).items():
        assert found["losses"][tag][0] == pytest.approx(expected.item(), rel=1e-4), tag
    assert_close(found["gradients"], {name: param.grad for name, param in model.named_parameters()}, 1e-4)


def test_the_copies_share_all_augmentation_but_the_masks(folder, monkeypatch):
    batches = record_batches(monkeypatch, CtcLoss)
    no_masks = "augment.time_masks=0", "augment.frequency_masks=0"
    for overrides in no_masks, (BOTH[1], *no_masks), BOTH[1:]:
        take_steps(tone_trainer(folder, "ctc", *overrides), 1)
    single, unmasked, masked = (batch.inputs for batch in batches)
    assert torch.equal(unmasked.values, single.values.repeat(2, 1, 1))
    assert torch.equal(masked.lengths, single.lengths.repeat(2))
    first, second = (masked.values != unmasked.values).chunk(2)
    assert 0 < first.float().mean() < 0.3 and (first & ~second).any() and (second & ~first).any()


def test_an_utterance_that_does_not_fit_is_reported_once(folder):
    trainer = tone_trainer(folder, "ctc", *BOTH)
    batch = trainer.dataset[[0, 1]]
    shortened = replace(batch.inputs, lengths=torch.tensor([batch.inputs.values.shape[1], 4]))
    loss = trainer._accumulator.forward(replace(batch, inputs=shortened), 1)
    assert loss.unalignable.tolist() == [False, True] and loss.total.isfinite()


def test_a_resumed_run_ends_as_an_unbroken_one(folder, asr_command, monkeypatch):
    common = *BOTH, "train.max_steps=4", "train.checkpoint_steps=2", "train.pass_utterances=3", "--stop-stage", "train"
    assert asr_command(*tone_ctc_recipe(folder, *common, exp="unbroken"))[0] == 0
    step = Trainer.step

    def failing_third(trainer, *arguments):
        if trainer.position.step == 2:
            raise UserError("stopped")
        step(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", failing_third)
        assert asr_command(*tone_ctc_recipe(folder, *common, exp="resumed"))[0] == 2
    assert asr_command(*tone_ctc_recipe(folder, *common, exp="resumed"))[0] == 0
    found, expected = (checkpoints.load(folder / exp / "checkpoints/final.pt") for exp in ("resumed", "unbroken"))
    torch.testing.assert_close(found["model"], expected["model"], atol=0, rtol=0)
    curves = scalars(folder / "resumed")
    assert curves == scalars(folder / "unbroken") and [len(curves[tag]) for tag in PARTS] == [4, 4, 4]


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one_process_and_fsdp_those_of_ddp(folder):
    # With five utterances, one rank accumulates two micro-batches, and the other one and a filler.
    common = *BOTH, "train.max_steps=2", "train.global_batch=5", "train.pass_utterances=2", "train.precision=float32"
    common += "--stop-stage", "train"
    statuses, err = on_ranks(
        2,
        jobs.commands,
        tone_recipe(folder, *common, "train.rank_invariant=true", "parallel=ddp", exp="invariant"),
        tone_ctc_recipe(folder, *common, "parallel=ddp", exp="ddp"),
        tone_ctc_recipe(folder, *common, "parallel=fsdp", "train.activation_checkpointing=true", exp="fsdp"),
    )
    assert statuses == [[0, 0, 0]] * 2, err
    assert jobs.command(tone_recipe(folder, *common, "train.rank_invariant=true", exp="single")) == 0
    curves = {name: scalars(folder / name) for name in ("invariant", "single", "ddp", "fsdp")}
    assert curves["ddp"]["train/consistency_loss"][0][1] > 0
    for tag in *PARTS, "train/loss", "grad/norm", "train/samples":
        assert curves["invariant"][tag][0] == pytest.approx(curves["single"][tag][0], rel=1e-4, abs=1e-7), tag
        assert curves["fsdp"][tag][0] == pytest.approx(curves["ddp"][tag][0], rel=1e-4), tag


@pytest.mark.parametrize("override", BOTH[:2])
def test_a_transducer_without_a_ctc_head_refuses_them(override):
    with pytest.raises(UserError, match=f"{override} is not allowed: it must be 0 while loss.ctc_weight=0"):
        compose("an4/rnnt", ["loss.ctc_weight=0", override])
