import pickle

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lfmmi_support import enumerated, graph_with_hubs, random_graph, small_lang
from support import assert_close

from asr.ops.lfmmi import Graph, denominator, numerator, reference

few = settings(max_examples=12, phases=[Phase.generate])


def check(op, outputs, frames, device, expected):
    leaf, scales = outputs.to(device, copy=True).requires_grad_(), torch.arange(1.0, len(outputs) + 1)
    found = op(leaf, torch.tensor(frames))
    found.log_likelihood.backward(scales.to(device))
    for b, (total, posteriors) in enumerate(expected):
        padded = torch.nn.functional.pad(posteriors, (0, 0, 0, outputs.shape[1] - frames[b]))
        assert_close(found.log_likelihood[b], torch.tensor(total), 1e-4)
        assert_close(found.posteriors[b], padded, 1e-4)
        assert_close(leaf.grad[b], scales[b] * padded, 1e-3)


def padded_with_nan(frames, pdfs, seed=0, scale=2.0):
    outputs = scale * torch.randn(len(frames), max(frames), pdfs, generator=torch.Generator().manual_seed(seed))
    return outputs.masked_fill(torch.arange(max(frames))[:, None] >= torch.tensor(frames)[:, None, None], torch.nan)


def by_reference(outputs, graph, leak=0.0):
    leaf = outputs.double().requires_grad_()
    total = reference.log_likelihood(leaf, graph, leak)
    return total.item(), torch.autograd.grad(total, leaf)[0]


@few
@given(st.integers(0, 999), st.integers(1, 3), st.integers(0, 6), st.sampled_from([0.0, 0.3]))
def test_the_denominator_is_the_sum_over_all_paths(device, seed, states, arcs, leak):
    graph, frames = random_graph(seed, states, arcs, 3), [3, 0, 1, 2]
    outputs = padded_with_nan(frames, 4, seed)
    expected = [enumerated(row[:count], graph, leak) for row, count in zip(outputs, frames, strict=True)]
    check(lambda *args: denominator(*args, graph, leak), outputs, frames, device, expected)


@few
@given(
    st.integers(0, 999),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=3),
)
def test_the_numerator_is_the_sum_over_all_paths(device, seed, sizes):
    graphs = [random_graph(seed + b, states, arcs, 3) for b, (states, arcs, _) in enumerate(sizes)]
    frames = [size[2] for size in sizes]
    outputs = padded_with_nan(frames, 3, seed)
    expected = [enumerated(row[:count], graph) for row, count, graph in zip(outputs, frames, graphs, strict=True)]
    check(lambda *args: numerator(*args, graphs), outputs, frames, device, expected)


@pytest.mark.parametrize("leak", [0.0, 0.2])
def test_the_reference_and_the_expanded_leak_match_enumeration(leak):
    graph, outputs = random_graph(3, 3, 6, 3), torch.randn(3, 3)
    total, posteriors = enumerated(outputs, graph, leak)
    assert np.isfinite(total)
    for found in by_reference(outputs, graph, leak), by_reference(outputs, graph.with_leak(leak)):
        assert_close(found, (total, posteriors))


def test_graphs_of_many_tiles_and_more_utterances_than_lanes(device, monkeypatch):
    monkeypatch.setattr("asr.ops.lfmmi.gpu_denominator._MOST_LANES", 2)
    graph, frames = random_graph(0, 19, 230, 11), [4, 3, 2]
    outputs = padded_with_nan(frames, 13)
    expected = [by_reference(row[:count], graph, 0.1) for row, count in zip(outputs, frames, strict=True)]
    check(lambda *args: denominator(*args, graph, 0.1), outputs, frames, device, expected)
    large = random_graph(1, 600, 2500, 13)
    check(lambda *args: numerator(*args, [large]), outputs[2:, :2], [2], device, [by_reference(outputs[2, :2], large)])


def test_a_few_states_with_far_more_arcs_than_the_rest(device):
    graph = graph_with_hubs()
    frames = [3, 2]
    outputs = padded_with_nan(frames, graph.pdfs)
    expected = [by_reference(row[:count], graph, 0.1) for row, count in zip(outputs, frames, strict=True)]
    check(lambda *args: denominator(*args, graph, 0.1), outputs, frames, device, expected)


@pytest.mark.slow
@pytest.mark.parametrize("leak", [0.0, 0.1])
def test_many_frames_of_extreme_outputs_stay_finite(device, leak, request):
    interpreted = device.type == "cpu" and request.node.callspec.params["device"] == "triton"
    lang, frames = small_lang(phone_order=2, context="monophone"), torch.tensor([25 if interpreted else 3000])
    outputs = 60.0 * (torch.rand(1, int(frames), lang.pdfs) < 0.2) - 30
    above = numerator(outputs.to(device), frames, lang.numerators(["A NICE EYE"]))
    below = denominator(outputs.to(device), frames, lang.denominator, leak)
    assert -torch.inf < above.log_likelihood <= below.log_likelihood < torch.inf
    for found in above, below:
        assert_close(found.posteriors.sum(2), torch.ones(1, int(frames)), 2e-3)
    if leak:
        assert_close(below.log_likelihood[0], reference.log_likelihood(outputs[0], lang.denominator, leak))


def test_an_output_that_is_not_a_number_shows_in_its_own_utterance_alone(device):
    lang, frames = small_lang(phone_order=2), torch.tensor([4, 4])
    outputs = torch.randn(2, 4, lang.pdfs, device=device)
    outputs[0, 2] = torch.nan
    for found in (
        numerator(outputs, frames, lang.numerators(["I", "I"])),
        denominator(outputs, frames, lang.denominator),
    ):
        assert found.log_likelihood.isnan().tolist() == [True, False]
        assert found.posteriors.isfinite().flatten(1).all(1).tolist() == [False, True]


def test_half_precision_outputs_get_gradients_of_their_own_kind(device):
    graph, outputs = random_graph(3, 3, 6, 3), torch.randn(1, 3, 3).to(device, torch.bfloat16).requires_grad_()
    denominator(outputs, torch.tensor([3]), graph).log_likelihood.sum().backward()
    assert outputs.grad.dtype == torch.bfloat16
    assert_close(outputs.grad[0], enumerated(outputs[0].cpu(), graph)[1], 1e-2)
    assert pickle.loads(pickle.dumps(graph))._derived == {} != graph._derived


def test_bad_arguments_are_refused():
    graph, outputs = random_graph(0, 3, 20, 5), torch.randn(1, 3, 5)
    with pytest.raises(ValueError, match="at least 5 pdfs"):
        denominator(outputs[..., :4], torch.tensor([3]), graph)
    with pytest.raises(ValueError, match="frames must lie between 0 and 3"):
        denominator(outputs, torch.tensor([4]), graph)
    with pytest.raises(ValueError, match="2 graphs for 1 utterances"):
        numerator(outputs, torch.tensor([3]), [graph, graph])
    with pytest.raises(ValueError, match="states between 0 and 0"):
        Graph([0], [1], [0], [0.0], [0.0], [0.0])
