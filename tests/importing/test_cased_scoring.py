"""A model that writes case and punctuation is scored with the same normalisation on both sides."""

import json

import pytest
import soundfile
from parakeet_support import imported_parakeet
from support import scalars, write_tone_corpus
from tone_support import tones

from asr.text.units import Units


def always_write(monkeypatch, text):
    monkeypatch.setattr(Units, "decode", lambda self, tokens: text.split())


@pytest.mark.parametrize("kind", ["tdt", "ctc"])
def test_eval_forgives_case_and_punctuation_unless_told_not_to(asr_command, tmp_path, monkeypatch, kind):
    run = imported_parakeet(tmp_path, kind, layers=1)
    always_write(monkeypatch, "Well, Anna’s well-known: go!")
    (tmp_path / "calls").mkdir()
    soundfile.write(tmp_path / "calls/a.wav", tones(["GO", "TWO", "ONE"], [0.1] * 4)[0], 16000)
    (tmp_path / "calls/a.txt").write_text("WELL Anna's well known. No")

    def scored(name, *overrides):
        out = tmp_path / name
        status, _, err = asr_command("eval", run, tmp_path / "calls", "--out", out, *overrides)
        assert status == 0, err
        entry = json.loads((out / "results.json").read_text())["calls"]
        return entry["wer"], (out / entry["hyp"]).read_text().split()[1:], err

    wer, words, err = scored("default")
    assert (wer, words) == (20, ["well", "anna's", "well", "known", "go"])
    assert "both normalised" in err and "case=lower, punctuation=remove" in err
    assert scored("cased", "corpus.case=keep")[0] == 40
    assert scored("exact", "corpus.case=keep", "corpus.punctuation=keep")[0] == 100


@pytest.mark.slow
def test_validation_and_the_decode_stage_and_eval_agree_on_a_corpus_in_upper_case(asr_command, tmp_path, monkeypatch):
    source = imported_parakeet(tmp_path, layers=1)
    corpus = write_tone_corpus(tmp_path / "corpus")
    always_write(monkeypatch, "Go, one.")
    run = tmp_path / "run"
    places = [f"corpus.root={corpus}", f"cache_dir={tmp_path / 'cache'}", f"exp_dir={run}", f"train.init_from={source}"]
    short = ["units.kind=pretrained", "loss.ctc_weight=0", "loss.ctc_units=tokens", "train.epochs=1"]
    status, _, err = asr_command("run", "an4/rnnt", *places, *short)
    assert status == 0 and "both normalised" in err, err
    results = json.loads((run / "results.json").read_text())
    assert {line.partition(" ")[2] for line in (run / results["dev"]["hyp"]).read_text().splitlines()} == {"go one"}
    assert (run / results["dev"]["ref"]).read_text().islower()
    assert scalars(run)["dev/wer"][-1][1] == pytest.approx(results["dev"]["wer"], abs=0.01)
    assert asr_command("eval", run, "dev", "--out", tmp_path / "again")[0] == 0
    assert json.loads((tmp_path / "again/results.json").read_text())["dev"]["wer"] == results["dev"]["wer"]
