"""Sweeps whose runs a sweeper plugin chooses, and what any sweep prints."""

import json
import math
import re

import pytest
import yaml
from support import tone_recipe, write_tone_corpus

from asr.errors import TrainingDiverged, UserError
from asr.stages import train
from asr.sweep.table import describe_lowest

OPTUNA = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=1"]
SHORT = ["train.max_steps=2", "decode=greedy"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search é")
    write_tone_corpus(folder / "corpus")
    return folder


@pytest.fixture
def optuna():
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    return pytest.importorskip("optuna")


def runs_under(root):
    """The stored settings and the dev WER of each scored run."""
    return [
        (yaml.safe_load(path.with_name("config.yaml").read_text()), json.loads(path.read_text())["dev"]["wer"])
        for path in root.glob("*/results.json")
    ]


@pytest.mark.slow
def test_optuna_minimises_the_dev_wer(asr_command, folder, optuna):
    trials = "hydra.sweeper.n_trials=3", "optim.lr=tag(log,interval(0.001,1))"
    words = tone_recipe(folder, *SHORT, *OPTUNA, *trials, exp="optuna")
    status, out, err = asr_command(*words)
    assert status == 0, err
    wer_of = {settings["optim"]["lr"]: wer for settings, wer in runs_under(folder / "optuna")}
    best = yaml.safe_load((folder / "optuna/optimization_results.yaml").read_text())
    assert len(wer_of) == 3 and len(set(wer_of.values())) > 1 and all(0.001 <= lr <= 1 for lr in wer_of)
    assert best["best_value"] == wer_of[best["best_params"]["optim.lr"]] == min(wer_of.values())
    assert f"lowest dev WER, {best['best_value']:.2f}%" in err

    status, out, _ = asr_command(*words)
    assert status == 0 and [line.split()[-3] for line in out.splitlines()[2:]] == ["skipped"] * 3


def fail_training(monkeypatch, error):
    def run(context):
        raise error

    monkeypatch.setattr(train, "run", run)


@pytest.mark.slow
def test_a_diverged_trial_is_the_worst_and_the_search_goes_on(asr_command, folder, optuna, monkeypatch, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/search.yaml").write_text(
        "# @package _global_\n"
        "defaults: [{override /hydra/sweeper: optuna}]\n"
        "hydra:\n"
        "  mode: MULTIRUN\n"
        "  sweeper: {n_trials: 2, n_jobs: 1, params: {optim.lr: 'interval(1.0,2.0)', seed: 'range(1,9)'}}\n"
    )
    fail_training(monkeypatch, TrainingDiverged("not finite"))
    status, out, _ = asr_command(*tone_recipe(folder, "-cd", tmp_path, "+experiment=search", "seed=3", exp="high"))
    best = yaml.safe_load((folder / "high/optimization_results.yaml").read_text())
    assert status == 1 and out.count("diverged") == 2
    assert best["best_value"] == math.inf and list(best["best_params"]) == ["optim.lr"]


@pytest.mark.slow
@pytest.mark.parametrize(("error", "expected"), [(OSError("no luck"), 1), (UserError("no luck"), 2)])
def test_a_failed_trial_stops_the_search(asr_command, folder, optuna, monkeypatch, error, expected):
    fail_training(monkeypatch, error)
    trials = "hydra.sweeper.n_jobs=1", "seed=range(1,99)"
    status, _, err = asr_command(*tone_recipe(folder, *OPTUNA, *trials, exp=f"failing{expected}"))
    assert status == expected and "no luck" in err and "trial 1:" in err and "trial 2:" not in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to search"),
        (["optim.lrr=interval(0.1,1)"], "Did you mean 'optim.lr'"),
        (["seed=1,2", "hydra.sweeper.direction=maximize"], "must be minimize"),
        (["seed=1,2", "--stop-stage", "train"], "leave out --stop-stage"),
        (["seed=1,2", "--show"], "cannot be shown"),
        (["seed=interval(1)"], "the sweeper has stopped"),
    ],
)
def test_a_wrong_search_starts_no_run(asr_command, optuna, tmp_path, words, message):
    status, _, err = asr_command("run", *OPTUNA, f"exp_dir={tmp_path}", *words)
    assert status == 2 and message in err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_sweep_prints_what_its_runs_share_once_and_calls_a_tie_a_tie(asr_command, folder):
    status, _, err = asr_command(*tone_recipe(folder, *SHORT, "-m", "train.checkpoint_steps=5,6", exp="same"))
    assert status == 0 and "a tie: all 2 scored runs have the same dev WER" in err
    logs = [path.read_text() for path in folder.glob("same/*/train.log")]
    for shared in "utterances in", "Bounds in force", "train: 20 utterances":
        assert err.count(shared) == 1 and [log.count(shared) for log in logs] == [1, 1]
    assert len(re.findall("watch with: ", err)) == 2


def test_the_lowest_error_rate_is_named_with_all_runs_that_have_it():
    assert describe_lowest({"a": 2.0, "b": 1.5}, "wer") == "b has the lowest dev WER, 1.50%"
    assert describe_lowest({"a": 1.5, "b": 2.0, "c": 1.5}, "cer") == "a tie: a and c share the lowest dev CER, 1.50%"
