"""A command that names only exp_dir goes on with the run in it."""

import json
import shutil

import pytest
import torch
import yaml
from support import ROOT, tone_recipe, write_tone_corpus

from asr.cli import main
from asr.compose import compose

STARTED_WITH = ["optim=lamb", "optim.lr_scale=0.5", "optim.weight_decay=0.02", "seed=5", "train.max_steps=2"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds a trained run, whose recipe lies in a folder of the user's own."""
    home = tmp_path_factory.mktemp("remembered")
    write_tone_corpus(home / "corpus")
    (home / "conf/experiment").mkdir(parents=True)
    (home / "conf/mine.yaml").write_text("# @package _global_\ndefaults: [/an4/rnnt, _self_]\ndecode: {beam: 3}\n")
    for name, masks in ("few", 1), ("many", 3):
        (home / f"conf/experiment/{name}.yaml").write_text(f"# @package _global_\naugment: {{time_masks: {masks}}}\n")
    assert main(first_command(home, "+experiment=few", "--stop_stage", "4")) == 0
    return home


def first_command(home, *more):
    _, _, *overrides = tone_recipe(home, *STARTED_WITH, *more)
    return ["run", "mine", "--config-dir", str(home / "conf"), *overrides]


@pytest.fixture
def run(home, tmp_path):
    """A copy of the run, whose stored exp_dir is therefore out of date."""
    return shutil.copytree(home / "run", tmp_path / "moved, é ${x}")


def stored(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_run_is_decoded_and_extended_without_its_overrides_or_its_recipe(asr_command, home, run):
    status, out, err = asr_command("run", f"exp_dir={run}", "--stage", "decode")
    assert status == 0 and "mine dev: WER" in out and "warning" not in err
    assert stored(run) == stored(home / "run") | {"exp_dir": str(run)}
    assert not (home / "run/results.json").exists()

    status, _, err = asr_command("run", f"exp_dir={run}", "train.max_steps=3", "--stop-stage", "train")
    assert status == 0 and "from 2 to 3 steps" in err
    assert stored(run)["train"]["max_steps"] == 3 and stored(run)["seed"] == 5
    before, after = (torch.load(each / "checkpoints/final.pt")["model"] for each in (home / "run", run))
    assert any(not torch.equal(before[name], after[name]) for name in before)


def test_an_override_changes_only_its_own_key(run):
    settings = compose(None, [f"exp_dir={run}", "decode.blank_penalty=1.5"])
    assert settings.decode.blank_penalty == 1.5 and settings.decode.beam == 3
    settings = compose(None, [f"exp_dir={run}", "decode=greedy"])
    assert settings.decode.method == "greedy" and settings.seed == 5


def test_retyped_overrides_change_nothing(home, run):
    retyped = [f"exp_dir={run}", "optim=lamb", "optim.lr_scale=0.5", "+experiment=few"]
    assert compose(None, retyped, [home / "conf"]).values == compose(None, [f"exp_dir={run}"]).values


def test_the_same_command_without_a_recipe_scales_its_learning_rate_each_time(asr_command, tmp_path):
    words = [f"exp_dir={tmp_path / 'run'}", f"cache_dir={tmp_path}", "optim.lr=0.01", "optim.lr_scale=0.5"]
    assert asr_command("run", *words, "decode=beam", "decode.beam=9", "--stop-stage", "0")[0] == 0
    again = compose(None, [*words, "decode=beam"])
    assert (again.values["optim"]["lr"], again.decode.beam) == (0.005, 9)
    assert compose(None, [*words, "optim.lr=0.04"]).values["optim"]["lr"] == 0.02


def test_a_mistyped_folder_is_not_made_for_decoding(asr_command, tmp_path):
    status, _, err = asr_command("run", f"exp_dir={tmp_path / 'typo'}", "--stage", "decode")
    assert status == 2 and "typo does not exist" in err and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("seed=6", "seed"),
        ("optim=adam", "optim._target_"),
        ("optim.lr_scale=2", "optim.lr"),
        ("+experiment=many", "augment.time_masks"),
    ],
)
def test_another_training_setting_is_refused(asr_command, home, run, override, key):
    before = (run / "config.yaml").read_bytes()
    status, _, err = asr_command("run", f"exp_dir={run}", override, "--config-dir", home / "conf", "--stage", "decode")
    assert status == 2 and f"\n  {key}: " in err and (run / "config.yaml").read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("experiment", [[], ["+experiment=many"]])
def test_the_recipe_with_another_experiment_is_not_the_same_run(asr_command, home, experiment):
    status, _, err = asr_command(*first_command(home, *experiment, "--stage", "decode"))
    assert status == 2 and "augment.time_masks: 1 there" in err
    assert ("leave out the recipe" in err) == (not experiment)


@pytest.mark.slow
def test_a_run_that_has_not_trained_yet_remembers_too(asr_command, home):
    assert asr_command(*tone_recipe(home, "seed=7", "--stop-stage", "0", exp="early"))[0] == 0
    assert asr_command("run", f"hydra.run.dir={home / 'early'}", "--stop-stage", "0")[0] == 0
    info = json.loads((home / "early/run.json").read_text())
    assert stored(home / "early")["seed"] == 7 and info["recipe"] == "an4/rnnt" and "seed=7" in info["overrides"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chain", "custom", "transducer"])
def test_the_runs_of_the_first_release_remember(name):
    folder = ROOT / "tests/released/22267bf" / name / "stopped"
    values = json.loads(json.dumps(compose(None, [f"exp_dir={folder}"]).values))
    for section in "model", "optim", "train", "corpus":
        assert stored(folder)[section].items() <= values[section].items()


def test_a_stored_value_is_no_interpolation(run):
    config = stored(run) | {"cache_dir": "${oc.env:HOME}"}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert compose(None, [f"exp_dir={run}"]).cache_dir == "${oc.env:HOME}"


def test_a_runs_folder_cannot_allow_the_commands_of_its_own_manifests(asr_command, tmp_path):
    run = shutil.copytree(ROOT / "tests/released/22267bf/custom/stopped", tmp_path / "theirs")
    (run / "kaldi").mkdir()
    (run / "kaldi/wav.scp").write_text(f"a touch {tmp_path / 'ran'} |\n")
    (run / "kaldi/text").write_text("a ONE\n")
    config = stored(run) | {"cache_dir": str(tmp_path / "cache")}
    config["corpus"] |= {"allow_commands": True, "test": str(run / "kaldi")}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    status, _, err = asr_command("run", f"exp_dir={run}")
    assert status == 2 and "add corpus.allow_commands=true" in err and not (tmp_path / "ran").exists()
    assert compose(None, [f"exp_dir={run}", "corpus.allow_commands=true"]).corpus.allow_commands
