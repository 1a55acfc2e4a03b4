"""Pronunciations for words that the lexicon lacks."""

import itertools
import random
import re

import pytest
from own_data import command, write_folder
from support import shared

from asr.families.chain_lang import read_lang
from asr.graphs.guessing import held_out_accuracy, with_guessing
from asr.graphs.pronouncer import Pronouncer
from asr.text.g2p import G2p
from asr.text.lexicon import Lexicon


def by_rule(word):
    """A made-up spelling with a digraph, a letter of two phones, a silent letter and one that depends on the next."""
    for letters, sounds in ("sh", "Z"), ("x", "ks"), ("e$", ""), ("c(?=i)", "s"), ("c", "k"):
        word = re.sub(letters, sounds, word)
    return list(word.upper())


def made_up_words(count, seed=0):
    draw = random.Random(seed)
    syllables = ["".join(each) for each in itertools.product(["b", "c", "sh", "s", "x", "t"], "aeio")]
    words = set()
    while len(words) < count:
        words.add("".join(draw.choices(syllables, k=draw.randint(2, 4))))
    return draw.sample(sorted(words), count)


def pronouncer_of(words, pronounce=by_rule):
    return Pronouncer.of_lexicon(Lexicon({word: [pronounce(word)] for word in words} | {"<unk>": [["spn"]]}))


def spoken(pronouncer, word):
    return [[pronouncer.phones[phone] for phone in variant] for variant in pronouncer.variants(word)]


@pytest.mark.parametrize("seed", [0, 1])
def test_the_rules_of_a_spelling_are_learnt(seed):
    words = made_up_words(700, seed)
    pronouncer = with_guessing(pronouncer_of(words[:600])).pronouncer
    assert sum(spoken(pronouncer, word) == [by_rule(word)] for word in words[600:]) >= 98


def test_the_guess_is_the_likeliest_of_all_graphones_that_spell_the_word():
    draw = random.Random(0)
    words = made_up_words(320)
    model = G2p.fit(pronouncer_of(words[:300], lambda word: by_rule(word)[draw.random() < 0.3 :]).spoken_words())
    for word in sorted(words[300:], key=len)[:5]:
        choices = [[n for n, each in enumerate(model.letters) if each == ord(letter)] for letter in word]
        best = min(itertools.product(*choices), key=lambda path: model._ngram.perplexity([list(map(str, path))]))
        assert model.guess(word) == tuple(phone for phone in model.phones[list(best)].ravel() if phone >= 0)


@pytest.mark.parametrize("word", ["<ba>", "[ba]", "BABA", "baqa", "ba" * 16, ""])
def test_tags_unknown_letters_and_endless_words_get_no_guess(word):
    pronouncer = with_guessing(pronouncer_of(made_up_words(300))).pronouncer
    assert pronouncer.variants("ba" * 15) and not pronouncer.variants(word)


def test_a_number_gets_no_guess_though_the_lexicon_has_its_digits():
    lexicon = {word: [by_rule(word)] for word in made_up_words(300)} | {"ba1": [by_rule("baba")]}
    pronouncer = with_guessing(Pronouncer.of_lexicon(Lexicon(lexicon))).pronouncer
    assert pronouncer.variants("ba1") and not pronouncer.variants("11")


def test_a_small_lexicon_or_one_that_spelling_does_not_predict_gives_no_guesses():
    small = with_guessing(pronouncer_of(made_up_words(299)))
    assert small.pronouncer.g2p is None and "at least 300 words" in small.verdict
    draw = random.Random(0)
    arbitrary = with_guessing(pronouncer_of(made_up_words(400), lambda word: draw.choices("ABCDEFGH", k=len(word))))
    assert arbitrary.pronouncer.g2p is None and "over the limit of 35%" in arbitrary.verdict


@pytest.mark.slow
def test_the_cmu_dictionary_is_guessed_about_as_well_as_published():
    # Bisani and Ney (2008) have 24.5% and 5.9%, on another split of an older edition.
    lexicon = Lexicon.read(shared("data/english/lexicon.txt.gz"))
    accuracy = held_out_accuracy(Pronouncer.of_lexicon(lexicon).spoken_words())
    assert 0.2 < accuracy.wrong_words < 0.27 and accuracy.phone_errors < 0.07


@pytest.mark.parametrize("guesses", [True, False])
def test_the_lang_stage_guesses_for_training_and_for_the_graph(asr_command, tmp_path, guesses):
    *known, in_training, in_the_lm = made_up_words(602)
    for _, path, _, _ in write_folder(tmp_path / "data"):
        path.with_suffix(".txt").write_text(f"{known[0]} {known[1]} {in_training} bacixeshotesa")
    known.append("bacixeshotesa")
    (tmp_path / "dict").write_text("".join(f"{word} {' '.join(by_rule(word))}\n" for word in known))
    (tmp_path / "text").write_text(f"1 {known[0]} {in_the_lm} {known[1]}\n")
    settings = f"lang.lexicon={tmp_path / 'dict'}", f"lm.text={tmp_path / 'text'}", f"lang.g2p={guesses}"
    status, _, err = asr_command(*command(tmp_path, "tdnn", *settings, "--stop-stage=lang"))
    assert status == 0 and ("trained as noise" not in err) == guesses, err
    folder = next(tmp_path.glob("cache/lang/*/lang.json")).parent
    assert spoken(read_lang(folder).pronouncer, in_the_lm) == [by_rule(in_the_lm)] * guesses
    assert (in_the_lm in next(tmp_path.glob("cache/graph/*/words.txt")).read_text().split()) == guesses
    if guesses:
        assert Lexicon.read(folder / "guessed_words.txt").pronunciations == {in_training: [by_rule(in_training)]}
