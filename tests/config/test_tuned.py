"""The values that a recipe gives its optimizers under `tuned`, by today's names and by those of the first release."""

import pytest

from asr.config.command import Command
from asr.config.tree import merge
from asr.errors import UserError


def write(folder, name, text, parent="demo"):
    path = folder / f"{name}.yaml"
    path.parent.mkdir(exist_ok=True)
    defaults = f"defaults: [/{parent}, _self_]\n" if parent else ""
    path.write_text(f"# @package _global_\n{defaults}{text}\n")


def optim_of(folder, recipe, *overrides):
    return merge(Command.parse(recipe, ["optim=max_change", *overrides], [folder])).tree["optim"]


def test_old_names_replace_the_values_of_a_shipped_recipe_without_a_word(tmp_path, caplog):
    write(tmp_path, "old", "tuned: {max_change: 0.07, max_change_decay: 0.03}", parent="base")
    optim = optim_of(tmp_path, "old", "optim.momentum=${tuned.max_change_lr}")
    assert [optim[key] for key in ("lr", "weight_decay", "momentum")] == [0.07, 0.03, 0.07]
    assert (optim["max_change_per_layer"], optim["max_change"]) == (0.75, 1.5)
    assert "two names" not in caplog.text


@pytest.mark.parametrize(("more", "expected"), [("", 0.07), (", sgd: 0.01", 0.01)])
def test_the_old_name_also_replaces_a_shipped_recipes_rate_of_plain_sgd(tmp_path, more, expected):
    write(tmp_path, "old", f"tuned: {{max_change: 0.07{more}}}", parent="an4/tdnn")
    assert merge(Command.parse("old", ["optim=sgd"], [tmp_path])).tree["optim"]["lr"] == expected


def test_a_recipe_sets_the_caps_and_an_old_name_reads_the_new_value(tmp_path):
    write(tmp_path, "new", "tuned: {max_change_lr: 0.07, max_change_layer_cap: 0.1, max_change_model_cap: 0.2}")
    optim = optim_of(tmp_path, "new", "optim.momentum=${tuned.max_change}")
    assert [optim[key] for key in ("lr", "momentum", "max_change_per_layer", "max_change")] == [0.07, 0.07, 0.1, 0.2]


def test_a_file_that_gives_the_two_names_different_values_is_refused(tmp_path):
    write(tmp_path, "both", "tuned: {max_change: 0.07, max_change_lr: 0.08}")
    with pytest.raises(UserError, match=r"both\.yaml sets both tuned.max_change=0.07 and tuned.max_change_lr=0.08"):
        optim_of(tmp_path, "both")


@pytest.mark.slow
@pytest.mark.parametrize("names", [("max_change", "max_change_lr"), ("max_change_lr", "max_change")])
def test_the_later_of_a_users_files_decides_and_a_note_says_so(tmp_path, asr_command, names):
    write(tmp_path, "mine", f"tuned: {{{names[0]}: 0.07}}")
    write(tmp_path, "experiment/later", f"tuned: {{{names[1]}: 0.08}}", parent=None)
    words = "mine", "+experiment=later", "optim=max_change", "--config-dir", str(tmp_path), "--show"
    _, out, err = asr_command("run", *words)
    assert "lr: 0.08" in out
    assert err.count(f"later.yaml replaces tuned.{names[0]}=0.07 in") == 1


@pytest.mark.slow
@pytest.mark.parametrize("new", ["0.07", "'${tuned.max_change}'"])
def test_two_names_that_agree_are_accepted(tmp_path, new):
    write(tmp_path, "both", f"tuned: {{max_change: 0.07, max_change_lr: {new}}}")
    assert optim_of(tmp_path, "both")["lr"] == 0.07


@pytest.mark.slow
def test_a_base_file_of_ones_own_needs_no_key_that_is_newer_than_it(tmp_path):
    (tmp_path / "alone.yaml").write_text(
        "defaults: [_self_, optim: adam]\ntuned: {max_change: 0.07, max_change_decay: 0.03}\n"
    )
    optim = optim_of(tmp_path, "alone")
    assert [optim[key] for key in ("lr", "weight_decay", "max_change_per_layer", "max_change")] == [
        0.07,
        0.03,
        0.75,
        1.5,
    ]
