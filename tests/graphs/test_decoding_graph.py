import functools
import itertools
import math
import os
import threading

import kaldi_decoder
import kaldifst
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lfmmi_support import SENTENCES, WORDS, small_lang
from ngram_support import listed

from asr.errors import UserError
from asr.graphs import hclg
from asr.graphs.chain_lang import LangSettings
from asr.graphs.graph_lang import ChainGraphLang
from asr.graphs.pronouncer import SILENCE
from asr.search.lattice import search_graph
from asr.text.arpa import read_arpa
from asr.text.kneser_ney import estimate

EXACT = 1000.0, 10**6, 1000.0


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    # "ZOO" has a phone that training has not seen, and "UM" begins as an optional silence does.
    lang = small_lang(WORDS | {"ZOO": ["z uw"], "UM": ["sil ah"], "!SIL": ["sil"]})
    lm, folder = estimate([each.split() for each in SENTENCES], 3, lang.pronouncer.words), tmp_path_factory.mktemp("é")
    hclg.build(ChainGraphLang(lang, LangSettings()), lm, folder)
    return lang, lm, folder, hclg.DecodingGraph.load(folder)


def random_outputs(seed, frames, lang):
    return np.random.default_rng(seed).normal(0, 4, (frames, lang.pdfs)).astype(np.float32)


def sentence_costs(lang, lm, outputs, acoustic_scale, penalty):
    """The best cost of every sentence that fits the frames, with no graph."""
    rows = listed(lm)

    def lm_cost(history, word):  # as in any back-off graph, the cheaper of the n-gram and the way round it
        direct = -rows.get((*history, word), (-math.inf,))[0]
        options = [(direct, (*history, word)[-2:])]
        if history:
            backoff = rows.get(history, (0, 0))[1]
            options += [(cost - backoff, after) for cost, after in lm_cost(history[1:], word)]
        return options

    @functools.cache
    def acoustic(phones):
        firsts = [lang.tree[pair] for pair in itertools.pairwise((0, *phones))]
        return min(
            -sum(outputs[a, pdf] + outputs[a + 1 : b, pdf + 1].sum() for pdf, (a, b) in zip(firsts, spans, strict=True))
            for cuts in itertools.combinations(range(1, len(outputs)), len(phones) - 1)
            for spans in [itertools.pairwise((0, *cuts, len(outputs)))]
        )

    costs = {}

    def grow(words, history, phones, cost):
        pause = 0.2 if words else 0.8
        for more, total in (phones, cost - math.log(1 - pause)), ((*phones, SILENCE), cost - math.log(pause)):
            if 0 < len(more) <= len(outputs):
                end = math.log(10) * min(lm_cost(history, "</s>"))[0] + acoustic_scale * acoustic(more)
                costs[words] = min(costs.get(words, math.inf), total + end)
            for word in [*WORDS, "UM"]:
                for variant, (step, after) in itertools.product(lang.pronouncer.words[word], lm_cost(history, word)):
                    if len(more + variant) <= len(outputs) and step < math.inf:
                        grow((*words, word), after, more + variant, total + math.log(10) * step + penalty)

    grow((), ("<s>",), (), 0.0)
    return costs


@given(st.integers(0, 999), st.integers(1, 3), st.sampled_from([10 / 7, 1.0, 10 / 17]), st.sampled_from([-2, 0, 1.0]))
def test_one_lattice_gives_the_best_sentence_at_any_weights(system, seed, frames, acoustic_scale, penalty):
    lang, lm, _, graph = system
    outputs = random_outputs(seed, frames, lang)
    words = tuple(
        graph.words[word] for word in search_graph(graph, outputs, *EXACT).best_words(acoustic_scale, penalty)
    )
    costs = sentence_costs(lang, lm, outputs, acoustic_scale, penalty)
    assert costs[words] == pytest.approx(min(costs.values()), abs=0.01)


@given(st.integers(0, 999), st.integers(1, 80), st.sampled_from([0.0, 8.0]))
def test_the_search_finds_what_kaldis_decoder_does(system, seed, frames, lattice_beam):
    lang, _, folder, graph = system
    outputs, fst = random_outputs(seed, frames, lang), kaldifst.StdConstFst.read(str(folder / "HCLG.fst"))
    peer = kaldi_decoder.FasterDecoder(fst, kaldi_decoder.FasterDecoderOptions(beam=60))
    peer.decode(kaldi_decoder.DecodableCtc(outputs))
    _, _, words, weight = kaldifst.get_linear_symbol_sequence(peer.get_best_path()[1])
    lattice = search_graph(graph, outputs, 60.0, 10**6, lattice_beam)
    assert lattice.best_words() == words
    if not lattice_beam:  # only the best path is left
        cost = lattice.links["graph"].sum() + lattice.links["acoustic"].sum() + lattice.final.min()
        assert cost == pytest.approx(weight.value1 + weight.value2, abs=0.01)


def test_pruning_bounds_the_lattice_and_keeps_a_clear_path(system):
    lang, _, _, graph = system
    phones = [SILENCE, *lang.pronouncer.words["NICE"][0], *lang.pronouncer.words["AN"][0], SILENCE]
    pdfs = [lang.tree[pair] + later for pair in itertools.pairwise((0, *phones)) for later in (0, 1, 1)]
    outputs = 12 * np.eye(lang.pdfs, dtype=np.float32)[pdfs]
    narrow, wide = search_graph(graph, outputs, 15.0, 5, 8.0), search_graph(graph, outputs, *EXACT)
    assert [graph.words[word] for word in narrow.best_words()] == ["NICE", "AN"] and narrow.complete
    assert 50 * len(narrow.links) < len(wide.links)
    assert not search_graph(graph, outputs[:7], 2.0, 5, 8.0).complete  # cut off inside a word


@pytest.mark.parametrize("outputs", [np.zeros((0, 99)), np.full((5, 99), np.nan)])
def test_no_frames_or_no_numbers_give_no_words(system, outputs):
    assert search_graph(system[3], outputs.astype(np.float32), 15.0, 100, 8.0).best_words() == []


def test_back_off_weights_count_when_no_longer_ngram_is_left(system, tmp_path):
    start = "\\data\\\nngram 1=4\nngram 2=1\n\\1-grams:\n-99 <s>\n-1 </s>\n-1 ZOO\n"
    phones = system[0].pronouncer.words["NICE"][0]
    outputs = (
        12 * np.eye(system[0].pdfs, dtype=np.float32)[[system[0].tree[x] for x in itertools.pairwise((0, *phones))]]
    )
    costs = []
    for backoff in 0, -2:
        (folder := tmp_path / str(backoff)).mkdir()
        (folder / "given").write_text(f"{start}-1 NICE {backoff}\n\\2-grams:\n-1 NICE ZOO\n\\end\\\n")
        lm = read_arpa(folder / "given")
        hclg.build(ChainGraphLang(system[0], LangSettings()), lm, folder)
        lattice = search_graph(hclg.DecodingGraph.load(folder), outputs, 60.0, 10**6, 0.0)
        costs.append(lattice.links["graph"].sum() + lattice.final.min())
    assert costs[1] - costs[0] == pytest.approx(2 * math.log(10), abs=0.01)


def test_words_that_cannot_be_said_stay_out(system, tmp_path):
    lang, _, _, graph = system
    assert graph.words[1:-3] == sorted([*WORDS, "UM"])
    with pytest.raises(UserError, match="no word of the language model has a pronunciation"):
        hclg.build(ChainGraphLang(lang, LangSettings()), estimate([["nice"]], 2), tmp_path)


def test_an_arc_back_to_the_start_is_told_from_a_zeroed_one(tmp_path):
    # With a unigram and one probability of silence, the end of a word leads to the graph's first state.
    settings = LangSettings(context="monophone", silence_at_edges=0.5, silence_between=0.5)
    lang = small_lang(context="monophone")
    hclg.build(ChainGraphLang(lang, settings), estimate(map(str.split, SENTENCES), 1, lang.pronouncer.words), tmp_path)
    arcs = hclg.DecodingGraph.load(tmp_path).arcs.copy()
    assert any(arc == (0, 0, 0, 0) for arc in arcs.tolist()) and arcs["input"][-1]
    path = tmp_path / "HCLG.fst"
    path.write_bytes(path.read_bytes()[: -arcs.itemsize] + bytes(arcs.itemsize))
    with pytest.raises(UserError, match=r"HCLG\.fst is damaged"):
        hclg.DecodingGraph.load(tmp_path)


def test_two_threads_that_silence_standard_error_give_it_back(capfd):
    second_is_inside = threading.Event()
    first_has_left = threading.Event()

    def second():
        with hclg._silence_stderr():
            second_is_inside.set()
            first_has_left.wait()

    thread = threading.Thread(target=second)
    with hclg._silence_stderr():
        thread.start()
        second_is_inside.wait(0.2)
    first_has_left.set()
    thread.join()
    os.write(2, b"heard")
    assert capfd.readouterr().err == "heard"


@pytest.mark.parametrize("excess", [0, 1])
def test_a_model_too_large_for_a_graph_gets_a_warning_that_names_the_cure(
    system, excess, tmp_path, monkeypatch, capsys
):
    lang, lm, _, _ = system
    monkeypatch.setattr(hclg, "_MANY_NGRAMS", sum(lm.sizes[1:]) - excess)
    hclg.build(ChainGraphLang(lang, LangSettings()), lm, tmp_path)
    assert ("lm.graph_ngrams" in capsys.readouterr().err) == bool(excess)
