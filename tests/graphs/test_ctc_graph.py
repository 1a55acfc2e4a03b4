"""A CTC model's two searches, against every path that a few frames allow."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asr.errors import UserError
from asr.graphs import hclg
from asr.graphs.ctc_graph import CtcGraphLang
from asr.inference.ctc_decoder import CtcGraphDecoder, GreedyCtcDecoder
from asr.search import DecodeSettings
from asr.search.lattice import search_graph
from asr.text.arpa import read_arpa
from asr.text.units import UNKNOWN, Units, UnitSettings

# Some words start others, some double a letter, and the units cannot spell "c".
UNIGRAMS = {"</s>": -0.7, "a": -0.6, "aa": -1.1, "ab": -0.9, "b": -0.8, "abb": -1.4, "c": -1.0}
BIGRAMS = {("<s>", "ab"): -0.3, ("a", "a"): -0.2, ("b", "</s>"): -0.1, ("ab", "b"): -0.4}
BACKOFFS = {"<s>": -0.2, "a": -0.3, "b": -0.5, "ab": -0.1}
WORDS = ["a", "aa", "ab", "b", "abb"]
KINDS = {"char": UnitSettings("char"), "word": UnitSettings("word"), "pieces": UnitSettings("sentencepiece", 7, "bpe")}
EXACT = {"graph_beam": 1000.0, "max_active": 10**6, "lattice_beam": 1000.0}


@functools.cache
def units_of(kind):
    return Units.fit([" ".join(WORDS)] * 3, KINDS[kind])


@pytest.fixture(scope="module")
def graph_of(tmp_path_factory):
    @functools.cache
    def build(kind, order):
        lines = ["\\data\\", f"ngram 1={len(UNIGRAMS) + 1}", *[f"ngram 2={len(BIGRAMS)}"] * (order - 1), "\\1-grams:"]
        for word, score in ({"<s>": -99} | UNIGRAMS).items():
            lines.append(f"{score} {word} {BACKOFFS.get(word, '') if order == 2 else ''}")
        if order == 2:
            lines += ["\\2-grams:", *(f"{score} {' '.join(pair)}" for pair, score in BIGRAMS.items())]
        folder = tmp_path_factory.mktemp(kind)
        (folder / "given.arpa").write_text("\n".join([*lines, "\\end\\", ""]))
        hclg.build(CtcGraphLang(units_of(kind)), read_arpa(folder / "given.arpa", None), folder)
        return hclg.DecodingGraph.load(folder)

    return build


def lm_score(words, order):
    total = 0.0
    for before, word in itertools.pairwise(["<s>", *words, "</s>"]):
        total += BIGRAMS.get((before, word), BACKOFFS.get(before, 0) + UNIGRAMS[word]) if order == 2 else UNIGRAMS[word]
    return total * math.log(10)


@functools.cache
def all_paths(kind, frames):
    """The paths whose tokens are the tokenizer's spelling of a sentence, and those sentences."""
    units = units_of(kind)
    paths = []
    sentences = []
    for path in itertools.product(sorted(set(range(len(units))) - {UNKNOWN}), repeat=frames):
        tokens = [token for token, _ in itertools.groupby(path) if token]
        words = units.decode(tokens)
        if set(words) <= set(WORDS) and units.encode(" ".join(words)) == tokens:
            paths.append(path)
            sentences.append(words)
    return np.array(paths, int).reshape(len(paths), frames), sentences


def random_log_probs(seed, frames, kind):
    generator = torch.Generator().manual_seed(seed)
    return (3 * torch.randn(1, frames, len(units_of(kind)), generator=generator)).log_softmax(2)


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 10**6), frames=st.integers(0, 5), blank_penalty=st.sampled_from([0.0, 2.0]))
def test_the_graph_gives_the_best_of_all_paths_under_each_weight(graph_of, kind, seed, frames, blank_penalty):
    frames += kind == "char"
    options = DecodeSettings(
        "graph", lm_weights=(3, 10), penalties=(0.0, 1.5), graph_blank_penalty=blank_penalty, **EXACT
    )
    decoder = CtcGraphDecoder(graph_of(kind, 2), options, units_of(kind))
    outputs = random_log_probs(seed, frames, kind)
    [found] = decoder.search(None, outputs, torch.tensor([frames]), None)
    paths, sentences = all_paths(kind, frames)
    acoustic = outputs[0].numpy()[np.arange(frames), paths].sum(1) - blank_penalty * (paths == 0).sum(1)
    assert found.complete and len(found.hypotheses) == 4
    for (weight, penalty), words in found.hypotheses.items():
        scores = 10 / weight * acoustic + [lm_score(each, 2) - penalty * len(each) for each in sentences]
        best_of_found = max(score for score, each in zip(scores, sentences, strict=True) if each == words)
        assert best_of_found == pytest.approx(scores.max(), abs=5e-3)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=5)
@given(seed=st.integers(0, 10**6))
def test_the_graph_has_each_alignment_exactly_once(graph_of, kind, seed):
    outputs = random_log_probs(seed, 5, kind)[0].numpy() / 4
    lattice = search_graph(graph_of(kind, 1), outputs, *EXACT.values())
    emits = lattice.links["input"] > 0
    found = np.zeros(outputs.shape)
    places = lattice.link_frames()[emits], lattice.links["input"][emits] - 1
    np.add.at(found, places, lattice.posteriors(1.0, 0.0, 1.0)[emits])
    paths, sentences = all_paths(kind, 5)
    weights = np.exp(outputs[np.arange(5), paths].sum(1) + [lm_score(each, 1) for each in sentences])
    expected = np.stack([np.bincount(column, weights, outputs.shape[1]) for column in paths.T]) / weights.sum()
    np.testing.assert_allclose(found, expected, atol=2e-3)


def peaked(units, symbols):
    """Log-probabilities that give each frame's symbol 0.9, with `_` for blank."""
    path = torch.tensor([0 if symbol == "_" else units.symbols.index(symbol) for symbol in symbols])
    return torch.full((len(path), len(units)), 0.1 / (len(units) - 1)).scatter(1, path[:, None], 0.9).log()[None]


@pytest.mark.parametrize("method", ["greedy", "graph"])
def test_words_get_the_times_of_their_sounds_and_a_confidence(graph_of, method):
    units = units_of("char")
    decoder = GreedyCtcDecoder(units, 0.0)
    if method == "graph":
        decoder = CtcGraphDecoder(graph_of("char", 2), DecodeSettings("graph", lm_weights=(10,)), units)
    outputs = peaked(units, "▁_aa_______▁_a______▁ab_b_bb")
    loudness = np.zeros(100)  # four of its frames for each of the 25 real ones
    loudness[6:18] = loudness[48:58] = loudness[82:100] = 1
    [found] = decoder.search(None, outputs, torch.tensor([25]), [loudness])
    assert found.words == [word.text for word in found.timed_words] == ["a", "a", "abb"]
    times = [(word.start, word.end) for word in found.timed_words]
    np.testing.assert_allclose(times, [(0.06, 0.18), (0.48, 0.58), (0.82, 1.0)])
    confidences = [word.confidence for word in found.timed_words]
    if method == "greedy":
        assert confidences == pytest.approx([0.9**2, 0.9**2, 0.9**4])
    assert all(0.4 < confidence < 1 for confidence in confidences), confidences


@given(seed=st.integers(0, 10**6), frames=st.integers(1, 8))
def test_a_path_that_a_narrow_beam_leaves_unfinished_can_be_timed(graph_of, seed, frames):
    options = DecodeSettings("graph", graph_beam=0.01, lm_weights=(10,))
    decoder = CtcGraphDecoder(graph_of("char", 2), options, units_of("char"))
    found = decoder.recognise(random_log_probs(seed, frames, "char")[0].numpy(), np.ones(4 * frames))
    assert [word.text for word in found.timed_words] == found.words


def test_a_topology_past_the_limit_is_refused_before_it_is_built():
    words = [f"w{number}" for number in range(4500)]
    with pytest.raises(UserError, match=r"4,500 tokens begin a word.*units=sentencepiece"):
        CtcGraphLang(Units.fit([" ".join(words)], KINDS["word"])).transducers(words)
