"""Code in a run's folder runs only when the user asks for it."""

import shutil
import sys

import pytest
import yaml
from support import ROOT

from asr import Recognizer
from asr.errors import UserError
from asr.runs import RunFolder, earlier

MODULE = """
from pathlib import Path
from asr.models.transducer import TdnnfTransducer as Model
Path({mark!r}).touch()
"""


@pytest.fixture
def run_with_class(tmp_path, monkeypatch):
    """Makes the run tmp_path/theirs, whose model is in `file`. Gives the file that running that code leaves."""

    def make(file, module, importable):
        shutil.copytree(ROOT / "tests/released/22267bf/transducer/finished", tmp_path / "theirs")
        config = yaml.safe_load((tmp_path / "theirs/config.yaml").read_text())
        config["model"]["_target_"] = f"{module}.Model"
        (tmp_path / "theirs/config.yaml").write_text(yaml.safe_dump(config))
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(MODULE.format(mark=str(tmp_path / "ran")))
        monkeypatch.syspath_prepend(tmp_path / importable)  # as `python -m asr` does with the working folder
        return tmp_path / "ran"

    yield make
    for name in [name for name in sys.modules if name.partition(".")[0] in ("theirs", "their_model")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "module", "importable"),
    [
        ("theirs/their_model.py", "their_model", "theirs"),
        ("theirs/code/their_model.py", "theirs.code.their_model", "."),
        ("theirs/__init__.py", "theirs.absent", "."),
    ],
)
def test_no_command_runs_a_module_of_the_runs_folder(asr_command, run_with_class, tmp_path, file, module, importable):
    mark = run_with_class(file, module, importable)
    run = tmp_path / "theirs"
    for command in (
        ["transcribe", run, "a.wav"],
        ["export", run, tmp_path / "out"],
        ["eval", run, "test"],
        ["run", f"exp_dir={run}", "--stage", "decode"],
        ["run", f"train.init_from={run}", f"exp_dir={tmp_path / 'tuned'}", f"cache_dir={tmp_path / 'cache'}"],
    ):
        status, _, err = asr_command(*command)
        assert status == 2 and str(tmp_path / file) in err and "ASR_TRUST_RUN_CODE=1" in err, command
    with pytest.raises(UserError, match="ASR_TRUST_RUN_CODE=1"):
        Recognizer(run)
    assert asr_command("compare", run)[0] == 0
    assert not mark.exists()


def test_an_earlier_model_does_not_run_a_module_of_the_run_that_keeps_it(run_with_class, tmp_path):
    mark = run_with_class("theirs/their_model.py", "their_model", "theirs")
    kept = earlier.keep_finished_model(RunFolder(tmp_path / "theirs"))
    with pytest.raises(UserError, match="ASR_TRUST_RUN_CODE=1"):
        Recognizer(kept)
    assert not mark.exists()


def test_the_code_runs_when_it_is_trusted(run_with_class, tmp_path, monkeypatch):
    mark = run_with_class("theirs/their_model.py", "their_model", "theirs")
    monkeypatch.setenv("ASR_TRUST_RUN_CODE", "1")
    assert Recognizer(tmp_path / "theirs").sample_rate == 16000 and mark.exists()


def test_a_class_outside_the_folder_needs_no_consent_and_is_not_imported_to_compare(
    asr_command, run_with_class, tmp_path
):
    mark = run_with_class("their_model.py", "their_model", ".")
    assert asr_command("compare", tmp_path / "theirs")[0] == 0 and not mark.exists()
    assert Recognizer(tmp_path / "theirs").sample_rate == 16000 and mark.exists()
