"""backend=k2 end to end, where a k2 for this torch is installed. .ci/k2 checks the adapters where none is."""

import re
from importlib.util import find_spec

import pytest
from support import scalars, tone_chain_recipe, tone_recipe, write_tone_corpus

needs_k2 = pytest.mark.skipif(not find_spec("k2"), reason="k2 is not installed")


@pytest.mark.skipif(bool(find_spec("k2")), reason="k2 is installed")
def test_without_k2_the_setting_fails_at_once_and_says_how_to_get_it(asr_command, tmp_path):
    status, out, err = asr_command(*tone_chain_recipe(tmp_path, "backend=k2"))
    assert (status, out, err.count("\n")) == (2, "", 1) and "k2-fsa.github.io" in err and "backend=native" in err
    assert not list(tmp_path.iterdir())


@needs_k2
@pytest.mark.parametrize(
    ("recipe", "override"),
    [
        (tone_chain_recipe, "loss.k2_beam=100"),
        (tone_recipe, "model.monotonic=true"),
        (tone_recipe, "model.monotonic=false"),
    ],
)
def test_both_back_ends_take_the_same_steps(asr_command, tmp_path, recipe, override):
    write_tone_corpus(tmp_path / "corpus")
    # Adam would turn the rounding error of a gradient that is 0 into a whole step, and SGD does not.
    common = override, "optim=sgd", "optim.lr=0.05", "train.precision=float32"
    for backend in "native", "k2":
        status, _, err = asr_command(*recipe(tmp_path, *common, f"backend={backend}", exp=backend))
        assert status == 0, err
    for tag in "train/loss", "grad/norm":
        ours, theirs = ([value for _, value in scalars(tmp_path / backend)[tag]] for backend in ("native", "k2"))
        assert theirs == pytest.approx(ours, rel=1e-4)


@needs_k2
def test_the_pruned_loss_learns(asr_command, tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    status, _, err = asr_command(*tone_recipe(tmp_path, "backend=k2", "loss.prune_range=3", "train.epochs=20"))
    assert status == 0 and (tmp_path / "run/results.json").exists(), err
    losses = [value for _, value in scalars(tmp_path / "run")["train/transducer_loss"]]
    assert sum(losses[-5:]) < sum(losses[:5]) / 3


@needs_k2
def test_too_small_a_budget_of_arcs_is_refused_before_training_and_the_one_it_names_is_enough(asr_command, tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    common = "backend=k2", "augment.speed=0.1"
    status, _, err = asr_command(*tone_chain_recipe(tmp_path, *common, "loss.k2_max_arcs=100"))
    needed = re.search(r"cannot take the utterance .* loss.k2_max_arcs=100: raise it to (\d+)", err)
    assert status == 2 and needed and not list(tmp_path.glob("run/checkpoints/*")), err
    for exp, budget in ("run", needed[1]), ("whole", 10**9):
        status, _, err = asr_command(*tone_chain_recipe(tmp_path, *common, f"loss.k2_max_arcs={budget}", exp=exp))
        assert status == 0, err
    in_parts, whole = ([value for _, value in scalars(tmp_path / exp)["train/loss"]] for exp in ("run", "whole"))
    assert in_parts == pytest.approx(whole, rel=1e-5)
