import json
import shutil

import pytest
import torch
import yaml
from lfmmi_support import small_lang
from support import tone_recipe, write_tone_corpus

from asr.cli import main
from asr.compose import compose
from asr.errors import UserError
from asr.families import chain_lang
from asr.runs import RunFolder, migrations
from asr.settings import training_values
from asr.text.lexicon_file import Weights
from asr.training.settings import TrainSettings

pytestmark = pytest.mark.xdist_group("runs")

RECIPE = """# @package _global_
defaults: [/an4/rnnt, _self_]
optim: {{weight_decay: {decay}}}
train: {{checkpoint_steps: 5, {more}}}
"""


def write_recipe(folder, decay=0.01, more=""):
    (folder / "mine.yaml").write_text(RECIPE.format(decay=decay, more=more))


def arguments(home, recipes, *more, exp):
    _, _, *overrides = tone_recipe(home, *more, exp=exp)
    return ["run", "mine", f"hydra.searchpath=[{recipes}]", *overrides]


def composed(*given, **exp):
    _, recipe, *overrides = arguments(*given, **exp)
    return compose(recipe, overrides)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    write_tone_corpus(folder / "corpus")
    write_recipe(folder)
    assert main(arguments(folder, folder, exp="run")) == 0
    return folder


@pytest.fixture
def run(home, tmp_path):
    write_recipe(tmp_path)
    return shutil.copytree(home / "run", tmp_path / "run")


@pytest.mark.slow
def test_a_run_resumes_as_it_began_after_its_recipe_has_changed(home, run, tmp_path, asr_command):
    for name in "final.pt", "step-000000010.pt":
        (run / "checkpoints" / name).unlink()
    write_recipe(tmp_path, decay=0.9, more="ema_decay: 0.5")
    status, _, err = asr_command(*arguments(home, tmp_path, exp=run))
    assert status == 0 and "resuming after step 5" in err, err
    assert "keeping optim.weight_decay=0.01" in err and "would give optim.weight_decay=0.9 train.ema_decay=0.5" in err
    resumed, unbroken = (torch.load(folder / "checkpoints/final.pt") for folder in (run, home / "run"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert composed(home, tmp_path, exp=tmp_path / "new").optim.arguments["weight_decay"] == 0.9


def test_a_run_keeps_its_value_after_a_classs_default_has_changed(home, run, tmp_path):
    stored = yaml.safe_load((run / "config.yaml").read_text())
    earlier_default = stored["train"]["buckets"] = TrainSettings().buckets + 1
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    settings = composed(home, tmp_path, exp=run)
    assert settings.train.buckets == earlier_default
    assert training_values(settings) == training_values(RunFolder(run).read_settings())


def test_a_key_that_a_run_lacks_gets_the_value_that_it_behaved_as_having(home, run, tmp_path, monkeypatch):
    stored = yaml.safe_load((run / "config.yaml").read_text())
    del stored["train"]["ema_decay"]
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    monkeypatch.setitem(migrations.ADDED_KEYS, "train", {"ema_decay": 0.25})
    assert composed(home, tmp_path, exp=run).train.ema_decay == 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "named"),
    [
        ("optim.weight_decay=0.9", "optim.weight_decay: 0.01 there, 0.9 now"),
        ("optim.lr_scale=2", "optim.lr: 0.003 there, 0.006 now"),
        ("optim=lamb", "optim._target_"),
        ("augment=none", "augment.speed: 0.15 there, 0.0 now"),
    ],
)
def test_what_a_command_spells_out_is_refused_and_never_ignored(home, run, tmp_path, asr_command, typed, named):
    status, _, err = asr_command(*arguments(home, tmp_path, typed, exp=run))
    assert status == 2 and named in err, err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dropped", "named"),
    [
        (["optim=lamb", "seed=5"], "seed: 5 there, 1 now"),
        (["optim=lamb"], "optim._target_"),
        (["optim.lr_scale=2"], "optim.lr: 0.006 there, 0.003 now"),
        (["optim.groups.a.match=*.bias", "optim.groups.a.lr=0.5"], "optim.groups.a.lr: 0.5 there"),
        (["seed=1", "decode.beam=3"], None),  # the first is the default, and the second does not affect training
    ],
)
def test_a_command_that_drops_an_override_is_another_command(home, tmp_path, asr_command, dropped, named):
    run = tmp_path / "run"
    assert asr_command(*arguments(home, home, *dropped, "--stop-stage=0", exp=run))[0] == 0
    assert set(dropped) <= set(RunFolder(run).read_overrides())
    (run / "checkpoints").mkdir()  # which marks training as started
    status, _, err = asr_command(*arguments(home, home, "--stop-stage=0", exp=run))
    assert status == (2 if named else 0) and (named or "") in err and "keeping" not in err, err


def test_older_formats_are_upgraded_step_by_step_and_only_newer_ones_refused(run, monkeypatch):
    def rename(record):
        return {"updates" if key == "steps" else key: value for key, value in record.items()}

    def double(record):
        return record | {"updates": 2 * record["updates"]}

    monkeypatch.setitem(migrations.UPGRADES, "info", [rename, double])
    folder = RunFolder(run)
    stored = folder.info.read_bytes()
    assert (folder.read_info()["format"], folder.read_info()["updates"]) == (3, 20)
    assert folder.info.read_bytes() == stored
    folder.update_info(note="written anew")
    assert json.loads(folder.info.read_text())["format"] == 3 and folder.read_info()["updates"] == 20
    folder.info.write_text('{"format": 2, "updates": 4}')
    assert folder.read_info()["updates"] == 8
    folder.info.write_text('{"format": 4}')
    with pytest.raises(UserError, match=r"format version 4.*Upgrade asr"):
        folder.read_info()


def test_an_older_checkpoint_is_upgraded_for_resuming_and_for_decoding(run, monkeypatch):
    monkeypatch.setitem(migrations.UPGRADES, "checkpoint", [lambda state: state | {"average": "upgraded"}])
    folder = RunFolder(run)
    assert folder.read_weights(folder.model) == folder.read_training_state()["average"] == "upgraded"


def test_a_checkpoint_that_is_written_after_an_upgrade_was_added_is_not_upgraded(tmp_path, monkeypatch):
    monkeypatch.setitem(migrations.UPGRADES, "checkpoint", [lambda state: state | {"average": "upgraded"}])
    folder = RunFolder(tmp_path)
    folder.write_final_model({"average": "fresh"})
    folder.checkpoint_folder(keep=1).save(1, {"average": "fresh"})
    assert folder.has_final_model()
    assert folder.read_weights(folder.model) == folder.read_training_state()["average"] == "fresh"


def test_only_a_chain_lang_of_an_older_format_is_upgraded(tmp_path, monkeypatch):
    upgraded = []
    lang = small_lang()
    lang.pronouncer.weights["I"] = [Weights(0.5)]  # without weights, a lang is written in the first format
    chain_lang.write_lang(lang, tmp_path / "old")
    steps = [*migrations.UPGRADES["chain lang"], lambda record: upgraded.append(record["format"]) or record]
    monkeypatch.setitem(migrations.UPGRADES, "chain lang", steps)
    lang.save(tmp_path / "new", {"format": len(steps) + 1})
    assert chain_lang.read_lang(tmp_path / "old").fingerprint == chain_lang.read_lang(tmp_path / "new").fingerprint
    assert len(upgraded) == 1
