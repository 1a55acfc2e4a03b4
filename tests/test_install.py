"""Installing as users do. The dependencies are borrowed from this environment, so nothing is downloaded."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from support import ROOT, TINY, clean_environment

from asr.settings.catalogue import Catalogue
from asr.stages import STAGES


def call(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, **{"env": clean_environment()} | options
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_in_an_awkward_empty_folder(tmp_path, source):
    checkout, venv, work = tmp_path / "checkout", tmp_path / "venv", tmp_path / "données (v2)/lr=1"
    for name in "asr", "conf", "local", "recipes":
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, checkout)
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    # A folder named in a .pth file is importable, but its own .pth files, and so the editable asr, are not read.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip, flags, commit = [venv / "bin/python", "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"], None
    if source == "wheel":
        call(*pip, "wheel", *flags, "--wheel-dir", tmp_path, checkout)
        requirement = next(tmp_path.glob("asr-*.whl"))
    else:
        git = [
            "git",
            "-C",
            checkout,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.org",
            "-c",
            "commit.gpgsign=false",
        ]
        for arguments in ["init"], ["add", "."], ["commit", "-m", "test"]:
            call(*git, *arguments)
        requirement, commit = f"git+{checkout.as_uri()}", call(*git, "rev-parse", "HEAD").strip()
    call(*pip, "install", *flags, "--ignore-installed", requirement)
    shutil.rmtree(checkout)
    assert list(venv.glob("lib/*/site-packages/asr/py.typed"))
    work.mkdir(parents=True)
    out = call(venv / "bin/asr", "run", "train.max_steps=2", "corpus.train=dev", *TINY, cwd=work)
    (folder,) = (work / "exp/demo").iterdir()
    assert "demo test (synthetic speech): WER" in out and (folder / "results.json").exists()
    assert json.loads((folder / "run.json").read_text())["code"]["commit"] == commit
    assert str(venv) in next((work / "data/digests").iterdir()).read_text()  # it read the installed audio


def test_run_sh_installs_once_and_again_when_the_project_changes(tmp_path):
    """The script's own logic, with an interpreter that only notes how it was called."""
    home, calls = tmp_path / "my clone", tmp_path / "calls"
    home.mkdir()
    for name in "run.sh", "pyproject.toml":
        shutil.copy(ROOT / name, home)
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\necho "$*" >> "{calls}"\nif [ "$2" = venv ]; then mkdir "$3/bin"; cp "$0" "$3/bin/python"; fi\n'
    )
    python.chmod(0o755)

    def run_sh(*arguments):
        calls.write_text("")
        call(
            home / "run.sh", *arguments, cwd=tmp_path, env={"PATH": clean_environment()["PATH"], "PYTHON": str(python)}
        )
        return calls.read_text().splitlines()

    assert run_sh()[1:] == [
        f"-m venv {Path(home).resolve() / '.venv'}",
        "-m pip install --editable .",
        "-P -m asr run",
    ]
    assert run_sh("an4/rnnt", "seed=2") == ["-P -m asr run an4/rnnt seed=2"]
    assert "-m pip install --editable .[dev]" in run_sh("test")
    *checks, tests = sorted(run_sh("test", "-x"), key=lambda line: "pytest" in line)  # mypy runs beside the tests
    assert checks == ["-m ruff check .", "-m ruff format --check .", "-m mypy"]
    assert tests.startswith("-m pytest ") and tests.endswith(" -m not slow -x")
    (all_tests,) = run_sh("test", "--all", "--no-lint")
    assert all_tests.startswith("-m pytest ") and "slow" not in all_tests and "--all" not in all_tests
    assert run_sh("benchmark", "optimizers") == [f"{home}/benchmarks/run_all.py optimizers"]
    assert run_sh() == ["-P -m asr run"]
    assert run_sh("tensorboard", "exp/an4") == ["-P -m asr tensorboard exp/an4"]
    (home / "pyproject.toml").write_text("changed")
    assert "-m pip install --editable ." in run_sh()
    for tool in "mypy", "pytest":
        (home / ".venv/bin/python").write_text(f'#!/bin/sh\n[ "$2" != {tool} ]\n')
        environment = {"PATH": clean_environment()["PATH"]}
        assert subprocess.run([home / "run.sh", "test"], env=environment, capture_output=True).returncode == 1


def test_a_second_environment_keeps_its_compiled_kernels_apart(tmp_path):
    python = tmp_path / "other/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\necho "$NUMBA_CACHE_DIR"\n')
    python.chmod(0o755)
    environment = {"PATH": clean_environment()["PATH"], "ASR_VENV": str(tmp_path / "other")}
    assert call(ROOT / "run.sh", cwd=tmp_path, env=environment).strip() == str(tmp_path / "other/numba-cache")
    assert call(ROOT / "run.sh", cwd=tmp_path, env=environment | {"NUMBA_CACHE_DIR": "mine"}).strip() == "mine"


def test_run_sh_leaves_an_environment_that_it_did_not_make(tmp_path):
    (tmp_path / "pyvenv.cfg").touch()
    done = subprocess.run([ROOT / "run.sh"], env=clean_environment(ASR_VENV=str(tmp_path)), capture_output=True)
    assert done.returncode == 2 and [path.name for path in tmp_path.iterdir()] == ["pyvenv.cfg"]


def test_run_sh_lists_the_stages_and_the_recipes_without_installing(tmp_path):
    out = call(ROOT / "run.sh", "an4/tdnn", "--help", cwd=tmp_path, env=clean_environment(ASR_VENV="venv"))
    assert re.findall(r"^  (\d) (\w+) .* -> \S", out, re.MULTILINE) == [(str(n), name) for n, name in enumerate(STAGES)]
    recipes = out.partition("Recipes:")[2].split()
    assert sorted(recipes) == sorted(Catalogue().recipes) and list(tmp_path.iterdir()) == []


def test_the_oldest_lane_pins_every_dependency():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = call(sys.executable, ROOT / ".ci/lower_bounds.py").split()
    assert [each for each in dependencies if each.split(",")[0].replace(">=", "==") not in pins] == []
    assert all("==" in pin for pin in pins)
