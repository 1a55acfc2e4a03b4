"""Kills, signals and faults, injected into real processes."""

import contextlib
import functools
import http.server
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jobs
import pytest
import torch
from processes import PATIENCE, Child, on_ranks, start_ranks, wait_until
from support import clean_environment, scalars, tone_recipe, write_tone_corpus

from asr.training import checkpoints

STEP = "asr.training.trainer.Trainer.step"
LOSS = "asr.criteria.transducer.TransducerLoss.__call__"
FEATURES = "asr.features.front_end.TrainingFrontEnd.forward"
SAVE = "asr.training.checkpoints.CheckpointFolder.save"
KILLED = -signal.SIGKILL
ENDLESS = "train.epochs=100000", "train.validate_epochs=100000", "train.checkpoint_steps=5"


@pytest.fixture
def recipe(tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    return functools.partial(tone_recipe, tmp_path)


def saved(folder, name):
    return checkpoints.load(folder / "checkpoints" / (name if isinstance(name, str) else f"step-{name:09}.pt"))


def assert_same_run(found, expected):
    for name in "final.pt", "best.pt":
        torch.testing.assert_close(saved(found, name), saved(expected, name), atol=0, rtol=0)
    assert scalars(found) == scalars(expected)
    assert (found / "results.json").read_text() == (expected / "results.json").read_text()


def ranks_of(pid):
    """The launcher's ranks, in their order."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (folder / "stat").read_text().rpartition(")")[2].split()[1] == str(pid):
                for rank in re.findall(rb"\0RANK=(\d+)", (folder / "environ").read_bytes()):
                    found[rank] = int(folder.name)
    return [found[rank] for rank in sorted(found)]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.fixture
def corpus_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shutil.make_archive(tmp_path / "served/an4", "gztar", write_tone_corpus(tmp_path / "source/an4").parent)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/an4.tar.gz"
        server.shutdown()


@pytest.mark.slow
def test_a_run_killed_in_every_stage_equals_an_unbroken_one(tmp_path, corpus_url):
    def run(name, *fault):
        source = "corpus.root=null", f"corpus.url={corpus_url}", "corpus.content_sha256=null"
        settings = "train.epochs=4", "train.checkpoint_steps=4", "train.validate_epochs=1", "log.flush_steps=3"
        words = tone_recipe(tmp_path / name, *source, *settings, "train.workers=2", "features.train_from=audio")
        child = Child(jobs.command, words, *fault, no_proxy="127.0.0.1")
        return child.wait(), child.err

    assert run("unbroken")[0] == 0
    kills = [
        ("download", ("asr.runs.cache_record.write_json", [1], jobs.die)),  # all unpacked, but not marked as done
        ("prepare", ("asr.stages.prepare.write_table", [2], jobs.die)),
        ("features", ("asr.stages.features.write_features", [2], jobs.die_after)),
        ("lang", ("asr.text.lexicon.Lexicon.write", [1], jobs.die)),
        ("train", (STEP, [4], jobs.die)),  # before any checkpoint, but after a flush of the log
        ("train", (STEP, [8], jobs.die)),  # in the second epoch, after a validation
        ("train", (SAVE, [2], jobs.die_in_writing)),
        ("train", ("asr.stages.train._finish", [1], jobs.die)),
        ("decode", ("asr.runs.decoded.write_transcripts", [2], jobs.die)),
        ("score", ("asr.runs.scored.write_details", [2], jobs.die)),
    ]
    for stage, fault in kills:
        status, err = run("broken", fault)
        assert status == KILLED and re.findall(r"== stage \d: (\w+)", err)[-1] == stage, err
        if fault[0] == SAVE:
            assert "resuming after step 4" in err and list(tmp_path.glob("broken/run/checkpoints/.step-*12.pt.*"))
    assert run("broken")[0] == 0
    assert_same_run(tmp_path / "broken/run", tmp_path / "unbroken/run")
    names = sorted(path.name for path in (tmp_path / "broken/run/checkpoints").iterdir())
    assert names == ["best.pt", "final.pt", "step-000000016.pt", "step-000000020.pt"]
    best = min(reversed(scalars(tmp_path / "broken/run")["dev/wer"]), key=lambda entry: entry[1])
    assert saved(tmp_path / "broken/run", "best.pt")["step"] == best[0]


@pytest.mark.slow
def test_sigterm_and_ctrl_c_save_and_stop(recipe, tmp_path):
    assert Child(jobs.command, recipe(exp="unbroken")).wait() == 0
    for step, action in (3, jobs.terminate_group), (6, jobs.press_ctrl_c):
        child = Child(jobs.command, recipe("train.workers=2"), (STEP, [3], action))
        assert child.wait() == 1 and f"with a checkpoint after step {step}" in child.err
        assert "Traceback" not in child.err and saved(tmp_path / "run", step)["position"]["step"] == step
    assert Child(jobs.command, recipe()).wait() == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_a_worker_delivers_the_batch_that_it_was_reading_at_sigterm(recipe):
    late_third_batch = "asr.data.workers._Parcels.__getitem__", [2], jobs.wait_in_first_worker
    child = Child(jobs.command, recipe("train.workers=2"), (STEP, [3], jobs.terminate_group), late_third_batch)
    assert child.wait() == 1 and "stopped on request, with a checkpoint after step 3" in child.err


@pytest.mark.slow
def test_a_program_that_leaves_its_loader_open_still_exits(recipe):
    assert Child(jobs.take_one_update, recipe("train.workers=1")).wait() == 4


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_after_the_same_step(recipe, tmp_path):
    statuses, err = on_ranks(2, jobs.command, recipe("parallel=fsdp"), (STEP, [3], jobs.terminate_group, 1))
    assert statuses == [1, 1] and "Traceback" not in err and saved(tmp_path / "run", 3)["position"]["step"] == 3


@pytest.mark.slow
def test_a_signal_to_one_rank_in_the_last_validation_stops_all_alike(recipe):
    fault = "asr.training.trainer.Trainer._validate", [1], jobs.terminate_group, 1
    statuses, err = on_ranks(2, jobs.command, recipe("parallel=ddp", "train.max_steps=2"), fault)
    assert statuses == [1, 1] and "with a checkpoint after step 2" in err and "lost contact" not in err


@pytest.mark.slow
def test_a_second_process_is_refused_the_folder_but_shares_the_cache(recipe, tmp_path):
    first = Child(jobs.command, recipe(), ("asr.features.whole_set.Padded.of", [1], jobs.freeze_then_proceed))
    wait_until(lambda: list(tmp_path.glob("cache/features/*/*frames.f32*")))  # still under its scratch name
    intruder, neighbour = Child(jobs.command, recipe()), Child(jobs.command, recipe(exp="other"))
    assert intruder.wait() == 2 and "another process is using" in intruder.err
    wait_until(lambda: "waiting for another run" in neighbour.err)
    wait_until(lambda: os.kill(first.pid, signal.SIGCONT) or "stage 3" in first.err)
    assert (first.wait(), neighbour.wait()) == (0, 0)
    assert_same_run(tmp_path / "run", tmp_path / "other")


@pytest.mark.parametrize(
    ("layout", "place", "poison"),
    [("ddp", LOSS, jobs.poison_gradient), ("fsdp", FEATURES, jobs.poison_features), ("tp", LOSS, jobs.poison_gradient)],
)
@pytest.mark.slow
def test_one_ranks_bad_step_is_skipped_by_all_and_leaves_no_trace(recipe, tmp_path, layout, place, poison):
    words = recipe(f"parallel={layout}", "train.checkpoint_steps=1", "train.keep_checkpoints=9", "train.max_steps=6")
    statuses, err = on_ranks(2, jobs.command, words, (place, [5], poison, 1))
    (step,) = [step for step, skipped in scalars(tmp_path / "run")["train/skipped"] if skipped]
    assert statuses == [0, 0] and re.search(rf"skipped step {step}, .* had an\d-\w-b, ", err)
    before, after, later = (saved(tmp_path / "run", each) for each in (step - 1, step, step + 1))
    for part in "model", "average":
        torch.testing.assert_close(after[part], before[part], atol=0, rtol=0)
        assert not any(map(torch.equal, later[part].values(), after[part].values()))
        assert all(tensor.isfinite().all() for tensor in later[part].values())
    torch.testing.assert_close(after["optimizer"]["state"], before["optimizer"]["state"], atol=0, rtol=0)


@pytest.mark.slow
def test_repeated_bad_steps_stop_the_run_and_save_the_batch(recipe, tmp_path):
    words = recipe("parallel=fsdp", "train.epochs=9", "log.flush_steps=4")
    statuses, err = on_ranks(2, jobs.command, words, (LOSS, range(5, 99), jobs.poison_gradient, 1))
    batch = checkpoints.load(tmp_path / "run/failed_batch.pt")
    assert statuses == [2, 2] and f"steps {batch['step']} to {batch['step'] + 9} were not finite" in err
    assert f"had {', '.join(batch['ids'])}, and is saved in {tmp_path}/run/failed_batch.pt" in err
    assert len(batch["ids"]) == len(batch["inputs"]) == 4 and batch["model"]["to_joint.weight"].shape == (16, 16)
    assert json.loads((tmp_path / "run/run.json").read_text())["failure"]["kind"] == "diverged"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


DAMAGES = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "empty": lambda path: path.write_bytes(b""),
    "no state": lambda path: torch.save([1], path),
    "holds code": lambda path: torch.save({"format": 1, "model": Trap(path.with_name("sprung"))}, path),
}


@pytest.mark.slow
def test_a_damaged_newest_checkpoint_falls_back_and_runs_no_code(recipe, tmp_path):
    words = recipe("train.checkpoint_steps=4")
    assert jobs.command(words) == 0
    expected = saved(tmp_path / "run", "final.pt")
    for damage in DAMAGES.values():
        for name in "final.pt", "step-000000010.pt":
            damage(tmp_path / "run/checkpoints" / name)
        child = Child(jobs.command, words)
        assert child.wait() == 0 and child.err.count("is damaged; going back") == 2 and "after step 8" in child.err
        torch.testing.assert_close(saved(tmp_path / "run", "final.pt"), expected, atol=0, rtol=0)
    assert not (tmp_path / "run/checkpoints/sprung").exists()


@pytest.mark.parametrize(("place", "call", "file"), [(SAVE, 2, "step-000000004.pt"), (STEP, 3, "tfevents")])
@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(recipe, tmp_path, place, call, file):
    words = recipe("train.checkpoint_steps=2")
    child = Child(jobs.command, words, (place, [call], jobs.fill_the_disk))
    assert child.wait() == 1 and "Traceback" not in child.err
    assert re.search(rf"error: the disk has no room for \S*{file}.* Free some space", child.err)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000000002.pt"]
    for each in words, recipe("train.checkpoint_steps=2", exp="unbroken"):
        assert Child(jobs.command, each).wait() == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_out_of_memory_on_one_rank_names_the_batch_and_ends_the_other(recipe):
    first, second = start_ranks(2, jobs.command, recipe("parallel=ddp"), (LOSS, [5], jobs.exhaust_memory, 1))
    assert second.wait() == 2
    assert re.search(
        r"out of memory on a micro-batch of 2 utterances \(an\d-\w-b, an\d-\w-b\).* Try train.pass_", second.err
    )
    assert first.wait() == 1 and "lost contact" in first.err and "Traceback" not in first.err


@pytest.mark.parametrize(("layout", "ranks", "fault"), [("fsdp", 2, jobs.die), ("hybrid", 4, jobs.freeze)])
@pytest.mark.slow
def test_a_dead_or_frozen_rank_does_not_hang_the_others(recipe, layout, ranks, fault):
    words = recipe(f"parallel={layout}", f"parallel.timeout={15 if fault is jobs.freeze else 9999}")
    *others, last = start_ranks(ranks, jobs.command, words, (LOSS, [5], fault, ranks - 1))
    try:
        for rank in others:
            assert rank.wait() == 1 and "lost contact" in rank.err, rank.err
    finally:
        last.kill()


@pytest.mark.slow
def test_a_dead_loader_worker_is_named(recipe):
    child = Child(jobs.command, recipe("train.workers=1", "train.epochs=9"), (STEP, [2], jobs.kill_workers))
    assert child.wait() == 1 and "Lower train.workers" in child.err and "Traceback" not in child.err


@pytest.mark.slow
def test_only_blanks_bring_a_warning(recipe):
    child = Child(jobs.command, recipe("decode.blank_penalty=-100", "train.validate_epochs=1"))
    assert child.wait() == 0 and child.err.count("warning: the model emits only blanks") == 1
    assert "Likely causes" in child.err
    child = Child(jobs.command, recipe("decode.blank_penalty=100", "train.validate_epochs=1", exp="talkative"))
    assert child.wait() == 0 and "only blanks" not in child.err


def newest_step(folder):
    return max((int(path.stem[5:]) for path in folder.glob("checkpoints/step-*.pt")), default=0)


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are found through /proc")
@pytest.mark.slow
def test_torchrun_is_started_for_the_user_and_ends_with_its_ranks(recipe, tmp_path):
    def launch():
        before = newest_step(tmp_path / "run")
        child = Child(jobs.command, recipe("parallel=ddp", "parallel.processes=2", "train.workers=1", *ENDLESS))
        wait_until(lambda: newest_step(tmp_path / "run") > before or has_ended(child.pid))
        ranks = ranks_of(child.pid)
        assert len(ranks) == 2, child.err
        return child, ranks

    child, ranks = launch()
    os.kill(ranks[1], signal.SIGKILL)
    assert child.wait() == 1 and "rank 1 was killed" in child.err and "Traceback" not in child.err
    child, ranks = launch()
    os.kill(child.pid, signal.SIGTERM)
    assert child.wait() == 1 and f"with a checkpoint after step {newest_step(tmp_path / 'run')}\n" in child.err
    child, ranks = launch()
    child.kill()
    wait_until(lambda: all(map(has_ended, ranks)))


@pytest.mark.slow
def test_the_launcher_finishes_a_run_and_passes_on_a_ranks_error(recipe, tmp_path):
    child = Child(jobs.command, recipe("parallel=tp", "optim=sgd", "optim.lr=1e30", "train.epochs=5", exp="bad"))
    assert child.wait() == 2 and child.err.count("training diverged") == 1 and "Traceback" not in child.err
    words = recipe("parallel=fsdp", "parallel.processes=2")
    faults = ("asr.stages.launch.train_on_ranks", [1], jobs.hang_up), ("asr.stages.decode.run", [1], jobs.press_ctrl_c)
    child = Child(jobs.command, words, *faults)
    assert child.wait() == 1 and child.err.count("steps in all") == 1
    assert "stage 5" in child.err and "interrupted" in child.err and "Traceback" not in child.err
    child = Child(jobs.command, words)
    assert child.wait() == 0 and child.err.count("test: WER") == 1 and "steps in all" not in child.err
    assert json.loads((tmp_path / "run/run.json").read_text())["ranks"] == 2


@pytest.mark.slow
def test_the_users_torchrun_restarts_a_dead_rank(recipe, tmp_path):
    words = recipe("parallel=ddp", "train.checkpoint_steps=3")
    (tmp_path / "rank.py").write_text(
        "import os, sys, jobs\n"
        f"faults = [('{STEP}', [5], jobs.die, 1)] * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')\n"
        "sys.exit(jobs.command(sys.argv[1:], *faults))\n"
    )
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, tmp_path / "rank.py", *words],
        env=clean_environment(PYTHONPATH=str(Path(jobs.__file__).parent), OMP_NUM_THREADS="1"),
        capture_output=True, text=True, timeout=PATIENCE,
    )  # fmt: skip
    assert done.returncode == 0 and "resuming after step" in done.stderr, done.stderr
    on_ranks(2, jobs.command, recipe("parallel=ddp", exp="unbroken"))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
