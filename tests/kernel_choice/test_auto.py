"""`kernels=auto` on the simulated GPU, where faults are made to order."""

import json
import shutil

import pytest
from simulated_gpu import run_on_simulated_gpu
from support import tone_chain_recipe, tone_recipe, write_tone_corpus

pytestmark = pytest.mark.slow


def run(home, *overrides, recipe=tone_recipe, exp="run", **machine):
    """Take one step through every stage. Return the finished process and the contents of run.json."""
    if not (home / "corpus").exists():
        write_tone_corpus(home / "corpus")
    arguments = recipe(home, "train.max_steps=1", "train.workers=0", "train.global_batch=2", *overrides, exp=exp)
    done = run_on_simulated_gpu(["-m", "asr", *arguments], **machine)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "wer" in json.loads((home / exp / "results.json").read_text())["test"]
    return done, json.loads((home / exp / "run.json").read_text())


def test_each_op_earns_its_choice_and_the_outcomes_are_cached(tmp_path):
    # Stock torch is slow everywhere, and the joint's kernel is wrong.
    fault = "slow_stock,wrong:_arc_scores"
    done, info = run(tmp_path, "kernels.edit_distance=torch", fault=fault)
    printed = done.stdout + done.stderr
    assert info["kernels"]["joint_rnnt"] == "torch"
    assert "the fused kernel of joint_rnnt gives WRONG NUMBERS" in done.stderr
    assert "_arc_scores" not in done.records.launches
    for op in "norm_block", "ctc", "optimizer":
        assert info["kernels"][op] == "fused"
        assert f"kernels.{op}: fused (it agrees and is faster" in printed
    assert "kernels.lstm" not in printed  # this model has none

    # A second run needs no trial, so it does not meet the fault that the first one would have died of.
    again, second_info = run(tmp_path, "kernels.edit_distance=torch", exp="second", fault="hang:_arc_scores")
    assert second_info["kernels"] == info["kernels"]
    assert "trying the fused kernels" in printed
    assert "trying the fused kernels" not in again.stdout + again.stderr


def test_a_slower_kernel_is_left_out_of_a_chain_run(tmp_path):
    overrides = "kernels=torch", "kernels.lfmmi_denominator=auto", "kernels.lfmmi_numerator=auto"
    done, info = run(tmp_path, *overrides, recipe=tone_chain_recipe, fault="slow:*")
    assert set(info["kernels"].values()) == {"torch"}
    for op in "lfmmi_numerator", "lfmmi_denominator":
        assert "not faster" in info["kernel_reasons"][op]
    assert "WRONG" not in done.stderr


def test_a_kernel_that_hangs_ends_in_a_run_on_stock_torch(tmp_path):
    overrides = "kernels=torch", "kernels.joint_rnnt=auto", "kernels.trial_seconds=5"
    done, info = run(tmp_path, *overrides, fault="hang:_arc_scores")
    assert info["kernels"]["joint_rnnt"] == "torch"
    assert "joint_rnnt FAILED its trial (it did not finish within 5 s)" in done.stderr
    assert not list(tmp_path.glob("cache/kernels/*"))  # the card may only have been busy


@pytest.mark.parametrize(
    ("machine", "reason"),
    [({"fault": "no_compiler"}, "C compiler"), ({"capability": (7, 5)}, "sm_80 or later"), ({"hip": True}, "ROCm")],
    ids=["no compiler", "old card", "ROCm"],
)
def test_where_triton_cannot_run_stock_torch_does_and_says_why(tmp_path, machine, reason):
    done, info = run(tmp_path, **machine)
    assert set(info["kernels"].values()) == {"torch"}
    assert info["kernel_hardware"]["type"] == "cuda"
    assert "stock torch computes every op" in done.stderr
    assert reason in done.stderr
    assert not done.records.launches


def test_fused_kernels_that_are_asked_for_and_cannot_run_are_refused(tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    done = run_on_simulated_gpu(["-m", "asr", *tone_recipe(tmp_path, "kernels=fused")], capability=(7, 5))
    assert done.returncode == 2
    assert "Use kernels=auto or kernels=torch" in done.stderr


def test_a_resumed_run_keeps_its_choices(tmp_path):
    overrides = "kernels=torch", "kernels.ctc=auto", "train.max_steps=2", "train.checkpoint_steps=1"
    _, info = run(tmp_path, *overrides, fault="slow_stock")
    assert info["kernels"]["ctc"] == "fused"
    for path in (tmp_path / "run/checkpoints").iterdir():
        if path.name != "step-000000001.pt":
            path.unlink()
    shutil.rmtree(tmp_path / "cache/kernels")
    _, info = run(tmp_path, *overrides, fault="slow:*")  # a new trial would choose stock torch
    assert info["resumed"]
    assert info["kernels"]["ctc"] == "fused"


def test_a_run_that_stopped_after_its_last_step_can_finish_on_another_device(tmp_path):
    run(tmp_path, "kernels=torch", "device=cpu")
    (tmp_path / "run/checkpoints/final.pt").unlink()
    _, info = run(tmp_path, "kernels=torch", "kernels.ctc=auto", "device=cuda", fault="slow_stock")
    assert info["kernels"]["ctc"] == "fused"
