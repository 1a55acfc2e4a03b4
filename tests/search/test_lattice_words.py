import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lfmmi_support import SENTENCES, WORDS, small_lang

from asr.graphs import hclg
from asr.graphs.chain_lang import LangSettings
from asr.graphs.graph_lang import ChainGraphLang
from asr.graphs.pronouncer import SILENCE
from asr.inference.chain_decoder import ChainDecoder
from asr.inference.chain_words import ChainWordTimer
from asr.search import DecodeSettings
from asr.search.lattice import search_graph
from asr.text.kneser_ney import estimate

SUBSAMPLING = 3  # the loudness frames in each of the 30 ms frames that `timed_words` sets


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    lang, folder = small_lang(WORDS | {"UM": ["sil ah"]}), tmp_path_factory.mktemp("graph")
    hclg.build(
        ChainGraphLang(lang, LangSettings()), estimate(map(str.split, SENTENCES), 3, lang.pronouncer.words), folder
    )
    return lang, hclg.DecodingGraph.load(folder)


@given(st.integers(0, 999), st.integers(1, 4))
def test_link_posteriors_are_those_of_listing_every_path(system, seed, frames):
    lang, graph = system
    outputs = np.random.default_rng(seed).normal(0, 2, (frames, lang.pdfs)).astype(np.float32)
    lattice = search_graph(graph, outputs, 20.0, 1000, 6.0)
    links, through = lattice.links, np.zeros(len(lattice.links) + 1)
    costs = links["graph"] + 0.8 * links["acoustic"] + 0.5 * (links["word"] > 0)

    def walk(node, taken):
        through[[*taken, -1]] += np.exp(-(costs[taken].sum() + lattice.final[node]) / 2)
        for link in np.flatnonzero(links["source"] == node):
            walk(links["target"][link], [*taken, link])

    walk(0, [])
    assert lattice.posteriors(0.8, 0.5, 2.0) == pytest.approx(through[:-1] / through[-1], abs=1e-5)


def timed_words(lang, graph, outputs, loudness, **search):
    settings = DecodeSettings(lm_weights=(10,), penalties=(0.0,), **search)
    decoder = ChainDecoder(graph, settings, ChainWordTimer(lang, frame_seconds=0.03))
    return decoder.recognise(outputs, loudness).timed_words


def test_words_lie_where_their_phones_do(system):
    lang, graph = system
    nice, an = (lang.pronouncer.words[word][0] for word in ("NICE", "AN"))
    phones = [SILENCE, *nice, SILENCE, *an, *nice, SILENCE]
    pdfs = [lang.tree[pair] + later for pair in itertools.pairwise((0, *phones)) for later in (0, 1, 1)]
    outputs, loudness = 20 * np.eye(lang.pdfs, dtype="f")[pdfs], np.ones(SUBSAMPLING * len(pdfs))
    words = timed_words(lang, graph, outputs, loudness)
    ends = np.cumsum([1, len(nice), 1, len(an), len(nice)]) * 0.09
    assert [word.text for word in words] == ["NICE", "AN", "NICE"]
    assert np.allclose([(word.start, word.end) for word in words], [ends[0:2], ends[2:4], ends[3:5]])


@given(st.integers(0, 999), st.integers(0, 40), st.sampled_from([1.0, 15.0]))
def test_any_path_has_ordered_words_even_if_unfinished(system, seed, frames, beam):
    lang, graph = system
    random = np.random.default_rng(seed)
    outputs = random.normal(0, 4, (frames, lang.pdfs)).astype(np.float32)
    loudness = random.normal(size=frames).repeat(SUBSAMPLING)[random.integers(SUBSAMPLING) :]
    words = timed_words(lang, graph, outputs, loudness, graph_beam=beam)
    best = search_graph(graph, outputs, beam, 7000, 8.0).best_words()
    times = [time for word in words for time in (word.start, word.end)]
    assert [word.text for word in words] == [graph.words[label] for label in best]
    assert times == sorted(times) and all(word.start < word.end and 0 < word.confidence <= 1 for word in words)
