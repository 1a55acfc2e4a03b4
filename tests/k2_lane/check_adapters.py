"""Run beside a real k2, with ASR_K2_CASES naming the file from save_cases.py. The rest of asr need not import here."""

import itertools
import os
import runpy
import weakref
from pathlib import Path
from types import SimpleNamespace

import k2
import numpy as np
import pytest
import torch

HOME = Path(__file__).resolve().parents[2] / "asr/ops/k2_backend"
graphs, transducer = (SimpleNamespace(**runpy.run_path(str(HOME / f"{name}.py"))) for name in ("graphs", "transducer"))
CASES = torch.load(os.environ["ASR_K2_CASES"])


def assert_close(found, expected):
    torch.testing.assert_close(tuple(found), tuple(expected), atol=2e-4, rtol=1e-4)


def fsas_of(case):
    return [graphs.to_fsa(**{key: values.numpy() for key, values in graph.items()}) for graph in case["graphs"]]


@pytest.mark.parametrize("name", CASES["graphs"])
def test_sums_over_paths(name):
    case = CASES["graphs"][name]
    assert_close(graphs.path_sums(case["outputs"], case["frames"], fsas_of(case), 1000.0), case["expected"])


@pytest.mark.parametrize("name", [name for name in CASES["graphs"] if name.startswith("demo")])
def test_a_budget_of_arcs_bounds_every_lattice_and_changes_no_result(name, monkeypatch):
    case = CASES["graphs"][name]
    fsas = fsas_of(case)
    budget = max(fsa.num_arcs * (count + 1) for fsa, count in zip(itertools.cycle(fsas), case["frames"].tolist()))
    intersect = k2.intersect_dense
    sizes, made = [], []

    def counting(*arguments):
        assert not any(earlier() for earlier in made), "the lattices of an earlier part are still held"
        lattices = intersect(*arguments)
        sizes.append(lattices.num_arcs)
        made.append(weakref.ref(lattices))
        return lattices

    monkeypatch.setattr(k2, "intersect_dense", counting)
    assert_close(graphs.path_sums(case["outputs"], case["frames"], fsas, 1000.0, budget), case["expected"])
    assert len(sizes) > 1 and max(sizes) <= budget
    if "denominator" in name:
        assert sum(sizes) > budget
    with pytest.raises(graphs.TooLarge) as refusal:
        graphs.path_sums(case["outputs"], case["frames"], fsas, 1000.0, budget - 1)
    assert refusal.value.budget_needed == budget


def test_without_a_limit_only_an_utterance_that_is_over_the_usual_budget_exceeds_it():
    fsa = ring(10_000)  # 30,001 arcs: each state has one that starts a path, one that goes on, and one that ends it
    assert graphs._split([500, 3000, 700, 400, 800], [fsa] * 5, None) == [[1], [4, 2], [0, 3]]
    with pytest.raises(graphs.TooLarge) as refusal:
        graphs.budget_for(ring(60_000), 20_000, None)
    assert refusal.value.budget_needed is None


def ring(states, pdf=0):
    source = np.arange(states)
    zeros = np.zeros(states)
    return graphs.to_fsa(source, (source + 1) % states, zeros + pdf, zeros, zeros, zeros)


@pytest.mark.parametrize(
    ("name", "sizes"), [("states", (65_533, 2, 1)), ("frames", (1, 65_534, 1)), ("pdfs", (1, 2, 65_535))]
)
def test_k2_is_right_up_to_its_16_bit_limits_and_more_is_refused(name, sizes):
    def total(states, frames, pdfs):
        outputs = torch.zeros(1, frames, pdfs)
        outputs[0, 0, -1] = 3
        return graphs.path_sums(outputs, torch.tensor([frames]), [ring(states, pdfs - 1)], 1000.0)[0].item()

    assert total(*sizes) == pytest.approx(3 + np.log(sizes[0]))
    with pytest.raises(graphs.TooLarge, match=f"at most 65,53[45] {name}"):
        total(*(size + (size > 2) for size in sizes))


def losses_and_gradients(case, loss):
    enc, pred, weight, bias = floats = [x.clone().requires_grad_() for x in case["floats"]]
    losses = loss(enc, pred, lambda summed: summed.relu() @ weight.T + bias, *case["integers"], case["monotonic"])
    return losses.detach(), *torch.autograd.grad(losses.sum(), floats)


@pytest.mark.parametrize("name", CASES["transducer"])
def test_the_full_transducer_loss(name):
    case = CASES["transducer"][name]
    assert_close(losses_and_gradients(case, transducer.full_loss), case["expected"])


@pytest.mark.parametrize("name", CASES["transducer"])
def test_the_pruned_loss_is_exact_when_it_keeps_all_labels_and_higher_when_not(name):
    case = CASES["transducer"][name]
    torch.manual_seed(0)
    additive = torch.randn(3, 20, 11), torch.randn(3, 10, 11)

    def pruned(width):
        return losses_and_gradients(case, lambda *arguments: transducer.pruned_loss(*arguments, *additive, width)[0])

    assert_close(pruned(10), case["expected"])
    narrow = pruned(3)
    exact = case["expected"][0]
    assert (
        all(x.isfinite().all() for x in narrow) and narrow[0][0] > exact[0] + 0.01 and (narrow[0] > exact - 1e-3).all()
    )


@pytest.mark.parametrize("monotonic", [False, True])
def test_the_pruned_loss_of_only_empty_transcripts_is_that_of_blanks(monotonic):
    torch.manual_seed(0)
    enc, pred = torch.randn(2, 6, 5), torch.randn(2, 1, 5)
    integers = torch.zeros(2, 0, dtype=torch.long), torch.tensor([6, 4]), torch.tensor([0, 0])
    found = transducer.pruned_loss(enc, pred, lambda summed: summed, *integers, monotonic, enc, pred, 3)[0]
    blanks = (enc + pred).log_softmax(2)[:, :, 0]
    assert_close(found, [-blanks[0].sum(), -blanks[1, :4].sum()])
