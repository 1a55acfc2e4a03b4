"""Which precision a run takes, and that it keeps it."""

import json

import pytest
import torch
from support import scalars, tone_recipe, write_tone_corpus
from torch import nn

from asr.compose import compose
from asr.errors import UserError
from asr.parallel.ranks import Ranks
from asr.training import checkpoints, precision
from asr.training.settings import TrainSettings

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)


def pretend(monkeypatch, has_bf16, speedup=3.0):
    monkeypatch.setattr(precision, "has_bf16_instructions", lambda _: has_bf16)
    monkeypatch.setattr(precision, "bf16_speedup", lambda _: speedup)
    monkeypatch.setattr(precision, "device_name", lambda _: "Tesla T4")


def chosen(model, device, **settings):
    return precision.precision_for_new_run(TrainSettings(**settings), model, device, Ranks())


def model_of(recipe, classes):
    settings = compose(recipe)
    with torch.device("meta"):
        return settings.model.build(settings.features.dimension, classes, classes)


@pytest.mark.parametrize(
    ("recipe", "classes", "on_cpu", "on_gpu"),
    [
        ("demo", 40, "float32", "float32"),
        ("an4/rnnt", 100, "float32", "float32"),
        ("an4/tdnn", 200, "float32", "float32"),
        ("mini_librispeech/tdnn", 400, "bf16", "float32"),
        ("aishell/tdnn", 2000, "bf16", "bf16"),
        ("librispeech/rnnt", 1024, "float32", "bf16"),
    ],
)
def test_auto_takes_bf16_only_for_models_that_gain(monkeypatch, recipe, classes, on_cpu, on_gpu):
    model = model_of(recipe, classes)
    pretend(monkeypatch, has_bf16=True)
    assert (chosen(model, CPU), chosen(model, GPU)) == (on_cpu, on_gpu)
    pretend(monkeypatch, has_bf16=False)
    assert (chosen(model, CPU), chosen(model, GPU)) == ("float32", "float32")


def test_a_cpu_must_measure_clearly_faster_and_a_deterministic_run_measures_nothing(monkeypatch):
    model = nn.Linear(1024, 1024, device="meta")
    pretend(monkeypatch, has_bf16=True, speedup=1.2)
    assert chosen(model, CPU) == "float32"
    pretend(monkeypatch, has_bf16=True, speedup=3)
    assert (chosen(model, CPU), chosen(model, CPU, deterministic=True)) == ("bf16", "float32")


def test_the_measurement_compares_the_two_types_and_draws_no_random_number(monkeypatch):
    clock = [0.0]
    linear = nn.functional.linear

    def linear_on_the_clock(*arguments):
        result = linear(*arguments)
        clock[0] += {torch.bfloat16: 1, torch.float32: 4}[result.dtype]
        return result

    monkeypatch.setattr(nn.functional, "linear", linear_on_the_clock)
    monkeypatch.setattr(precision.time, "perf_counter", lambda: clock[0])
    before = torch.get_rng_state()
    assert precision.bf16_speedup([(8, 4), (4, 8)]) == 4
    assert torch.equal(torch.get_rng_state(), before)


def test_bf16_is_refused_on_an_old_gpu(monkeypatch):
    pretend(monkeypatch, has_bf16=False)
    with pytest.raises(UserError, match=r"sm_80 or later.* Tesla T4\. Set train.precision=auto"):
        chosen(nn.Linear(1, 1), GPU, precision="bf16")


@pytest.mark.parametrize(
    ("saved", "device", "has_bf16", "expected", "warns"),
    [
        (None, CPU, True, "float32", False),
        (None, GPU, True, "bf16", False),
        (None, GPU, False, "float32", False),
        ("float32", GPU, True, "float32", False),
        ("bf16", CPU, False, "bf16", True),
        ("bf16", GPU, False, "float32", True),
    ],
)
def test_the_precision_of_a_resumed_run(monkeypatch, capsys, saved, device, has_bf16, expected, warns):
    pretend(monkeypatch, has_bf16)
    assert precision.precision_for_resumed_run(saved, TrainSettings(), device, Ranks()) == expected
    assert ("warning" in capsys.readouterr().err) == warns


@pytest.mark.slow
def test_a_run_that_began_in_bf16_stays_so_where_a_new_one_would_not(asr_command, tmp_path, monkeypatch):
    write_tone_corpus(tmp_path / "corpus")
    common = "device=cpu", "train.max_steps=3", "train.checkpoint_steps=2", "--stop-stage", "train"
    monkeypatch.setattr(precision, "_FEWEST_PARAMETERS_ON_CPU", 0)
    pretend(monkeypatch, has_bf16=True)
    assert "parameters in bf16" in asr_command(*tone_recipe(tmp_path, *common))[2]
    folder = tmp_path / "run/checkpoints"
    unbroken = checkpoints.load(folder / "final.pt"), scalars(tmp_path / "run")["train/loss"]
    for name in "final.pt", "step-000000003.pt":
        (folder / name).unlink()

    pretend(monkeypatch, has_bf16=True, speedup=1)
    err = asr_command(*tone_recipe(tmp_path, *common))[2]
    assert "resuming after step 2" in err and "parameters in bf16" in err
    resumed = checkpoints.load(folder / "final.pt"), scalars(tmp_path / "run")["train/loss"]
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    assert json.loads((tmp_path / "run/run.json").read_text())["resumed"][0]["precision"] == "bf16"
    assert "parameters in float32" in asr_command(*tone_recipe(tmp_path, *common, exp="new"))[2]
