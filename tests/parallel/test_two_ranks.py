"""A quick look at two ranks. test_layouts.py and test_faults.py go through every layout and fault."""

import jobs
import pytest
import torch
from processes import on_ranks
from support import scalars, tone_chain_recipe, tone_recipe, write_tone_corpus

from asr.training import checkpoints


def test_two_ranks_take_the_steps_of_one_process_and_fsdp_those_without_checkpointing(tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    # With five utterances, one rank accumulates two micro-batches, and the other one and a filler.
    common = "train.max_steps=2", "train.global_batch=5", "train.pass_utterances=2", "--stop-stage", "train"
    statuses, err = on_ranks(
        2,
        jobs.commands,
        tone_recipe(tmp_path, *common, "train.rank_invariant=true", "parallel=ddp", exp="ddp"),
        tone_recipe(tmp_path, *common, "parallel=fsdp", exp="fsdp"),
        tone_recipe(tmp_path, *common, "parallel=fsdp", "train.activation_checkpointing=true", exp="checkpointed"),
    )
    assert statuses == [[0, 0, 0]] * 2, err
    assert jobs.command(tone_recipe(tmp_path, *common, "train.rank_invariant=true", exp="single")) == 0
    on_two, on_one = scalars(tmp_path / "ddp"), scalars(tmp_path / "single")
    for tag in "train/loss", "grad/norm", "change/proposed", "train/samples":
        assert on_two[tag][0] == pytest.approx(on_one[tag][0], rel=1e-4), tag

    assert "computed again in the backward pass" in err
    assert scalars(tmp_path / "checkpointed") == scalars(tmp_path / "fsdp")
    found, expected = (checkpoints.load(tmp_path / exp / "checkpoints/final.pt") for exp in ("checkpointed", "fsdp"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_rank_zero_alone_measures_and_decides_the_precision():
    assert on_ranks(2, jobs.precision_where_only_rank_zero_gains)[0] == [("bf16", 1), ("bf16", 0)]


@pytest.mark.slow
def test_a_convolution_with_one_input_channel_draws_no_warning_from_ddp(tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    words = "model.channels=32", "parallel=ddp", "train.max_steps=2", "--stop-stage", "train"
    statuses, err = on_ranks(2, jobs.command, tone_chain_recipe(tmp_path, *words))
    assert statuses == [0, 0] and "UserWarning" not in err, err
