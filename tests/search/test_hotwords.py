import itertools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from search_support import WIDTH, random_head

from asr.data.batch import Padded
from asr.errors import UserError
from asr.inference.transducer_decoder import TransducerDecoder
from asr.search import DecodeSettings
from asr.search.fusion import Fusion
from asr.search.hotwords import Hotwords
from asr.text.kneser_ney import estimate
from asr.text.phrases import read_phrases, unspellable
from asr.text.units import Units, UnitSettings


def units_of(kind, *symbols):
    return Units(kind, ["<blk>", "<unk>", *symbols])


PIECES = units_of("char", "▁", "a", "B", "▁A", "▁b", "ab", "▁Ab", "ba", ",", "a,b", "'a", "北", "▁京")
WORDS = units_of("word", "▁a", "▁B", "▁ab", "▁a,b", "▁北京")
PHRASES = ["a", "AB", "aba", "a b", "b A b", "ab ab", "a,b", "b'a", "北京", "京a", "a 北", "bb"]


def covered(phrases, words):
    """Return the number of characters under a whole phrase, of which a Chinese one counts as three."""
    text = re.sub("(?<=[北京]) ", "", " ".join(words).lower())
    places = set()
    for phrase in map(str.lower, phrases):
        before, after = "(?<![ab])" * (phrase[0] in "ab"), "(?![ab])" * (phrase[-1] in "ab")
        for match in re.finditer(f"{before}(?={phrase}{after})", text):
            places.update(range(match.start(), match.start() + len(phrase)))
    return sum(3 if text[place] in "北京" else 1 for place in places)


@pytest.mark.parametrize("units", [PIECES, WORDS], ids=["pieces", "words"])
@settings(max_examples=150)
@given(st.lists(st.sampled_from(PHRASES), min_size=1, max_size=5), st.lists(st.integers(0, 64), max_size=10))
def test_the_tokens_gains_add_up_to_the_letters_that_whole_phrases_cover(units, phrases, draws):
    hotwords, tokens = Hotwords(phrases, units, 0.5), [2 + draw % (len(units) - 2) for draw in draws]
    context, total = hotwords.start, 0.0
    for count, token in enumerate(tokens, 1):
        total, context = total + hotwords.gains(context)[token], hotwords.after(context, token)
        assert total + hotwords.ending(context) == 0.5 * covered(phrases, units.decode(tokens[:count]))


def test_the_beginning_of_a_phrase_earns_its_bonus_at_once():
    hotwords = Hotwords(["ABBA"], PIECES, 1.0)
    gains = dict(zip(PIECES.symbols, hotwords.gains(hotwords.start).tolist(), strict=True))
    assert (gains["▁A"], gains["▁Ab"], gains["▁b"]) == (1, 2, 0)


@pytest.mark.parametrize("weight", [0, 0.4])
def test_a_wide_beam_finds_the_best_sum_of_model_hotwords_and_n_gram_offline_and_streaming(weight):
    units, lm = units_of("word", "▁A", "▁BB"), estimate([["A", "A"], ["BB", "A"], ["A"]], 2)
    model, enc = random_head(4, stateless=True, monotonic=True), torch.randn(6, 3, WIDTH)
    decode = DecodeSettings("beam", beam=16, hotword_bonus=0.6)
    plain = TransducerDecoder(units, decode, Fusion(lm, units, weight, 0) if weight else None)
    decoder = plain.with_hotwords(["bb a"])
    candidates = [each for size in range(4) for each in itertools.product([2, 3], repeat=size)]
    targets = Padded.of([torch.tensor(each, dtype=torch.int64) for each in candidates])
    pred = model.predictor(model.predictor.contexts(targets.values))

    def added(words):
        history = ["<s>", *words, "</s>"]
        log10 = sum(lm.log10(history[:place], history[place]) for place in range(1, len(history)))
        return weight * 2.302585 * log10 + 0.6 * covered(["bb a"], words)

    gains = torch.tensor([added(units.decode(each)) for each in candidates])
    found = [each.words for each in decoder.search(model, enc, torch.full([6], 3), None)]
    for row, words in zip(enc, found, strict=True):
        losses = model.joint(row.expand(15, -1, -1), pred, targets.values, torch.full([15], 3), targets.lengths)
        assert words == units.decode(candidates[(gains - losses).argmax()])
        stream = decoder.stream(model)
        emissions = [each for frame in row.split(1) for each in stream.accept(frame)] + stream.finish()
        assert units.decode(each.token for each in emissions) == words
    assert found != [each.words for each in decoder.with_hotwords([]).search(model, enc, torch.full([6], 3), None)]


def test_phrases_that_the_units_cannot_spell_in_any_case_are_named(capsys):
    assert unspellable(["abba", "B’A", "abc", "北 京", "京都", "a-b"], PIECES) == ["abc", "京都", "a-b"]
    assert unspellable(["AB b", "ba", "北京北京", "北"], WORDS) == ["ba", "北"]
    decoder = TransducerDecoder(Units.fit(["CAFE STRASSE"], UnitSettings("char")), DecodeSettings("beam"))
    decoder.with_hotwords(["Straße", "café", " "])
    assert "1 of the 2 hotwords, which are left out: 'café'" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot spell any hotword: 'café'"):
        decoder.with_hotwords(["café"])


@pytest.mark.parametrize(
    ("method", "phrases", "message"),
    [("greedy", ["a"], "decode=beam"), ("beam", "a b", "must be a list"), ("beam", [3], "3 is not a text")],
)
def test_wrong_hotwords_of_a_call_are_explained(method, phrases, message):
    with pytest.raises(UserError, match=message):
        TransducerDecoder(PIECES, DecodeSettings(method)).with_hotwords(phrases)


def test_a_list_from_a_spreadsheet_is_read_and_further_columns_are_refused(tmp_path):
    path = tmp_path / "names.txt"
    path.write_text('New York,\r\n\r\n"Smith, John"\r\n,\r\n', encoding="utf-16")
    assert read_phrases(path) == ["New York", "Smith, John"]
    for line in "New York :2.5", "New York\t2", "word " * 30:
        path.write_text(f"Paris\n{line}\n")
        with pytest.raises(UserError, match=r"names\.txt:2"):
            read_phrases(path)
