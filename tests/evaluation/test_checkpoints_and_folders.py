"""Transcribing and exporting say which weights they use, and `asr transcribe` takes folders."""

import hashlib
import os
import shutil
import signal

import onnx
import pytest
import torch

from asr import Recognizer
from asr.export import layouts
from asr.families.trained import TrainedRun
from asr.runs.weights import load_weights
from asr.scoring import read_transcripts

TEST = "corpus/wav/test"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def listing(folder):
    return {path: path.is_file() and sha256(path) for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("state", "overrides", "name", "words"),
    [
        ("finished", [], "final.pt", "step 120, moving average"),
        ("finished", ["decode.averaged=false"], "final.pt", "step 120, weights without"),
        ("stopped", [], "step-000000114.pt", "step 114, moving average"),
    ],
)
def test_transcribe_and_the_recognizer_name_their_checkpoint(stored, asr_command, state, overrides, name, words):
    path = stored("transducer", state) / "checkpoints" / name
    run = path.parents[1]
    assert f"using the checkpoint {path} ({words}" in asr_command("transcribe", run, TEST, *overrides)[2]
    checkpoint = Recognizer(run, overrides).checkpoint
    expected = path, sha256(path), not overrides
    path.unlink()  # as training does with an old checkpoint
    assert (checkpoint.path, checkpoint.sha256, checkpoint.averaged) == expected


def test_a_checkpoint_that_is_replaced_while_it_is_read_is_read_again(stored, monkeypatch):
    final = stored("transducer") / "checkpoints/final.pt"
    newer = torch.load(final, weights_only=True)
    newer["average"]["joint.output.bias"] += 1
    torch.save(newer, final.with_name("newer"))

    def read_and_replace(*arguments):
        load_weights(*arguments)
        monkeypatch.setattr("asr.families.trained.load_weights", load_weights)
        final.with_name("newer").replace(final)

    monkeypatch.setattr("asr.families.trained.load_weights", read_and_replace)
    _, model, used = TrainedRun(final.parents[1], []).load()
    assert used.sha256 == sha256(final)
    assert torch.equal(model.joint.output.bias, newer["average"]["joint.output.bias"])


def test_an_export_records_its_checkpoint_in_every_file(stored, asr_command, tmp_path):
    run = stored("transducer")
    best = run / "checkpoints/best.pt"
    status, _, err = asr_command("export", run, tmp_path / "out", "decode.checkpoint=best", "decode.averaged=false")
    assert status == 0 and f"using the checkpoint {best}" in err
    expected = {
        "checkpoint": "best.pt",
        "checkpoint_sha256": sha256(best),
        "checkpoint_steps": str(torch.load(best)["step"]),
        "checkpoint_averaged": "false",
    }
    for part in "encoder", "decoder", "joiner":
        recorded = {each.key: each.value for each in onnx.load(tmp_path / f"out/{part}.onnx").metadata_props}
        assert recorded.items() >= expected.items()


@pytest.mark.parametrize("has_earlier_export", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sigterm_in_an_export_leaves_all_as_it_was(stored, asr_command, tmp_path, monkeypatch, has_earlier_export):
    run, out = stored("transducer"), tmp_path / "exports/new/mine"
    if has_earlier_export:
        assert asr_command("export", run, out, "decode.averaged=false")[0] == 0
    before = listing(tmp_path)

    def stop_instead_of_checking(model, bins, graphs):
        assert list(out.glob(".export-*/encoder.onnx"))
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(layouts, "check_graphs", stop_instead_of_checking)
    status, printed, err = asr_command("export", run, out)
    assert (status, printed) == (1, "") and "interrupted" in err and listing(tmp_path) == before


def test_a_folder_is_transcribed_at_any_depth_under_the_ids_of_eval(stored, asr_command, tmp_path):
    run, calls = stored("chain"), tmp_path / "calls"
    sources = {"monday/a": "an0-z-b", "tuesday/a": "an1-z-b", "tuesday/late/b c": "an2-z-b", ".trash/d": "an3-z-b"}
    for name, source in sources.items():
        (calls / name).parent.mkdir(parents=True)
        shutil.copy(f"{TEST}/{source}.wav", calls / f"{name}.WAV")
        shutil.copy(f"{TEST}/{source}.txt", calls / f"{name}.txt")
    heard = read_transcripts(run / "decode/test/hyp.txt")
    expected = {"monday-a": heard["an0-z-b"], "tuesday-a": heard["an1-z-b"], "b_c": heard["an2-z-b"]}

    status, out, err = asr_command("transcribe", run, calls)
    assert status == 0 and "3 audio file(s), and 3 other file(s)" in err
    assert {name: words for name, *words in map(str.split, out.splitlines())} == expected
    assert asr_command("transcribe", run, calls, "--out", tmp_path / "out")[0] == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {f"{name}.hyp.txt" for name in expected}
    assert asr_command("eval", run, calls)[0] == 0
    assert read_transcripts(run / "eval/default/decode/calls/hyp.txt") == expected

    status, _, err = asr_command("transcribe", run, run / "lang")
    assert status == 2 and "holds no audio" in err
