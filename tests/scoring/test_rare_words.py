import pytest
from support import shared

from asr.scoring.rare_words import read_rare_words, split_errors
from asr.text.phrases import MOST_PHRASES

REF = "u1 the Bhishma met a b\nu2 mated birds sing\n"
HYP = "u1 the bishma met a b mated\nu2 mated mated birds\n"


@pytest.fixture
def run_score(asr_command, tmp_path):
    def run(rare, *flags):
        for name, content in ("ref", REF), ("hyp", HYP), ("rare", rare):
            (tmp_path / name).write_text(content)
        return asr_command("score", tmp_path / "ref", tmp_path / "hyp", "--rare-words", tmp_path / "rare", *flags)

    return run


@pytest.mark.parametrize(
    ("rare", "rare_insertions"),
    [
        ('u1\t[noise] text\t["bhishma"]\t["bhishma", "mated"]\nu2\ttext\t["mated"]\t[]\nu3\ttext\t[]\t[]\n', 1),
        ('u1\t["bhishma"]\nu2\t["mated"]\n', 1),
        ('u1\ttext\t"[""bhishma""]"\n"u2"\t"text"\t"[""mated""]"\n', 1),
        ("u2 MATED\nu1 BHISHMA\n", 1),
        ("Bhishma mated\nother\n", 2),
        ('"Bhishma, mated",\n', 2),
        pytest.param("bhishma\nmated\n" + "other\n" * MOST_PHRASES, 2, id="more than a list of hotwords may have"),
    ],
)
def test_errors_count_for_the_class_of_the_reference_word_or_of_the_inserted_one(run_score, rare, rare_insertions):
    status, out, _ = run_score(rare)
    rare_line, other_line = out.splitlines()[3:]
    assert status == 0 and rare_line.startswith("%B-WER") and other_line.startswith("%U-WER")
    assert f"[ {1 + rare_insertions} / 2, {rare_insertions} ins, 0 del, 1 sub ]" in rare_line
    assert f"[ {3 - rare_insertions} / 6, {2 - rare_insertions} ins, 1 del, 0 sub ]" in other_line


@pytest.mark.parametrize(
    ("rare", "flags", "message"),
    [
        ("u1\ttext\t[]\n", [], "no line for 1 utterance(s): u2"),
        ("u1\ttext\t[]\nu2\ttext\t['mated']\n", [], "rare:2: expected an id"),
        ('u1,text,"[""mated""]"\n', [], "with tabs between"),
        ("u1 bhishma\n", [], "no line for 1 utterance(s): u2"),
        ("mated\nx1\tbhishma\n", [], "rare:2: has a tab"),
        ("u1 a\nu2 b\nu1 c\n", [], "rare:3: the id 'u1'"),
        ("mated\n", ["--cer"], "counts whole words"),
    ],
)
def test_a_wrong_list_is_explained(run_score, rare, flags, message):
    status, out, err = run_score(rare, *flags)
    assert status != 0 and not out and message in err


def test_a_listed_word_is_found_however_its_accents_and_apostrophes_are_typed(tmp_path):
    (tmp_path / "rare").write_text("O’Neil\nZoe\u0308\n")
    words = ["o'neil", "met", "ZOË"]
    rare, other = split_errors({"u": (words, words)}, read_rare_words(tmp_path / "rare", ["u"]))
    assert (rare.words, other.words) == (2, 1)


@pytest.mark.slow
def test_published_counts(asr_command):
    scoring, biasing = shared("data/scoring"), shared("data/biasing")
    flags = "--rare-words", biasing / "test-clean.biasing_100.tsv.gz"
    found = [
        asr_command("score", scoring / "librispeech-test-clean.ref", hyp, *flags)[1].splitlines()[3:]
        for hyp in (scoring / "librispeech-test-clean.rnnt.hyp", biasing / "test-clean.fusion.hyp.tsv.gz")
    ]
    assert found == [
        [
            "%B-WER 14.08 [ 811 / 5761, 0 ins, 35 del, 776 sub ]",
            "%U-WER 2.37 [ 1110 / 46815, 195 ins, 190 del, 725 sub ]",
        ],
        [
            "%B-WER 9.41 [ 542 / 5761, 0 ins, 30 del, 512 sub ]",
            "%U-WER 2.28 [ 1068 / 46815, 167 ins, 182 del, 719 sub ]",
        ],
    ]
