"""A run is trained further, averaged and started from, and none of that costs it any weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from filelock import FileLock
from support import ROOT, TINY, scalars, tone_chain_recipe, tone_recipe, write_tone_corpus

from asr import Recognizer
from asr.cli import main
from asr.compose import compose
from asr.errors import UserError
from asr.runs import RunFolder, earlier
from asr.runs.folder import find_runs
from asr.stages import prepared_trainer
from asr.training.trainer import Trainer

pytestmark = pytest.mark.xdist_group("continuing")
QUICK = "device=cpu", "decode=greedy", "decode.max_symbols=1", "train.validate_epochs=100", "log.layer_steps=1000"
FIRST = *QUICK, "train.max_steps=4", "train.checkpoint_steps=1", "train.keep_checkpoints=3", "loss.ramp=1"
ONLY_TRAIN = "--stop-stage=train"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds a corpus, its cache, and in run/ a finished run of 4 steps, whose epochs would end after 10."""
    folder = tmp_path_factory.mktemp("continuing")
    write_tone_corpus(folder / "corpus")
    assert main(tone_recipe(folder, *FIRST)) == 0
    return folder


@pytest.fixture
def run(home, tmp_path):
    """A copy of the finished run."""
    return shutil.copytree(home / "run", tmp_path / "run")


@pytest.fixture
def again(asr_command, home, run):
    """Gives that copy its first command, with further overrides."""
    return lambda *overrides: asr_command(*tone_recipe(home, *FIRST, *overrides, exp=run))


def files(folder):
    """The content of each file, but for the log, which every command adds to."""
    paths = (path for path in folder.rglob("*.*") if path.is_file() and path.name != "train.log")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def load(run, name):
    return torch.load(run / "checkpoints" / f"{name}.pt", weights_only=True)


def keep_only(run, *kept):
    for path in (run / "checkpoints").iterdir():
        if path.name not in kept:
            path.unlink()


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


# Extending a run.


@pytest.mark.parametrize(
    ("recipe", "no_ramp", "limit", "lengths"),
    [
        (tone_recipe, ["loss.ramp=0", *QUICK], "train.max_steps", (60, 80)),
        pytest.param(
            tone_chain_recipe,
            ["model.dropout=0", "optim=lamb", "train.validate_epochs=100", "device=cpu"],
            "train.epochs",
            (12, 16),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["transducer", "chain"],
)
def test_60_steps_extended_to_80_equal_an_unbroken_80(asr_command, home, tmp_path, recipe, no_ramp, limit, lengths):
    def train(length, folder):
        overrides = "schedule=constant", *no_ramp, "train.epochs=100", f"{limit}={length}", ONLY_TRAIN
        status, _, err = asr_command(*recipe(home, *overrides, exp=folder))
        assert status == 0, err
        return err

    extended, unbroken = tmp_path / "extended", tmp_path / "unbroken"
    train(lengths[0], extended)
    at_60 = load(extended, "final")["model"]
    err = train(lengths[1], extended)
    assert "from 60 to 80 steps" in err and "resuming after step 60" in err and "would differ" not in err
    train(lengths[1], unbroken)

    found, expected = load(extended, "final"), load(unbroken, "final")
    for kind in "model", "average":
        assert_identical(found[kind], expected[kind])
    assert not any(torch.equal(found["model"][name], at_60[name]) for name in at_60 if name.endswith("output.weight"))
    found, expected = load(extended, "step-000000080"), load(unbroken, "step-000000080")
    assert_identical(found["optimizer"]["state"], expected["optimizer"]["state"])
    found, expected = scalars(extended), scalars(unbroken)
    assert len(found["train/loss"]) == 80
    for tag in "train/loss", "change/total":
        assert found[tag] == expected[tag]


@pytest.mark.slow
def test_an_extension_says_what_the_schedule_does_and_keeps_the_earlier_model(again, asr_command, run):
    assert asr_command("average", run, "--last", 2)[0] == 0
    before = files(run)
    status, _, err = asr_command("run", f"exp_dir={run}", "train.max_steps=8")
    assert status == 0, err

    rates = dict(scalars(run)["train/lr"])
    assert f"{rates[4]:.3g} at step 4, then {rates[5]:.3g} at step 5, and {rates[8]:.3g} at the end" in err
    assert rates[5] > 10 * rates[4] and "an unbroken run of 8 would differ" in err
    assert "(loss.ramp): 1.000 at step 4, then 0.625 at step 5" in err

    kept = files(run / "earlier/step-4")
    weights = [f"checkpoints/{name}.pt" for name in ("final", "best", "average", "step-000000004")]
    for name in *weights, "results.json", "decode/test/hyp.txt", "lang/tokens.txt":
        assert kept[name] == before[name], name
    assert not (run / "checkpoints/average.pt").exists() and (run / "results.json").exists()
    assert Recognizer(run / "earlier/step-4").sample_rate == 16000 and find_runs([run]) == [run]

    info = json.loads((run / "run.json").read_text())
    assert info["steps"] == 8 and info["extended"] == [{"step": 4, "total_steps_before": 4, "total_steps": 8}]
    assert "train.max_steps=8" in info["overrides"] and "train.max_steps=4" not in info["overrides"]
    assert yaml.safe_load((run / "config.yaml").read_text())["train"]["max_steps"] == 8
    status, _, err = again()
    assert status == 2 and "It has been extended" in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.max_steps=3", "never shorter"),
        ("train.epochs=3", "train.max_steps=4 ends it after 4"),
        ("train.max_steps=8 seed=2", "seed: 1 there, 2 now"),
        ("train.max_steps=8 --stage=decode", "start at --stage train"),
    ],
)
def test_a_refused_extension_changes_nothing(again, run, overrides, message):
    before = files(run)
    status, _, err = again(*overrides.split())
    assert status == 2 and message in err, err
    assert files(run) == before


@pytest.mark.slow
def test_a_run_without_the_optimizers_state_is_not_extended(again, run):
    keep_only(run, "final.pt")
    before = files(run)
    status, _, err = again("train.max_steps=8")
    assert status == 2 and "train.init_from" in err and files(run) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name"), [(earlier, "_link_or_copy"), (RunFolder, "mark_unfinished"), (RunFolder, "update_config")]
)
def test_an_extension_that_is_stopped_as_it_begins_is_finished_by_the_same_command(again, run, owner, name):
    def interrupt(*_):
        raise KeyboardInterrupt

    final = (run / "checkpoints/final.pt").read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, interrupt)
        assert again("train.max_steps=5", ONLY_TRAIN)[0] == 1
    status, _, err = again("train.max_steps=5", ONLY_TRAIN)
    assert status == 0 and "resuming after step 4" in err, err
    assert names(run / "earlier") == ["step-4"] and (run / "earlier/step-4/checkpoints/final.pt").read_bytes() == final
    info = json.loads((run / "run.json").read_text())
    assert info["steps"] == 5 and len(info["extended"]) == 1


@pytest.mark.slow
def test_a_longer_command_without_exp_dir_names_the_run_that_it_could_extend(asr_command, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shorter = shutil.copytree(home / "run", Path("exp/an4/rnnt/shorter"))
    command = [word for word in tone_recipe(home, *FIRST, "train.max_steps=5") if not word.startswith("exp_dir=")]
    status, _, err = asr_command(*command, ONLY_TRAIN)
    assert status == 0 and "trains a new run" in err and f"add exp_dir={shorter}" in err, err


@pytest.mark.slow
def test_an_extension_tells_of_a_chain_models_dropout(asr_command, home, tmp_path):
    dropout = "model.dropout=0.5", "model.dropout_start=0", "model.dropout_peak=0.5"
    for steps in 1, 4:
        overrides = *dropout, f"train.max_steps={steps}", ONLY_TRAIN
        status, _, err = asr_command(*tone_chain_recipe(home, *overrides, exp=tmp_path / "run"))
    assert status == 0 and "(model.dropout): 0.000 at step 1, then 0.500 at step 2" in err, err


# No weights are deleted unasked.


@pytest.mark.parametrize("name", ["best", pytest.param("renamed", marks=pytest.mark.slow)])
def test_a_finished_run_that_keeps_one_file_of_weights_is_not_trained_anew(again, run, name):
    keep_only(run, "best.pt")
    (run / "checkpoints/best.pt").rename(run / f"checkpoints/{name}.pt")
    before = files(run)
    status, _, err = again()
    assert status == 2 and f"add decode.checkpoint={name}" in err and files(run) == before
    status, _, err = again(f"decode.checkpoint={name}")
    assert status == 0 and "steps in all" not in err, err
    assert files(run / "checkpoints") == {f"{name}.pt": before[f"checkpoints/{name}.pt"]}


@pytest.mark.slow
def test_a_run_that_starts_anew_keeps_the_weights_that_it_had(again, run):
    RunFolder(run).mark_unfinished()  # as if it was killed after a validation and before its first step-*.pt
    keep_only(run, "best.pt")
    best = (run / "checkpoints/best.pt").read_bytes()
    status, _, err = again(ONLY_TRAIN)
    assert status == 0 and f"is kept in {run / 'earlier/before-restart'}" in err
    assert (run / "earlier/before-restart/checkpoints/best.pt").read_bytes() == best


@pytest.mark.slow
def test_damaged_checkpoints_are_kept_when_training_makes_them_again(again, run):
    expected = load(run, "final")["model"]
    halves = {}
    for name in "final", "best", "step-000000004":
        path = run / f"checkpoints/{name}.pt"
        halves[f"{name}.damaged"] = path.read_bytes()[:5000]
        path.write_bytes(halves[f"{name}.damaged"])
    assert again(ONLY_TRAIN)[0] == 0
    assert halves.items() <= files(run / "checkpoints").items()
    assert_identical(load(run, "final")["model"], expected)


@pytest.mark.slow
def test_worse_weights_do_not_replace_a_best_that_is_newer_than_the_checkpoint(again, run):
    torch.save(load(run, "best") | {"wer": -1.0}, run / "checkpoints/best.pt")
    keep_only(run, "best.pt", "step-000000003.pt")
    assert again(ONLY_TRAIN)[0] == 0 and load(run, "best")["wer"] == -1


@pytest.mark.slow
def test_leaving_out_keep_checkpoints_does_not_lower_it(asr_command, home, run):
    command = tone_recipe(home, *FIRST, "train.max_steps=5", ONLY_TRAIN, exp=run)
    command.remove("train.keep_checkpoints=3")
    assert asr_command(*command)[0] == 0
    assert [path.stem[-1] for path in RunFolder(run).step_checkpoints()] == ["3", "4", "5"]


def stopped_by_an_error(asr_command, command, step):
    """Run a command whose training ends with an error in the user's input, just before a step."""
    take_step = Trainer.step

    def take_step_or_fail(trainer, *arguments):
        if trainer.position.step + 1 == step:
            raise UserError("the audio is gone")
        take_step(trainer, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", take_step_or_fail)
        status, _, err = asr_command(*command)
    assert status == 2 and "the audio is gone" in err, err


def test_an_error_does_not_lower_keep_checkpoints(asr_command, home, run):
    command = tone_recipe(home, *FIRST, "train.max_steps=6", "train.keep_checkpoints=9", exp=run)
    stopped_by_an_error(asr_command, command, step=6)
    assert asr_command("run", f"exp_dir={run}", ONLY_TRAIN)[0] == 0
    assert [path.stem[-1] for path in RunFolder(run).step_checkpoints()] == ["2", "3", "4", "5", "6"]


def test_an_error_does_not_bring_back_settings_that_never_trained(asr_command, home, tmp_path):
    command = tone_recipe(home, *FIRST, exp=tmp_path)
    assert asr_command(*command, "optim.lr=0.5", "--stop-stage=prepare")[0] == 0
    stopped_by_an_error(asr_command, [*command, "optim.lr=0.001"], step=2)
    assert RunFolder(tmp_path).read_config()["optim"]["lr"] == 0.001


# Averaging.


def test_the_average_is_the_mean_of_the_last_checkpoints_and_is_decoded_with(again, asr_command, run):
    status, out, _ = asr_command("average", run, "--last", 2)
    assert status == 0 and "steps 3, 4" in out
    parts = [load(run, f"step-00000000{step}") for step in (3, 4)]
    for kind in "model", "average":
        found = load(run, "average")[kind]
        assert found.keys() == parts[0][kind].keys()
        for name, tensor in found.items():
            expected = np.mean([part[kind][name].numpy() for part in parts], axis=0, dtype=np.float64)
            assert np.array_equal(tensor.numpy(), expected.astype(np.float32)), name
    status, _, err = again("decode.checkpoint=average", "--stage=decode")
    assert status == 0 and f"with {run / 'checkpoints/average.pt'}" in err, err

    of_two = (run / "checkpoints/average.pt").read_bytes()
    assert asr_command("average", run, "--last", 3)[0] == 0 and load(run, "average")["steps"] == [2, 3, 4]
    assert (run / "checkpoints/average-3-4.pt").read_bytes() == of_two


def test_what_cannot_be_averaged_is_named_and_nothing_is_written(asr_command, run, tmp_path):
    def refusal(folder, last):
        status, _, err = asr_command("average", folder, "--last", last)
        assert status == 2 and not (run / "checkpoints/average.pt").exists()
        return err

    assert "--last" in refusal(run, 0)
    assert "Lower --last to 3, or train with train.keep_checkpoints=4" in refusal(run, 4)
    assert "holds no run" in refusal(tmp_path / "absent", 1) and not (tmp_path / "absent").exists()
    with FileLock(run / ".lock"):
        assert "another process" in refusal(run, 2)
    newest = run / "checkpoints/step-000000004.pt"
    torch.save(load(run, newest.stem) | {"model": {"weight": torch.zeros(1)}}, newest)
    assert f"{newest} does not hold the same model" in refusal(run, 2)
    newest.write_bytes(b"")
    assert f"{newest} is damaged" in refusal(run, 2)


# Starting from a checkpoint file.


@pytest.mark.slow
def test_a_run_starts_from_a_checkpoint_of_an_unfinished_run(home, run, tmp_path):
    final = load(run, "final")["average"]
    keep_only(run, "step-000000002.pt", "step-000000003.pt")
    source = f"train.init_from={run / 'checkpoints/step-000000002.pt'}"
    _, recipe, *overrides = [word for word in tone_recipe(home, source, exp=tmp_path / "tuned") if word not in TINY]
    found = prepared_trainer(compose(recipe, overrides), torch.device("cpu")).model.state_dict()
    assert_identical(found, load(run, "step-000000002")["average"])
    assert not torch.equal(found["joint.output.weight"], final["joint.output.weight"])


def test_a_link_to_a_checkpoint_belongs_to_the_run_that_wrote_it(tmp_path):
    for name in "writer", "linker":
        shutil.copytree(ROOT / "tests/released/22267bf/custom/finished", tmp_path / name)
    link = tmp_path / "linker/checkpoints/start.pt"
    link.symlink_to(tmp_path / "writer/checkpoints/final.pt")
    assert RunFolder.holding(link).path == tmp_path / "writer"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("run", "or name one of its checkpoints"),
        ("run/checkpoints/bets.pt", "does not exist. Choose from best.pt"),
        ("alone.pt", "is not in the checkpoints/ of a run"),
        ("run/config.yaml", "is not a checkpoint"),
        ("run/failed_batch.pt", "holds no averaged weights"),
    ],
)
def test_a_wrong_source_is_named(asr_command, home, run, tmp_path, source, message):
    keep_only(run, "best.pt")
    shutil.copy(run / "checkpoints/best.pt", tmp_path / "alone.pt")
    RunFolder(run).write_failed_batch({"model": load(run, "best")["model"]})
    status, _, err = asr_command(*tone_recipe(home, f"train.init_from={tmp_path / source}", exp=tmp_path / "tuned"))
    assert status == 2 and message in err.splitlines()[-1], err
