"""What a run tells its user: train.log, redirected output and closed pipes."""

import os
import re
import subprocess
import sys

import pytest
from support import clean_environment, tone_recipe, write_tone_corpus

from asr import progress
from asr.runs import RunFolder
from asr.runs.log import appending_messages

STAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[+-]\d{4} (INFO|WARNING|ERROR) +")


def test_the_log_holds_each_command_with_its_messages_results_and_end(asr_command, tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    command = tone_recipe(tmp_path, "train.max_steps=2", "augment.any_speed=true")
    status, out, err = asr_command(*command)
    assert status == 0
    assert not re.search("[\r\x1b█]|%\\|", out + err)  # no trace of a progress bar
    assert asr_command(*command, "decode.checkpoint=absent", "--stage", "decode")[0] == 2

    log = (tmp_path / "run/train.log").read_text()
    assert STAMP.match(log)
    first, second = STAMP.sub("", log).split("done\n")
    assert "has no effect" in err  # which is said before the folder is known
    for line in (out + err).splitlines():
        assert line.removeprefix("warning: ") in first
    assert "command line: " in first and "asr run an4/rnnt " in first and " train.max_steps=2 " in first
    assert "--stage=decode" in second and re.search(r"ERROR +decode.checkpoint=absent is not in", log)


def test_a_redirected_bar_is_a_plain_line_now_and_then(monkeypatch, capsys):
    with progress.bar("quick", 3, "step") as bar:
        bar.update(3)
    assert capsys.readouterr().err == ""

    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 1e-9)
    with progress.bar("train", 3, "step") as bar:
        bar.set_postfix(loss=0.5, refresh=False)
        bar.update()
    lines = capsys.readouterr().err.split("\n")[:-1]
    assert lines and all(re.fullmatch(r"train: 1/3 step, \S+ so far, \S+ left, loss=0.5", line) for line in lines)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
def test_a_log_that_cannot_be_written_gives_one_warning(tmp_path, capsys):
    (tmp_path / "train.log").symlink_to("/dev/full")
    with appending_messages(RunFolder(tmp_path)):
        progress.note("one")
        progress.note("two")
    one, warning, two = capsys.readouterr().err.splitlines()
    assert (one, two) == ("one", "two") and "train.log cannot be written" in warning


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_output_that_nobody_reads_ends_a_command_quietly(closed_pipe):
    command = [sys.executable, "-m", "asr", "--help"]
    done = subprocess.run(command, stdout=closed_pipe, stderr=subprocess.PIPE, env=clean_environment())
    assert (done.returncode, done.stderr) == (141, b"")


def test_messages_that_nobody_reads_do_not_stop_the_work(closed_pipe):
    program = "from asr.progress import note; note('step 1'); note('step 2'); print('saved')"
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=closed_pipe)
    assert (done.returncode, done.stdout) == (0, b"saved\n")
