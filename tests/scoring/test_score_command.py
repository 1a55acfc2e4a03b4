import codecs
import itertools
import random
import re
from unittest import mock

import kaldialign
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated_gpu import run_on_simulated_gpu
from support import shared

from asr.scoring import align, bootstrap_interval, describe_rate, score
from asr.scoring.tokens import characters

REF = "u1 a b c d\nu2 a b\nu3 é ü\nu4\n"
HYP = "u1 a x c d e\nu2 b a\nu3 é ü\nu4\n"
LINES = "%WER 50.00 [ 4 / 8, 2 ins, 1 del, 1 sub ]\n%SER 50.00 [ 2 / 4 ]\nScored 4 sentences, 0 not present in hyp.\n"


@pytest.fixture
def run_score(asr_command, tmp_path):
    def run(ref, hyp, *flags):
        for name, content in ("ref", ref), ("hyp", hyp):
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return asr_command("score", tmp_path / "ref", *flags, tmp_path / "hyp")

    return run


@pytest.mark.parametrize(
    ("system", "counts"),
    [
        ("rnnt", "3.65 [ 1921 / 52576, 195 ins, 225 del, 1501 sub ]"),
        ("rnnt-nnlm", "2.79 [ 1467 / 52576, 196 ins, 187 del, 1084 sub ]"),
    ],
)
@pytest.mark.slow
def test_published_counts(asr_command, system, counts):
    folder = shared("data/scoring")
    status, out, _ = asr_command(
        "score", folder / "librispeech-test-clean.ref", folder / f"librispeech-test-clean.{system}.hyp"
    )
    assert (status, out.splitlines()[0]) == (0, f"%WER {counts}")


@pytest.mark.parametrize("cer", [False, True])
def test_totals_match_kaldialign(run_score, monkeypatch, cer):
    monkeypatch.setattr("asr.scoring.error_rate._BATCH_TOKENS", 500)
    draw = random.Random(0)
    sides = [[draw.choices(["a", "b", "ab", "語"], k=draw.randint(0, 12)) for _ in range(500)] for _ in range(2)]
    _, out, _ = run_score(
        *("".join(f"u{i} {' '.join(words)}\n" for i, words in enumerate(side)) for side in sides), *["--cer"] * cer
    )
    refs, hyps = ([list("".join(words)) if cer else words for words in side] for side in sides)
    errors = [kaldialign.edit_distance(ref, hyp)["total"] for ref, hyp in zip(refs, hyps, strict=True)]
    assert f"[ {sum(errors)} / {sum(map(len, refs))}," in out and f"[ {sum(map(bool, errors))} / 500 ]" in out
    assert [sum(op != "C" for _, _, op in align(*pair)) for pair in zip(refs, hyps, strict=True)] == errors


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(" ", "\t  "),
        lambda text: "\n \n" + text.replace("\n", " \n\n"),
        lambda text: "\n".join(reversed(text.splitlines())),
    ],
    ids=["clean", "mark", "utf-16", "crlf", "cr", "tabs", "blank lines", "order"],
)
def test_the_way_a_file_was_saved_changes_nothing(run_score, saved):
    assert run_score(saved(REF), HYP) == run_score(REF, saved(HYP)) == (0, LINES, "")


@pytest.mark.parametrize(
    ("ref", "hyp", "message"),
    [
        (REF, HYP + "\nu2 c\n", r"hyp:6: the id 'u2' is already on line 2"),
        (REF, HYP + "\nu9\xa0c\n", r"hyp:6: the id .* holds an unusual space"),
        (REF.encode("latin-1"), HYP, r"ref:3: not valid UTF-8"),
        (REF, b"u1 a\0\n", r"hyp:1: holds a NUL"),
        (REF, "u1 a\nu4\n", r"hyp: no hypothesis for 2 of 4 utterances: u2, u3.*--mode all"),
        ("", HYP, r"ref has no words"),
    ],
)
def test_wrong_input_gets_one_message(run_score, ref, hyp, message):
    status, out, err = run_score(ref, hyp)
    assert (status, out, err.count("\n")) == (2, "", 1) and re.search(message, err)


@pytest.mark.parametrize(
    ("mode", "counts", "scored"),
    [("all", "50.00 [ 4 / 8, 0 ins, 4 del, 0 sub ]", 4), ("present", "0.00 [ 0 / 4, 0 ins, 0 del, 0 sub ]", 2)],
)
def test_missing_and_extra_hypotheses_are_announced(run_score, mode, counts, scored):
    _, out, err = run_score(REF, "u1 a b c d\nu4\nu9 x\n", "--mode", mode)
    assert out.splitlines()[::2] == [f"%WER {counts} [PARTIAL]", f"Scored {scored} sentences, 2 not present in hyp."]
    assert "u2, u3" in err and "u9" in err


@pytest.mark.parametrize(("hyp", "warning"), [("u3 e\u0301 u\u0308", "Convert both to NFC"), ("u3 é\xa0ü", "U+00A0")])
def test_differences_that_cannot_be_seen_count_but_get_a_warning(run_score, hyp, warning):
    _, out, err = run_score("u3 é ü", hyp)
    assert out.startswith("%WER 100.00") and warning in err


def test_detail_files(run_score, tmp_path):
    (tmp_path / "utt2spk").write_text("u1 bob\nu2 ann\nu3 ann\n")
    ref, hyp = "u1 hello big world\nu2 a b\nu3 go\n", "u1 hi big\nu2 b a\nu3 go go\n"
    _, out, _ = run_score(ref, hyp, "--out", tmp_path / "out", "--utt2spk", tmp_path / "utt2spk")
    # u2 is an insertion and a deletion to compute-wer, and two substitutions to align-text.
    line = "%WER 83.33 [ 5 / 6, 2 ins, 2 del, 1 sub ]"
    assert out.startswith(line) and (tmp_path / "out/best_wer").read_text() == f"{line} {tmp_path / 'out/wer'}\n"
    per_utt, per_spk, ops = (
        (tmp_path / "out/wer_details" / name).read_text().splitlines() for name in ("per_utt", "per_spk", "ops")
    )
    assert per_utt[:4] == [
        "u1 ref  hello  big  world",
        "u1 hyp    hi   big   *** ",
        "u1 op     S     C     D  ",
        "u1 #csid 1 1 0 1",
    ]
    assert per_utt[7:10] == ["u2 #csid 0 2 0 0", "u3 ref  ***  go", "u3 hyp   go  go"]
    assert per_spk[:3] == [
        "SPEAKER         id       #SENT      #WORD       Corr        Sub        Ins        Del        Err      S.Err",
        "ann             raw          2          3          1          2          1          0          3          2",
        "ann             sys          2          3      33.33      66.67      33.33       0.00     100.00     100.00",
    ]
    assert per_spk[-2].split() == ["SUM", "raw", "3", "6", "2", "3", "1", "1", "5", "3"]
    assert [" ".join(row.split()) for row in ops][1:5] == [
        "correct go go 1",
        "deletion world *** 1",
        "insertion *** go 1",
        "substitution a b 1",
    ]


def test_cer_keeps_marks_whole():
    assert characters(["ab", "[noise]", "中文", "<unk>", "!SIL"]) == ["a", "b", "[noise]", "中", "文", "<unk>", "!SIL"]


def test_bootstrap_matches_the_ratios_standard_error():
    draw = random.Random(1)
    refs = {f"u{i}": draw.choices("abcdef", k=draw.randint(3, 15)) for i in range(400)}
    hyps = {name: [word if draw.random() > 0.2 else "x" for word in words] for name, words in refs.items()}
    result = score(refs, hyps)
    margin = 196 * np.linalg.norm(result.edits.sum(1) - result.rate / 100 * result.lengths) / result.tokens
    interval = bootstrap_interval(result)
    assert [interval.low, interval.high] == pytest.approx([result.rate - margin, result.rate + margin], abs=0.05)
    assert re.fullmatch(r"Set1: %WER \d+\.\d\d 95% Conf Interval \[ \d+\.\d\d, \d+\.\d\d \]", str(interval))


@pytest.mark.parametrize(
    ("flags", "fewest_cells", "asked"),
    [([], None, "cpu"), ([], 28, "auto"), ([], 29, "cpu"), (["--cer"], 29, "auto"), (["--device=cuda"], 29, "cuda")],
)
def test_only_a_large_input_looks_for_a_gpu(run_score, monkeypatch, flags, fewest_cells, asked):
    """The words make tables of 4 × 5 + 2 × 2 + 2 × 2 = 28 cells, and the characters a few more."""
    names = []
    monkeypatch.setattr("asr.devices.choose_device", lambda name: names.append(name) or "cpu")
    if fewest_cells:
        monkeypatch.setattr("asr.commands.score._FEWEST_CELLS_FOR_A_GPU", fewest_cells)
    assert run_score(REF, HYP.replace("x", "xy"), *flags)[0] == 0 and names == [asked]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "no_compiler"])
def test_a_simulated_gpu_counts_the_same_with_or_without_triton(tmp_path, fault):
    (tmp_path / "ref").write_text(REF)
    (tmp_path / "hyp").write_text(HYP)
    faults = {"fault": fault} if fault else {}
    done = run_on_simulated_gpu(["-m", "asr", "score", "ref", "hyp", "--device", "cuda"], cwd=tmp_path, **faults)
    assert (done.returncode, done.stdout) == (0, LINES), done.stderr
    assert ("stock torch computes" in done.stderr) == bool(fault)


def test_an_interval_does_not_go_below_zero(run_score, tmp_path):
    ref = "".join(f"u{index} a\n" for index in range(20))
    _, _, err = run_score(ref, ref.replace("u7 a", "u7 b"), "--out", tmp_path / "out")
    assert "Interval [ 0.00, 1" in err
    assert describe_rate(5.0, {"low": -4.5, "high": 14.5}) == "5.00% [0.00, 14.50]"  # as a released run stores it


def test_one_utterance_gets_no_interval(run_score, tmp_path):
    _, _, err = run_score("u1 a b\n", "u1 a c\n", "--out", tmp_path / "out")
    assert "no confidence interval" in err and "[" not in (tmp_path / "out/wer_details/wer_bootci").read_text()
    assert describe_rate(50.0, bootstrap_interval(score({"u1": "ab"}, {"u1": "ac"})).stored()) == "50.00%"


def aligned_with_a_whole_table(ref, hyp):
    """The kinds of the columns, by the rule that `align` states."""
    cost = np.add.outer(np.arange(len(ref) + 1), np.arange(len(hyp) + 1))
    for i, j in itertools.product(range(len(ref)), range(len(hyp))):
        cost[i + 1, j + 1] = min(cost[i, j] + (ref[i] != hyp[j]), cost[i, j + 1] + 1, cost[i + 1, j] + 1)
    kinds, i, j = "", len(ref), len(hyp)
    while i or j:
        if i and j and cost[i, j] == cost[i - 1, j - 1] + (ref[i - 1] != hyp[j - 1]):
            kinds, i, j = "CS"[ref[i - 1] != hyp[j - 1]] + kinds, i - 1, j - 1
        elif i and cost[i, j] == cost[i - 1, j] + 1:
            kinds, i = "D" + kinds, i - 1
        else:
            kinds, j = "I" + kinds, j - 1
    return kinds


@given(st.text("abc", max_size=40), st.text("abc", max_size=40))
def test_an_alignment_in_blocks_is_that_of_the_whole_table(ref, hyp):
    with mock.patch("asr.scoring.alignment._FEWEST_ROWS_IN_A_BLOCK", 1):
        columns = align(ref, hyp)
    assert "".join(kind for _, _, kind in columns) == aligned_with_a_whole_table(ref, hyp)
    assert ["".join(column[side] for column in columns).replace("***", "") for side in (0, 1)] == [ref, hyp]
