import copy
import importlib
import importlib.util
import io
import os
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from asr.ops import use_kernels

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as each kernel is defined

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _blank_heat_maps():
    """Spares hundreds of tiny runs the drawing, which takes longer than their steps. test_tensorboard.py has it."""
    with mock.patch("asr.board.heat_maps._draw", return_value=bytes(24)):
        yield


@pytest.fixture(autouse=True, scope="session")
def _shipped_files_merged_once():
    """Hydra takes longer to merge a recipe's files than a tiny run takes to train. The shipped ones never change."""
    from asr.config.files import merge_files

    merged = {}

    def merge_once(command):
        if command.catalogue.own_folders or command.additions or command.hydra_overrides or command.remembered:
            return merge_files(command)
        key = command.recipe, *map(str, command.choices), Path.cwd()
        if key not in merged:
            merged[key] = merge_files(command)
        return copy.deepcopy(merged[key])

    with mock.patch("asr.config.tree.merge_files", merge_once):
        yield


@pytest.fixture(params=["numba", "triton", "torch"])
def device(request, monkeypatch):
    """Selects each body of an op in turn, and gives the device that its inputs go to.

    Without a GPU, the Triton bodies run on the CPU in Triton's interpreter.
    """
    with use_kernels("torch" if request.param == "torch" else "fused"):
        yield _select(request.param, monkeypatch)


def _select(body, monkeypatch):
    if body != "triton":
        return torch.device("cpu")
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if torch.cuda.is_available():
        return torch.device("cuda")
    importlib.import_module("simulated_gpu.interpreter").mend_interpreter()
    monkeypatch.setattr("asr.ops.kernels.FUSED_MODULES", {"cpu": "gpu"})
    monkeypatch.setattr("asr.ops.update.gpu.BLOCK", 16)  # small tensors then have whole and partial blocks
    return torch.device("cpu")


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """The folder of a plain `asr run`, with its output in printed.txt. Mark users with xdist_group("demo")."""
    from asr.cli import main

    if given := os.environ.get("ASR_DEMO_RUN"):  # saves its minutes of training while one works on a test
        return Path(given)
    with chdir(home := tmp_path_factory.mktemp("demo")), redirect_stdout(io.StringIO()) as printed:
        assert main(["run"]) == 0
    (home / "exp/demo/default/printed.txt").write_text(printed.getvalue())
    return home / "exp/demo/default"


@pytest.fixture(scope="session")
def streaming_run(tmp_path_factory):
    """A streaming model of the tones, beside its corpus and cache. Mark users with xdist_group("stream")."""
    from tone_support import LEARN_STREAMING, write_learnable_corpus

    from asr.cli import main

    folder = tmp_path_factory.mktemp("stream")
    write_learnable_corpus(folder)
    places = f"corpus.root={folder / 'corpus'}", f"cache_dir={folder / 'cache'}", f"exp_dir={folder / 'run'}"
    assert main(["run", "an4/streaming", *places, *LEARN_STREAMING]) == 0
    return folder / "run"


def pytest_collection_modifyitems(items):
    """Start the demo's training first and the other slow tests next, so that no process is left alone at the end."""
    items.sort(key=lambda item: ("demo_run" not in item.fixturenames, item.get_closest_marker("slow") is None))


@pytest.fixture
def asr_command(capsys):
    """Runs `asr ARGS...` in this process; gives the exit status, standard output and standard error."""
    from asr.cli import main

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
