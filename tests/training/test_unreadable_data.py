"""Data that becomes unreadable in mid-training costs no step, and the resumed run equals an unbroken one."""

import re

import jobs
import pytest
import torch
from processes import on_ranks
from support import scalars, tone_recipe, write_tone_corpus

from asr.training import checkpoints
from asr.training.trainer import Trainer

MICRO_BATCHES = "features.train_from=audio", "train.pass_utterances=1", "--stop-stage", "train"
READ = "asr.data.batch.SpeechDataset.__getitem__"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tone_corpus(tmp_path_factory.mktemp("unreadable") / "corpus").parent


@pytest.fixture(scope="module")
def unbroken(folder):
    assert jobs.command(tone_recipe(folder, *MICRO_BATCHES, exp="unbroken")) == 0
    return folder / "unbroken"


def assert_same_run(found, expected):
    for name in "final.pt", "best.pt":
        weights, expected_weights = (checkpoints.load(run / "checkpoints" / name) for run in (found, expected))
        torch.testing.assert_close(weights, expected_weights, atol=0, rtol=0)
    assert scalars(found) == scalars(expected)


def saved_steps(run):
    return [int(path.stem[5:]) for path in run.glob("checkpoints/step-*.pt")]


def run_with_files_away(asr_command, monkeypatch, words, files_of, before_step):
    """Run a command, during which the files that `files_of(trainer)` names disappear before a step."""
    step = Trainer.step
    moved = []

    def step_without_files(trainer, *arguments):
        if trainer.position.step + 1 == before_step:
            moved.extend(path.rename(f"{path}.away") for path in files_of(trainer))
        step(trainer, *arguments)

    try:
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "step", step_without_files)
            return asr_command(*words)
    finally:
        for path in moved:
            path.rename(path.with_suffix(""))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_audio_that_vanishes_in_the_middle_of_a_step(asr_command, monkeypatch, folder, unbroken, tmp_path, workers):
    def last_file_of_step_five(trainer):
        (index,) = trainer.loader.plan(trainer.loader.batch_at(5)).micro_batches[-1]
        return list(folder.glob(f"corpus/wav/train/{trainer.dataset.utterances[index].id}.wav"))

    words = tone_recipe(folder, f"train.workers={workers}", *MICRO_BATCHES, exp=tmp_path)
    status, _, err = run_with_files_away(asr_command, monkeypatch, words, last_file_of_step_five, before_step=2)
    assert status == 2 and "with a checkpoint after step 4" in err and saved_steps(tmp_path) == [4]
    assert re.search(r"asr: error: \S+an\d-\w-b.wav .* Restore the file", err) and "Traceback" not in err
    status, _, err = asr_command(*words)
    assert status == 0 and "resuming after step 4" in err
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_a_validation_that_cannot_read_dev_is_made_up_for(asr_command, monkeypatch, folder, unbroken, tmp_path):
    words = tone_recipe(folder, *MICRO_BATCHES, exp=tmp_path)
    status, _, err = run_with_files_away(
        asr_command, monkeypatch, words, lambda _: list(folder.glob("cache/features/*/frames.f32")), before_step=10
    )
    assert status in (1, 2) and "frames.f32" in err and saved_steps(tmp_path) == [10]
    assert asr_command(*words)[0] == 0
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_cached_features_that_vanish_under_a_worker(asr_command, monkeypatch, folder, tmp_path):
    words = tone_recipe(folder, "features.train_from=cache", "train.workers=1", exp=tmp_path)
    status, _, err = run_with_files_away(
        asr_command, monkeypatch, words, lambda _: list(folder.glob("cache/features/*/frames.f32")), before_step=2
    )
    (step,) = saved_steps(tmp_path)  # which depends on how far the worker had read ahead
    assert status in (1, 2) and "frames.f32" in err and "Traceback" not in err
    assert scalars(tmp_path)["train/loss"][-1][0] == step < 10


@pytest.mark.slow
def test_one_ranks_unreadable_audio_saves_and_stops_all(folder, tmp_path):
    calls = []
    # With half of a batch, rank 1 reads two micro-batches in a step, so a fault hits a step's first and one its last.
    for layout, reading in ("ddp", 8), ("fsdp", 9), ("tp", 12):
        words, unbroken = (
            tone_recipe(folder, f"parallel={layout}", "train.max_steps=5", *MICRO_BATCHES, exp=tmp_path / name)
            for name in (layout, f"{layout}-unbroken")
        )
        calls += [(words, (READ, [reading], jobs.lose_the_audio, 1)), words, unbroken]
    statuses, err = on_ranks(2, jobs.commands, *calls)
    assert statuses == [[2, 0, 0] * 3] * 2 and err.count("asr: error: the audio is gone") == 6, err
    assert len(re.findall(r"with a checkpoint after step ([1-4])\..*?resuming after step \1", err, re.DOTALL)) == 3
    for layout in "ddp", "fsdp", "tp":
        assert_same_run(tmp_path / layout, tmp_path / f"{layout}-unbroken")


@pytest.mark.slow
def test_a_listing_that_rank_zero_cannot_write_stops_the_validation_of_all():
    # Rank 0 saves a checkpoint after such an error, and would wait there for the ranks that have gone on.
    messages, _ = on_ranks(2, jobs.validation_that_cannot_list_an_utterance)
    assert messages == ["the disk is full"] * 2
