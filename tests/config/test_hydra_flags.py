"""Hydra's usual flags, experiments and folders, and the help."""

import re
import subprocess
import sys

import hydra
import pytest
import yaml
from omegaconf import OmegaConf
from support import ROOT, clean_environment

from asr import stages
from asr.commands import run as run_command
from asr.compose import compose
from asr.config_files import ConfigFiles
from asr.errors import UserError
from asr.sweep.grid import plan

EXPERIMENT = """\
# @package _global_
defaults:
  - override /optim: lamb
  - override /units: char
seed: 9
train:
  epochs: 7
"""


@pytest.fixture
def conf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text(EXPERIMENT)
    return tmp_path / "conf"


@pytest.fixture
def printed(asr_command):
    def run(*words):
        status, out, err = asr_command("run", *words)
        assert status == 0, err
        return out

    return run


def test_an_experiment_wins_over_the_recipe_and_loses_to_the_command_line(conf):
    settings = compose("an4/rnnt", ["+experiment=mine", "seed=3"], [conf])
    typed = compose("an4/rnnt", ["optim=lamb", "units=char", "train.epochs=7", "seed=3"])
    assert settings.exp_dir == "exp/an4/rnnt/experiment=mine,seed=3"
    assert settings.values == typed.in_folder(settings.exp_dir).values
    assert compose("an4/rnnt", ["+experiment=mine", "units=word"], [conf]).units.kind == "word"


def test_an_experiment_gives_what_it_gives_in_a_plain_hydra_program(conf):
    search_path = f"hydra.searchpath=['file://{conf}']"
    (conf / "primary.yaml").write_text("defaults: [/base, _self_]\n")
    with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        theirs = OmegaConf.to_container(hydra.compose("base", [search_path, "+experiment=mine"]), resolve=True)
    ours = compose("primary", ["+experiment=mine"], [conf]).values
    assert ours["seed"] == theirs["seed"] == 9 and ours["optim"]["lr"] == theirs["optim"]["lr"]
    assert theirs["train"].items() <= ours["train"].items() and ours["optim"]["_target_"] == theirs["optim"]["_target_"]


@pytest.mark.slow
def test_experiments_are_combined_and_swept(conf):
    both = compose("demo", ["+experiment=[mine,smoke]"], [conf])
    assert (both.seed, both.train.max_steps, both.exp_dir) == (9, 10, "exp/demo/experiment=mine+smoke")
    runs = plan("demo", ["+experiment=glob(*)"], [conf])
    assert [run.exp_dir for run in runs] == ["exp/demo/experiment=mine", "exp/demo/experiment=smoke"]


def test_a_whole_recipe_in_the_folder_experiment_is_still_a_recipe(conf):
    (conf / "experiment/whole.yaml").write_text("# @package _global_\ndefaults: [/demo, _self_]\nseed: 8\n")
    assert compose("experiment/whole", [], [conf]).seed == 8


@pytest.mark.slow
def test_a_recipe_in_a_folder_keeps_its_own_choices_under_an_experiment():
    plain = compose("librispeech/rnnt", ["optim=lamb", "train.max_steps=10"])
    added = compose("librispeech/rnnt", ["optim=lamb", "+experiment=smoke"])
    assert added.values == plain.in_folder(added.exp_dir).values


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        ("", ["+experiment=mien"], "Did you mean 'mine'"),
        ("", ["experiment/mine"], "Write RECIPE +experiment=mine"),
        ("", ["+experiment=mine,smoke"], "add -m"),
        ("defaults: [{override /optim: lamb}]\n", ["+experiment=bad"], "'# @package _global_'"),
        ("# café\n", ["+experiment=bad"], "Save it as UTF-8"),
        ("seed: 2\n", ["+experiment=bad"], "'# @package _global_'"),
        ("# @package _global_\ntrain: {epocs: 2}\n", ["+experiment=bad"], "Did you mean 'train.epochs'"),
        ("# @package _global_\ntrain: [\n", ["+experiment=bad"], "bad.yaml"),
        (f"{EXPERIMENT}optim: {{betaz: 1}}\n", ["+experiment=bad"], "Did you mean 'optim.betas'"),
        ("", ["demo", "--config-name", "an4/rnnt"], "the recipe is already"),
        ("", ["--cfg", "job", "-p", "optin"], "Did you mean 'optim'"),
        ("", ["-p", "optim"], "add --cfg job"),
        ("", ["exp_dir=a", "hydra.run.dir=b"], "only one of them"),
        ("", ["hydra.run.dri=b"], "Did you mean 'hydra.run.dir'"),
        ("", ["hydra.job.chdir=true"], "is not used"),
        ("", ["-sc", "install=tcsh"], "bash, zsh, fish"),
    ],
)
def test_a_mistake_gets_one_message(asr_command, conf, content, words, message):
    (conf / "experiment/bad.yaml").write_text(content, encoding="latin-1")
    status, _, err = asr_command("run", "--config-dir", conf, *words)
    assert status == 2 and message in err and list(conf.parent.iterdir()) == [conf]


def test_cfg_prints_the_settings_and_starts_nothing(printed, conf):
    job = printed("--config-name", "an4/rnnt.yaml", "optim.lr=0.25", "--cfg", "job", "--resolve")
    assert job == printed("an4/rnnt", "optim.lr=0.25", "--show") and yaml.safe_load(job)["optim"]["lr"] == 0.25
    assert printed("optim.lr=0.25", "-c", "job", "-p", "optim.lr") == "0.25\n"
    both = yaml.safe_load(printed("-cd", conf, "+experiment=mine", "--cfg", "all", "--resolve"))
    assert both["hydra"]["runtime"]["choices"]["optim"] == "lamb" and both["seed"] == 9
    assert list(yaml.safe_load(printed("-m", "seed=1,2", "--cfg", "hydra"))) == ["hydra"]
    assert list(conf.parent.iterdir()) == [conf]


def test_cfg_shows_a_recipe_that_still_needs_its_data(printed):
    assert yaml.safe_load(printed("custom/rnnt", "--cfg", "job"))["train"]["epochs"] == "auto"


@pytest.mark.slow
def test_info_names_the_files_and_shows_the_overrides(printed, conf):
    out = printed("an4/rnnt", "-cd", conf, "+experiment=mine", "train.epochs=123", "--info")
    for part in "BasicSweeper", f"file://{conf}", "| optim/lamb ", "| experiment/mine ", "epochs: 123":
        assert part in out
    assert out.count("Defaults List") == 1
    assert "model: transducer" in printed("encoder=lstm", "--info", "defaults-tree")


def test_hydra_run_dir_is_the_runs_folder(conf):
    assert compose("demo", ["hydra.run.dir=é (1)/a=b,c"]).exp_dir == "é (1)/a=b,c"
    named = compose("demo", ["hydra.run.dir=out/${now:%Y}/${seed}/${hydra.job.override_dirname}", "seed=4"])
    assert re.fullmatch(r"out/\d{4}/4/seed=4", named.exp_dir)
    (conf / "experiment/placed.yaml").write_text("# @package _global_\nhydra: {run: {dir: 'out/${recipe}'}}\n")
    assert compose("demo", ["+experiment=placed"], [conf]).exp_dir == "out/demo"
    assert compose("demo", ["+experiment=placed", "exp_dir=typed"], [conf]).exp_dir == "typed"


@pytest.mark.slow
def test_a_file_can_describe_a_whole_sweep(printed, conf):
    settings = {
        "mode": "MULTIRUN",
        "run": {"dir": "alone"},
        "sweep": {"dir": "out/${now:%f}"},
        "sweeper": {"params": {"seed": "1,2", "optim": "adam,lamb"}},
    }
    (conf / "experiment/grid.yaml").write_text("# @package _global_\n" + yaml.safe_dump({"hydra": settings}))
    runs = list(yaml.safe_load_all(printed("-cd", conf, "+experiment=grid", "optim=lamb", "--show")))
    assert [run["seed"] for run in runs] == [1, 2] and all("Lamb" in run["optim"]["_target_"] for run in runs)
    (root,) = {run["exp_dir"].rpartition("/")[0] for run in runs}
    assert re.fullmatch(r"out/\d{6}", root)


def test_a_swept_recipe_may_leave_a_group_open_and_name_its_folder_after_a_swept_key(printed, conf):
    defaults = "defaults:\n  - /demo\n  - override /optim: ???\n  - _self_\n"
    (conf / "open.yaml").write_text(f"# @package _global_\n{defaults}exp_dir: out/${{optim.lr}}\n")
    runs = yaml.safe_load_all(printed("open", "-cd", conf, "-m", "optim=adam,lamb", "--show"))
    assert [run["exp_dir"] for run in runs] == ["out/0.006/optim=adam", "out/0.01/optim=lamb"]
    assert yaml.safe_load(printed("-m", "exp_dir=a/${seed}'s", "--show"))["exp_dir"] == "a/${seed}'s/default"


def imported_by(*words):
    """Run `asr run` in a new process, and give its output and the top-level modules that it has imported."""
    command = [sys.executable, "-X", "importtime", "-m", "asr", "run", *map(str, words)]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    return done, set(re.findall(r"^import time:.*\| +(\S+)$", done.stderr, re.MULTILINE))


def test_help_lists_stages_recipes_and_groups_without_torch(conf):
    done, modules = imported_by("--config-dir", conf, "--help")
    assert done.returncode == 0 and "asr.config_files" in modules and not modules & {"torch", "hydra", "numpy"}
    listed = set(re.split(r"[\s,:]+", done.stdout))
    recipes = {path.relative_to(ROOT / "recipes").with_suffix("").as_posix() for path in ROOT.glob("recipes/*/*.yaml")}
    choices = {name for path in ROOT.glob("conf/*/*.yaml") for name in (path.parent.name, path.stem)} - {"experiment"}
    assert {"demo", "mine", "--stop_stage", *recipes, *choices, *stages.STAGES} <= listed
    assert run_command.STAGES == stages.STAGES and "experiment/smoke" not in ConfigFiles().recipes


@pytest.mark.slow
def test_a_mistyped_key_is_reported_before_the_stages_are_imported():
    done, modules = imported_by("an4/rnnt", "optim.lrr=0.1")
    assert done.returncode == 2 and "Did you mean 'optim.lr'" in done.stderr
    assert "torch" in modules and not modules & {"asr.stages", "lhotse", "tensorboard", "scipy.ndimage"}


def test_stage_numbers_may_lie_outside_the_stages_as_in_kaldi():
    assert list(stages.stage_numbers("-1", "100")) == [0, 1, 2, 3, 4, 5, 6]
    assert list(stages.stage_numbers("decode", 7)) == [5, 6]
    with pytest.raises(UserError, match="no stage '7'"):
        stages.stage_numbers("7", "100")


def test_another_command_that_is_given_to_run_sh_is_named_as_one(asr_command):
    status, _, err = asr_command("run", "eval", "exp/mine", "calls.csv")
    assert status == 2 and "`asr eval ...`" in err
