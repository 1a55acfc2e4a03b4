"""Whole runs under FSDP with the rules that do not treat each element by itself."""

import jobs
import pytest
from processes import on_ranks
from support import scalars, tone_chain_recipe, write_tone_corpus

RULES = {"muon": "optim.ns_precision=float32", "scaled_adam": "optim.size_update_period=2"}


@pytest.mark.slow
def test_a_sharded_run_that_is_extended_has_the_losses_of_one_process(tmp_path):
    write_tone_corpus(tmp_path / "corpus")

    def run(rule, layout, steps):
        settings = f"optim={rule}", RULES[rule], f"parallel={layout}", f"train.max_steps={steps}", "schedule=constant"
        common = "train.rank_invariant=true", "train.workers=0", "--stop-stage", "train"
        return tone_chain_recipe(tmp_path, *settings, *common, exp=f"{rule}-{layout}")

    assert jobs.commands(*(run(rule, "single", 5) for rule in RULES)) == [0, 0]
    statuses, err = on_ranks(2, jobs.commands, *(run(rule, "fsdp", steps) for rule in RULES for steps in (3, 5)))
    assert statuses == [[0] * 4] * 2, err
    for rule in RULES:
        found, expected = (scalars(tmp_path / f"{rule}-{layout}")["train/loss"] for layout in ("fsdp", "single"))
        assert len(found) == 5 and dict(found) == pytest.approx(dict(expected), rel=1e-3)
