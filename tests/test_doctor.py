import json
import re

import pytest
import torch
from simulated_gpu import run_on_simulated_gpu

from asr.doctor import markdown, peers, reference_checks, training_runs
from asr.ops.kernels import OPS


def skipping_all_but(*sections):
    return f"--skip={','.join(section for section in markdown.SECTIONS if section not in sections)}"


def report_on_simulated_gpu(folder, *arguments, **machine):
    command = ["-m", "asr", "doctor", "--report", folder, "--sizes=tiny", *arguments]
    done = run_on_simulated_gpu(command, timeout=1800, **machine)
    assert (folder / "report.json").exists(), done.stdout + done.stderr
    return done, json.loads((folder / "report.json").read_text())


def test_doctor_passes(asr_command):
    status, out, _ = asr_command("doctor")
    assert status == 0, out
    assert all(f"ok    {label}:" in out for label in ["torch", *reference_checks.KERNELS]), out


def test_doctor_reports_a_wrong_kernel(asr_command, monkeypatch):
    monkeypatch.setattr("asr.ops.joint_rnnt.cpu.scatter", lambda *_: None)
    status, out, _ = asr_command("doctor")
    assert status == 1
    assert "FAIL  transducer loss: AssertionError" in out
    assert "ok    edit distance" in out


@pytest.mark.slow
def test_the_steps_that_doctor_takes_on_a_gpu_also_run_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.set_sync_debug_mode", lambda _: None)
    assert training_runs.steps_without_waiting(torch.device("cpu"), tmp_path, steps=1) == "none in 5 steps"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sizes=tiny"], "add --report DIR"),
        (["--report=out", "--skip=dem"], "demo"),
        (["--report=out", "--minutes=0"], "--minutes"),
    ],
)
def test_a_wrong_option_is_refused_before_any_check(asr_command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = asr_command("doctor", *arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_the_report_of_a_cpu_has_every_op(asr_command, tmp_path):
    arguments = "--device=cpu", "--sizes=tiny", skipping_all_but("ops", "peers", "step")
    status, out, _ = asr_command("doctor", "--report", tmp_path, *arguments)
    assert status == 0, out
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["device"] and report["complete"] and report["passed"]
    assert list(report["ops"]) == list(OPS)
    assert all(op["agrees"] and op["fused_ms"] > 0 and op["torch_ms"] > 0 for op in report["ops"].values())
    assert "torchaudio" in report["peers"]["joint_rnnt"]["ms"]
    page = (tmp_path / "report.md").read_text()
    assert re.search(r"\d+ checks passed, 0 failed and [1-9]\d* were skipped", page)
    assert all(f"| {op} | ok |" in page for op in OPS)


def test_an_error_message_stays_text_in_the_report():
    entry = {"status": "failed", "summary": "<b>a | b</b>\n*c*"}
    report = dict(device="card", hardware={}, packages={}, sizes="tiny", seconds=1, platform="", complete=False)
    page = markdown.render(report | {"fused_kernels_unavailable": None, "demo": {"part": entry}})
    assert r"| part | FAIL | \<b\>a \| b\</b\> \*c\* |" in page
    assert "Not finished, with 1 failure(s) so far." in page


@pytest.mark.slow
def test_the_whole_report_passes_on_the_simulated_gpu(tmp_path):
    done, report = report_on_simulated_gpu(tmp_path, "--minutes=30", "--skip=ranks")  # NCCL is not simulated
    assert done.returncode == 0, done.stdout
    assert all(op["agrees"] for op in report["ops"].values())
    for section in set(markdown.SECTIONS) - {"ranks"}:
        assert {entry["status"] for entry in report[section].values()} == {"ok"}, done.stdout


@pytest.mark.slow
def test_the_report_survives_a_kernel_that_hangs_and_finds_a_wrong_one(tmp_path):
    arguments = "--minutes=3", skipping_all_but("ops")
    done, report = report_on_simulated_gpu(tmp_path, *arguments, fault="hang:_count_edits,wrong:_resample")
    assert done.returncode == 1
    assert report["complete"] and not report["passed"]
    assert [op for op, entry in report["ops"].items() if not entry["agrees"]] == ["resample", "edit_distance"]
    assert "did not finish within" in report["ops"]["edit_distance"]["summary"]
    assert report["ops"]["optimizer"]["fused_ms"] > 0  # it comes after the hang


@pytest.mark.slow
def test_a_report_whose_ops_do_not_fit_into_memory_does_not_pass(tmp_path):
    done, report = report_on_simulated_gpu(tmp_path, skipping_all_but("ops"), memory=600)
    assert done.returncode == 1
    assert all(op["status"] == "failed" and op["agrees"] is None for op in report["ops"].values())


def test_a_peer_that_runs_out_of_memory_leaves_the_other_timings():
    def too_large():
        raise torch.OutOfMemoryError

    finding = peers.timing_finding({peers.OURS: lambda: None, "greedy peer": too_large}, torch.device("cpu"), 1)
    assert list(finding.figures["ms"]) == [peers.OURS]
    assert "greedy peer: out of memory" in finding.summary


@pytest.mark.slow
def test_the_report_of_an_old_card_times_stock_torch(tmp_path):
    done, report = report_on_simulated_gpu(tmp_path, skipping_all_but("ops", "tiles"), capability=(7, 5))
    assert done.returncode == 0, done.stdout
    assert "sm_80" in report["fused_kernels_unavailable"]
    assert all(op["fused_ms"] is None and op["torch_ms"] > 0 for op in report["ops"].values())
