"""`asr eval` on runs whose transcripts a release has stored."""

import json
import shutil
from pathlib import Path

import kaldialign
import pytest
import torch
import yaml

from asr.scoring import read_transcripts

TEST = "corpus/wav/test"
ONLY_GO = "\\data\\\nngram 1=3\n\\1-grams:\n-99 <s>\n-0.3 </s>\n-0.05 GO\n\\end\\\n"


@pytest.fixture
def evaluate(asr_command):
    """Runs `asr eval`, and gives its standard output and standard error."""

    def run(*arguments, status=0):
        found, out, err = asr_command("eval", *arguments)
        assert found == status, err
        return out, err

    return run


def results(folder):
    return json.loads((folder / "results.json").read_text())


def hypotheses(folder, name="test"):
    return read_transcripts(folder / results(folder)[name]["hyp"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def row(out, label):
    [line] = [line for line in out.splitlines() if line.startswith(f"{label}  ")]
    return line


def write_table(path, texts):
    """Write a CSV file with the first recordings of the test set, which get these transcripts."""
    audio = sorted(Path(TEST).absolute().glob("*.wav"))
    path.parent.mkdir(exist_ok=True)
    path.write_text("path,text\n" + "".join(f'{file},"{text}"\n' for file, text in zip(audio, texts, strict=False)))
    return path


@pytest.mark.parametrize("name", ["transducer", "chain_with_deltas", "lstm", "custom"])
def test_the_runs_own_sets_get_the_stored_results_and_the_run_is_unchanged(stored, evaluate, name):
    run = stored(name)
    before = contents(run)
    out, err = evaluate(run, "dev", "test")
    folder = run / "eval/default"
    for part in "dev", "test":
        assert hypotheses(folder, part) == hypotheses(run, part)
        now, then = results(folder)[part], results(run)[part]
        assert now.keys() == then.keys() and now["cer_counts"] == then["cer_counts"]
        assert f"{then['wer']:.2f}% [" in row(out, part) and f"{then['cer']:.2f}% [" in row(out, part)
    assert {path: data for path, data in contents(run).items() if run / "eval" not in path.parents} == before
    assert f"{run / 'checkpoints/final.pt'} (step 120, moving average" in out and "using the checkpoint" in err


@pytest.mark.parametrize("name", ["transducer", "chain"])
def test_own_files_need_neither_the_corpus_nor_the_cache(stored, evaluate, tmp_path, monkeypatch, name):
    run = stored(name)
    shutil.copytree(TEST, tmp_path / "clips")
    write_table(tmp_path / "calls.csv", ["Two, two!", "go go never", "one"])
    before = contents(run)
    monkeypatch.chdir(tmp_path)
    out, _ = evaluate(run, "clips/", "calls.csv", "--out", "out")
    found = results(tmp_path / "out")
    assert list(found) == ["format", "clips", "calls"] and row(out, "calls").split()[1:3] == ["3", "6"]
    assert (
        hypotheses(tmp_path / "out", "clips") == hypotheses(run)
        and found["clips"]["wer"] == results(run)["test"]["wer"]
    )
    said = ["TWO TWO", "GO GO NEVER", "ONE"]
    assert list(map(" ".join, read_transcripts(tmp_path / "out" / found["calls"]["ref"]).values())) == said
    pairs = zip(said, hypotheses(run).values(), strict=False)
    errors = sum(kaldialign.edit_distance(text.split(), heard)["total"] for text, heard in pairs)
    assert errors and found["calls"]["wer"] == round(100 * errors / 6, 2)
    assert contents(run) == before and not Path("cache").exists()


@pytest.mark.slow
def test_a_custom_run_normalises_as_it_was_trained_unless_told_otherwise(stored, evaluate, tmp_path):
    run = stored("custom")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["corpus"]["punctuation"] = "keep"
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    table = write_table(tmp_path / "calls.csv", ["One, two"])
    for out, more, expected in ("a", [], ["ONE,", "TWO"]), ("b", ["corpus.case=lower"], ["one,", "two"]):
        evaluate(run, table, "--out", tmp_path / out, *more)
        assert list(read_transcripts(tmp_path / out / "decode/calls/ref.txt").values()) == [expected]


def test_a_sweep_gives_one_table_whose_rows_are_those_of_single_decodings(stored, evaluate, asr_command, monkeypatch):
    run = stored("lstm")
    loads = []
    load = torch.nn.Module.load_state_dict
    monkeypatch.setattr(
        torch.nn.Module, "load_state_dict", lambda *given, **how: loads.append(1) or load(*given, **how)
    )
    out, err = evaluate(run, TEST, "dev", "-m", "decode.beam=1,2,8")
    assert (
        len(loads) == 1 and "brings decode=beam" in err and out.split()[:5] == ["Decoding", "test", "WER", "dev", "WER"]
    )
    heard = set()
    for beam in 1, 2, 8:
        folder = run / f"eval/decode=beam,decode.beam={beam}"
        alone = asr_command("transcribe", run, TEST, "decode=beam", f"decode.beam={beam}")[1]
        assert (folder / "decode/test/hyp.txt").read_text() == alone
        cells = [cell for cell in row(out, f"decode.beam={beam}").split() if cell.endswith("%")]
        assert cells == [f"{results(folder)[part]['wer']:.2f}%" for part in ("test", "dev")]
        heard.add(alone)
    assert len(heard) > 1


@pytest.mark.parametrize("weights", [["-m", "decode.lm_weights=9,10,100"], ["decode.lm_weights=[9,10,100]"]])
def test_lm_weights_give_a_row_each_and_a_tie_is_called_a_tie(stored, evaluate, asr_command, weights):
    run = stored("chain")
    out, _ = evaluate(run, TEST, *weights)
    for weight in 9, 10:
        swept = read_transcripts(run / f"decode/test/sweep/{weight}_0.0.txt")
        assert hypotheses(run / f"eval/decode.lm_weights={weight}") == swept
    heavy = run / "eval/decode.lm_weights=100"
    assert (heavy / "decode/test/hyp.txt").read_text() == asr_command(
        "transcribe", run, TEST, "decode.lm_weights=[100]"
    )[1]
    assert results(heavy)["test"]["wer"] > 0
    assert "Lowest WER on test: a tie between decode.lm_weights=9, decode.lm_weights=10." in out
    assert "insertion penalty 0.0, chosen on the run's dev set" in out


@pytest.mark.slow
def test_a_transducers_lm_weights_are_swept_and_a_single_best_row_is_named(stored, evaluate, tmp_path):
    run = stored("transducer")
    (tmp_path / "go.arpa").write_text(ONLY_GO)
    lm = f"lm.arpa={tmp_path / 'go.arpa'}", "decode.fusion_bonus=0"
    out, _ = evaluate(run, TEST, "-m", "decode.fusion_weight=0,50", *lm, "--out", tmp_path / "out")
    plain, fused = sorted((tmp_path / "out").glob("decode*"))
    assert hypotheses(plain) == hypotheses(run)
    assert {word for words in hypotheses(fused).values() for word in words} <= {"GO"}
    assert "Lowest WER on test: decode.fusion_weight=0." in out


@pytest.mark.slow
def test_a_folder_that_is_older_than_a_key_holds_that_keys_default(stored, evaluate, tmp_path):
    run = stored("transducer")
    evaluate(run, TEST, "--out", tmp_path / "out")
    path = tmp_path / "out/eval.json"
    record = json.loads(path.read_text())
    del record["decoding"]["decode.copies"]
    record["settings"]["decode"].pop("copies", None)
    path.write_text(json.dumps(record))
    _, err = evaluate(run, TEST, "decode.copies=3", "--out", tmp_path / "out", status=2)
    assert "decode.copies is 1 there and 3 now" in err
    evaluate(run, TEST, "--out", tmp_path / "out")


@pytest.mark.slow
def test_no_results_replace_those_of_other_weights_or_of_another_set(stored, evaluate, tmp_path):
    run = stored("transducer")
    first, second = (write_table(tmp_path / folder / "calls.csv", ["two", folder]) for folder in ("one", "go"))
    evaluate(run, first)
    evaluate(run, TEST)
    evaluate(run, first)
    assert results(run / "eval/default").keys() == {"format", "calls", "test"}
    evaluate(run, first, "--out", tmp_path / "out")
    kept = contents(run / "eval/default") | contents(tmp_path / "out")

    assert str(run / "eval/default,try=2") in evaluate(run, second)[0]
    assert "another set called 'calls'" in evaluate(run, second, "--out", tmp_path / "out", status=2)[1]
    assert (
        "decode.beam is 4 there and 2 now"
        in evaluate(run, first, "decode.beam=2", "--out", tmp_path / "out", status=2)[1]
    )
    assert "which `asr eval` did not write" in evaluate(run, first, "--out", run, status=2)[1]
    shutil.copy(run / "checkpoints/best.pt", run / "checkpoints/final.pt")
    assert str(run / "eval/default,try=3") in evaluate(run, TEST)[0]
    assert contents(run / "eval/default") | contents(tmp_path / "out") == kept


@pytest.mark.slow
def test_each_swept_checkpoint_is_the_one_that_is_named(stored, evaluate):
    run = stored("transducer")
    state = torch.load(run / "checkpoints/best.pt")
    state["average"]["joint.output.bias"][0] = 1e3  # this model says nothing
    torch.save(state | {"step": 77}, run / "checkpoints/best.pt")
    out, _ = evaluate(run, TEST, "-m", "decode.checkpoint=best,final")
    assert "100.00%" in row(out, "decode.checkpoint=best") and "best.pt (step 77," in out
    assert hypotheses(run / "eval/decode.checkpoint=final") == hypotheses(run)
    record = json.loads((run / "eval/decode.checkpoint=best/eval.json").read_text())
    assert (record["format"], record["checkpoint"]["name"], record["checkpoint"]["steps"]) == (1, "best.pt", [77])


def test_one_utterance_gets_no_interval(stored, evaluate, asr_command, tmp_path):
    run = stored("transducer")
    out, _ = evaluate(run, write_table(tmp_path / "single.csv", ["go go go go"]))
    assert "[" not in row(out, "single") and "A set of one utterance has no interval." in out
    assert results(run / "eval/default")["single"]["wer_interval"] is None
    status, out, _ = asr_command("compare", run / "eval")
    assert status == 0 and "[" not in row(out, "an4/rnnt")


def test_an_unusable_utterance_stops_the_call_or_is_counted(stored, evaluate, tmp_path):
    run = stored("transducer")
    clips = shutil.copytree(TEST, tmp_path / "clips")
    (clips / "an2-z-b.wav").write_bytes(b"no audio")
    _, err = evaluate(run, "dev", clips, status=2)
    assert "an2-z-b" in err and "corpus.skip_bad=true" in err and not (run / "eval").exists()
    out, _ = evaluate(run, clips, "corpus.skip_bad=true")
    assert "1 utterance(s) of clips are not scored" in out and row(out, "clips").split()[1] == "5"
    assert (run / "eval/default/decode/clips/set_aside.txt").read_text().startswith("an2-z-b ")


@pytest.mark.slow
def test_a_manifests_commands_run_only_if_this_call_allows_them(stored, evaluate, tmp_path):
    run = stored("custom")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["corpus"]["allow_commands"] = True
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "piped").mkdir()
    (tmp_path / "piped/wav.scp").write_text(f"a touch {tmp_path / 'ran'}; cat {Path(TEST).absolute()}/an4-z-b.wav |\n")
    (tmp_path / "piped/text").write_text("a GO\n")
    assert "corpus.allow_commands=true" in evaluate(run, tmp_path / "piped", status=2)[1]
    assert not (tmp_path / "ran").exists()
    assert row(evaluate(run, tmp_path / "piped", "corpus.allow_commands=true")[0], "piped").split()[1] == "1"


def test_any_part_of_librispeech_is_read_without_the_training_set(stored, evaluate, tmp_path):
    run = stored("lstm")
    chapter = tmp_path / "LibriSpeech/test-other/5/7"
    chapter.mkdir(parents=True)
    said = read_transcripts(run / "decode/test/ref.txt")
    for number, name in enumerate(said):
        shutil.copy(f"{TEST}/{name}.wav", chapter / f"5-7-{number}.wav")
    lines = [f"5-7-{number} {' '.join(words)}\n" for number, words in enumerate(said.values())]
    (chapter / "5-7.trans.txt").write_text("".join(lines))
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["corpus"] = {"_target_": "asr.local.librispeech.LibriSpeech", "root": "moved"}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    evaluate(run, "test-other", f"corpus.root={tmp_path / 'LibriSpeech'}")
    assert results(run / "eval/default")["test-other"]["wer_counts"] == results(run)["test"]["wer_counts"]


@pytest.mark.slow
def test_a_set_that_is_held_out_of_changed_data_is_refused(stored, evaluate, tmp_path, monkeypatch):
    run = stored("custom")
    shutil.copytree("corpus", tmp_path / "corpus")
    monkeypatch.chdir(tmp_path)
    for path in Path("corpus/wav/train").glob("*-a-b.*"):
        path.unlink()
    assert "trained on other data" in evaluate(run, "test", status=2)[1]


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ("decode=beam", "name the sets"),
        ("./calls.csv", "does not exist"),
        ("tset", "Did you mean 'test'"),
        (f"test {TEST}", "would share the name 'test'"),
        ("test decode.beam=2,4", "add -m"),
        ("test -m device=cpu,auto", "Only these can be swept: decode, its keys, lm.arpa"),
        ("test -m decode.beam=2,0", "at least 1"),
        ("test -m decode.checkpoint=final,worst", "Choose from best, final"),
        ("test optim.lr=1", "cannot be set for a trained model"),
        ("test corpus.test=x", "Name each set without a key"),
        ("test --out corpus/etc/an4.dic/out", "Name another folder"),
    ],
)
def test_wrong_arguments_get_their_cure_and_nothing_is_written(stored, evaluate, arguments, cure):
    run = stored("transducer")
    out, err = evaluate(run, *arguments.split(), status=2)
    assert cure in err and not out and not (run / "eval").exists()


@pytest.mark.slow
def test_results_of_a_newer_format_are_not_written_over(stored, evaluate):
    run = stored("transducer")
    evaluate(run, TEST)
    record = run / "eval/default/eval.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    assert "Upgrade asr" in evaluate(run, TEST, status=2)[1]


@pytest.mark.slow
def test_a_run_that_is_trained_further_and_averaged_keeps_each_evaluation(stored, evaluate, asr_command):
    run = stored("transducer", "stopped")
    for steps in 120, 124:
        status, _, err = asr_command("run", f"exp_dir={run}", f"train.max_steps={steps}")
        assert status == 0, err
        assert f"final.pt (step {steps}," in evaluate(run, "test")[0]
    assert hypotheses(run / "eval/default,try=2") == hypotheses(run)
    assert asr_command("average", run, "--last", 2)[0] == 0
    assert "average.pt (steps 120, 124," in evaluate(run, "test", "decode.checkpoint=average")[0]
    assert "Groups: 3" in asr_command("compare", run / "eval")[1]
