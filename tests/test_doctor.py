import pytest
import torch

from asr.commands import _self_checks


def test_doctor_passes(asr_command):
    status, out, _ = asr_command("doctor")
    assert status == 0 and all(f"ok    {label}:" in out for label in ["torch", *_self_checks.KERNELS]), out


def test_the_steps_that_doctor_takes_on_a_gpu_also_run_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.set_sync_debug_mode", lambda _: None)
    assert _self_checks.steps_without_waiting(torch.device("cpu"), tmp_path) == "none in 25 steps"


def test_doctor_reports_a_wrong_kernel(asr_command, monkeypatch):
    monkeypatch.setattr("asr.ops.joint_rnnt.cpu.scatter", lambda *_: None)
    status, out, _ = asr_command("doctor")
    assert status == 1 and "FAIL  transducer loss: AssertionError" in out and "ok    edit distance" in out


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("label", _self_checks.KERNELS)
def test_the_triton_kernels_pass_doctors_checks(device, label, monkeypatch):
    monkeypatch.setattr("asr.ops.update.gpu.BLOCK", 4096)
    assert _self_checks.KERNELS[label](device)
