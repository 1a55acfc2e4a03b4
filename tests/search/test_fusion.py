import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from asr.data.batch import Padded
from asr.models.lstm import LstmTransducer
from asr.models.transducer import TdnnfTransducer
from asr.search import beam_search
from asr.search.fusion import Fusion
from asr.search.letter_fusion import LetterFusion, estimate_letter_model
from asr.search.lookahead import Lookahead
from asr.search.token_times import align_tokens
from asr.text.kneser_ney import estimate
from asr.text.trie import ROOT, next_history
from asr.text.units import Units, UnitSettings

TEXTS = ["a ab", "ab a a", "b ba ab", "a a b"]
UNITS = {
    "word": Units.fit(["a ab bb"], UnitSettings("word")),  # the LM lacks bb
    "char": Units.fit(TEXTS, UnitSettings("char")),
    "sentencepiece": Units.fit(TEXTS, UnitSettings("sentencepiece", 7, "bpe")),
}


def language_model(order, with_unknown):
    lm = estimate([text.split() for text in TEXTS + ["a <unk> ab"] * with_unknown], order)
    return lm.restricted({"a", "b", "ab", "ba", *["<unk>"] * with_unknown})


def sentence_score(lm, words, weight, bonus):
    total, history = 0.0, ["<s>"]
    for word in words:
        if word in lm.words:
            total += lm.log10(history, word)
        else:  # then each letter, and the end, is one choice of three
            rarest = min(lm.log10([], each) for each in lm.words)
            total += lm.log10(history, "<unk>") if "<unk>" in lm.words else rarest
            total -= (len(word) + 1) * math.log10(3)
        history.append(word if word in lm.words else "<unk>")
    return weight * math.log(10) * (total + lm.log10(history, "</s>")) + bonus * len(words)


def small_model(classes, stateless=True, monotonic=True):
    shared = dict(width=4, joint_width=8, monotonic=monotonic)
    settings = TdnnfTransducer(dilations=(1,), **shared) if stateless else LstmTransducer(predictor_width=8, **shared)
    model = settings.build(4, classes, 0).eval().requires_grad_(False)
    nn.init.normal_(model.joint.output.weight, std=0.7)
    return model


@pytest.mark.parametrize("kind", UNITS)
@given(st.lists(st.integers(0, 99), max_size=12), st.integers(1, 4), st.booleans())
def test_the_tokens_gains_add_up_to_the_sentences_score(kind, draws, order, with_unknown):
    units, lm = UNITS[kind], language_model(order, with_unknown)
    fusion, tokens = Fusion(lm, units, 0.7, 0.4), [2 + draw % (len(units) - 2) for draw in draws]
    context, total = fusion.start, 0.0
    for token in tokens:
        total, context = total + fusion.gains(context)[token], fusion.after(context, token)
    assert total + fusion.ending(context) == pytest.approx(sentence_score(lm, units.decode(tokens), 0.7, 0.4))


@pytest.mark.parametrize("kind", UNITS)
@given(st.lists(st.integers(0, 99), max_size=12), st.integers(1, 5))
def test_the_tokens_gains_add_up_to_the_score_of_their_letters(kind, draws, order):
    units = UNITS[kind]
    texts = ["a ab", "ab a a", "bb ab"]
    fusion = LetterFusion(estimate_letter_model(texts, units, order), units, 0.7, 0.4)
    tokens = [2 + draw % (len(units) - 2) for draw in draws]
    context, total = fusion.start, 0.0
    for token in tokens:
        total, context = total + fusion.gains(context)[token], fusion.after(context, token)

    lm = estimate([list("▁" + text.replace(" ", "▁")) for text in texts], order)
    letters = "".join(units.symbols[token] for token in tokens)
    log10 = sum(lm.log10(["<s>", *letters[:place]], letter) for place, letter in enumerate([*letters, "</s>"]))
    assert total + fusion.ending(context) == pytest.approx(0.7 * math.log(10) * log10 + 0.4 * len(letters))


@given(st.integers(1, 4), st.lists(st.sampled_from(["a", "b", "ab", "ba"]), max_size=3), st.text("ab", max_size=2))
def test_an_unfinished_word_is_as_likely_as_all_the_words_that_it_may_become(order, history, beginning):
    lm, endings = language_model(order, True), ["", "a", "b", "ab", "c"]
    node = ROOT
    for word in "<s>", *history:
        node = next_history(lm.trie, node, lm.numbers[word])
    chances = {word: 10 ** lm.log10(["<s>", *history], word) for word in lm.vocabulary}
    expected = [sum(p for word, p in chances.items() if word.startswith(beginning + each)) for each in endings]
    assert Lookahead(lm, endings, 8).probabilities(node, beginning).tolist() == pytest.approx(expected, abs=1e-6)


def test_new_words_are_as_likely_as_the_rarest_words_together_if_they_are_expected():
    lm, units = estimate([["a", "a", "b", "ab", "a"], ["a", "ba"], ["a"]], 1, ["<unk>"]), UNITS["word"]
    [token] = units.encode("bb")
    fusion = Fusion(lm, units, 1.0, 0.0, expects_new_words=True)
    seen_once = sum(10 ** lm.log10([], word) for word in ("b", "ab", "ba"))
    assert math.exp(fusion.gains(fusion.start)[token]) == pytest.approx(seen_once / 3**3, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "stateless", "monotonic"), [("word", True, True), ("char", False, False), ("sentencepiece", True, True)]
)
def test_a_wide_beam_finds_what_trying_every_transcript_does(kind, stateless, monotonic):
    units, lm, frames = UNITS[kind], language_model(3, True), 3 if monotonic else 1
    model, enc = small_model(len(units), stateless, monotonic), torch.randn(12, frames, 8)
    candidates = [each for size in range(4) for each in itertools.product(range(2, len(units)), repeat=size)]
    targets = Padded.of([torch.tensor(each, dtype=torch.int64) for each in candidates])
    pred, lengths = model.predictor(model.predictor.contexts(targets.values)), torch.full([len(candidates)], frames)
    gains = torch.tensor([sentence_score(lm, units.decode(each), 0.8, 2.5) for each in candidates])
    arguments = model, enc, torch.full([12], frames), 160, 3, 0.0
    found, scores = beam_search(*arguments, Fusion(lm, units, 0.8, 2.5))
    for row, tokens, score in zip(enc, found, scores, strict=True):
        totals = gains - model.joint(
            row.expand(len(candidates), -1, -1), pred, targets.values, lengths, targets.lengths
        )
        assert tuple(tokens) == candidates[totals.argmax()] and score == pytest.approx(totals.max().item(), abs=1e-4)
    assert found != beam_search(*arguments)[0] and len(set(map(tuple, found))) > 1


@pytest.mark.parametrize("monotonic", [True, False])
@given(st.integers(0, 999), st.lists(st.integers(2, 4), min_size=1, max_size=3), st.integers(3, 5))
def test_token_frames_and_chances_are_those_of_listing_every_path(monotonic, seed, tokens, frames):
    torch.manual_seed(seed)
    model, enc = small_model(5, monotonic=monotonic).double(), torch.randn(frames, 8).double()
    pred = model.predictor(model.predictor.contexts(torch.tensor([tokens])))[0]
    chances = model.joint.logits(enc[:, None], pred).softmax(2).numpy()

    def paths(count, whole):
        choose = itertools.combinations if monotonic else itertools.combinations_with_replacement
        for places in choose(range(frames), count):
            blanks = [t for t in range(frames if whole else places[-1]) if not (monotonic and t in places)]
            chance = math.prod(chances[t, u, tokens[u]] for u, t in enumerate(places))
            yield chance * math.prod(chances[t, sum(each <= t for each in places), 0] for t in blanks), places

    prefixes = [1, *(sum(chance for chance, _ in paths(count + 1, False)) for count in range(len(tokens)))]
    places, found = align_tokens(model, enc, tokens)
    assert dict(map(reversed, paths(len(tokens), True)))[tuple(places)] == pytest.approx(
        max(paths(len(tokens), True))[0]
    )
    assert found.tolist() == pytest.approx([after / before for before, after in itertools.pairwise(prefixes)])
