import itertools

import pytest
import torch
import torch.nn.functional as F
import torchaudio
from hypothesis import given, settings
from hypothesis import strategies as st
from joint_support import Largest, assert_same, check_the_bound_on_skipping, outcome, problem, set_chunk

from asr.ops import joint_rnnt_loss, kernels
from asr.ops.joint_rnnt import reference


def torchaudio_loss(enc, pred, weight, bias, targets, frames, labels, blank=0):
    logits = F.linear((enc[:, :, None] + pred[:, None]).relu(), weight, bias)
    return torchaudio.functional.rnnt_loss(logits, targets.int(), frames.int(), labels.int(), blank, reduction="none")


@pytest.mark.parametrize(
    ("frames", "labels"),
    [([6], [3]), ([5, 4], [0, 2]), ([2, 1], [7, 3]), ([9, 1, 4, 7], [2, 0, 5, 4])],
    ids=["plain", "empty transcript", "more labels than frames", "ragged"],
)
@pytest.mark.parametrize("blank", [0, 6])
def test_matches_torchaudio(device, frames, labels, blank):
    case = problem(frames, labels, blank=blank)
    assert_same(outcome(joint_rnnt_loss, *case, device, blank=blank), outcome(torchaudio_loss, *case, blank=blank))


def test_matches_torchaudio_at_a_realistic_size():
    (enc, pred, weight, bias), integers = problem([120, 100, 70], [30, 28, 20], width=64, classes=300)
    case = [enc, pred, weight / 8, bias], integers
    assert_same(outcome(joint_rnnt_loss, *case), outcome(torchaudio_loss, *case), 5e-3)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), min_size=1, max_size=3),
    width=st.sampled_from([1, 5, 33]),
    dropout=st.sampled_from([0.0, 0.4]),
    monotonic=st.booleans(),
    chunk=st.sampled_from([250, 2**20]),
)
def test_matches_the_reference_in_any_chunks(device, monkeypatch, sizes, width, dropout, monotonic, chunk):
    set_chunk(monkeypatch, device, chunk)
    case = problem([t for t, _ in sizes], [min(t, u) if monotonic else u for t, u in sizes], width)
    options = dict(dropout=dropout, seed=2**40 + 5, monotonic=monotonic)
    assert_same(
        outcome(joint_rnnt_loss, *case, device, **options), outcome(reference.joint_rnnt_loss, *case, **options)
    )


@pytest.mark.slow
def test_layers_wider_than_a_tile(device):
    (enc, pred, weight, bias), integers = problem([3, 2], [1, 2], width=1030, classes=1100)
    case = [enc, pred, weight / 30, bias], integers
    assert_same(outcome(joint_rnnt_loss, *case, device), outcome(torchaudio_loss, *case))


def test_monotonic_loss_sums_over_every_choice_of_frames(device):
    (enc, pred, weight, bias), (targets, *lengths) = problem([6], [3])
    scores = F.linear((enc[0, :, None] + pred[0]).relu(), weight, bias).log_softmax(2)
    paths = []
    for emitting in itertools.combinations(range(6), 3):
        before = [sum(frame < t for frame in emitting) for t in range(6)]
        paths.append(sum(scores[t, u, targets[0, u] if t in emitting else 0] for t, u in enumerate(before)))
    found = outcome(joint_rnnt_loss, [enc, pred, weight, bias], [targets, *lengths], device, monotonic=True)[0]
    assert_same(found[0], -torch.stack(paths).logsumexp(0))


def test_monotonic_loss_without_a_path_is_infinite_and_has_no_gradient(device):
    loss, d_enc, *others = outcome(joint_rnnt_loss, *problem([2, 4], [3, 2]), device, monotonic=True)
    assert loss.isfinite().tolist() == [False, True]
    assert not d_enc[0].any() and d_enc[1].any()
    assert all(gradient.isfinite().all() for gradient in others)


def test_padding_is_never_read(device):
    floats, integers = problem([5, 2], [1, 3])
    expected = outcome(joint_rnnt_loss, floats, integers, device)
    floats[0][1, 2:], floats[1][0, 2:], integers[0][0, 1:] = torch.nan, torch.nan, -1
    assert_same(outcome(joint_rnnt_loss, floats, integers, device), expected, 0)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_surplus_cells_change_nothing(device, monkeypatch):
    """With lengths on a GPU the cells cannot be counted, so the padded count stands in."""
    case = problem([5, 2, 3], [1, 3, 0])
    monkeypatch.setattr("asr.ops.joint_rnnt.gpu_lattice._count_cells", lambda frames, labels, padded: padded)
    set_chunk(monkeypatch, device, 200)
    assert_same(outcome(joint_rnnt_loss, *case, device), outcome(torchaudio_loss, *case))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("monotonic", [False, True])
def test_leaving_out_unvisited_cells_changes_no_more_than_rounding(device, monkeypatch, monotonic):
    (enc, pred, weight, bias), integers = problem([7], [6])
    case, listed = ([enc, pred, weight * 4, bias], integers), []
    body = kernels.body("joint_rnnt", "asr.ops.joint_rnnt", device)
    chunks = body._chunks
    monkeypatch.setattr(body, "_chunks", lambda spans, *rest: listed.append(spans.counts.sum()) or chunks(spans, *rest))
    set_chunk(monkeypatch, device, 200)
    found = outcome(joint_rnnt_loss, *case, device, monotonic=monotonic)
    monkeypatch.setattr(body.gpu_lattice, "NEGLIGIBLE", 0.0)
    for ours, whole in zip(found, outcome(joint_rnnt_loss, *case, device, monotonic=monotonic), strict=True):
        assert (ours - whole).norm() < 1e-5 * whole.norm()
    assert listed[1] < 0.7 * listed[0] and listed[0] == listed[3] == 7 * 7


@pytest.mark.parametrize("monotonic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_leaves_out_unvisited_cells_within_the_stated_bound(monkeypatch, dtype, monotonic):
    check_the_bound_on_skipping(monkeypatch, joint_rnnt_loss, dtype, monotonic=monotonic)


def test_a_nan_shows_in_the_loss_and_the_gradients_of_its_utterance_alone(device):
    floats, integers = problem([4, 3], [2, 2])
    floats[0][1, 1, 0] = torch.nan
    loss, d_enc, _, d_weight, _ = outcome(joint_rnnt_loss, floats, integers, device)
    assert loss.isnan().tolist() == d_enc.isnan().any(2).any(1).tolist() == [False, True] and d_weight.isnan().any()


def test_a_second_backward_pass_gives_the_same_even_if_the_seed_has_moved_on(device):
    floats, integers = problem([4, 3], [2, 1])
    leaves, seed = [x.to(device).requires_grad_() for x in floats], torch.tensor(3, device=device)
    loss = joint_rnnt_loss(*leaves, *integers, dropout=0.3, seed=seed).sum()
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    seed += 1
    assert_same(torch.autograd.grad(loss, leaves), first, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_under_autocast(device, dtype):
    floats, integers = problem([6, 4], [3, 2])
    floats = [(x / 2).bfloat16().float() for x in floats]
    with torch.autocast(device.type, dtype):
        found = outcome(joint_rnnt_loss, floats, integers, device)
    for ours, exact in zip(found, outcome(torchaudio_loss, floats, integers), strict=True):
        assert (ours - exact).norm() < 0.03 * exact.norm()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("has_tma", [False, True])
def test_the_shipped_tiles_in_bf16_with_and_without_tma(device, monkeypatch, has_tma):
    body = kernels.body("joint_rnnt", "asr.ops.joint_rnnt", device)
    card = body.products.describe_card(device)
    if device.type == "cuda" and has_tma != card.has_tma:
        pytest.skip("a real card takes only its own path")
    monkeypatch.setattr(body.products, "describe_card", lambda _: card._replace(has_tma=has_tma))
    (enc, pred, weight, bias), integers = problem([4, 2], [35, 2], width=140, classes=150)  # over one tile each way
    floats = [x.bfloat16().float() for x in (enc, pred, weight / 12, bias)]
    expected = outcome(torchaudio_loss, floats, integers)
    for name in body.usable_tiles(device):
        with body.using_tiles(name), torch.autocast(device.type, torch.bfloat16):
            found = outcome(joint_rnnt_loss, floats, integers, device)
        for ours, exact in zip(found, expected, strict=True):
            assert (ours - exact).norm() < 0.01 * exact.norm(), name


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_cpu_multiplies_in_bf16_only_if_it_has_the_instructions(monkeypatch, has_bf16):
    monkeypatch.setattr("asr.ops.joint_rnnt.cpu.has_bf16_instructions", lambda _: has_bf16)
    (enc, pred, weight, bias), integers = problem([9, 4], [3, 2], width=70, classes=40)
    floats = [x.bfloat16().float() for x in (enc, pred, weight / 8, bias)]
    with torch.autocast("cpu", torch.bfloat16):
        found = outcome(joint_rnnt_loss, floats, integers, dropout=0.2, seed=1)
    expected = outcome(reference.joint_rnnt_loss, floats, integers, dropout=0.2, seed=1)
    errors = [float((ours - exact).norm() / exact.norm()) for ours, exact in zip(found, expected, strict=True)]
    assert 1e-4 < max(errors) < 0.02 if has_bf16 else max(errors) < 1e-5


def test_float32_without_onednn_gives_the_same(monkeypatch):
    case = problem([6, 4], [3, 2])
    monkeypatch.setattr("asr.ops.joint_rnnt.cpu_products._HAS_MKL_AND_ONEDNN", False)
    assert_same(outcome(joint_rnnt_loss, *case), outcome(torchaudio_loss, *case))


def test_dropout_drops_its_fraction_independently():
    mask, other = (reference.dropout_mask(torch.Size([4, 20, 10, 256]), 0.3, seed) == 0 for seed in (1, 2))
    assert mask.float().mean() == pytest.approx(0.3, abs=0.005)
    for neighbour in other, *(mask.roll(1, dim) for dim in range(4)):
        assert (mask & neighbour).float().mean() == pytest.approx(0.09, abs=0.005)


def test_dropout_without_a_seed_follows_torchs_generator():
    case = problem([4], [2])
    torch.manual_seed(1)
    first, second = (outcome(joint_rnnt_loss, *case, dropout=0.5)[0] for _ in range(2))
    torch.manual_seed(1)
    assert outcome(joint_rnnt_loss, *case, dropout=0.5)[0] == first != second


def test_never_holds_the_whole_logits():
    case = problem([200], [40], classes=1000)
    with Largest() as largest:
        outcome(joint_rnnt_loss, *case)
    assert 0 < largest.elements < 200 * 41 * 1000 / 10


@pytest.mark.parametrize(
    ("which", "value", "message"),
    [
        (0, 0, "differ from blank"),
        (0, 7, "between 0 and 6"),
        (1, 0, "frames must lie"),
        (1, 5, "frames"),
        (2, 3, "labels"),
    ],
)
def test_bad_targets_and_lengths_are_refused(which, value, message):
    floats, integers = problem([4], [2])
    integers[which].view(-1)[0] = value
    with pytest.raises(ValueError, match=message):
        joint_rnnt_loss(*floats, *integers)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_a_bad_value_that_the_host_cannot_see_makes_that_utterances_loss_nan(device, monkeypatch):
    monkeypatch.setattr("asr.ops._checks._refuse_on_host", lambda *_: None)
    monkeypatch.setattr("asr.ops.joint_rnnt.gpu_lattice._count_cells", lambda frames, labels, padded: padded)
    floats, (targets, frames, labels) = problem([2] * 8, [1] * 8)
    expected = outcome(torchaudio_loss, floats, [targets, frames, labels])[0]
    frames[:2], labels[2:4], targets[4:7, 0] = torch.tensor([0, 3]), torch.tensor([-1, 2]), torch.tensor([-1, 0, 7])
    loss, d_enc, *_ = outcome(joint_rnnt_loss, floats, [targets, frames, labels], device)
    assert loss.isnan().tolist() == d_enc.isnan().any(2).any(1).tolist() == [True] * 7 + [False]
    assert_same(loss[7], expected[7])


def test_wrong_shapes_are_refused():
    (enc, pred, weight, bias), integers = problem([4], [2])
    with pytest.raises(ValueError, match=r"pred \(1, 2, 12\)"):
        joint_rnnt_loss(enc, pred[:, :2], weight, bias, *integers)
