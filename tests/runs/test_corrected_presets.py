"""A preset that was corrected gives new runs its source's values, and leaves a started run as it was."""

import json
import math
import shutil
from pathlib import Path

import pytest
import yaml

from asr.compose import compose
from asr.settings import flatten
from asr.settings.keys import with_values

STOPPED = Path(__file__).parents[1] / "released/22267bf/chain/stopped"
ABSENT = object()


def start(run, config, **info):
    shutil.copytree(STOPPED / "checkpoints", run / "checkpoints")
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    (run / "run.json").write_text(json.dumps({"format": 1, **info}))


def remove(tree, key):
    section, _, rest = key.partition(".")
    remove(tree[section], rest) if rest else tree.pop(section)


@pytest.mark.parametrize(
    ("recipe", "choice", "stored_now_kept"),
    [
        (
            "aishell/tdnn",
            "model=chain_s10",
            {"model.deltas": (ABSENT, "regression", "differences"), "model.constraint_period": (ABSENT, 2, 1)},
        ),
        ("an4/tdnn", "optim=nnet3", {"optim.l2": (ABSENT, 0.01, 0), "optim.groups.output.l2": (ABSENT, 0.005, None)}),
        ("an4/tdnn", "optim=max_change", {"optim.max_change": (1.5, 0.15, 1.5)}),
        ("an4/tdnn", "optim=sgd", {"optim.lr": (0.2, 0.05, 0.2)}),
        ("librispeech/rnnt", "optim=lamb", {"train.buckets": (6, 1, 6)}),
    ],
)
def test_only_new_runs_get_the_correction(tmp_path, recipe, choice, stored_now_kept):
    run = tmp_path / "run"
    overrides = [choice, f"exp_dir={run}", f"cache_dir={tmp_path / 'cache'}"]
    new = compose(recipe, overrides).values
    config = with_values(new, {key: stored for key, (stored, _, _) in stored_now_kept.items()})
    for key, (stored, _, _) in stored_now_kept.items():
        if stored is ABSENT:
            remove(config, key)
    start(run, config)
    resumed = compose(recipe, overrides).values
    for key, (_, now, kept) in stored_now_kept.items():
        assert (flatten(new)[key], flatten(resumed).get(key)) == (now, kept)


@pytest.mark.parametrize("recorded", [{}, {"overrides": ["optim=lamb", "optim.lr_scale=3"]}])
def test_a_scaled_learning_rate_outlasts_the_tuning_of_the_recipe(tmp_path, recorded):
    run = tmp_path / "run"

    def settings(scale):
        return compose("an4/tdnn", ["optim=lamb", f"optim.lr_scale={scale}", f"exp_dir={run}"]).values

    assert settings(3)["optim"]["lr"] == 0.06
    config = with_values(settings(3), {"optim.lr": 0.03})
    start(run, config, **recorded)
    assert settings(3)["optim"]["lr"] == 0.03
    assert settings(4)["optim"]["lr"] == 0.08  # another command keeps its own value, which the folder then refuses


def test_a_corrected_preset_is_recognised_although_another_file_now_fits_better(tmp_path):
    sizes = "width=24 bottleneck=8 head_bottleneck=8 dilations=[1,2] dropout=0.1 full_rate_layers=0"
    overrides = ["model=chain_s10", *(f"model.{size}" for size in sizes.split()), f"exp_dir={tmp_path}"]
    config = compose("an4/tdnn", overrides).values
    del config["model"]["deltas"], config["model"]["constraint_period"]
    start(tmp_path, config)
    assert compose("an4/tdnn", overrides).model.deltas == "differences"


@pytest.mark.parametrize("recorded", [pytest.param([], marks=pytest.mark.slow), ["optim=max_change"]])
def test_plain_sgd_does_not_take_over_a_run_with_the_earlier_caps(tmp_path, recorded):
    config = compose("demo", ["optim=max_change", f"exp_dir={tmp_path}"]).values
    start(
        tmp_path, with_values(config, {"optim.max_change_per_layer": 0.75, "optim.max_change": 1.5}), overrides=recorded
    )
    asked = compose("demo", ["optim=sgd", f"exp_dir={tmp_path}"])
    assert asked.optim.arguments["max_change"] == math.inf  # its own value, which the folder then refuses


def test_fine_tuning_keeps_the_deltas_that_the_source_has_learnt_with():
    source = STOPPED.parents[1] / "chain_with_deltas/finished"
    assert compose("an4/tdnn", ["model=chain_s10", f"train.init_from={source}"]).model.deltas == "differences"
