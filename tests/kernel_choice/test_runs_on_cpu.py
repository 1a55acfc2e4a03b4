"""Whole runs with `kernels=fused` and with `kernels=torch`."""

import json

import pytest
from support import scalars, tone_chain_recipe, tone_recipe, write_tone_corpus

from asr.ops.kernels import OPS


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    write_tone_corpus(folder / "corpus")
    return folder


def choices(run):
    return json.loads((run / "run.json").read_text())["kernels"]


@pytest.mark.parametrize(
    ("recipe", "optimizer", "later_tolerance"),
    [
        (tone_recipe, "max_change", 1e-3),
        (tone_chain_recipe, "max_change", 1e-3),
        (tone_recipe, "lamb", 1e-2),  # it scales up gradients that are only rounding noise, so runs drift apart sooner
    ],
    ids=["transducer", "chain", "lamb"],
)
def test_stock_torch_and_the_fused_kernels_take_the_same_five_steps(
    asr_command, home, recipe, optimizer, later_tolerance
):
    curves = {}
    for choice in "fused", "torch":
        name = f"{recipe.__name__}-{optimizer}-{choice}"
        overrides = f"kernels={choice}", f"optim={optimizer}", "train.max_steps=5", "--stop-stage=train"
        status, _, err = asr_command(*recipe(home, *overrides, exp=name))
        assert status == 0, err
        assert choices(home / name) == dict.fromkeys(OPS, choice)
        curves[choice] = scalars(home / name)
    for tag in "train/loss", "grad/norm", "change/total":
        fused, stock = ([value for _, value in curves[choice][tag]] for choice in ("fused", "torch"))
        assert len(fused) == 5
        assert stock[0] == pytest.approx(fused[0], rel=1e-4), tag
        assert stock == pytest.approx(fused, rel=later_tolerance), tag


def test_one_op_can_have_a_choice_of_its_own_and_a_cpu_makes_no_trial(asr_command, home):
    overrides = "kernels.joint_rnnt=torch", "train.max_steps=1", "--stop-stage=train"
    status, out, err = asr_command(*tone_recipe(home, *overrides, exp="mixed"))
    assert status == 0, err
    assert choices(home / "mixed") == dict.fromkeys(OPS, "fused") | {"joint_rnnt": "torch"}
    assert "kernels.joint_rnnt: torch" in out + err
    assert not (home / "cache/kernels").exists()


@pytest.mark.parametrize("override", ["kernels=triton", "kernels.lstm=cudnn", "kernels.joint=torch"])
def test_a_wrong_choice_is_refused(asr_command, home, override):
    status, _, err = asr_command(*tone_recipe(home, override, exp="wrong"))
    assert status == 2
    assert "kernels" in err
