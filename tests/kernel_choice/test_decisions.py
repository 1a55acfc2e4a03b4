import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr.kernel_choice.calls import describe_roughly, representative_calls
from asr.kernel_choice.decisions import decide
from asr.kernel_choice.measuring import relative_error
from asr.kernel_choice.trial import Trial
from asr.kernel_choice.trial_cache import Outcome
from asr.ops.kernels import Call

CARD_MIB = 16_000


def outcome(**changes):
    fields = dict(error=1e-6, tolerance=1e-3, fused_ms=1.0, torch_ms=2.0, fused_mib=100.0, torch_mib=200.0)
    return Outcome(Trial(**fields | changes), None, Path("cache/kernels/lstm.json"))


@pytest.mark.parametrize(
    ("changes", "choice", "reason"),
    [
        ({}, "fused", "is faster"),
        ({"fused_ms": 3.0}, "torch", "not faster"),
        ({"fused_ms": 3.0, "torch_mib": 9000.0}, "fused", "saves 8.7 GiB"),
        ({"torch_ms": None, "torch_mib": None}, "fused", "out of memory"),
    ],
)
def test_a_kernel_that_agrees_is_taken_for_speed_or_for_memory(changes, choice, reason):
    decision = decide("lstm", outcome(**changes), CARD_MIB)
    assert (decision.choice, decision.warning) == (choice, None)
    assert reason in decision.reason


@given(
    error=st.floats(min_value=1.1e-3) | st.just(math.nan),
    torch_ms=st.none() | st.floats(0.1, 1e4),
    fused_before=st.booleans(),
)
def test_a_kernel_that_disagrees_is_never_taken(error, torch_ms, fused_before):
    decision = decide("lstm", outcome(error=error, torch_ms=torch_ms), CARD_MIB, fused_before)
    assert decision.choice == "torch"
    assert "WRONG NUMBERS" in decision.warning
    assert "delete cache/kernels/lstm.json" in decision.warning


def test_a_failed_trial_says_why():
    decision = decide("lstm", Outcome(None, "it did not finish", Path("cache/x.json")), CARD_MIB)
    assert decision.choice == "torch"
    assert "it did not finish" in decision.warning


def test_a_resumed_run_keeps_a_slower_kernel_that_agrees():
    assert decide("lstm", outcome(fused_ms=3.0), CARD_MIB, fused_before=True).choice == "fused"


def test_each_layer_shape_is_tried_at_its_largest_batch():
    small = Call("lstm", {"batch": 8, "frames": 10, "width": 64})
    large = Call("lstm", {"batch": 4, "frames": 90, "width": 64})
    narrow = Call("lstm", {"batch": 4, "frames": 5, "width": 32})
    assert representative_calls([small, large, narrow]) == {"lstm": [(large, 2), (narrow, 1)]}


def test_similar_batches_share_a_trial_but_other_widths_do_not():
    def key(frames, width):
        return describe_roughly(Call("lstm", {"batch": 7, "frames": frames, "width": width}))

    assert key(200, 100) == key(230, 100)
    assert key(200, 100) != key(300, 100)
    assert key(200, 100) != key(200, 101)


@pytest.mark.parametrize("wrong_value", [0.0, math.nan, math.inf])
def test_one_wrong_number_among_a_million_is_seen(wrong_value):
    expected = torch.ones(1_000_000)
    found = expected.clone()
    assert relative_error([found], [expected]) == 0
    found[123] = wrong_value
    assert relative_error([found], [expected]) > 0.1
