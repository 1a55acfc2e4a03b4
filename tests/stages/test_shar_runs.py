"""Runs on Shar shards, and on corpora with weights."""

import json
import shutil
import signal
from collections import Counter

import jobs
import pytest
import torch
from processes import on_ranks, start_ranks
from shar_support import command, tone_cuts, write_shar
from support import scalars

from asr.audio.members import Member
from asr.training import checkpoints

STEP = "asr.training.trainer.Trainer.step"


@pytest.fixture
def folder(tmp_path):
    write_shar(tmp_path / "train", tone_cuts(tmp_path / "audio", 18))
    write_shar(tmp_path / "dev", tone_cuts(tmp_path / "audio", 4, "d"), shard_size=2)
    shutil.rmtree(tmp_path / "audio")
    return tmp_path


@pytest.mark.slow
def test_training_and_evaluating_read_a_few_shards_at_a_time(folder, asr_command, monkeypatch):
    reads = []
    read = Member.read
    monkeypatch.setattr(Member, "read", lambda member: reads.append(member) or read(member))
    status, _, err = asr_command(*command(folder, "corpus.shards_at_once=2"))
    assert status == 0 and "an epoch reads 6 shard(s) in 3 window(s)" in err, err
    of_training = [member for member in reads if member.shard.startswith(str(folder / "train"))][-36:]
    for epoch in of_training[:18], of_training[18:]:
        assert len(set(epoch)) == 18
        assert [len({member.shard for member in epoch[first : first + 6]}) for first in (0, 6, 12)] == [2, 2, 2]
    reads.clear()
    assert asr_command("eval", folder / "run", folder / "train", "--out", folder / "scores")[0] == 0
    assert json.loads((folder / "scores/results.json").read_text())["train"]["utterances"] == 18
    assert list(Counter(member.shard for member in reads[:6]).values()) == [3, 3] and len(reads) == 18


@pytest.mark.slow
def test_a_mixed_run_that_is_killed_three_times_on_two_ranks_equals_an_unbroken_one(folder):
    write_shar(folder / "more", tone_cuts(folder / "audio", 6, "m"), "wav")
    settings = "parallel=ddp", "corpus.shards_at_once=2", "corpus.weights=[1,1]", "train.checkpoint_steps=2"

    def words(exp):
        return command(folder, *settings, train="train+more", exp=exp)

    statuses, err = on_ranks(2, jobs.command, words("unbroken"))
    rows = [line.split() for line in err.splitlines() if line.endswith((f"  {folder}/train", f"  {folder}/more"))]
    assert statuses == [0, 0] and [row[4:7] for row in rows] == [["12", "18", "0.67"], ["12", "6", "2.00"]], err
    for victim, steps in (0, 4), (1, 5), (0, 6):
        ranks = start_ranks(2, jobs.command, words("broken"), (STEP, [steps], jobs.die, victim))
        assert ranks[victim].wait() == -signal.SIGKILL, ranks[victim].err
        ranks[1 - victim].kill()
    statuses, err = on_ranks(2, jobs.command, words("broken"))
    assert statuses == [0, 0] and "resuming after step 10" in err, err
    found, expected = (checkpoints.load(folder / name / "checkpoints/final.pt") for name in ("broken", "unbroken"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert scalars(folder / "broken") == scalars(folder / "unbroken")


def test_weights_must_fit_the_corpora(folder, asr_command):
    for weights, message in ("[1,2]", "has 2 weight(s), but corpus.train joins 1"), ("[0]", "corpus.weights"):
        status, _, err = asr_command(*command(folder, f"corpus.weights={weights}"))
        assert status == 2 and message in err, err
