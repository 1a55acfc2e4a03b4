"""Run beside a real k2, with ASR_K2_CASES naming the file from save_cases.py. The rest of asr need not import here."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

HOME = Path(__file__).resolve().parents[2] / "asr/ops/k2_backend"
graphs, transducer = (SimpleNamespace(**runpy.run_path(str(HOME / f"{name}.py"))) for name in ("graphs", "transducer"))
CASES = torch.load(os.environ["ASR_K2_CASES"])


def assert_close(found, expected):
    torch.testing.assert_close(tuple(found), tuple(expected), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CASES["graphs"])
def test_sums_over_paths(name):
    case = CASES["graphs"][name]
    fsas = [graphs.to_fsa(**{key: values.numpy() for key, values in graph.items()}) for graph in case["graphs"]]
    assert_close(graphs.path_sums(case["outputs"], case["frames"], fsas, 1000.0), case["expected"])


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
