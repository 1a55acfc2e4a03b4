"""A corpus that has moved, or whose path is spelled in another way, is the same corpus."""

import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import yaml
from own_data import TINY, speak, write_folder

from asr.cli import main
from asr.compose import compose
from asr.runs import RunFolder, naming
from asr.studies.scored_sets import References
from asr.studies.selection import select

pytestmark = pytest.mark.xdist_group("moved_corpus")
REST = *TINY, "train.max_steps=2", "features.num_mel_bins=24", "decode=greedy"
RUNS = Path("exp/custom/rnnt")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_folder(folder / "speech", speakers=4, each=2)
    write_folder(folder / "dev", speakers=1, each=2, length=3)
    with chdir(folder):
        assert main(["run", "custom/rnnt", "corpus.train=speech", "corpus.dev=dev", *REST]) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """The folder of a run without exp_dir, in a working folder that holds its data."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "work"))
    (folder,) = RUNS.iterdir()
    return folder


def folder_of(train, dev="dev"):
    return Path(compose("custom/rnnt", [f"corpus.train={train}", f"corpus.dev={dev}", *REST]).exp_dir)


def command(train, dev="dev"):
    return "run", "custom/rnnt", f"corpus.train={train}", f"corpus.dev={dev}", *REST


def stored_corpus(run):
    corpus = yaml.safe_load((run / "config.yaml").read_text())["corpus"]
    return corpus["train"], corpus["dev"]


def test_every_spelling_of_a_path_finds_the_run(asr_command, run):
    for spelling in "speech/", "./speech", "speech//", Path("speech").absolute():
        assert folder_of(spelling, "dev/") == run, spelling
    status, _, err = asr_command(*command("speech/", "dev/"))
    assert status == 0 and f"reusing {run / 'checkpoints/final.pt'}" in err, err
    assert list(RUNS.iterdir()) == [run]


@pytest.mark.slow
def test_a_folder_that_the_first_release_named_after_a_trailing_slash_is_found(run, monkeypatch):
    assert "corpus.train=speech," in run.name
    with monkeypatch.context() as patch:
        patch.setattr(naming, "with_tidy_paths", dict)
        run.rename("aside")
        as_released = folder_of("speech/")
    assert as_released != run
    Path("aside").rename(as_released)
    assert folder_of("speech/") == as_released


def test_the_same_command_finds_its_run_after_each_move(asr_command, run):
    final = (run / "checkpoints/final.pt").read_bytes()
    for before, now in ("speech", "disk 2"), ("disk 2", "disk 3"):
        Path(before).rename(now)
        status, _, err = asr_command(*command(now))
        assert status == 0 and f"corpus.train={now} holds the data that the run had in {before}" in err, err
        assert list(RUNS.iterdir()) == [run] and stored_corpus(run) == (now, "dev")
    assert (run / "checkpoints/final.pt").read_bytes() == final


@pytest.mark.slow
@pytest.mark.parametrize(("name", "message"), [("speech", "trained on other data"), ("dev", "validated on other data")])
def test_other_data_in_a_new_place_is_not_taken_for_a_move(asr_command, run, name, message):
    Path(name).rename("other")
    for path in Path("other").glob("*/*-0.wav"):
        speak(path, "seventeen seventeen seventeen")
    places = {"train": "other"} if name == "speech" else {"train": "speech", "dev": "other"}
    assert folder_of(**places) != run
    status, _, err = asr_command(*command(**places), f"exp_dir={run}")
    assert status == 2 and message in err and f"{name} there, other now" in err, err
    assert stored_corpus(run) == ("speech", "dev")


def test_seeds_from_before_and_after_a_move_are_compared_as_one_system(run):
    def systems():
        return [len(system.runs) for system in select([RUNS], None, References()).systems]

    other = RunFolder(shutil.copytree(run, RUNS / "other"))
    other.update_config({"seed": 2, "corpus.train": "moved", "corpus.dev": "dev/"})
    assert systems() == [2]
    other.update_info(dev_data="other content")
    assert systems() == [1, 1]
