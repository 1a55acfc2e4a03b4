"""Completing the command line with Tab."""

import shlex
import subprocess

import pytest
from support import clean_environment

from asr.settings.sections import SECTIONS, TOP_FIELDS


@pytest.fixture
def complete(asr_command, monkeypatch):
    def query(line):
        monkeypatch.setenv("COMP_LINE", line)
        status, out, _ = asr_command("run", "-sc", "query=bash")
        assert status == 0
        return out.splitlines()

    return query


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("asr run an4/r", ["an4/rnnt"]),
        ("./run.sh -cn an4/r", ["an4/rnnt"]),
        ("asr run demo an4/r", []),
        ("asr run optim=lamb", ["optim=lamb", "optim=lamb_unclipped"]),
        ("asr run -m optim=adam,lamb_", ["optim=adam,lamb_unclipped"]),
        ("asr run +exp", ["+exp_dir=", "+experiment="]),
        ("asr run +experiment=sm", ["+experiment=smoke"]),
        ("asr run --stop_stage d", ["decode", "download"]),
        ("asr run --cfg ", ["all", "hydra", "job"]),
        ("asr run --mul", ["--multirun"]),
        ("asr run train.max_st", ["train.max_steps="]),  # which no file sets
        ("asr run optim=sgd optim.mom", ["optim.momentum="]),
        ("asr run optim=adam optim.mom", []),
        ("asr run optim=absent optim.", []),
        ("asr run absent.", []),
        ("asr run 'open", []),
        ("asr score an4", []),
    ],
)
def test_the_words_that_are_offered(complete, line, expected):
    assert complete(line) == expected


def test_every_section_and_plain_key_is_offered(complete):
    keys = {f"{key}=" for key in TOP_FIELDS.keys() - {"recipe"}} | {f"{section}." for section in SECTIONS}
    assert keys <= set(complete("asr run demo "))


def test_own_files_are_offered(complete, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").touch()
    assert complete(f"asr run --config-dir {tmp_path} +experiment=m") == ["+experiment=mine"]


def test_bash_gets_the_part_of_the_word_that_it_replaces(asr_command):
    install, uninstall = (asr_command("run", "-sc", f"{action}=bash")[1] for action in ("install", "uninstall"))
    script = f"""
        eval {shlex.quote(install)}
        COMP_LINE='asr run optim=lamb_ seed=1' COMP_POINT=19 COMP_WORDBREAKS=' =:'
        $(complete -p asr | grep -o '_asr_[a-z]*')
        printf '[%s]' "${{COMPREPLY[@]}}"
        eval {shlex.quote(uninstall)}
        complete -p
    """
    done = subprocess.run(["bash", "-c", script], env=clean_environment(), capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[lamb_unclipped ]", "")
