import gzip
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asr.errors import UserError
from asr.text.lexicon import Lexicon
from asr.text.lexicon_file import MAX_BYTES, Weights
from asr.text.normalise import Normaliser
from asr.text.respelling import respell


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "lexicon").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Lexicon.read(tmp_path / "lexicon")

    return read


def entries(lexicon):
    return [(word, " ".join(phones), weights) for word, phones, weights in lexicon.entries()]


@pytest.mark.parametrize("titles", ["word phones", "Word\tProbability\tPronunciation", '"Spelling";"IPA"'])
def test_a_row_of_titles_is_no_entry(read, titles):
    clean = "word\t1\tw er d\nphone\t1\tf ow n\n"
    assert read(f"\n{titles}\n{clean}") == read(clean) and list(read(clean).pronunciations) == ["word", "phone"]


def test_stress_marks_are_dropped_but_not_phones_that_are_numbers(read):
    lexicon = read("A\t0.2\tAH0\nA\t0.9\tAH1\nPEU\t1.0\tp 2 a3\n").without_stress()
    assert set(entries(lexicon)) == {("A", "AH", Weights(0.9)), ("PEU", "p 2 a3", Weights())}


@pytest.mark.parametrize("first", ["# Exported in May", "My own lexicon", "!SIL SIL", "C b a"])
def test_a_first_line_of_prose_is_pointed_out(read, capsys, first):
    read(first + "".join(f"\nW{number} a b" for number in range(9)))
    assert (f"'{first}'. If that is a title" in capsys.readouterr().err) == (first[0] in "#M")


def test_comments_and_variant_numbers_are_dropped(read):
    lexicon = read(";;; a comment\nA AH # the article\nA(2)\tEY\n# HH AE SH\nB B IY\t# a letter\n")
    assert lexicon == Lexicon({"A": [["AH"], ["EY"]], "#": [["HH", "AE", "SH"]], "B": [["B", "IY"]]})


@pytest.mark.parametrize(
    "text",
    [
        "to 0.25 T AH\nto 1.0 T UW\n",
        "to 0.25\tT AH\nto 1\tT UW\n",  # as Kaldi's scripts write it
        "to\t2.5E-1\tT\tAH\r\nto\t1\tT\tUW\r\n",
        "to\t0,25\tT AH\nto\tT UW\n",
        gzip.compress("to(1)  .25  T AH\nto(2)  1  T UW".encode("utf-16"), mtime=0),
    ],
)
def test_a_probability_is_read_however_it_is_written(read, text):
    lexicon = read(text)
    assert entries(lexicon) == [("to", "T AH", Weights(0.25)), ("to", "T UW", Weights())]
    assert lexicon.encode("to") == [lexicon.phone_ids["T"], lexicon.phone_ids["UW"]]


def test_lines_with_no_number_one_and_four_may_be_mixed(read):
    lines = [
        "a\t0.5\t0.1\t2.0\t0.9\tə",
        "b\t1\t0.0\t0.0\t0.0\tb i",
        "c 1 1.0 1 3 s i",
        "d\t0.0\td i",
        "e\t1\t0\t1\t1\ti",
    ]
    assert entries(read("\n".join([*lines, "un\t9 n", "eux\t1.0\t2", "f\t1\te f"]))) == [
        ("a", "ə", Weights(0.5, 0.1, 2.0, 0.9)),
        ("b", "b i", Weights()),
        ("c", "s i", Weights(1, 0.99, 1, 3)),
        ("d", "d i", Weights(0.01)),
        ("e", "i", Weights()),
        ("un", "9 n", Weights()),
        ("eux", "2", Weights()),
        ("f", "e f", Weights()),
    ]


def test_whole_numbers_are_phones_unless_every_line_starts_with_1(read):
    assert read("a 1 7 3 3 2\nb\t2\t1\t1\t1\t4\n").pronunciations == {"a": [list("17332")], "b": [list("21114")]}
    assert read("a 1 AH\nb 1 B IY\n") == Lexicon({"a": [["AH"]], "b": [["B", "IY"]]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A 0.5\n", "lexicon:1: 'A' has no phones"),
        ("A 0.5 AH\nB 12 B IY\n", "lexicon:2: the probability 12 is not between 0 and 1"),
        ("A -0.69 AH\n", "neither counts nor logarithms"),
        ("A 0.5 1.5 1 1 AH\n", "the probability 1.5"),
        ("A 0.5 0.5 -1 1 AH\n", "not negative"),
        ("A 0.5 0.2 AH\n", "0.2 is not a phone"),
        ("A 1 0.2 AH\n", "0.2 is not a phone"),
        ("A\t0.5\tAH\nB\tNaN\tB IY\n", "lexicon:2: 'NaN' stands in the column of probabilities"),
        ("A\t0.5\tNaN\t1.5\t0.9\tAH\n", "lexicon:1: 1.5 is not a phone"),
        ("B;0,5;B IY\n", "a row of a CSV file"),
        ('"B"\t"B IY"\n', "a row of a CSV file"),
        ("A AH #1\n", "disambiguation symbol"),
        ("NEW YORK\tN UW Y AO R K\n", "'NEW YORK' holds a space"),
        ("NEW YORK\t0.5\tN UW\n", "'NEW YORK' holds a space"),
        ("\n", "no pronunciations"),
        pytest.param("A" + " AH" * 1001, "over the limit of 1,000", id="phones in a word"),
        pytest.param("A AH\n" * 1001, "over the limit of 1,000 pronunciations", id="pronunciations"),
        pytest.param(
            "".join(f"w{word} " + " ".join(f"p{word}_{n}" for n in range(1000)) + "\n" for word in range(21)),
            "21,000 different phones, over the limit of 20,000",
            id="phones",
        ),
    ],
)
def test_a_faulty_lexicon_is_refused(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_too_large_a_file_is_not_read(tmp_path):
    (path := tmp_path / "lexicon").write_text("A AH\n")
    os.truncate(path, MAX_BYTES + 1)
    with pytest.raises(UserError, match="over the limit of 256 MiB"):
        Lexicon.read(path)


PROBABILITY = st.floats(1e-9, 0.999)
WEIGHTS = st.builds(Weights, st.just(1.0) | PROBABILITY, st.none() | PROBABILITY, st.floats(0.1, 9), st.just(1.0))


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("ab7"), st.lists(st.sampled_from("xy29"), min_size=1), WEIGHTS), min_size=1))
def test_a_lexicon_survives_its_file(tmp_path_factory, listed):
    lexicon = Lexicon.of_entries(listed)
    lexicon.write(path := tmp_path_factory.mktemp("lexicon") / "lexicon.txt")
    assert Lexicon.read(path) == lexicon


def test_an_abbreviation_gives_its_pronunciation_only_to_a_word_that_has_none(read):
    lines = "no. N AH M\nno N OW\nNO 0.5 N AA\nNo 0.2 N OW\ndr. D AA K\n'til T IH L\ntil- T\nit’s IH T S\nit's IH S\n"
    lexicon = read(f"{lines}x-ray EH K S\n<NOISE> spn\n{{LG}} spn\n")
    respelt, clashing = respell(lexicon, Normaliser())
    assert clashing == ["no."] and respelt.weights == {("no", ("N", "AA")): Weights(0.5)}
    found = {word: sorted({" ".join(each) for each in variants}) for word, variants in respelt.pronunciations.items()}
    assert found == {
        "no": ["N AA", "N OW"], "dr": ["D AA K"], "til": ["T", "T IH L"], "it's": ["IH S", "IH T S"],
        "x-ray": ["EH K S"], "<noise>": ["spn"], "[lg]": ["spn"],
    }  # fmt: skip
    assert respell(lexicon, Normaliser(punctuation="keep"))[0].pronunciations["no."] == [["N", "AH", "M"]]
    assert ["N", "AH", "M"] in respell(lexicon, Normaliser(text_rules=1), merge_all=True)[0].pronunciations["no"]
