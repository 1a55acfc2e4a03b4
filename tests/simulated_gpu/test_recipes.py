"""Whole recipes on the simulated GPU, through the command line."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from released import stored_runs
from support import scalars

from asr.cli import main
from simulated_gpu import call_on_simulated_gpu, recording, small_corpora

pytestmark = pytest.mark.slow

STEPS = 2
PIECES = 28  # more than the letters of either kind of small corpus, and no more than its text can fill
TDNNF = "model.width=16 model.bottleneck=8 model.channels=2 model.dilations=[1]"
# The fused and the stock LSTM draw different masks, so their losses compare only without their dropout.
LSTM = (
    "model.stacking=8 model.width=16 model.lower_layers=1 model.upper_layers=2 model.predictor_width=16 "
    "model.predictor_layers=1 model.joint_width=16 model.dropout=0 model.predictor_dropout=0"
)
JOINT = {"_arc_scores", "_logit_gradient", "_weight_gradient", "_hidden_gradient"}
NORM = {"_apply_norm", "_apply_norm_gradient"}
# For each recipe: its corpus, how it is shrunk, and kernels that it must launch besides the optimizer's.
RECIPES = {
    "an4/tdnn": (
        small_corpora.write_an4,
        f"{TDNNF} model.head_bottleneck=8 optim=max_change decode.lm_weights=[9,10] decode.penalties=[0]",
        {"_frames", "_occupations", "_path_scores", "_arc_posteriors", *NORM},
    ),
    "an4/rnnt": (
        small_corpora.write_an4,
        f"{TDNNF} model.joint_width=16 train.precision=bf16",
        {"_arrivals", "_class_posteriors", *JOINT, *NORM},
    ),
    "an4/ctc": (
        small_corpora.write_an4,
        f"{TDNNF.replace('model.', 'encoder.')} optim=adam loss.intermediate_weight=0.3 loss.consistency_weight=0.2 "
        "decode.lm_weights=[10] decode.penalties=[0]",
        {"_arrivals", "_class_posteriors", *NORM},
    ),
    "librispeech/rnnt": (
        small_corpora.write_librispeech,
        f"{LSTM} units.pieces={PIECES} train.precision=bf16 train.pass_utterances=2 decode.max_symbols=2",
        {"forward_steps", "backward_steps", "_resample", *JOINT},
    ),
}


def run_commands(folder, commands):
    """Run each `asr` command in this folder, and return the simulator's records of each."""
    found = []
    for command in commands:
        with contextlib.chdir(folder), recording() as records:
            assert main(command) == 0
        found.append(records)
    return found


def outcome(run):
    """Return the transcripts, and the WER and CER with their counts."""
    results = json.loads((run / "results.json").read_text())
    return {
        name: [(run / results[name]["hyp"]).read_text()]
        + [results[name][key] for key in ("wer", "cer", "wer_counts", "cer_counts")]
        for name in ("dev", "test")
    }


def copy_without_results(run, target):
    shutil.copytree(run, target, ignore=shutil.ignore_patterns("decode", "results.json"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_takes_speech_through_every_stage_with_either_kernels(recipe, tmp_path):
    write_corpus, shrinking, kernels = RECIPES[recipe]
    common = ["run", recipe, *write_corpus(tmp_path / "corpus"), *shrinking.split()]
    common += [f"train.max_steps={STEPS}", "train.global_batch=3", "train.workers=1", "device=cuda"]
    # Each has a cache of its own, so that each computes the features.
    commands = [
        [*common, f"kernels={name}", f"exp_dir={name}", f"cache_dir=cache-{name}"] for name in ("fused", "torch")
    ]
    fused, stock = call_on_simulated_gpu(run_commands, tmp_path, commands)

    assert fused.launches.keys() >= {*kernels, "over_blocks"}
    assert not stock.launches
    assert fused.waits_inside("Trainer.step") == []
    assert any("Trainer.step" in site.callers for site in fused.copies_to_device)  # so that name is the right one
    assert {site.what for site in fused.unordered_sums} <= {"convolution_backward"}  # train.deterministic orders these
    curves = {name: scalars(tmp_path / name) for name in ("fused", "torch")}
    tolerance = 2e-2 if "bf16" in shrinking else 1e-4
    for tag, step in ("train/loss", 1), ("grad/norm", 1), ("train/loss", STEPS):
        assert dict(curves["fused"][tag])[step] == pytest.approx(dict(curves["torch"][tag])[step], rel=tolerance)
    for name in "fused", "torch":
        assert outcome(tmp_path / name)["test"][0].count("\n") == small_corpora.UTTERANCES


def test_espnets_conformer_takes_steps_and_decodes_at_full_size_as_on_the_cpu(tmp_path):
    common = ["run", "librispeech/conformer", *small_corpora.write_librispeech(tmp_path / "corpus")]
    common += [f"units.pieces={PIECES}"]
    common += [f"train.max_steps={STEPS}", "train.global_batch=2", "train.workers=0", "train.precision=float32"]
    # The two devices would draw different masks for dropout.
    common += ["train.rank_invariant=true", "decode.beam=2", "kernels=torch"]
    with contextlib.chdir(tmp_path):
        assert main([*common, "device=cpu", "exp_dir=cpu"]) == 0
    on_gpu = [*common, "device=cuda", "exp_dir=gpu", "kernels.ctc=fused"]  # torch's own CTC loss waits for the GPU
    (records,) = call_on_simulated_gpu(run_commands, tmp_path, [on_gpu])
    assert records.waits_inside("Trainer.step") == []
    found, expected = (dict(scalars(tmp_path / name)["train/loss"]) for name in ("gpu", "cpu"))
    assert len(found) == STEPS and found == pytest.approx(expected, rel=1e-3)
    for name in "gpu", "cpu":
        assert outcome(tmp_path / name)["test"][0].count("\n") == small_corpora.UTTERANCES


@pytest.mark.xdist_group("demo")
def test_the_trained_demo_decodes_and_scores_as_on_the_cpu(demo_run, tmp_path):
    names = "fused", "torch"
    for name in names:
        copy_without_results(demo_run, tmp_path / name)
    common = ["run", "--stage", "decode", "device=cuda", f"cache_dir={tmp_path / 'cache'}"]
    assert main(["run", "--stop-stage", "lang", common[-1], f"exp_dir={tmp_path / 'prepared'}"]) == 0
    commands = [[*common, f"kernels={name}", f"exp_dir={name}"] for name in names]
    for name, records in zip(names, call_on_simulated_gpu(run_commands, tmp_path, commands), strict=True):
        assert records.ops["argmax"] + records.ops["max"] > 0  # the search ran on the device
        assert outcome(tmp_path / name) == outcome(demo_run)


def test_a_trained_chain_model_and_a_trained_lstm_decode_and_score_as_on_the_cpu(tmp_path):
    stored = {name: Path(stored_runs.__file__).parent / "22267bf" / name / "finished" for name in ("chain", "lstm")}
    stored_runs.write_corpus(tmp_path / "corpus")
    commands = []
    for name, run in stored.items():
        copy_without_results(run, tmp_path / name)
        commands.append([*stored_runs.command(name), f"exp_dir={name}", "device=cuda", "kernels=fused"])
    chain, lstm = call_on_simulated_gpu(run_commands, tmp_path, commands)
    assert chain.ops["convolution"] > 0
    assert lstm.launches["forward_steps"] > 0
    for name, run in stored.items():
        assert outcome(tmp_path / name) == outcome(run)
