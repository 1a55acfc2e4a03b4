"""`asr compare` on what `asr eval` has written."""

import json
import shutil

import pytest
import yaml

TEST = "corpus/wav/test"


@pytest.fixture
def compare(asr_command, tmp_path, monkeypatch):
    """Gives report.json, with the printed text under "out". It does not draw the page."""
    monkeypatch.setattr("asr.studies.page.for_browser", lambda *_: "")

    def run(*arguments):
        status, out, err = asr_command("compare", *arguments, "--out", tmp_path / "report")
        assert status == 0, err
        return json.loads((tmp_path / "report/report.json").read_text()) | {"out": out}

    return run


def error_rates(report):
    return {group["label"]: round(group["test"]["wer"]["mean"], 2) for group in report["groups"]}


def wer(folder, name):
    return json.loads((folder / "results.json").read_text())[name]["wer"]


def test_the_decodings_of_one_run_are_compared_on_any_of_their_sets(stored, asr_command, compare, tmp_path):
    run = stored("chain")
    calls = shutil.copytree(TEST, tmp_path / "calls", ignore=shutil.ignore_patterns("an0*"))
    assert asr_command("eval", run, TEST, calls, "-m", "decode.lm_weights=9,10,100")[0] == 0
    for name, more in ("test", []), ("calls", ["--set", "calls"]):
        report = compare(run / "eval", *more)
        assert report["set_name"] == name
        assert error_rates(report) == {folder.name: wer(folder, name) for folder in run.glob("eval/decode*")}
    tied = [(pair["first"], pair["second"]) for pair in report["pairs"] if pair["wer"]["tie"]]
    assert tied == [("decode.lm_weights=10", "decode.lm_weights=9")] and "It is a tie" in report["out"]
    assert "Did you mean 'calls'" in asr_command("compare", run, "--set", "call")[2]

    [group] = compare(run)["groups"]
    assert group["runs"] == [str(run)]


@pytest.mark.slow
def test_the_seeds_of_a_study_stay_one_system_on_a_new_set(stored, asr_command, compare, tmp_path):
    calls = shutil.copytree(TEST, tmp_path / "calls")
    for name, family in ("model=a", "transducer"), ("model=b", "chain"):
        for seed in 1, 2:
            run = stored(family, to=f"study/{name},seed={seed}")
            config = yaml.safe_load((run / "config.yaml").read_text())
            (run / "config.yaml").write_text(yaml.safe_dump(config | {"seed": seed}))
            assert asr_command("eval", run, calls)[0] == 0
    own = compare(tmp_path / "study")
    new = compare(tmp_path / "study", "--set", "calls")
    assert [group["finished"] for group in new["groups"]] == [2, 2] and error_rates(new) == error_rates(own)


@pytest.mark.slow
def test_a_run_that_was_not_scored_on_the_set_is_named(stored, asr_command, compare, tmp_path):
    calls = shutil.copytree(TEST, tmp_path / "calls")
    scored, forgotten = stored("transducer", to="study/a"), stored("lstm", to="study/b")
    assert asr_command("eval", scored, calls)[0] == 0
    [warning] = [each for each in compare(tmp_path / "study", "--set", "calls")["warnings"] if "not scored on" in each]
    assert str(forgotten) in warning and str(scored) not in warning


@pytest.mark.slow
def test_results_are_compared_and_drawn_after_their_runs_are_gone(stored, asr_command, tmp_path):
    calls = shutil.copytree(TEST, tmp_path / "<i>calls")
    for name in "transducer", "lstm":
        run = stored(name)
        assert asr_command("eval", run, calls, "--out", tmp_path / "out" / name)[0] == 0
        shutil.rmtree(run)
    status, out, err = asr_command("compare", tmp_path / "out", "--out", tmp_path / "report")
    assert status == 0, err
    assert all(f"{wer(folder, '<i>calls'):.2f} [" in out for folder in (tmp_path / "out").iterdir())
    for name in "report.html", "report.md":
        text = (tmp_path / "report" / name).read_text()
        assert "&lt;i&gt;calls" in text and "<i>calls" not in text


@pytest.mark.slow
def test_convergence_passes_over_evaluations(stored, asr_command, tmp_path):
    run = stored("transducer")
    assert asr_command("eval", run, TEST)[0] == 0
    record = "convergence", "record", "--target-wer", 99, "--out", tmp_path / "record.json"
    assert "an4/rnnt has 1" in asr_command(*record, run)[2]
    assert "have no curves" in asr_command(*record, run / "eval")[2]


def test_compare_and_convergence_import_no_class_that_a_run_names(stored, asr_command, tmp_path, monkeypatch):
    run = stored("transducer")
    assert asr_command("eval", run, TEST)[0] == 0
    monkeypatch.setattr("asr.settings.sections.import_class", lambda _, target: pytest.fail(f"imported {target}"))
    assert asr_command("compare", run, run / "eval")[0] == 0
    assert "has 1" in asr_command("convergence", "record", run, "--target-wer", 99, "--out", tmp_path / "r.json")[2]


@pytest.mark.slow
def test_only_the_sets_of_a_synthetic_corpus_are_called_synthetic(stored, asr_command, compare, tmp_path):
    run = stored("chain")
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"synthetic": True}))
    out = asr_command("eval", run, "test", shutil.copytree(TEST, tmp_path / "calls"))[1]
    assert "test is synthetic speech" in out and "calls is synthetic" not in out
    assert "is synthetic" in compare(run / "eval")["out"]
    assert "is synthetic" not in compare(run / "eval", "--set", "calls")["out"]


def test_a_hypothesis_file_is_compared_with_a_run_on_dev(stored, compare):
    dev = stored("transducer") / "decode/dev"
    report = compare(dev.parents[1], dev / "hyp.txt", "--ref", dev / "ref.txt", "--set", "dev")
    [pair] = report["pairs"]
    assert report["set"] == "dev" and pair["wer"]["tie"]
