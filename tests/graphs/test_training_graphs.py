import itertools
import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lfmmi_support import SENTENCES, WORDS, paths, small_lang

from asr.errors import UserError
from asr.families.chain_lang import read_lang
from asr.graphs import phone_lm
from asr.graphs.chain_lang import ChainLang
from asr.graphs.pronouncer import NOISE, SILENCE, Pronouncer
from asr.graphs.tree import UNSEEN, tie_by_count
from asr.ops.lfmmi import denominator, numerator
from asr.text.lexicon import Lexicon

LANGS = [dict(phone_order=2), dict(phone_order=3, context="monophone"), dict(), dict(extra_histories=1000)]


def spellings(words, at_edges=0.8, between=0.2):
    """Every way to say a transcript, with its probability."""
    pauses = [at_edges, *[between] * (len(words) - 1), at_edges] if words else [1.0]
    slots = [[((SILENCE,), pause), ((), 1 - pause)] for pause in pauses]
    for index, variants in enumerate(words):
        slots.insert(2 * index + 1, [(phones, 1 / len(variants)) for phones in variants])
    for choice in itertools.product(*slots):
        if chance := math.prod(chance for _, chance in choice):
            yield sum((phones for phones, _ in choice), ()), chance


def phones_of(lang, pdfs):
    owner = {int(pdf): phone for (_, phone), pdf in np.ndenumerate(lang.tree)}
    return tuple(owner[pdf] for pdf in pdfs if pdf % 2 == 0)


@given(st.lists(st.lists(st.sampled_from(sorted(WORDS)), max_size=3), min_size=1, max_size=3))
def test_expected_counts_are_those_of_all_spellings(sentences):
    pronouncer, expected = small_lang().pronouncer, Counter()
    transcripts = list(map(pronouncer.choices, sentences))
    for phones, chance in itertools.chain(*map(spellings, map(pronouncer.alternatives, sentences))):
        for index in range(len(phones)):
            expected[(0, 0, 0, *phones)[index : index + 4]] += chance
    counts = phone_lm.expected_counts(transcripts, 0.8, 0.2)
    assert {(*key, phone): n for key, each in counts.items() for phone, n in each.items()} == pytest.approx(expected)


def test_the_longer_histories_kept_are_those_that_predict_best():
    counts = {(3, 5, 6): {7: 10.0}, (4, 5, 6): {8: 10.0, 7: 1.0}, (3, 6, 6): {7: 50.0}, (4, 6, 6): {7: 50.0}}
    assert phone_lm.select_histories(counts, 4, 1) == {(3, 5, 6): {7: 10}, (5, 6): {8: 10, 7: 1}, (6, 6): {7: 100}}
    assert phone_lm.select_histories(counts, 2, 1) == {(6,): {7: 111, 8: 10}}


@pytest.mark.parametrize("settings", LANGS)
def test_the_denominator_is_a_distribution_that_follows_topology_and_tree(settings):
    lang = small_lang(**settings)
    graph, sums = lang.denominator, np.bincount(lang.denominator.source, np.exp(lang.denominator.weight))
    assert sums[0] == pytest.approx(1) and set(sums.round(5)) <= {0.5, 1}  # half, where only sentences end
    for visited, pdfs, _ in paths(graph, 3):
        if visited[0] == 0:
            before = 0
            for pdf, earlier in zip(pdfs, (None, *pdfs), strict=False):
                if pdf % 2:
                    assert pdf == earlier | 1
                else:
                    assert pdf == lang.tree[before, (before := phones_of(lang, [pdf])[0])]


@pytest.mark.parametrize("settings", LANGS)
@pytest.mark.parametrize("text", ["I", "AN ICE", "A I", ""])
def test_a_numerator_is_the_denominators_paths_that_spell_the_transcript(settings, text):
    lang = small_lang(**settings)
    allowed = {phones for phones, _ in spellings(lang.pronouncer.alternatives(text.split()))}
    own = lang.numerators.graph(text)
    found = sorted((pdfs, w) for visited, pdfs, w in paths(own, 4) if visited[0] == 0 and own.final[visited[-1]] == 0)
    whole = [(pdfs, w) for visited, pdfs, w in paths(lang.denominator, 4) if visited[0] == 0]
    assert found == sorted((pdfs, w) for pdfs, w in whole if phones_of(lang, pdfs) in allowed) != []
    assert {phones_of(lang, pdfs) for pdfs, _ in found} == {phones for phones in allowed if len(phones) <= 4}


def test_two_variants_that_spell_the_same_phones_count_once():
    lang = small_lang({"X": ["a", "a b"], "Y": ["b c", "c"]}, ["X Y"])
    graph = lang.numerators.graph("X Y")
    found = [pdfs for visited, pdfs, _ in paths(graph, 3) if visited[0] == 0 and graph.final[visited[-1]] == 0]
    assert len(found) == len(set(found)) > 0


@given(st.integers(0, 999), st.sampled_from(LANGS))
def test_the_numerator_never_exceeds_the_denominator(seed, settings):
    lang, frames = small_lang(**settings), torch.full((len(SENTENCES),), 12)
    outputs = 5 * torch.randn(len(SENTENCES), 12, lang.pdfs, generator=torch.Generator().manual_seed(seed))
    above = numerator(outputs, frames, lang.numerators(SENTENCES)).log_likelihood
    assert (above.isfinite() & (above <= denominator(outputs, frames, lang.denominator).log_likelihood + 1e-4)).all()


@given(st.integers(0, 999), st.integers(20, 90), st.floats(1, 60))
def test_every_pdf_of_the_tree_has_enough_data_and_there_are_not_too_many(seed, max_pdfs, min_count):
    draw = np.random.default_rng(seed)
    bigrams = {(a,): {b: float(draw.integers(1, 80)) for b in (1, *range(3, 9))} for a in range(9)}
    tree, seen = tie_by_count(bigrams, 10, True, max_pdfs, min_count), defaultdict(float)
    for (before,), following in bigrams.items():
        for phone, count in following.items():
            seen[tree[before, phone]] += count
    assert sorted(seen) == list(range(0, tree.max() + 1, 2)) and 14 <= tree.max() + 2 <= max_pdfs
    assert min(seen.values()) >= min_count and (tree[:, 9] == UNSEEN).all() and len(set(tree[:, SILENCE])) == 1
    assert tie_by_count(bigrams, 10, False, max_pdfs, min_count).max() + 2 == 14


def test_the_most_frequent_contexts_split_off_first():
    bigrams = {(3,): {4: 5.0}, (4,): {4: 50.0}, (5,): {4: 20.0}}
    assert tie_by_count(bigrams, 6, True, 4, 1)[:, 4].tolist() == [0, 0, 0, 0, 2, 0]
    assert tie_by_count(bigrams, 6, True, 1, 1)[:, 4].tolist() == [0] * 6


def test_unknown_words_become_noise_or_are_split():
    lexicon = Lexicon({"广州": [["g", "z"]], "广": [["g"]], "市": [["sh"]], "!SIL": [["SIL"]]})
    whole, splitting = Pronouncer.of_lexicon(lexicon), Pronouncer.of_lexicon(lexicon, splits=True)
    assert whole.alternatives(whole.split("<s> 广州市 !SIL </s>")) == [[(NOISE,)], [(SILENCE,)]]
    assert splitting.split("广州市广场 [noise]") == ["广州", "市", "广", "场", "[noise]"]
    letters = Pronouncer.of_letters(["广州市场", "市场 广"], splits=True)
    assert (
        letters.split("广州市场") == ["广", "州", "市场"] and letters.variants("场州") and not letters.variants("场x")
    )


def test_a_lang_survives_its_folder(tmp_path):
    lang = small_lang()
    lang.save(tmp_path)
    again = ChainLang.load(tmp_path)
    assert again.pronouncer == lang.pronouncer and again.fingerprint == lang.fingerprint
    np.testing.assert_equal(again.numerators.graph("A NICE EYE").arrays(), lang.numerators.graph("A NICE EYE").arrays())
    (tmp_path / "lang.json").write_text('{"format": 4}')
    with pytest.raises(UserError, match="format version 4"):
        read_lang(tmp_path)


WITH_NEW_WORDS = WORDS | {"SIGNS": ["s ay n s"], "SASS": ["s ah s s"]}
UNSEEN_SEQUENCES = ["SIGNS", "A SASS", "SASS I"]


@given(st.integers(0, 999), st.sampled_from(LANGS))
def test_an_unseen_phone_sequence_takes_a_path_of_the_leaky_denominator(seed, settings):
    lang, frames = small_lang(WITH_NEW_WORDS, **settings), torch.full((3,), 9)
    outputs = 8 * torch.randn(3, 9, lang.pdfs, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    assert not numerator(outputs, frames, lang.numerators(UNSEEN_SEQUENCES)).log_likelihood.isfinite().any()
    above = numerator(outputs, frames, lang.numerators_with_leak(0.1)(UNSEEN_SEQUENCES)).log_likelihood
    below = denominator(outputs, frames, lang.denominator, leak=0.1).log_likelihood
    assert (above.isfinite() & (above <= below + 1e-4)).all()


@pytest.mark.parametrize("settings", LANGS)
def test_a_jump_keeps_the_transcripts_phones_and_their_contexts_and_never_outweighs_the_leak(settings):
    lang = small_lang(WITH_NEW_WORDS, **settings)
    own = lang.numerators_with_leak(0.1).graph("SASS")
    found = [(pdfs, w) for visited, pdfs, w in paths(own, 5) if visited[0] == 0 and own.final[visited[-1]] == 0]
    allowed = {phones for phones, _ in spellings(lang.pronouncer.alternatives(["SASS"])) if len(phones) <= 5}
    assert {phones_of(lang, pdfs) for pdfs, _ in found} == allowed
    for pdfs, weight in found:
        phones = phones_of(lang, pdfs)
        assert [pdf for pdf in pdfs if pdf % 2 == 0] == [lang.tree[pair] for pair in itertools.pairwise((0, *phones))]
        only_these = torch.full((1, 5, lang.pdfs), -60.0, dtype=torch.float64)
        only_these[0, range(5), pdfs] = 0
        assert weight <= denominator(only_these, torch.tensor([5]), lang.denominator, leak=0.1).log_likelihood + 1e-4
