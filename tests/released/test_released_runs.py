"""Runs that a release stored still open, transcribe alike, resume, and start as they did then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from released import stored_runs
from released.stored_runs import STEPS, STOP_STEP

from asr.compose import compose
from asr.studies.runs import read_run

STORED = sorted(path.parent for path in Path(__file__).parent.glob("*/*/expected.json"))
each_stored_run = pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
# A new run gets the corrected value of these settings, and a stored run keeps its own.
CORRECTED_SINCE = {"lstm": ["train.buckets=6"], "chain": ["optim.max_change_per_layer=0.75", "optim.max_change=1.5"]}


@pytest.fixture(autouse=True)
def _working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored_runs.write_corpus(Path("corpus"))


def expected_of(stored):
    return json.loads((stored / "expected.json").read_text())


def assert_same_curves(found, expected):
    """Another processor rounds differently, and each step magnifies that."""
    for tag, values in expected.items():
        assert found[tag][0] == pytest.approx(values[0], rel=1e-4), tag
        assert found[tag] == pytest.approx(values, rel=1e-2), tag


def test_both_families_are_stored():
    assert {"transducer", "chain"} <= {path.name for path in STORED}


@each_stored_run
@pytest.mark.parametrize("state", ["finished", "stopped"])
def test_it_transcribes_alike(stored, state):
    expected = expected_of(stored)[state]
    assert any(expected.values())
    assert stored_runs.transcripts(stored / state, Path("corpus")) == expected


@each_stored_run
def test_a_stopped_run_resumes_by_its_old_command(stored, asr_command):
    shutil.copytree(stored / "stopped", "run")
    status, _, err = asr_command(*stored_runs.command(stored.name))
    assert status == 0 and f"resuming after step {STOP_STEP}" in err, err
    expected = expected_of(stored)
    assert_same_curves(stored_runs.curves(Path("run"), range(STOP_STEP + 1, STEPS + 1)), expected["last_steps"])
    assert Path("run/decode/test/hyp.txt").read_text() == (stored / "finished/decode/test/hyp.txt").read_text()
    assert stored_runs.cache_keys(Path("cache")) == expected["cache_keys"]


@pytest.mark.slow
@each_stored_run
def test_a_finished_run_is_left_as_it_is(stored, asr_command):
    shutil.copytree(stored / "finished", "run")
    status, _, err = asr_command(*stored_runs.command(stored.name))
    assert status == 0 and "reusing run/decode/test" in err, err
    assert Path("run/checkpoints/final.pt").read_bytes() == (stored / "finished/checkpoints/final.pt").read_bytes()
    now, then = (json.loads((folder / "results.json").read_text()) for folder in (Path("run"), stored / "finished"))
    assert (now["dev"]["wer"], now["test"]["cer"]) == (then["dev"]["wer"], then["test"]["cer"])


@pytest.mark.slow
@each_stored_run
def test_the_old_command_still_takes_the_same_first_steps(stored, asr_command):
    with stored_runs.stop_after(3):
        status, _, err = asr_command(*stored_runs.command(stored.name), *CORRECTED_SINCE.get(stored.name, []))
    assert status == 1 and "checkpoint after step 3" in err, err
    assert_same_curves(stored_runs.curves(Path("run"), range(1, 4)), expected_of(stored)["first_steps"])
    now = torch.load("run/checkpoints/step-000000003.pt")["model"]
    then = torch.load(stored / "finished/checkpoints/final.pt")["model"]
    assert [(name, value.shape) for name, value in now.items()] == [(name, value.shape) for name, value in then.items()]


def test_zeros_do_not_matter_to_a_released_model_unless_they_are_kept(asr_command):
    stored = Path(__file__).parent / "22267bf/transducer/finished"
    files = sorted(Path("corpus/wav/test").glob("*.wav"))
    for path in files:
        # Zeros at the very start would become room tone, which changes a word of this barely trained model.
        samples = np.insert(soundfile.read(path, dtype="int16")[0], [480] * 1600, 0)
        soundfile.write(path, np.pad(samples, (0, 16000)), 16000)
    expected = (stored / "decode/test/hyp.txt").read_text()
    _, out, err = asr_command("transcribe", stored, *files)
    assert out == expected and err.count("features.digital_silence=keep") == 1
    assert (
        asr_command("eval", stored, "corpus/wav/test", "--out=out", "-m", "features.digital_silence=cut,keep")[0] == 0
    )
    assert [path.read_text() == expected for path in sorted(Path("out").rglob("hyp.txt"))] == [True, False]
    assert asr_command("eval", stored, "corpus/wav/test", "--out=plain")[0] == 0
    assert next(Path("plain").rglob("hyp.txt")).read_text() == expected


def test_a_run_that_is_fine_tuned_from_a_released_one_cuts_digital_silence():
    source = Path(__file__).parent / "22267bf/lstm/finished"
    features = compose("an4/rnnt", ["corpus.root=corpus", "loss.ctc_weight=0", f"train.init_from={source}"]).features
    assert (features.num_mel_bins, features.digital_silence) == (16, "cut")


def test_stored_runs_can_be_compared(asr_command):
    status, out, err = asr_command("compare", *(path / "finished" for path in STORED if path.name.startswith("chain")))
    assert status == 0 and "WER" in out, err


def test_a_comparison_has_the_settings_that_a_released_run_was_decoded_with(asr_command):
    shutil.copytree(Path(__file__).parent / "22267bf/chain/finished", "run")
    status, _, err = asr_command(*stored_runs.command("chain"), "decode.copies=3", "--stop-stage=train")
    assert status == 0 and "copies: 3" in Path("run/config.yaml").read_text(), err
    assert read_run(Path("run")).settings["decode.copies"] == 1
