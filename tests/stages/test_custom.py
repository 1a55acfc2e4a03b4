import gzip
import json
import shutil
from dataclasses import replace

import lhotse
import numpy as np
import pytest
import yaml
from own_data import TINY, command, settings_of, speak, write_folder
from support import ROOT

from asr.audio.faults import AudioFault
from asr.audio.probe import Probe, probe_file
from asr.compose import compose
from asr.corpora.clips import Clip
from asr.families import family_of
from asr.families.profile import Profile
from asr.features.fbank import FeatureSettings
from asr.graphs.pronouncer import Pronouncer
from asr.settings import Settings, flatten
from asr.stages import automatic, sizing


def test_three_formats_give_identical_manifests(asr_command, tmp_path):
    rows = write_folder(tmp_path / "data")
    (tmp_path / "kaldi").mkdir()
    for name, column in {"wav.scp": 1, "text": 2, "utt2spk": 3}.items():
        (tmp_path / "kaldi" / name).write_text("".join(f"{row[0]} {row[column]}\n" for row in rows[::-1]))
    lines = [json.dumps({"audio_filepath": f"data/{s}/{p.name}", "text": t, "speaker": s}) for _, p, t, s in rows]
    (tmp_path / "nemo.json").write_text("\n".join(lines))
    for data in "data", "kaldi", "nemo.json":
        status, _, err = asr_command(*command(tmp_path, "tdnn", "--stop-stage=prepare", data=data, exp=f"exp/{data}"))
        assert status == 0, err
    for name in "train", "dev", "test":
        paths = list(tmp_path.glob(f"cache/prepare/*/cuts_{name}.jsonl.gz"))
        assert len(paths) == 3 and len({gzip.decompress(path.read_bytes()) for path in paths}) == 1
        lhotse.validate(lhotse.load_manifest(paths[0]), read_data=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["rnnt", "tdnn"])
def test_single_words_at_8_khz_with_more_letters_than_frames_are_learnt(asr_command, tmp_path, family):
    write_folder(tmp_path / "data", ("one", "seventeen"), each=10, length=1, rate=8000, word_seconds=0.07)
    for path in tmp_path.glob("data/*/*.wav"):  # the model removes each clip's mean, and a lone tone with it
        speak(path, f"{path.with_suffix('.txt').read_text()} go", 8000, 0.075)
    status, _, err = asr_command(*command(tmp_path, family, *TINY, "train.epochs=20", "train.validate_epochs=20"))
    assert status == 0, err
    assert json.loads((tmp_path / "run/results.json").read_text())["test"]["wer"] == 0
    assert not json.loads((tmp_path / "run/data_report.json").read_text())["set_aside"]["train"]
    assert not (tmp_path / "run/unalignable.txt").exists()
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    if family == "rnnt":
        assert Settings.parse(stored).features == FeatureSettings() and stored["model"]["input_bins"] == 58

    # The run keeps its choices and its held-out speakers, with another test set and without the data.
    write_folder(tmp_path / "other", speakers=1)
    same = *TINY, "train.epochs=20"
    status, _, err = asr_command(*command(tmp_path, family, *same, f"corpus.test={tmp_path / 'other'}"))
    assert status == 0 and "keeping the automatic settings" in err and "final.pt" in err, err
    shutil.rmtree(tmp_path / "data")
    assert asr_command(*command(tmp_path, family, *same, f"corpus.test={tmp_path / 'other'}", "--stage=score"))[0] == 0


def test_the_report_accounts_for_every_utterance(asr_command, tmp_path):
    rows = write_folder(tmp_path / "data", speakers=3)
    extra = {
        "short": (0.03, "go"),
        "long": (3, "go"),
        "fast": (0.15, "seventeen"),
        "empty": (1, "?"),
        "lost": (1, "go"),
    }
    for name, (seconds, text) in extra.items():
        speak(tmp_path / f"data/s0/{name}.wav", word_seconds=seconds).with_suffix(".txt").write_text(text)
    (tmp_path / "data/s0/lost.wav").unlink()
    speak(tmp_path / "data/s0/unsaid.wav")
    shutil.copy(rows[0][1], tmp_path / "copy.wav")
    speak(tmp_path / "new.wav", "two")
    (tmp_path / "test.csv").write_text("path,text,speaker\ncopy.wav,One ZWEI!,s0\nnew.wav,zwei,t\n")
    given = [f"corpus.{name}={tmp_path / 'test.csv'}" for name in ("dev", "test")]
    arguments = command(tmp_path, "rnnt", *given, "units=char", "train.max_seconds=2", "--stop-stage=lang")
    status, _, err = asr_command(*arguments)
    assert status == 2 and "'lost'" in err and not (tmp_path / "run").exists()
    status, _, err = asr_command(*arguments, "corpus.skip_bad=true")
    assert status == 0 and "warning: 1 utterances of test are also in train" in err and "share 1 speakers: s0" in err
    report = json.loads((tmp_path / "run/data_report.json").read_text())
    train, test = report["sets"]["train"], report["sets"]["test"]
    assert (train["utterances"], train["kept"], train["set_aside"], train["speakers"]) == (18, 12, 6, 3)
    assert train["hours"] == pytest.approx(12 * 0.6 / 3600) and train["seconds"]["longest"] == 0.6
    assert (test["commonest_unknown_words"], test["words_without_units"]) == ({"zwei": 2}, 2)
    reasons = {row["id"]: row["reason"] for row in report["set_aside"]["train"]}
    expected = "min_seconds", "max_seconds", "4 frames for 10 labels", "empty", "missing", "no transcript"
    for name, reason in zip([*extra, "unsaid"], expected, strict=True):
        assert reason in reasons[name] and f"{name}: {reasons[name]}" in (tmp_path / "run/data_report.txt").read_text()


@pytest.mark.slow
def test_a_started_run_keeps_setting_aside_audio_that_a_newer_decoder_reads(asr_command, tmp_path, monkeypatch):
    def older_decoder(path, copy):
        if path.endswith("-0.wav"):
            raise AudioFault("not readable as audio")
        return probe_file(path, copy)

    def set_aside(exp):
        return [
            row["id"] for row in json.loads((tmp_path / exp / "data_report.json").read_text())["set_aside"]["train"]
        ]

    write_folder(tmp_path / "data")
    short = (
        *TINY,
        "corpus.skip_bad=true",
        "units=char",
        "train.max_steps=2",
        "train.checkpoint_steps=1",
        "kernels=torch",
    )
    arguments = command(tmp_path, "rnnt", *short)
    with monkeypatch.context() as patch:
        patch.setattr("asr.corpora.probe_store.probe_file", older_decoder)
        assert asr_command(*arguments, "--stop-stage=train")[0] == 0
    status, _, err = asr_command(*arguments, "--stage=decode")
    assert status == 0, err

    for name in "final.pt", "step-000000002.pt":
        (tmp_path / "run/checkpoints" / name).unlink()
    shutil.rmtree(tmp_path / "cache")
    status, _, err = asr_command(*arguments)
    assert status == 0 and "resuming after step 1" in err, err
    assert set_aside("run") == [f"s{number}-0" for number in range(6)]

    assert asr_command(*command(tmp_path, "rnnt", *short, "--stop-stage=lang", exp="new"))[0] == 0
    assert set_aside("new") == []


def test_text_without_spaces_is_trained_and_scored_by_character(asr_command, tmp_path):
    draw = np.random.default_rng(0)
    for _, path, _, _ in write_folder(tmp_path / "data"):
        path.with_suffix(".txt").write_text("{}{}，{}{}。".format(*draw.choice(list("广州市房地产"), 4)), "utf-8")
    assert settings_of(tmp_path, "rnnt").units.kind == "char"
    status, _, err = asr_command(*command(tmp_path, "tdnn", *TINY, "train.epochs=1"))
    assert status == 0 and "6 words in 6 letters" in err and "decode.choose_by=cer" in err, err
    assert json.loads((tmp_path / "run/results.json").read_text())["test"]["cer_counts"]["tokens"] == 16


def test_a_lexicon_and_lm_text_get_the_transcripts_normalisation(asr_command, tmp_path):
    write_folder(tmp_path / "data")
    (tmp_path / "lexicon").write_text("ONE W AH N\nTWO T UW\nGO G OW\nNO N OW\n")
    (tmp_path / "lm").write_text("1 One, two; GO!\n2 No.\n")
    files = f"lang.lexicon={tmp_path / 'lexicon'}", f"lm.text={tmp_path / 'lm'}"
    status, _, err = asr_command(*command(tmp_path, "tdnn", *files, "--stop-stage=lang"))
    assert status == 0 and "has 4 words" in err and "warning" not in err, err


def test_choices_are_printed_and_stored_and_overrides_win(tmp_path, capsys):
    write_folder(tmp_path / "data")
    chosen = settings_of(tmp_path, "rnnt")
    printed = capsys.readouterr().err.splitlines()[-1].split()
    assert f"train.epochs={chosen.train.epochs}" in printed and settings_of(tmp_path, "rnnt", *printed) == chosen
    assert {key for key, value in flatten(chosen.values).items() if value == "auto"} <= {
        "device", "kernels.default", "train.precision", "log.mlperf", "lang.lexicon",
    }  # fmt: skip
    own = settings_of(tmp_path, "rnnt", "model=tdnnf_tiny", "units.kind=char", "train.epochs=3")
    assert (own.model.width, own.units.kind, own.train.epochs) == (128, "char", 3)
    page = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [key for key in chosen.values["corpus"] if f"corpus.{key}" not in page] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("custom/rnnt", "add corpus.train=PATH"),
        ("custom/tdnn corpus.train=nowhere", "corpus.train: nowhere does not exist"),
        ("custom/tdnn corpus.train=.", "holds no wav.scp"),
        ("custom/tdnn corpus.train=nowhere corpus.case=lowr", "Did you mean 'lower'"),
        ("an4/rnnt train.epochs=auto", "needs corpus=custom"),
    ],
)
def test_wrong_settings(asr_command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, _, err = asr_command("run", *arguments.split())
    assert (status, err.count("\n")) == (2, 1) and message in err and not list(tmp_path.iterdir())


def test_the_chain_decoders_automatic_keys_need_no_value_with_another_corpus(tmp_path):
    keys = ["decode.copies", "decode.phone_penalty", "decode.xent_share", "lm.letter_order"]
    settings = compose("an4/tdnn", [f"exp_dir={tmp_path}", *(f"{key}=auto" for key in keys)])
    assert [flatten(settings.values)[key] for key in keys] == [1, 0, 0, None]


@pytest.mark.parametrize(("family", "recipe"), [("transducer", "rnnt"), ("chain", "tdnn")])
def test_more_data_gets_a_larger_model_for_fewer_epochs(tmp_path, family, recipe):
    draw, write = np.random.default_rng(0), write_folder(tmp_path / "data")
    words = ["".join(draw.choice(list("abcdefghijkl"), draw.integers(2, 7))) for _ in range(2000)]
    clip = Clip("u", "", None, "r", Probe(str(write[0][1]), 1, 16000, 1, 0), 0, 0, 0)
    settings = settings_of(tmp_path, recipe)
    base, sizes, epochs = settings.values, [], []
    for hours in 0.5, 5, 100, 1000:
        clips = [replace(clip, text=" ".join(draw.choice(words, 8)), duration=hours * 12) for _ in range(300)]
        profile = Profile.of(clips)
        chosen = sizing.model_sizes(family, hours) | sizing.training_settings(profile)
        chosen |= family_of(settings).automatic_settings(profile, str.lower, None)
        assert chosen.keys() <= automatic.stand_ins().keys()
        assert chosen.get("units.kind", chosen.get("lang.lexicon")) in ("sentencepiece", "letters")
        model = {key[6:]: value for key, value in chosen.items() if key.startswith("model.")}
        built = Settings.parse(base | {"model": base["model"] | model}).model.build(80, 50, 50)
        sizes.append(sum(param.numel() for param in built.parameters()))
        epochs.append(chosen["train.epochs"])
    assert sizes == sorted(set(sizes)) and epochs[0] > epochs[-1]


def test_frequent_and_hurried_words_get_phones_of_their_own():
    texts = ["W TWO"] * 20 + ["TWELVE", "EIGHTEEN", "TOO FAST"]
    lexicon = Pronouncer.of_words(texts, [50] * 21 + [5, 5]).lexicon().pronunciations
    assert {word: len(phones) for word, (phones,) in lexicon.items()} == dict(
        W=2, TWO=3, TWELVE=6, EIGHTEEN=3, TOO=2, FAST=2
    )
    assert lexicon["TWELVE"] == [list("TWELVE")] and "W" not in lexicon["W"][0] + lexicon["TWO"][0]
