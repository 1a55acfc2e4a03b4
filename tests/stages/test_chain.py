import gzip
import json
import re

import numpy as np
import pytest
import soundfile
from support import scalars, tone_chain_recipe, write_tone_corpus

from asr.scoring import read_transcripts, score

ONLY_GO = "notes\n\\data\\\nngram 1=4\n\\1-grams:\n-99 <s>\n-0.3 </s>\n-0.3 GO\n-1 STOP\n\\end\\\n"


@pytest.fixture
def run(asr_command, tmp_path):
    write_tone_corpus(tmp_path / "corpus", short_test_clips=[0, 640])

    def call(*overrides, status=0, **options):
        found, _, err = asr_command(*tone_chain_recipe(tmp_path, *overrides, **options))
        assert found == status, err
        return err

    return call


def hyps(tmp_path, name="test"):
    return read_transcripts(tmp_path / f"run/decode/{name}/hyp.txt")


def test_it_learns_and_dev_chooses_among_kaldis_sweep(run, tmp_path):
    settings = "train.epochs=25", "optim.lr=0.01", "augment=none", "lang.context=biphone", "lang.min_count=3"
    run(*settings)
    results, decoded = json.loads((tmp_path / "run/results.json").read_text()), tmp_path / "run/decode"
    refs, found = read_transcripts(decoded / "test/ref.txt"), hyps(tmp_path)
    assert score({name: words for name, words in refs.items() if "short" not in name}, found).rate <= 25
    assert found["short0-z-b"] == found["short640-z-b"] == []
    weights = sorted(range(7, 18), key=lambda weight: abs(weight - 10))
    labels = [f"{weight}_{penalty}" for weight in weights for penalty in (0.0, 0.5, 1.0)]

    def rate(name, file):
        return float((decoded / name / "scoring_kaldi" / file).read_text().split()[1])

    chosen = min(labels, key=lambda label: rate("dev", f"wer_{label}"))
    assert f"{results['lm_weight']}_{results['penalty']}" == chosen
    for name in "dev", "test":
        assert hyps(tmp_path, name) == read_transcripts(decoded / name / f"sweep/{chosen}.txt")
        for metric in "wer", "cer":
            assert results[name][metric] == rate(name, f"{metric}_{chosen}") == rate(name, f"best_{metric}")
            assert (decoded / name / f"scoring_kaldi/best_{metric}").read_text().endswith(f"/{metric}_{chosen}\n")
    assert {"train/lfmmi_loss", "train/xent_loss", "change/constraint", "dev/wer"} <= scalars(tmp_path / "run").keys()

    assert "reusing" in run(*settings).partition("stage 5")[2]
    run(*settings, "decode.batch_seconds=0.1")
    assert hyps(tmp_path) == found
    # The second penalty deletes every word, and the first does not: a choice made on test, or none, would show.
    run(
        *settings,
        "decode.penalties=[100,0]",
        "decode.lm_weights=[100]",
        "decode.lattice_beam=200",
        "decode.graph_beam=200",
    )
    assert json.loads((tmp_path / "run/results.json").read_text())["penalty"] == 0
    assert sorted(path.name for path in decoded.glob("test/scoring_kaldi/wer_1*")) == ["wer_100_0.0", "wer_100_100.0"]

    (tmp_path / "lm (é).gz").write_bytes(gzip.compress(ONLY_GO.encode()))
    assert "Run with --stage decode" in run(*settings, f"lm.arpa={tmp_path / 'lm (é).gz'}", "--stage", "6", status=2)
    err = run(*settings, f"lm.arpa={tmp_path / 'lm (é).gz'}", "--stage", "5")
    assert re.search("1 words cannot be recognised.*STOP", err)
    assert {word for words in hyps(tmp_path).values() for word in words} == {"GO"}
    (tmp_path / "lm (é).gz").write_text(ONLY_GO.replace("GO", "ONE"))
    assert "Run with --stage decode" in run(*settings, f"lm.arpa={tmp_path / 'lm (é).gz'}", "--stage", "6", status=2)


def test_an_utterance_too_short_for_its_transcript_is_counted_and_named(run, tmp_path):
    soundfile.write(tmp_path / "corpus/wav/train/an9-a-b.wav", np.random.default_rng(0).normal(0, 0.1, 2400), 16000)
    with (tmp_path / "corpus/etc/an4_train.transcription").open("a") as file:
        file.write("ONE ONE ONE ONE (an9-a-b)\n")
    assert re.search("warning: .* too few frames .* an9-a-b", run())
    curves = scalars(tmp_path / "run")
    assert (tmp_path / "run/unalignable.txt").read_text() == "an9-a-b 2\n"
    assert sum(value for _, value in curves["train/unalignable"]) == 2
    assert all(np.isfinite(value) for tag in ("train/loss", "grad/norm", "dev/loss") for _, value in curves[tag])


def test_a_dev_utterance_with_an_unseen_phone_is_counted_and_named(run, tmp_path):
    (transcripts := tmp_path / "corpus/etc/an4_train.transcription").write_text(
        transcripts.read_text().replace("</s> (an0-e-b)", "ZOO </s> (an0-e-b)")
    )
    with (tmp_path / "corpus/etc/an4.dic").open("a") as file:
        file.write("ZOO Z UW\n")
    assert "dev/loss leaves out 1 of 4" in run()
    assert (tmp_path / "run/unalignable_dev.txt").read_text() == "an0-e-b\n"
    assert scalars(tmp_path / "run")["dev/unalignable"][-1][1] == 1


def test_a_run_that_learns_nothing_is_not_scored(run, tmp_path):
    assert "training diverged" in run("optim.lr=1e30", status=2)
    (tmp_path / "lexicon").write_text("".join(f"{word}{' a b' * 20}\n" for word in ("ONE", "TWO", "GO")))
    assert "nothing to learn from" in run(f"lang.lexicon={tmp_path / 'lexicon'}", status=2, exp="other")


def test_phones_keep_their_pdfs_beyond_the_limit_with_a_warning(run):
    assert re.search(r"warning: there are \d+ pdfs, not lang.max_pdfs=4", run("lang.max_pdfs=4", "--stop-stage", "3"))


@pytest.mark.parametrize(("text", "cure"), [("GO ONE\nGO TWO\n", "Put an id"), ("1 go one\n2 GO\n", "Match its case")])
def test_an_outside_text_without_ids_or_in_another_case_is_refused(run, tmp_path, text, cure):
    (tmp_path / "text").write_text(text)
    assert cure in run(f"lm.text={tmp_path / 'text'}", status=2)


@pytest.mark.slow
def test_words_without_a_pronunciation_are_reported_with_counts(run, tmp_path):
    (lexicon := tmp_path / "lexicon").write_text("ONE w ah n\nTWO t uw\nZOO z uw\n")
    err = run(f"lang.lexicon={lexicon}")
    (listing,) = tmp_path.glob("cache/lang/*/missing_words.txt")
    count = re.fullmatch(r"GO (\d+)\n", listing.read_text())[1]
    assert re.search(rf"warning: {count} of the \d+ training words have no pronunciation.* GO \({count}×\)", err)
    assert re.search(r"warning: 2 words cannot be recognised.*GO.*ZOO", err)
    lexicon.write_text("ONE w ah n\nTWO t uw\nGO g ow\n")
    assert "trained on other data" in run(f"lang.lexicon={lexicon}", status=2)
    lexicon.write_text("one w ah n\n")
    assert "lang.lexicon=letters" in run(f"lang.lexicon={lexicon}", status=2, exp="other")
    assert "Did you mean 'letters'" in run("lang.lexicon=letter", status=2, exp="other")


def test_letters_spell_the_words_of_an_outside_text(run, tmp_path):
    (tmp_path / "text").write_text("a GO NOW\nb NO QUIZ\n")
    err = run("lang.lexicon=letters", f"lm.text={tmp_path / 'text'}", "--stop-stage", "lang")
    (words,) = tmp_path.glob("cache/graph/*/words.txt")
    assert words.read_text().split()[2:-6:2] == ["GO", "NO", "NOW", "ONE", "TWO"]
    assert "3 words in 6 letters" in err and "QUIZ (1×)" in err
    assert "lm.arpa: nothing is not a file" in run("lm.arpa=nothing", status=2, exp="other")


def test_the_models_constraint_period_reaches_the_optimizer(run, tmp_path):
    run("model.constraint_period=3", "train.max_steps=5", "--stop-stage=train")
    assert [step for step, change in scalars(tmp_path / "run")["change/constraint"] if change] == [1, 4]
