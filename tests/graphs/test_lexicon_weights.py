"""A lexicon's probabilities act in the denominator and in the decoding graph."""

import itertools
import json
import math
import random

import numpy as np
import pytest
from lfmmi_support import SENTENCES, WORDS

from asr.families.chain_lang import read_lang, write_lang
from asr.graphs import hclg
from asr.graphs.chain_lang import ChainLang, LangSettings
from asr.graphs.graph_lang import ChainGraphLang
from asr.graphs.pronouncer import SILENCE, Pronouncer
from asr.search.lattice import search_graph
from asr.text.kneser_ney import estimate
from asr.text.lexicon import Lexicon
from asr.text.lexicon_file import Weights

SETTINGS = LangSettings(context="monophone")


def lang_of(entries, sentences):
    return ChainLang.fit(Pronouncer.of_lexicon(Lexicon.of_entries(entries)), list(map(str.split, sentences)), SETTINGS)


def readings(entries, phones, after_silence):
    """Yield the words of each way to read the phones, with the product of the lexicon's numbers."""
    if not phones:
        yield (), 1.0
    for word, spoken, weights in entries:
        if phones[: len(spoken)] == spoken:
            rest = phones[len(spoken) :]
            before = weights.probability * (weights.after_silence if after_silence else weights.after_speech)
            pause = weights.silence_follows or SETTINGS.silence_between
            pauses = rest[:1] == ["<sil>"]
            for words, chance in readings(entries, rest[pauses:], pauses):
                yield (word, *words), before * (pause if pauses else 1 - pause) * chance


@pytest.mark.parametrize("columns", [1, 2, 4])
def test_the_graph_gives_any_phones_the_cost_of_their_best_reading(tmp_path, columns):
    draw = random.Random(columns)
    entries = []
    for word, variants in WORDS.items():
        for phones in variants:
            numbers = draw.uniform(0.05, 1), draw.uniform(0.05, 0.9), draw.uniform(0.3, 3), draw.uniform(0.3, 3)
            entries.append((word, phones.split(), Weights(*numbers[:columns])))
    write_lang(lang_of(entries, SENTENCES), tmp_path)
    lang = read_lang(tmp_path)
    lm = estimate(map(str.split, SENTENCES), 1)
    hclg.build(ChainGraphLang(lang, SETTINGS), lm, tmp_path)
    graph = hclg.DecodingGraph.load(tmp_path)
    for _ in range(60):
        said = [[*phones, *["<sil>"] * draw.randint(0, 1)] for _, phones, _ in draw.choices(entries, k=3)]
        phones = list(itertools.chain(*said))
        starts_silent = draw.random() < 0.5
        edge = SETTINGS.silence_at_edges if starts_silent else 1 - SETTINGS.silence_at_edges
        best = max(
            math.log(edge * chance) + math.log(10) * sum(lm.log10((), word) for word in (*words, "</s>"))
            for words, chance in readings(entries, phones, starts_silent)
        )
        ids = [SILENCE] * starts_silent + list(map(lang.pronouncer.phones.index, phones))
        outputs = 50 * np.eye(lang.pdfs, dtype=np.float32)[lang.tree[0, ids]]
        lattice = search_graph(graph, outputs, 1000.0, 10**6, 0.0)
        assert lattice.links["graph"].sum() + lattice.final.min() == pytest.approx(-best, abs=0.01)


def test_the_denominator_shares_a_word_among_its_pronunciations_by_their_probabilities():
    lang = lang_of([("A", ["ah"], Weights(1.0)), ("A", ["ey"], Weights(0.25))], ["A"])
    first = lang.denominator.source == 0
    chances = dict(zip(lang.begun[first], np.exp(lang.denominator.weight[first]), strict=True))
    by_name = {lang.pronouncer.phones[phone]: chance for phone, chance in chances.items()}
    assert by_name == pytest.approx({"<sil>": 0.8, "ah": 0.2 * 0.8, "ey": 0.2 * 0.2})


def test_only_a_lang_with_weights_has_the_second_format_and_they_are_in_its_fingerprint(tmp_path):
    fingerprints = set()
    for weights, version in (Weights(), 1), (Weights(1.0, 0.3), 2), (Weights(1.0, 0.4), 2):
        write_lang(lang_of([("A", ["ah"], weights)], ["A"]), tmp_path)
        assert json.loads((tmp_path / "lang.json").read_text())["format"] == version
        fingerprints.add(read_lang(tmp_path).fingerprint)
    assert len(fingerprints) == 3
