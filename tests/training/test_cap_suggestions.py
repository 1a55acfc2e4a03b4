"""What the closing summary says of a cap that never acted."""

import io
import math
import re
from dataclasses import replace

import pytest
import torch

from asr.optim import SgdMaxChange
from asr.training.bounds import BoundTally

STEPS = 60


def optimizer_with(own_cap=None, **caps):
    first, second = (torch.zeros(size, requires_grad=True) for size in (3, 200))
    own = {} if own_cap is None else {"max_change_per_layer": own_cap}
    return SgdMaxChange([{"params": [("a", first)]}, {"params": [("b", second)], **own}], lr=0.1, momentum=0.0, **caps)


def run(optimizer, tally=None, steps=range(1, STEPS + 1), spoiled=()):
    """Take steps whose gradients depend on the step alone, so that other caps meet the same proposed changes."""
    tally = tally or BoundTally(optimizer, warmup_steps=0)
    rows = []
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        scale = math.nan if step in spoiled else torch.randn((), generator=generator).exp()
        for group in optimizer.param_groups:
            group["params"][0].grad = scale * torch.randn(group["params"][0].shape, generator=generator)
        optimizer.step()
        rows.append(optimizer.report.values)
    tally.add(list(steps), replace(optimizer.report, values=torch.stack(rows)))
    return tally


@pytest.mark.parametrize(
    ("cap", "others"),
    [
        ("max_change", {"max_change_per_layer": math.inf}),
        ("max_change", {"max_change_per_layer": 6.0}),
        ("max_change_per_layer", {"max_change": math.inf}),
        ("max_change_per_layer", {"max_change": math.inf, "own_cap": 500.0}),
    ],
)
def test_a_suggested_cap_acts_on_as_many_steps_as_the_summary_says(cap, others):
    tally = run(optimizer_with(**{cap: 1000.0}, **others), spoiled=[7])
    summary = "\n".join(tally.summary())
    said = int(re.search(rf"{cap} never acted.* would have acted on (\d+) of {STEPS - 1} steps", summary)[1])
    value = float(re.search(rf"add: optim\.{cap}=(\S+)$", summary)[1])
    assert tally.counts()["suggested"] == {f"optim.{cap}": value}
    again = run(optimizer_with(**{cap: value}, **others), spoiled=[7])
    assert again.counts()["acted"][cap]["steps"] == said >= 6
    assert run(optimizer_with(**{cap: value * 1.101}, **others), spoiled=[7]).counts()["acted"][cap]["steps"] < 6
    assert f"{cap} never acted" not in "\n".join(again.summary())


def test_a_resumed_run_suggests_what_an_unbroken_one_does():
    caps = {"max_change": 1000.0, "max_change_per_layer": 1000.0}
    stored = io.BytesIO()
    torch.save(run(optimizer_with(**caps), steps=range(1, 50)).state_dict(), stored)
    state = torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    optimizer = optimizer_with(**caps)
    resumed = BoundTally(optimizer, 0)
    resumed.load_state_dict(state)
    assert run(optimizer, resumed, range(50, STEPS + 1)).summary() == run(optimizer_with(**caps)).summary()

    del state["sizes"]  # as the first release stored it
    older = BoundTally(optimizer, 0)
    older.load_state_dict(state)
    assert older.summary()[-1] == "max_change never acted, so it made no difference to this run."
    assert "of 11 steps" in run(optimizer, older, range(50, STEPS + 1)).summary()[-2]


def test_a_cap_that_only_a_group_has_is_suggested_for_that_group():
    tally = run(optimizer_with(own_cap=1000.0, max_change=math.inf, max_change_per_layer=math.inf))
    assert list(tally.counts()["suggested"]) == ["optim.groups.NAME.max_change_per_layer"]
