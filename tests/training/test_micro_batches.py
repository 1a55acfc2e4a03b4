"""Gradient accumulation, the check that the largest micro-batch fits, and MLPerf's recipe with a tiny model."""

import json
import re
import subprocess
import sys

import pytest
import torch
from support import scalars, tone_recipe, write_tone_corpus
from training.trainers import take_steps, tone_trainer

from asr.compose import compose
from asr.criteria.transducer import TransducerLoss
from asr.parallel.model import ParallelModel
from asr.settings import flatten
from asr.training import checkpoints
from asr.training.trainer import Trainer

TINY = "model.width=8 model.predictor_width=8 model.joint_width=8 units.pieces=9 decode.max_symbols=2"
PASSING = {"eval_samples": 2703, "eval_accuracy": 0.05}
NOT_RANDOM = "augment=none model.dropout=0 model.predictor_dropout=0 model.joint_dropout=0 features.train_from=cache"
PUBLISHED_AS = {
    "optim.lr": "opt_base_learning_rate",
    "beta_1": "opt_lamb_beta_1",
    "beta_2": "opt_lamb_beta_2",
    "optim.weight_decay": "opt_weight_decay",
    "optim.max_grad_norm": "opt_gradient_clip_norm",
    "schedule.warmup_epochs": "opt_learning_rate_warmup_epochs",
    "schedule.hold_epochs": "opt_lamb_learning_rate_hold_epochs",
    "schedule.decay": "opt_lamb_learning_rate_decay_poly_power",
    "schedule.min_lr": "opt_lamb_learning_rate_min",
    "train.ema_decay": "model_eva_ema_factor",
    "train.buckets": "data_train_num_buckets",
    "model.init_scale": "model_weights_initialization_scale",
}


@pytest.fixture
def mlperf(asr_command, tmp_path):
    write_tone_corpus(tmp_path / "corpus")

    def run(*overrides, exp="run"):
        places = f"corpus.root={tmp_path / 'corpus'}", f"cache_dir={tmp_path / 'cache'}", f"exp_dir={tmp_path / exp}"
        small = "corpus=an4", *TINY.split(), "train.global_batch=8", "train.epochs=2", "train.workers=0"
        return asr_command("run", "librispeech/rnnt", "--stop-stage", "train", *places, *small, *overrides)[::2]

    return run


def final(folder):
    return checkpoints.load(folder / "checkpoints/final.pt")


def logged(folder):
    return [json.loads(line.partition(" ")[2]) for line in (folder / "mlperf.log").read_text().splitlines()]


def spy_on_micro_batches(monkeypatch, react):
    call = TransducerLoss.__call__

    def spy(criterion, model, batch, progress):
        react(batch)
        return call(criterion, model, batch, progress)

    monkeypatch.setattr(TransducerLoss, "__call__", spy)


@pytest.mark.parametrize(
    ("per", "limit"),
    [
        ("frame", "pass_cells=2000"),
        pytest.param("utterance", "pass_utterances=3", marks=pytest.mark.slow),
        pytest.param("sum", "pass_seconds=2", marks=pytest.mark.slow),
    ],
)
def test_accumulated_gradients_add_up_to_those_of_the_whole_batch(mlperf, tmp_path, monkeypatch, per, limit):
    overrides, sizes = [*NOT_RANDOM.split(), "optim=max_change", f"optim.loss_per={per}", "optim.lr=0.01"], []
    mlperf(*overrides, exp="whole")
    spy_on_micro_batches(monkeypatch, lambda batch: sizes.append(len(batch.ids)))
    assert mlperf(*overrides, f"train.{limit}")[0] == 0 and max(sizes) < 8
    torch.testing.assert_close(final(tmp_path / "run"), final(tmp_path / "whole"), atol=1e-6, rtol=1e-5)
    split, whole = scalars(tmp_path / "run"), scalars(tmp_path / "whole")
    for tag in "train/loss", "train/transducer_loss", "train/samples", "grad/norm", "change/total":
        torch.testing.assert_close(torch.tensor(split[tag]), torch.tensor(whole[tag]), atol=0, rtol=1e-4)


class OwnLayer(torch.nn.Identity):
    """Stands for any module from outside asr and torch."""


@pytest.mark.parametrize(
    ("extra", "precision", "is_rounded"),
    [(torch.nn.Identity(), "bf16", True), (OwnLayer(), "bf16", False), (torch.nn.Identity(), "float32", False)],
)
def test_only_models_of_our_own_get_more_padding(tmp_path, monkeypatch, extra, precision, is_rounded):
    def parallel_with_extra(model, *arguments):
        model.extra = extra
        return ParallelModel(model, *arguments)

    monkeypatch.setattr("asr.stages.assembly.ParallelModel", parallel_with_extra)
    monkeypatch.setattr("asr.training.accumulation.rounded_length", lambda length: length + 16)
    padding = []
    spy_on_micro_batches(
        monkeypatch, lambda batch: padding.append(batch.inputs.values.shape[1] - int(batch.inputs.lengths.max()))
    )
    take_steps(tone_trainer(tmp_path, "transducer", f"train.precision={precision}"), 1)
    assert padding == [16 if is_rounded else 0]


@pytest.mark.slow
def test_the_memory_check_takes_the_largest_micro_batch_and_leaves_no_trace(asr_command, tmp_path, monkeypatch):
    write_tone_corpus(tmp_path / "corpus")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "check_largest_batches_fit", lambda _: None)
        asr_command(*tone_recipe(tmp_path, "--stop-stage", "train", exp="plain"))
    sizes = []
    spy_on_micro_batches(monkeypatch, lambda batch: sizes.append(batch.inputs.values.numel()))
    asr_command(*tone_recipe(tmp_path, "--stop-stage", "train"))
    assert len(sizes) > 10 and sizes[0] >= max(sizes[-10:])
    torch.testing.assert_close(final(tmp_path / "run"), final(tmp_path / "plain"), atol=0, rtol=0)


@pytest.mark.slow
def test_running_out_of_memory_names_a_setting_that_cures_it(mlperf, tmp_path, monkeypatch):
    spy_on_micro_batches(
        monkeypatch, lambda batch: len(batch.ids) * batch.inputs.lengths.max() > 600 and torch.empty(2**60)
    )
    status, err = mlperf()
    assert status == 2 and "ran out of memory" in err and "train/loss" not in scalars(tmp_path / "run")
    assert mlperf(err.partition("Try ")[2].split()[0])[0] == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["pass_seconds"] > 0


@pytest.mark.slow
def test_running_out_of_memory_in_validation_loses_no_step(mlperf, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("asr.inference.transducer_decoder.search", lambda *_: torch.empty(2**60))
        status, err = mlperf()
    assert status == 2 and "Lower decode.batch_seconds" in err
    assert "resuming after step 3" in mlperf("decode.batch_seconds=1")[1]


@pytest.mark.slow
def test_mlperfs_checker_misses_only_the_dev_set_and_the_accuracy(mlperf, tmp_path, monkeypatch):
    pytest.importorskip("mlperf_logging")
    mlperf("train.global_batch=1024", exp="tiny")
    facts = {entry["key"]: entry["value"] for entry in logged(tmp_path / "tiny")}
    assert (facts["submission_division"], facts["global_batch_size"]) == ("open", 20)
    weights = sum(weight.numel() for weight in final(tmp_path / "tiny")["model"].values())
    monkeypatch.setattr("asr.training.mlperf_log._REFERENCE_PARAMETERS", weights)
    assert mlperf("train.pass_utterances=4")[0] == 0
    checker = [sys.executable, "-m", "mlperf_logging.compliance_checker", "--usage", "training", "--ruleset", "3.1.0"]
    done = subprocess.run([*checker, tmp_path / "run/mlperf.log"], cwd=tmp_path, capture_output=True, text=True)
    assert [line for line in done.stderr.splitlines() if re.search("WARNING|(?i:fail)|Required", line)] == [
        "WARNING -  CHECK for 'eval_samples' failed in line 9:",
        "failed test:  v['value'] == 2703 ",
        "Failed checks for eval_accuracy : v['value'] <= 0.058 and v['value'] > 0.0",
        "ERROR - FAILED",
    ]
    passing = [entry | {"value": PASSING.get(entry["key"], entry["value"])} for entry in logged(tmp_path / "run")]
    (tmp_path / "passing.log").write_text("".join(f":::MLLOG {json.dumps(entry)}\n" for entry in passing))
    assert subprocess.run([*checker, "passing.log"], cwd=tmp_path, capture_output=True).returncode == 0
    last = {entry["key"]: entry for entry in logged(tmp_path / "run")}
    assert [last[key]["value"] for key in ("gradient_accumulation_steps", "train_samples", "eval_samples")] == [
        2,
        20,
        4,
    ]
    assert last["eval_accuracy"]["value"] == pytest.approx(scalars(tmp_path / "run")["dev/wer"][-1][1] / 100)
    assert last["run_stop"]["metadata"]["status"] == "aborted"


@pytest.mark.slow
def test_reaching_the_target_ends_training_for_good(mlperf, tmp_path):
    pytest.importorskip("mlperf_logging")
    assert "at or below train.stop_wer=10000" in mlperf("train.stop_wer=1e4")[1]
    (tmp_path / "run/checkpoints/final.pt").unlink()
    assert "resuming after step 3" in mlperf("train.stop_wer=1e4")[1]
    assert json.loads((tmp_path / "run/run.json").read_text())["steps"] == 3
    stops = [entry["metadata"]["status"] for entry in logged(tmp_path / "run") if entry["key"] == "run_stop"]
    assert stops == ["success"]


def test_mlperfs_average_has_no_warm_up(mlperf, tmp_path):
    mlperf("train.max_steps=2", "train.checkpoint_steps=1", "train.ema_decay=0.9")
    first, second = map(checkpoints.load, sorted((tmp_path / "run/checkpoints").glob("step*")))
    for name, average in second["average"].items():
        torch.testing.assert_close(average, 0.9 * first["average"][name] + 0.1 * second["model"][name])


def test_without_the_package_the_log_is_refused_or_missed_aloud(mlperf, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlperf_logging", None)
    status, err = mlperf("log.mlperf=true")
    assert status == 2 and "pip install mlperf-logging" in err
    status, err = mlperf("train.max_steps=1")
    assert status == 0 and "warning: no MLPerf log is written" in err


def test_the_presets_are_mlperfs_reference_points():
    package = pytest.importorskip("mlperf_logging")
    with open(f"{package.__path__[0]}/rcp_checker/training_3.1.0/rcps_rnnt.json") as file:
        points = list(json.load(file).values())
    assert len(points) == 6
    for point in points:
        values = flatten(compose(f"librispeech/rnnt_{point['BS']}").values)
        values["beta_1"], values["beta_2"] = values["optim.betas"]
        assert {key: values[key] for key in PUBLISHED_AS} == {
            key: point["Hyperparams"][name] for key, name in PUBLISHED_AS.items()
        }
        assert values["train.global_batch"] == point["BS"] and values["train.epochs"] >= max(
            point["Epochs to converge"]
        )
