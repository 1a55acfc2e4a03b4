import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from joint_support import Largest, assert_same, check_the_bound_on_skipping, outcome, problem, set_chunk

from asr.errors import UserError
from asr.ops import joint_tdt_loss
from asr.ops.joint_tdt import reference

USUAL = (0, 1, 2, 3, 4)


def all_logits(enc, pred, weight, bias):
    return F.linear((enc[:, :, None] + pred[:, None]).relu(), weight, bias)


def brute_force(enc, pred, weight, bias, targets, frames, labels, durations, blank, sigma):
    """List every path, with no sum shared between two of them."""

    def paths(logits, transcript, t, u):
        tokens = logits[t, u, : -len(durations)].log_softmax(0) - sigma
        for duration, score in zip(durations, logits[t, u, -len(durations) :].log_softmax(0), strict=True):
            landing = t + duration
            if landing == len(logits) and u == len(transcript):
                yield score + tokens[blank]
            if t < landing < len(logits):
                yield from (score + tokens[blank] + rest for rest in paths(logits, transcript, landing, u))
            if landing < len(logits) and u < len(transcript):
                yield from (score + tokens[transcript[u]] + rest for rest in paths(logits, transcript, landing, u + 1))

    losses = []
    for logits, transcript, length, count in zip(
        all_logits(enc, pred, weight, bias), targets, frames, labels, strict=True
    ):
        losses.append(-torch.stack(list(paths(logits[:length], transcript[:count], 0, 0))).logsumexp(0))
    return torch.stack(losses)


def transformers_loss(enc, pred, weight, bias, targets, frames, labels, durations, blank, sigma):
    peer = pytest.importorskip("transformers.loss.loss_tdt")
    logits = all_logits(enc, pred, weight, bias).split([len(bias) - len(durations), len(durations)], 3)
    return peer.tdt_loss(*logits, targets, frames, labels, blank, list(durations), sigma, reduction="none")


@pytest.mark.parametrize("durations", [USUAL, (1, 2), (3, 0, 1)], ids=str)
def test_matches_brute_force(device, durations):
    case = problem([4, 3, 1], [2, 1, 0], blank=6, durations=durations)
    options = dict(durations=durations, blank=6, sigma=0.05)
    assert_same(outcome(joint_tdt_loss, *case, device, **options), outcome(brute_force, *case, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frames", "labels"),
    [([5, 4], [0, 0]), ([2, 1], [7, 3]), ([9, 1, 4, 7], [2, 0, 5, 4])],
    ids=["only empty transcripts", "more labels than frames", "ragged"],
)
def test_matches_transformers(device, frames, labels):
    case = problem(frames, labels, blank=6, durations=USUAL)
    found = outcome(joint_tdt_loss, *case, device, blank=-1, sigma=0.02)
    assert_same(found, outcome(transformers_loss, *case, durations=USUAL, blank=6, sigma=0.02))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["numba", "torch"], indirect=True)
def test_matches_transformers_with_parakeets_vocabulary(device):
    (enc, pred, weight, bias), integers = problem([30, 22], [9, 6], 64, classes=8193, blank=8192, durations=USUAL)
    case = [enc, pred, weight / 8, bias], integers
    options = dict(durations=USUAL, blank=8192, sigma=0.02)
    assert_same(outcome(joint_tdt_loss, *case, **options), outcome(transformers_loss, *case, **options), 1e-3)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 7), st.integers(0, 4)), min_size=1, max_size=3),
    durations=st.lists(st.sampled_from([0, 1, 2, 3, 5, 9000]), min_size=1, max_size=5, unique=True).filter(any),
    classes=st.sampled_from([2, 15, 16]),
    dropout=st.sampled_from([0.0, 0.4]),
    chunk=st.sampled_from([250, 2**20]),
)
def test_matches_the_reference_with_any_durations(device, monkeypatch, sizes, durations, classes, dropout, chunk):
    set_chunk(monkeypatch, device, chunk)
    case = problem([t for t, _ in sizes], [u for _, u in sizes], classes=classes, durations=durations)
    options = dict(durations=durations, sigma=0.1, dropout=dropout, seed=2**40 + 5)
    assert_same(outcome(joint_tdt_loss, *case, device, **options), outcome(reference.joint_tdt_loss, *case, **options))


@pytest.mark.slow
def test_more_tokens_and_durations_than_a_tile_holds(device):
    durations = range(19)
    case = problem([19], [1], classes=64, durations=durations)
    expected = outcome(reference.joint_tdt_loss, *case, durations=durations)
    assert_same(outcome(joint_tdt_loss, *case, device, durations=durations), expected)


def test_an_utterance_without_a_path_has_an_infinite_loss_and_no_gradient(device):
    """The first has too many labels, and in the second no path lands on the last frame."""
    case = problem([4, 5, 6], [2, 1, 1], durations=(2, 4))
    found = outcome(joint_tdt_loss, *case, device, durations=(2, 4))
    assert found[0].isposinf().tolist() == [True, True, False]
    assert found[1].any(2).any(1).tolist() == [False, False, True]
    assert_same(found, outcome(reference.joint_tdt_loss, *case, durations=(2, 4)))


def test_padding_is_never_read_and_a_nan_stays_in_its_utterance(device):
    floats, integers = problem([4, 2], [1, 2], durations=USUAL)
    expected = outcome(joint_tdt_loss, floats, integers, device)
    floats[0][1, 2:], floats[1][0, 2:], integers[0][0, 1:] = torch.nan, torch.nan, -1
    assert_same(outcome(joint_tdt_loss, floats, integers, device), expected, 0)
    floats[0][1, 1, 0] = torch.nan
    loss, d_enc, _, d_weight, _ = outcome(joint_tdt_loss, floats, integers, device)
    assert loss.isnan().tolist() == d_enc.isnan().any(2).any(1).tolist() == [False, True] and d_weight.isnan().any()


def test_bf16_under_autocast(device):
    floats, integers = problem([6, 4], [3, 2], durations=USUAL)
    floats = [(x / 2).bfloat16().float() for x in floats]
    with torch.autocast(device.type, torch.bfloat16):
        found = outcome(joint_tdt_loss, floats, integers, device)
    for ours, exact in zip(found, outcome(reference.joint_tdt_loss, floats, integers), strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_leaves_out_unvisited_cells_within_the_stated_bound(monkeypatch, dtype):
    check_the_bound_on_skipping(monkeypatch, joint_tdt_loss, dtype, durations=USUAL)


@pytest.mark.parametrize("device", ["numba", "torch"], indirect=True)
def test_never_holds_the_whole_logits(device):
    with Largest() as largest:
        outcome(joint_tdt_loss, *problem([100], [40], classes=3000, durations=USUAL))
    assert 0 < largest.elements < 100 * 41 * 3000 / 10


def test_an_empty_batch_has_no_losses():
    (enc, pred, weight, bias), integers = problem([4], [2], durations=USUAL)
    assert joint_tdt_loss(enc[:0], pred[:0], weight, bias, *(x[:0] for x in integers)).shape == (0,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(durations=[]), "a number above 0"),
        (dict(durations=[0]), "a number above 0"),
        (dict(durations=[1, -1]), "whole numbers of frames from 0"),
        (dict(durations=[0, 1.5]), "whole numbers"),
        (dict(durations=[1, 2, 1]), "twice"),
        (dict(durations=4), "a list"),
        (dict(sigma=-0.1), "sigma"),
        (dict(sigma=float("nan")), "sigma"),
        (dict(blank=7), "blank=7 .* at most 6"),
    ],
)
def test_impossible_settings_are_refused(options, message):
    floats, integers = problem([4], [2], durations=USUAL)
    with pytest.raises(UserError, match=message):
        joint_tdt_loss(*floats, *integers, **options)


def test_the_rows_of_the_durations_are_no_tokens():
    floats, (targets, *lengths) = problem([4], [2], durations=USUAL)
    with pytest.raises(ValueError, match="targets must lie between 0 and 6"):
        joint_tdt_loss(*floats, torch.full_like(targets, 7), *lengths)
    with pytest.raises(ValueError, match="only 12 rows"):
        joint_tdt_loss(*floats, targets, *lengths, durations=range(12))
