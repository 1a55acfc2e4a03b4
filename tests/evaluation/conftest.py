import shutil

import pytest
from released import stored_runs
from support import ROOT


@pytest.fixture(scope="session")
def working_folder(tmp_path_factory):
    """Holds the corpus of the stored runs, and the cache that they name."""
    folder = tmp_path_factory.mktemp("evaluation")
    stored_runs.write_corpus(folder / "corpus")
    return folder


@pytest.fixture
def stored(working_folder, tmp_path, monkeypatch):
    """Copies a run that a release has stored, so that no test needs to train. Its test set is corpus/wav/test."""
    monkeypatch.chdir(working_folder)

    def copy(name, state="finished", to="run"):
        return shutil.copytree(ROOT / "tests/released/22267bf" / name / state, tmp_path / to)

    return copy
