import functools
import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lfmmi_support import WORDS, small_lang

from asr.errors import UserError
from asr.graphs import hclg
from asr.graphs.chain_lang import LangSettings
from asr.graphs.graph_lang import ChainGraphLang
from asr.runs import lattices
from asr.search import rescoring
from asr.search.compacting import compact
from asr.search.lattice import search_graph
from asr.search.rescoring import Rescorer
from asr.text.kneser_ney import estimate
from asr.text.pruning import prune

WIDE = 1000.0, 10**6, 1000.0


def random_model(seed, order, words):
    draw = random.Random(seed)
    text = [draw.choices(words, range(1, len(words) + 1), k=draw.randint(0, 4)) for _ in range(60)]
    return estimate([*text, *([word] for word in words)], order)


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    """A graph of a pruned 4-gram, in which backing off is often cheaper, and one in which every word is free."""
    lang = small_lang()
    old = prune(random_model(0, 4, sorted(WORDS)), 60)
    even = estimate([sorted(WORDS)], 1)
    graphs = []
    for lm in old, even:
        folder = tmp_path_factory.mktemp("graph")
        hclg.build(ChainGraphLang(lang, LangSettings()), lm, folder)
        graphs.append(hclg.DecodingGraph.load(folder))
    return lang, old, even, *graphs


def outputs_of(lang, seed, frames):
    return np.random.default_rng(seed).normal(0, 4, (frames, lang.pdfs)).astype(np.float32)


def sentence_costs(lattice, acoustic_scale=1.0):
    """The cost of each sentence's best path, by following every link from every node."""
    leaving = [[] for _ in lattice.final]
    for source, target, _, word, graph, acoustic in lattice.links.tolist():
        leaving[source].append((target, (word,) if word else (), graph + acoustic_scale * acoustic))

    @functools.cache
    def rest(node):
        costs = {(): lattice.final[node]} if lattice.final[node] < math.inf else {}
        for target, first, cost in leaving[node]:
            for words, later in rest(target).items():
                costs[first + words] = min(costs.get(first + words, math.inf), cost + later)
        return costs

    return rest(0)


def lm_cost(lm, words):
    text = ["<s>", *words, "</s>"]
    return -math.log(10) * sum(lm.log10(text[:place], text[place]) for place in range(1, len(text)))


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "order", "shrink"), [(0, 1, compact), (1, 3, None), (2, 5, compact), (3, 4, None)])
def test_every_sentence_costs_what_the_new_model_says(system, seed, order, shrink):
    lang, old, even, graph, even_graph = system
    new = random_model(seed + 1, order, sorted(WORDS))
    outputs = outputs_of(lang, seed, 3)
    lattice = search_graph(graph, outputs, *WIDE)
    rescored = Rescorer(graph.words, old, new).rescore(shrink(lattice) if shrink else lattice, 1000.0)
    expected = {}
    for labels, cost in sentence_costs(search_graph(even_graph, outputs, *WIDE)).items():
        words = [graph.words[label] for label in labels]
        expected[labels] = cost - lm_cost(even, words) + lm_cost(new, words)
    assert sentence_costs(rescored) == pytest.approx(expected, abs=0.02) and max(map(len, expected)) == 3
    assert tuple(rescored.best_words()) == min(expected, key=expected.get)
    assert rescored.posteriors(1.0, 0.0, 1.0)[rescored.links["source"] == 0].sum() == pytest.approx(1)


@pytest.mark.slow
def test_a_word_that_the_new_model_lacks_shares_the_probability_of_unk(system):
    lang, old, _, graph, _ = system
    lattice = search_graph(graph, outputs_of(lang, 0, 4), *WIDE)
    whole = estimate([sorted(WORDS)], 1)
    gone = set(sorted(WORDS)[:2])
    lacking = estimate([["<UNK>" if word in gone else word for word in sorted(WORDS)]], 1)
    costs = [sentence_costs(Rescorer(graph.words, old, lm).rescore(lattice, 1000.0)) for lm in (whole, lacking)]
    assert any(graph.words[label] in gone for labels in costs[0] for label in labels)
    for labels, cost in costs[0].items():
        words = [graph.words[label] for label in labels]
        shares = math.log(2) * sum(word in gone for word in words)
        known = ["<UNK>" if word in gone else word for word in words]
        assert costs[1][labels] == pytest.approx(
            cost - lm_cost(whole, words) + lm_cost(lacking, known) + shares, abs=1e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_long_lattice_is_pruned_without_losing_its_best_path(system, seed):
    lang, old, _, graph, _ = system
    rescorer = Rescorer(graph.words, old, random_model(seed + 1, 5, sorted(WORDS)))
    lattice = compact(search_graph(graph, outputs_of(lang, seed, 40), 30.0, 1000, 20.0))
    narrow, wide = rescorer.rescore(lattice, 8.0), rescorer.rescore(lattice, 1000.0)
    assert narrow.best_words() == wide.best_words() and len(narrow.links) < len(wide.links)
    assert len(wide.final) <= rescoring.MOST_HISTORIES * len(lattice.final)


@given(st.integers(0, 999), st.integers(0, 12), st.sampled_from([0.0, 3.0, 10.0]), st.sampled_from([0.3, 1.0, 3.0]))
def test_a_compact_lattice_has_the_same_sentences_at_the_same_costs(system, seed, frames, beam, acoustic_scale):
    lang, _, _, graph, _ = system
    lattice = search_graph(graph, outputs_of(lang, seed, frames), 20.0, 1000, beam)
    small = compact(lattice)
    assert sentence_costs(small, acoustic_scale) == pytest.approx(sentence_costs(lattice, acoustic_scale), abs=0.01)
    assert small.best_words(acoustic_scale, 0.5) == lattice.best_words(acoustic_scale, 0.5)


def test_kept_lattices_come_back_only_under_their_key_and_whole(system, tmp_path, monkeypatch, capsys):
    lang, _, _, graph, _ = system
    made = {f"é {n}": compact(search_graph(graph, outputs_of(lang, n, n), 20.0, 1000, 8.0)) for n in (9, 0, 5)}
    lattices.write_lattices(path := tmp_path / "lattices.npz", "key", made)
    _, found = lattices.find_lattices([tmp_path / "none", path], "key")
    assert [(name, sentence_costs(each), each.complete) for name, each in found.items()] == [
        (name, sentence_costs(each), each.complete) for name, each in made.items()
    ]
    assert lattices.find_lattices([path], "other") is None
    path.write_bytes(path.read_bytes()[:-40])
    assert lattices.find_lattices([path], "key") is None and "is damaged" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(lattices, "FORMAT", 2)
        lattices.write_lattices(path, "key", made)
    with pytest.raises(UserError, match="Upgrade asr"):
        lattices.find_lattices([path], "key")
