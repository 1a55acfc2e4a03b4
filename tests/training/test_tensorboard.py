"""What TensorBoard gets besides the curves of the optimizer, and what `asr tensorboard` serves."""

import io
import json
import re
import subprocess
import sys
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import jobs
import numpy as np
import pytest
import requests
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread
from processes import PATIENCE, wait_until
from support import scalars, tone_recipe, write_tone_corpus
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from training.trainers import tone_trainer

from asr.board.events import EventFile
from asr.board.heat_maps import LayerHistory
from asr.commands.tensorboard import _one_folder
from asr.optim import SgdMaxChange
from asr.optim.logs.overview import Overview
from asr.training import checkpoints, speed
from asr.training.accumulation import Accumulated
from asr.training.settings import LogSettings
from asr.training.step_log import StepLog

SPIKE = 7313
OVERRIDES = "optim=max_change", "train.epochs=5", "train.checkpoint_steps=4", "--stop-stage", "train"


@pytest.fixture(scope="module")
def _blank_heat_maps():
    """Replaces the fixture of conftest.py, so that the heat maps are drawn."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tone_corpus(tmp_path_factory.mktemp("tensorboard") / "corpus").parent
    assert jobs.command(tone_recipe(folder, *OVERRIDES)) == 0
    return folder


def newest(run, tag):
    """The bytes of a tag's newest picture or text, as TensorBoard's own reader sees them."""
    return EventAccumulator(str(run / "tensorboard")).Reload().Tensors(tag)[-1].tensor_proto.string_val[-1]


def rows_of(table):
    return [re.findall("<td>(.*?)</td>", row) for row in table.split("<tr>")[2:]]


@given(st.lists(st.integers(1, 700), min_size=1, max_size=6))
def test_each_column_holds_the_largest_value_of_its_steps(flush_sizes):
    values = np.random.default_rng(0).random((sum(flush_sizes), 3), np.float32)
    history = LayerHistory(3)
    for steps in np.split(np.arange(len(values)), np.cumsum(flush_sizes)[:-1]):
        history.add((steps + 1).tolist(), values[steps])
    expected = [values[start : start + history.span].max(0) for start in range(0, len(values), history.span)]
    assert np.array_equal(history.columns, expected) and min(len(values), 128) <= len(expected) <= 256


def test_the_table_has_the_largest_steps_and_their_utterances(folder):
    rows = rows_of(newest(folder / "run", "at_a_glance/largest_changes").decode())
    largest = sorted(scalars(folder / "run")["change/proposed"], key=lambda entry: -entry[1])[:10]
    assert [row[:2] for row in rows] == [[str(step), f"{change:.3g}"] for step, change in largest]
    trainer = tone_trainer(folder, "transducer", f"exp_dir={folder / 'other'}")
    for row in rows:
        batch = trainer.loader.batch_at(int(row[0]))
        assert row[-1].split(", ") == [trainer.dataset.utterances[index].id for index in batch]


@pytest.mark.slow
def test_a_resumed_run_shows_what_an_unbroken_one_does_and_can_be_profiled(folder, tmp_path):
    words = tone_recipe(folder, *OVERRIDES, exp=tmp_path)
    assert jobs.command(words, ("asr.training.trainer.Trainer.step", [23], jobs.interrupt)) == 1
    assert jobs.command([*words, "log.profile=true", "log.profile_steps=1"]) == 0
    for tag in "relative_change", "caps", "largest_changes", "largest_gradient_jumps":
        assert newest(tmp_path, f"at_a_glance/{tag}") == newest(folder / "run", f"at_a_glance/{tag}"), tag
    found, expected = (checkpoints.load(run / "checkpoints/final.pt") for run in (tmp_path, folder / "run"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert (tmp_path / "tensorboard/steps-25-25.pt.trace.json").exists()


@pytest.mark.slow
def test_the_profiler_writes_a_trace_and_a_table_only_when_asked(folder, tmp_path):
    overrides = "train.max_steps=2", "log.profile=true", "log.profile_steps=1", "--stop-stage", "train"
    assert jobs.command(tone_recipe(folder, *overrides, exp=tmp_path)) == 0
    trace = json.loads((tmp_path / "tensorboard/steps-2-2.pt.trace.json").read_text())
    names = {event["name"] for event in trace["traceEvents"]}
    assert {"step 2", "aten::addmm"} <= names and "step 1" not in names
    assert b"Self CPU" in newest(tmp_path, "profile/text_summary")
    assert not list(folder.glob("run/tensorboard/*trace*"))


@pytest.mark.parametrize("source", ["audio", pytest.param("cache", marks=pytest.mark.slow)])
def test_speed_is_logged_at_every_step(folder, tmp_path, monkeypatch, source):
    # Each look at this clock takes a second. A step looks at its start and end, and around each wait for data.
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=map(float, count()).__next__))
    monkeypatch.setattr(speed.resource, "getrusage", lambda _: SimpleNamespace(ru_maxrss=3 * 2**20))
    monkeypatch.setattr(speed, "sys", SimpleNamespace(platform="linux"))
    overrides = f"features.train_from={source}", "train.epochs=1", "train.pass_utterances=2", "--stop-stage", "train"
    assert jobs.command(tone_recipe(folder, *overrides, exp=tmp_path)) == 0
    curves = scalars(tmp_path, speed=True)
    for tag, value in ("step_seconds", 6), ("data_wait_seconds", 2), ("peak_memory_gib", 3):
        assert curves[f"speed/{tag}"] == [(step, value) for step in range(1, 6)]
    seconds = sum(soundfile.info(path).duration for path in folder.glob("corpus/wav/train/*") if "-f-" not in path.name)
    assert 6 * sum(value for _, value in curves["speed/audio_seconds_per_second"]) == pytest.approx(seconds, rel=1e-3)


def test_the_speed_of_several_ranks_is_that_of_the_slowest():
    by_rank = [np.array([speed.StepSpeed(2, 0.5, 30, 2**30)]), np.array([speed.StepSpeed(4, 0.25, 10, 2**31)])]
    assert [figure.item() for figure in speed.speed_by_tag(by_rank).values()] == [4, 0.5, 10, 2]


def test_the_command_refuses_wrong_folders_and_reads_just_the_named_ones(asr_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, err = asr_command("tensorboard", "--port", "6007")
    assert status == 2 and f"{tmp_path / 'exp'} is not a folder" in err
    assert "not both" in asr_command("tensorboard", "a", "--logdir", "b")[2]
    for name in "a/lr=1,seed=2", "a/other", "b":
        EventFile(tmp_path / name / "tensorboard", 1).close()
    with _one_folder(["a/lr=1,seed=2/", "b", "b/tensorboard"]) as links:
        found = {str(path.relative_to(links)): path.resolve() for path in links.rglob("*") if path.is_symlink()}
    assert found == {name: tmp_path / name for name in ("a/lr=1,seed=2", "b")} and not links.exists()


def report_of_a_step(optimizer, gradient):
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.full_like(param, gradient)
    optimizer.step()
    return optimizer.report


def log_steps_with_a_spike(run, steps):
    """Log one step of the real optimizer over and over, and once a step whose gradient is 30 times as large."""
    params = {"lower": torch.ones(4, requires_grad=True), "upper": torch.ones(4, requires_grad=True)}
    optimizer = SgdMaxChange(params.items(), lr=0.01, momentum=0, max_change_per_layer=0.3, max_change=0.4)
    usual, spike = report_of_a_step(optimizer, 1.0), report_of_a_step(optimizer, 30.0)
    overview = Overview(optimizer)
    stopwatch = speed.Stopwatch(torch.device("cpu"))
    stopwatch.stop()
    with closing(EventFile(run / "tensorboard", 1)) as events:
        log = StepLog(events, LogSettings(), trust_ratios=False)
        for step in range(1, steps + 1):
            ids = [f"_utt_{step}_", f"<b>{step}"]
            own = Accumulated(ids, losses={"train/loss": torch.ones(())}, unalignable=[torch.zeros(2, dtype=bool)])
            log.add(step, {"train/lr": 0.01}, own, 1, 1, spike if step == SPIKE else usual, stopwatch)
            if step % 500 == 0:
                fetched = log.flush()
                overview.add(fetched.steps, fetched.reports, fetched.losses, fetched.ids)
        overview.write(events)


def unusual_places(png):
    """Return where a heat map's bottom row differs from its usual colour, as fractions of its width."""
    pixels = imread(io.BytesIO(png))
    row = pixels[-54, -92 - 512 : -92]
    return np.flatnonzero(np.abs(row - np.median(row, 0)).max(1) > 0.3) / len(row)


@pytest.mark.slow
def test_the_server_shows_a_one_step_spike_in_ten_thousand_and_names_its_utterances(tmp_path):
    log_steps_with_a_spike(tmp_path / "lr=1,seed=2", 10_000)
    (tmp_path / "empty").mkdir()
    command = [sys.executable, "-m", "asr", "tensorboard", "lr=1,seed=2", "empty", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            assert address.startswith("http://localhost:")
            session = requests.Session()
            session.trust_env = False  # so that no proxy is asked for localhost

            def get(route, **query):
                return session.get(f"{address}data/plugin/{route}", params={"run": "lr=1,seed=2/tensorboard"} | query)

            jumps = "at_a_glance/largest_gradient_jumps"
            wait_until(lambda: jumps in get("text/tags").text)
            request = {"requests": json.dumps([{"plugin": "scalars", "tag": "change/proposed"}])}
            (curve,) = get("timeseries/timeSeries", **request).json()[0]["runToSeries"].values()
            assert [point["step"] for point in curve] == list(range(1, 10_001))
            assert [point["step"] for point in curve if point["value"] > 0.1] == [SPIKE]
            for tag in jumps, "at_a_glance/largest_changes":
                first = rows_of(get("text/text", tag=tag).json()[-1]["text"])[0]
                assert first[0] == str(SPIKE) and first[-1] == f"_utt_{SPIKE}_, &lt;b&gt;{SPIKE}"
            for tag in "at_a_glance/relative_change", "at_a_glance/caps":
                query = get("images/images", tag=tag).json()[-1]["query"]
                places = unusual_places(session.get(f"{address}data/plugin/images/individualImage?{query}").content)
                assert len(places) >= 2 and places * 10_000 == pytest.approx(SPIKE, abs=100)
            first_page = session.get(address).text
            assert '"ignoreOutliers": false' in first_page and "?pinnedCards=" in first_page
            assert "<tb-webapp" in session.get(f"{address}?pinnedCards=[]").text
        finally:
            server.terminate()
            try:
                server.wait(PATIENCE)
            finally:
                server.kill()  # or leaving the block would wait for ever
    assert server.returncode == 0
