"""What an epoch holds, and how the ranks divide it."""

import json
from collections import Counter

import jobs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import on_ranks, start_ranks
from support import scalars, tone_recipe, write_tone_corpus

from asr.data.loader import MicroBatchLoader
from asr.data.micro_batches import MicroBatchSplitter
from asr.data.sampler import BucketSampler

UNET = {"keep": [168] * 4, "pad": [192, 168, 192, 240], "drop": [160, 168, 128, 160]}  # at batches of 32, 56, 64, 80


@pytest.mark.slow
def test_168_samples_give_mlperfs_epochs_on_two_ranks(tmp_path):
    listing = write_tone_corpus(tmp_path / "corpus") / "etc/an4_train.transcription"
    clip = (tmp_path / "corpus/wav/train/an0-a-b.wav").read_bytes()
    for number in range(168 - 20):
        (tmp_path / f"corpus/wav/train/copy{number}-a-b.wav").write_bytes(clip)
    listing.write_text(listing.read_text() + "".join(f"<s> GO </s> (copy{n}-a-b)\n" for n in range(168 - 20)))
    cases = {(how, size): samples for how in UNET for size, samples in zip((32, 56, 64, 80), UNET[how], strict=True)}
    common = "parallel=ddp", "train.epochs=1", "--stop-stage", "train"
    calls = [
        tone_recipe(tmp_path, *common, f"train.last_batch={how}", f"train.global_batch={size}", exp=f"{how}{size}")
        for how, size in cases
    ]
    statuses, err = on_ranks(2, jobs.commands, *calls)
    assert statuses == [[0] * 12] * 2, err
    for (how, size), samples in cases.items():
        curves, info = scalars(tmp_path / f"{how}{size}"), json.loads((tmp_path / f"{how}{size}/run.json").read_text())
        assert curves["train/samples"][-1][1] == curves["train/samples_per_epoch"][0][1] == samples
        assert info["samples_per_epoch"] == samples and f"and {samples} samples (train.last_batch={how}" in err


def test_dropping_the_only_batch_is_refused(asr_command, tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    status, _, err = asr_command(*tone_recipe(tmp_path, "train.last_batch=drop", "train.global_batch=21"))
    assert status == 2 and "Lower train.global_batch" in err


@given(
    st.lists(st.floats(0.1, 30), min_size=1, max_size=60),
    st.none() | st.integers(1, 9),
    st.sampled_from(list(UNET)),
    st.integers(1, 5),
    st.none() | st.integers(1, 3),
)
def test_the_ranks_take_each_batch_once_in_equally_many_micro_batches(durations, size, last_batch, ranks, limit):
    sampler = BucketSampler(durations, 0, 3, 40.0, size, last_batch)
    splitter = MicroBatchSplitter(np.array(durations), np.ones(len(durations), int), limit)
    loaders = [MicroBatchLoader(None, sampler, splitter, rank, ranks, 0, len(sampler)) for rank in range(ranks)]
    seen = Counter()
    for batch in sampler.batches(0):
        plans = [loader.plan(batch) for loader in loaders]
        assert len({len(plan.micro_batches) + len(plan.fillers) for plan in plans}) == 1
        taken = [index for plan in plans for members in plan.micro_batches for index in members]
        assert sorted(taken) == sorted(batch) and (not size or last_batch == "keep" or len(batch) == size)
        seen.update(taken)
    assert seen.total() == sampler.samples
    assert last_batch == "drop" or len(seen) == len(durations)
    assert last_batch == "pad" or set(seen.values()) <= {1}


def test_other_utterances_are_dropped_in_each_epoch():
    sampler = BucketSampler(range(1, 169), 0, 10, 100.0, 32, "drop")
    dropped = [frozenset(range(168)).difference(*sampler.batches(epoch)) for epoch in range(5)]
    assert len(set(dropped)) == 5 and not frozenset.intersection(*dropped)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["parallel=ddp", "seed=${oc.env:RANK}"], "ranks 0 and 1 differ in seed"),
        (["parallel=ddp", "exp_dir='HOME/run${oc.env:RANK}'"], "file system that all machines share"),
        (["parallel=ddp", "parallel.processes=3"], "torchrun started 2 ranks, but parallel.processes=3"),
        ([], "torchrun started 2 ranks, but parallel=single"),
    ],
)
def test_ranks_that_do_not_fit_together_are_refused(tmp_path, overrides, message):
    write_tone_corpus(tmp_path / "corpus")
    arguments = tone_recipe(tmp_path, *(word.replace("HOME", str(tmp_path)) for word in overrides))
    for rank in start_ranks(2, jobs.command, arguments):
        assert rank.wait() == 2 and message in rank.err
