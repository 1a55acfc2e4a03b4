import json
import shutil
from xml.etree import ElementTree

import markdown
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies.made_runs import log_steps, made_run
from support import scalars, shared

from asr.studies.curves import SECONDS, read_curves
from asr.studies.text_tables import Table, as_markdown


@pytest.fixture
def compare(asr_command, tmp_path, monkeypatch):
    """Runs `asr compare` without drawing the page, which test_page.py covers."""
    monkeypatch.setattr("asr.studies.page.for_browser", lambda *_: "")

    def run(*arguments):
        status, out, err = asr_command("compare", *(arguments or [tmp_path]), "--out", tmp_path / "report")
        assert status == 0, err
        return json.loads((tmp_path / "report/report.json").read_text(), parse_constant=pytest.fail) | {"out": out}

    return run


def seeds(root, name, count=3, start=1, **more):
    return [made_run(root / f"{name},seed={seed}", seed, **more) for seed in range(start, start + count)]


def warns(report, text):
    return any(text in warning for warning in report["warnings"])


def test_groups_pairs_and_verdicts(compare, tmp_path):
    bounds = {"steps": 100, "skipped": 0, "acted": {"max_grad_norm": {"steps": 25}}}
    adam = seeds(tmp_path, "optim=adam", info={"samples": 500, "train_seconds": 9}, optim__kind="adam")
    seeds(tmp_path, "optim=lamb", count=5, info={"bounds": bounds}, optim__kind="lamb")
    seeds(tmp_path, "optim=sgd", start=9, wer=20, optim__kind="sgd")
    report = compare(tmp_path, adam[0])
    first, second, _ = report["groups"]
    assert first["runs"] == list(map(str, adam)) and (first["samples"], first["train_seconds"]) == (500, 9)
    wrong = sum((run / "test/hyp.txt").read_text().count("wrong") for run in adam)
    assert first["test"]["wer"]["low"] < first["test"]["wer"]["mean"] == pytest.approx(wrong / 36, abs=1e-3)
    assert second["bounds"] == {"max_grad_norm": 0.25} and "max_grad_norm 25.0%" in report["out"]
    verdicts = ["no detectable difference", "optim=adam is better", "optim=lamb is better"]
    assert [pair["verdict"] for pair in report["pairs"]] == verdicts and not report["warnings"]
    gaps = [abs(each["errors"][0] - each["errors"][1]) for each in report["pairs"][1]["utterances"]]
    assert len(gaps) == 10 and gaps == sorted(gaps, reverse=True) and gaps[-1] > 2


def test_the_learning_rate_is_chosen_on_dev_and_an_edge_is_warned_of(compare, tmp_path):
    for rate, dev, test in (0.1, 30, 1), (0.2, 10, 20), (0.4, 20, 1):
        made_run(tmp_path / f"inner{rate}", wer=test, dev_wer=dev, optim__lr=rate, optim__kind="inner")
        made_run(tmp_path / f"outer{rate}", wer=100 * rate, optim__lr=rate, optim__kind="outer")
    made_run(tmp_path / "unlucky", seed=2, wer=20, dev_wer=50, optim__lr=0.2, optim__kind="inner")
    report = compare()
    assert [group["lr"] for group in report["groups"] if group["rate_sweep"]["chosen"]] == [0.2, 0.1]
    assert [pair["wer"]["better"] for pair in report["pairs"]] == ["optim.kind=outer"]
    assert warns(report, "rate of optim.kind=outer, 0.1, is at the edge") and not warns(
        report, "rate of optim.kind=inner"
    )
    assert warns(report, "Only one run of optim.kind=outer")


def test_runs_without_results_are_shown_as_what_they_are(compare, tmp_path):
    seeds(tmp_path, "optim=a", optim__kind="a")
    seeds(tmp_path, "optim=b", count=2, optim__kind="b")
    failure = {"failure": {"kind": "diverged", "message": "no"}}
    seeds(tmp_path, "optim=b", count=1, start=3, wer=None, info=failure, optim__kind="b")
    old, stopped = seeds(tmp_path, "optim=c", count=2, wer=None, optim__kind="c")
    log_steps(old, {"train/skipped": [0] * 5 + [1] * 50, "train/loss": [np.nan] * 55})
    log_steps(stopped, {"train/skipped": [1] * 5})
    (seeds(tmp_path, "optim=c", count=1, start=3, optim__kind="c")[0] / "test/hyp.txt").unlink()
    report = compare()
    assert [[run["status"] for run in group["run_details"]] for group in report["groups"][1:]] == [
        ["finished", "finished", "diverged"],
        ["diverged", "unfinished", "unreadable"],
    ]
    assert "diverged runs aside" in report["pairs"][0]["verdict"] and "at step 5" in report["out"]
    assert "leaves out the 1 of 3 runs of optim=b that diverged" in " ".join(report["out"].split())
    assert report["pairs"][1]["verdict"] == "not compared: optim=c has no finished run"


def test_other_references_are_not_compared_even_under_the_same_settings(compare, tmp_path):
    seeds(tmp_path, "a")
    seeds(tmp_path, "b", start=4, word="other")
    report = compare()
    assert [pair["verdict"] for pair in report["pairs"]] == ["not compared: scored on different references"]
    assert report["pairs"][0]["wer"]["mean"] is None and warns(report, "different references")


def test_a_copy_counts_once_and_another_version_is_a_system(compare, tmp_path):
    shutil.copytree(seeds(tmp_path / "before", "x=1")[0], tmp_path / "before/z copy")
    (tmp_path / "before/link").symlink_to(tmp_path / "before")
    (group,) = compare()["groups"]
    assert group["finished"] == 3 and [run["status"] for run in group["run_details"]].count("duplicate") == 1
    shutil.rmtree(tmp_path / "before/z copy")
    seeds(tmp_path / "after", "x=1", wer=2)
    assert [pair["verdict"] for pair in compare()["pairs"]] == [f"{tmp_path / 'after'} is better"]


@pytest.mark.slow
def test_two_real_systems_differ_and_one_does_not_from_itself(compare, tmp_path):
    stem = shared("data/scoring") / "librispeech-test-clean"
    ref, plain, rescored = (f"{stem}.{end}" for end in ("ref", "rnnt.hyp", "rnnt-nnlm.hyp"))
    with open(ref) as lines:
        (tmp_path / "utt2spk").write_text("".join(f"{line.split()[0]} {line.split('-')[0]}\n" for line in lines))
    report = compare(plain, rescored, plain, "--ref", ref, "--utt2spk", tmp_path / "utt2spk")
    assert [pair["different"] for pair in report["pairs"]] == [True, False, True]
    assert report["pairs"][0]["wer"]["mean"] == pytest.approx(100 * (1921 - 1467) / 52576, abs=1e-4)


def test_one_utterance_gives_no_verdict(compare, tmp_path):
    for name, text in ("ref", "a b"), ("good", "a b"), ("bad", "c d"):
        (tmp_path / name).write_text(f"u {text}\n")
    report = compare(tmp_path / "good", tmp_path / "bad", "--ref", tmp_path / "ref")
    assert report["pairs"][0]["different"] is None and report["groups"][1]["test"]["wer"]["mean"] == 100


@pytest.mark.parametrize(
    ("words", "message"),
    [("absent", "is not a folder"), ("empty", "no run under"), ("hyp", "add --ref"), ("hyp --ref ref", "lacks u2")],
)
def test_wrong_input(asr_command, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "hyp").write_text("u1 a\n")
    (tmp_path / "ref").write_text("u1 a\nu2 b\n")
    status, _, err = asr_command("compare", *words.split(), "--out", "report")
    assert status == 2 and message in err and not (tmp_path / "report").exists()


@given(st.text("ab1 =|<>&\\`*_[]()!~#+-", min_size=1, max_size=12).filter(lambda text: text == text.strip()))
def test_a_markdown_cell_renders_as_its_text(text):
    rendered = markdown.markdown(as_markdown(Table(["a", "b"], [[text, "end"]])), extensions=["tables"])
    assert [(cell.text, len(cell)) for cell in ElementTree.fromstring(rendered).iter("td")] == [(text, 0), ("end", 0)]


def test_a_restart_voids_later_steps_and_its_break_is_no_training_time(tmp_path, monkeypatch):
    for start, step, losses in (0, 1, [9, 8, 7, 6]), (1000, 3, [5, 4, 3, 2]):
        monkeypatch.setattr("asr.board.events.time.time", iter(range(start, start + 99)).__next__)
        log_steps(tmp_path, {"train/loss": losses}, step)
    monkeypatch.undo()
    newest = max((tmp_path / "tensorboard").iterdir())
    newest.write_bytes(newest.read_bytes()[:-9])
    curves = read_curves(tmp_path, ["train/loss"])
    assert list(zip(*vars(curves["train/loss"]).values(), strict=True)) == scalars(tmp_path)["train/loss"]
    assert curves["train/loss"].values.tolist() == [9, 8, 5, 4, 3] and curves[SECONDS].values[-1] < 10


def test_equal_error_rates_are_called_a_tie(compare, tmp_path):
    for kind, wer in ("a", 10), ("b", 10), ("c", 30):
        seeds(tmp_path, f"optim={kind}", wer=wer, optim__kind=kind)
    report = compare()
    assert [pair["wer"]["tie"] for pair in report["pairs"]] == [True, False, False]
    assert report["pairs"][0]["verdict"] == "no detectable difference (a tie)"
    assert "It is a tie: optim=a, optim=b share the lowest" in report["out"] and "has the lowest" not in report["out"]


def test_learning_rates_that_tie_on_dev_are_named(compare, tmp_path):
    for learning_rate, dev_wer in (0.1, 10), (0.2, 10), (0.4, 30):
        made_run(tmp_path / str(learning_rate), dev_wer=dev_wer, optim__lr=learning_rate)
    report = compare()
    assert [group["rate_sweep"]["tied"] for group in report["groups"]] == [True, True, False]
    assert warns(report, "ties with 0.2") and "chosen, in a tie" in report["out"]
