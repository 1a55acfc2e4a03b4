import json
import os
import shutil

import pytest
import torch
import yaml
from asr.local.an4 import An4
from filelock import FileLock
from lhotse import CutSet, validate
from support import scalars, tone_recipe, write_tone_corpus

from asr.scoring import read_transcripts


@pytest.fixture
def run(asr_command, tmp_path):
    write_tone_corpus(tmp_path / "corpus", short_test_clips=[0, 640])
    return lambda *overrides, exp="run": asr_command(*tone_recipe(tmp_path, *overrides, exp=exp))


def entries(tmp_path):
    return [len(list((tmp_path / "cache" / stage).glob("*/done.json"))) for stage in ("prepare", "features", "lang")]


def test_a_run_limits_the_cached_cpu_kernels_unless_the_user_has(run, monkeypatch):
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "500")
    assert run("--stop-stage=download")[0] == 0
    assert (os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"], os.environ["LRU_CACHE_CAPACITY"]) == ("64", "500")


def test_a_run_leaves_the_promised_folder(run, tmp_path):
    status, out, _ = run("decode.blank_penalty=20")
    folder = tmp_path / "run"
    results, info = (json.loads((folder / name).read_text()) for name in ("results.json", "run.json"))
    assert status == 0 and f"an4/rnnt test: WER {results['test']['wer']:.2f}%" in out
    assert yaml.safe_load((folder / "config.yaml").read_text())["train"]["epochs"] == 2
    weights = torch.load(folder / "checkpoints/final.pt", weights_only=True)["model"]
    assert info["parameters"] == sum(value.numel() for key, value in weights.items() if "running" not in key)
    assert (info["ranks"], info["sharded_share"], info["packages"]["torch"]) == (1, 0, torch.__version__.split("+")[0])
    assert info["code"]["version"] and info["samples"] == 40
    for name in "dev", "test":
        scoring = (folder / results[name]["hyp"]).with_name("scoring_kaldi")
        for metric in "wer", "cer":
            assert (scoring / f"best_{metric}").read_text().startswith(f"%WER {results[name][metric]:.2f} [")
            assert {"per_utt", "per_spk", "ops"} < {path.name for path in (scoring / f"{metric}_details").iterdir()}
    # With that penalty every frame emits a word, so an empty hypothesis means that there were no frames.
    hyps = read_transcripts(folder / results["test"]["hyp"])
    assert [name for name, words in hyps.items() if not words] == ["short0-z-b", "short640-z-b"]
    per_utt = (folder / "decode/test/scoring_kaldi/wer_details/per_utt").read_text()
    assert "short0-z-b #csid 0 0 0 2" in per_utt and "short640-z-b #csid 0 0 0 2" in per_utt


def test_manifests_are_lhotses_and_dev_holds_whole_speakers(run, tmp_path):
    assert run("--stop-stage", "1")[0] == 0
    cuts = {path.name: CutSet.from_file(path).to_eager() for path in (tmp_path / "cache").rglob("*cuts*.jsonl.gz")}
    train, dev = cuts["cuts_train.jsonl.gz"], cuts["cuts_dev.jsonl.gz"]
    validate(train, read_data=True)
    assert (len(cuts), len(train), len(dev)) == (3, 20, 4) and not train.speakers & dev.speakers


@pytest.mark.slow
def test_the_cache_follows_content(run, tmp_path):
    def after(*overrides, exp):
        assert run(*overrides, "--stop-stage", "lang", exp=exp)[0] == 0
        return entries(tmp_path)

    assert after(exp="a") == after("optim=lamb", "seed=5", exp="b") == [1, 3, 1]
    assert after("features.num_mel_bins=23", exp="c") == [1, 6, 1]
    assert after("units=char", exp="d") == [1, 6, 2]
    audio = tmp_path / "corpus/wav/test/an0-z-b.wav"
    os.utime(audio, (1, 1))
    assert after(exp="a") == [1, 6, 2]
    audio.write_bytes(audio.read_bytes()[:-2] + b"\1\2")
    os.utime(audio, (1, 1))
    assert after(exp="a") == [2, 7, 2]
    shutil.move(tmp_path / "corpus", tmp_path / "moved")
    assert after(f"corpus.root={tmp_path / 'moved'}", exp="a") == [3, 7, 2]


def test_an_unfinished_or_cut_entry_is_built_again(run, tmp_path):
    run("--stop-stage", "2")
    files = list((tmp_path / "cache/features").glob("*/frames.f32"))
    whole = [path.read_bytes() for path in files]
    files[0].write_bytes(b"")
    files[1].write_bytes(bytes(len(whole[1])))
    files[1].with_name("done.json").unlink()
    assert run("--stop-stage", "2")[0] == 0 and [path.read_bytes() for path in files] == whole


def test_stages_run_one_at_a_time_and_name_what_is_missing(run, tmp_path):
    for stage, needed in enumerate(["prepare", "features", "lang", "train", "decode"], 1):
        if needed != "features":
            status, _, err = run("--stage", stage + 1, "--stop-stage", stage + 1)
            assert status == 2 and f"--stage {needed}" in err
        assert run("--stage", needed, "--stop-stage", needed)[0] == 0
    assert not (tmp_path / "run/results.json").exists()
    assert run("--stage", "6")[0] == 0 and (tmp_path / "run/results.json").exists()


def test_a_folder_is_refused_other_training_settings_and_takes_the_rest(run, tmp_path):
    run()
    stored = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*") if path.is_file()}
    status, _, err = run("seed=2", "optim.lr=0.5")
    assert status == 2 and "seed: 1 there, 2 now" in err and "optim.lr:" in err and "train.epochs" not in err
    assert all(path.read_bytes() == content for path, content in stored.items())
    status, _, err = run(
        "device=cpu", "train.workers=1", "log.flush_steps=1", "decode=greedy", "decode.blank_penalty=20"
    )
    changed = {path.name for path, content in stored.items() if path.read_bytes() != content}
    assert (
        status == 0
        and "hyp.txt" in changed
        and not any(name.startswith(("events", "final", "step")) for name in changed)
    )


@pytest.mark.slow
def test_a_run_stored_before_there_was_a_blank_prior_goes_on_without_one(run, tmp_path):
    run("model=tdnnf_tiny", "model.blank_prior=null")
    config, final = tmp_path / "run/config.yaml", tmp_path / "run/checkpoints/final.pt"
    stored, weights = yaml.safe_load(config.read_text()), final.read_bytes()
    del stored["model"]["blank_prior"]
    config.write_text(yaml.safe_dump(stored))
    info = json.loads((tmp_path / "run/run.json").read_text())
    info["overrides"].remove("model.blank_prior=null")  # such a run cannot have named the key
    (tmp_path / "run/run.json").write_text(json.dumps(info))
    for _ in "without the key", "with the null that the first call stores":
        status, _, err = run("model=tdnnf_tiny")
        assert status == 0 and "keeping model.blank_prior=null" in err and final.read_bytes() == weights
    status, _, err = run("model=tdnnf_tiny", "model.blank_prior=0.9")
    assert status == 2 and "model.blank_prior: None there, 0.9 now" in err
    assert run("model=tdnnf_tiny", exp="new")[0] == 0
    assert yaml.safe_load((tmp_path / "new/config.yaml").read_text())["model"]["blank_prior"] == 0.9


def test_a_folder_is_refused_other_training_data(run, tmp_path):
    run()
    transcripts = tmp_path / "corpus/etc/an4_train.transcription"
    transcripts.write_text(transcripts.read_text().replace("ONE", "TWO", 1))
    status, _, err = run()
    assert status == 2 and "trained on other data" in err


def test_a_refused_call_leaves_the_stored_settings(run, tmp_path):
    run()
    stored = (tmp_path / "run/config.yaml").read_text()
    assert run("corpus.root=typo", "decode.beam=9")[0] == 2 and (tmp_path / "run/config.yaml").read_text() == stored


@pytest.mark.slow
def test_scoring_alone_notices_changed_references_and_works_without_the_corpus(run, tmp_path):
    run()
    transcripts = tmp_path / "corpus/etc/an4_test.transcription"
    transcripts.write_text(transcripts.read_text().replace("ONE", "TWO", 1))
    assert run("--stage", "6")[0] == 2
    shutil.rmtree(tmp_path / "corpus")
    status, _, err = run("--stage", "6")
    assert status == 0 and "is taken as it is" in err


def test_audio_behind_a_link_is_found_and_twins_need_the_list(run, tmp_path):
    wav = tmp_path / "corpus/wav"
    shutil.move(wav / "test", tmp_path / "elsewhere")
    (wav / "test").symlink_to(tmp_path / "elsewhere")
    (wav / "train/loop").symlink_to(wav)
    assert run("--stop-stage", "1")[0] == 0
    shutil.copytree(wav / "test", wav / "noisy")
    assert "have the same name" in run("--stop-stage", "1")[2]
    listed = "".join(f"test/{path.stem}\n" for path in (wav / "test").iterdir())
    (tmp_path / "corpus/etc/an4_test.fileids").write_text(listed)
    assert run("--stop-stage", "1", f"cache_dir={tmp_path / 'new'}")[0] == 0
    cuts = CutSet.from_file(next((tmp_path / "new").rglob("cuts_test*")))
    assert {os.path.dirname(cut.recording.sources[0].source) for cut in cuts} == {str(wav / "test")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cut: cut.perturb_speed(1.25), "without transforms"),
        (lambda cut: cut.drop_supervisions(), "exactly one supervision"),
        (lambda cut: cut.map_supervisions(lambda each: each.trim(0.1)), "span just its supervision"),
    ],
)
def test_cuts_that_would_be_misread_are_refused(run, monkeypatch, change, message):
    prepare = An4.prepare
    monkeypatch.setattr(An4, "prepare", lambda *given: {k: list(map(change, v)) for k, v in prepare(*given).items()})
    status, _, err = run()
    assert status == 2 and message in err


def test_a_folder_that_is_busy_or_not_ours_is_refused(run, tmp_path):
    (tmp_path / "run").mkdir()
    with FileLock(tmp_path / "run/.lock"):
        assert "another process" in run()[2]
    (tmp_path / "run/config.yaml").write_text("mine")
    assert run()[0] == 2 and (tmp_path / "run/config.yaml").read_text() == "mine"


def test_a_later_format_is_refused(run, tmp_path):
    run("--stop-stage", "0")
    (tmp_path / "run/run.json").write_text('{"format": 99}')
    assert "format version 99" in run()[2]


def test_settings_that_failed_before_training_can_be_corrected_in_place(run):
    status, _, err = run("units=sentencepiece")
    assert status == 2 and "units.pieces=500" in err
    assert run("units=sentencepiece", "units.pieces=9", "loss.ctc_units=tokens")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("etc/an4_test.transcription", lambda old: old + b"GO\n", "an4_test.transcription:7: expected words"),
        ("etc/an4_test.transcription", lambda old: old + b"GO (an0-z-b)\n", ":7: the id 'an0-z-b' is there twice"),
        ("etc/an4_test.transcription", lambda old: old + b"GO (an9-z-b)\n", "no audio for 1 line(s)"),
        ("etc/an4.dic", lambda old: old.replace(b"GO G OW\n", b""), "lexicon lacks GO ("),
        ("wav/train/an1-a-b.wav", lambda old: b"", "an1-a-b.wav"),
        ("wav/train/an1-a-b.wav", lambda old: old[:3000], "an1-a-b.wav"),
    ],
)
def test_a_faulty_corpus_is_named(run, tmp_path, file, change, message):
    path = tmp_path / "corpus" / file
    path.write_bytes(change(path.read_bytes()))
    status, _, err = run()
    assert status == 2 and message in err.splitlines()[-1]


def test_utterances_set_aside_are_listed(run, tmp_path):
    _, _, err = run("train.max_seconds=0.7", "train.epochs=1")
    aside = (tmp_path / "run/set_aside.txt").read_text().splitlines()
    assert f"{len(aside)} of 20 training utterances are set aside" in err and "over train.max_seconds" in aside[0]
    assert scalars(tmp_path / "run")["train/samples"][-1][1] == 20 - len(aside)


@pytest.mark.slow
def test_features_from_audio_are_the_cached_ones(run, tmp_path):
    run("features.train_from=audio", "augment=none", exp="audio")
    assert entries(tmp_path)[1] == 2
    run("augment=none", exp="cached")
    first, second = ([value for _, value in scalars(tmp_path / exp)["train/loss"]] for exp in ("audio", "cached"))
    assert first == pytest.approx(second, rel=1e-3)
