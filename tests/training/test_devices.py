"""Choosing a device, and the settings under which torch computes on it."""

import subprocess
import sys
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr.devices import choose_device, deterministic_algorithms, full_precision, padded_length
from asr.errors import UserError

WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def pretend_card(monkeypatch, capability, architectures):
    answers = dict(
        is_available=True,
        current_device=0,
        get_device_name="Some Card",
        get_device_capability=capability,
        get_arch_list=architectures,
    )
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((7, 0), WHEEL, "cpu"),  # V100
        ((7, 5), WHEEL, "cuda"),  # T4
        ((8, 9), WHEEL, "cuda"),  # L4, which runs the code for sm_86
        ((11, 0), WHEEL, "cpu"),
        ((12, 1), WHEEL, "cuda"),
        ((12, 0), ["sm_80", "sm_90"], "cpu"),
        ((12, 0), ["sm_80", "compute_90"], "cuda"),
        ((12, 0), ["sm_90a", "compute_90a"], "cpu"),
        ((10, 3), ["sm_100f"], "cuda"),
        ((9, 4), ["gfx90a", "gfx942"], "cuda"),
    ],
)
def test_auto_takes_a_gpu_only_if_torch_has_kernels_for_it(monkeypatch, capsys, capability, architectures, expected):
    pretend_card(monkeypatch, capability, architectures)
    assert choose_device("auto").type == expected
    assert ("no kernels for Some Card" in capsys.readouterr().err) == (expected == "cpu")


def test_asking_for_a_gpu_without_kernels_is_an_error_that_names_the_cure(monkeypatch):
    pretend_card(monkeypatch, (6, 1), WHEEL)
    with pytest.raises(UserError, match=r"\(sm_61\); it was built for sm_75, .* or use device=cpu"):
        choose_device("cuda")


def test_a_gpu_needs_no_triton(monkeypatch):
    pretend_card(monkeypatch, (8, 0), WHEEL)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert choose_device("cuda") == torch.device("cuda", 0)


@pytest.mark.slow
def test_full_precision_follows_the_old_and_the_new_tf32_settings():
    """In a process of its own, since torch cannot forget which settings were used."""
    program = """
import torch
from asr.devices import full_precision
cudnn = torch.backends.cudnn
for setting in (
    "pass", "cudnn.allow_tf32 = False", "cudnn.allow_tf32 = True", "cudnn.conv.fp32_precision = 'ieee'",
    "cudnn.conv.fp32_precision = 'tf32'", "cudnn.allow_tf32 = False", "torch.backends.fp32_precision = 'tf32'",
):
    exec(setting)
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    with full_precision():
        assert "tf32" not in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision), setting
        torch.nn.Conv1d(1, 1, 1)(torch.ones(1, 1, 1))
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == before, setting
    if "allow_tf32" in setting:
        assert cudnn.allow_tf32 == ("True" in setting)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_full_precision_works_after_the_new_tf32_setting():
    cudnn = torch.backends.cudnn
    cudnn.conv.fp32_precision = "ieee"
    try:
        with full_precision():
            assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "ieee")
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
    finally:
        cudnn.conv.fp32_precision = "tf32"


def test_tf32_stays_off_until_the_last_thread_is_done():
    entered, may_leave = threading.Event(), threading.Event()

    def decode():
        with full_precision():
            entered.set()
            may_leave.wait()

    with full_precision():
        thread = threading.Thread(target=decode)
        thread.start()
        entered.wait()
    while_it_decodes = torch.backends.cudnn.conv.fp32_precision
    may_leave.set()
    thread.join()
    assert (while_it_decodes, torch.backends.cudnn.conv.fp32_precision) == ("ieee", "tf32")


def test_an_op_without_a_deterministic_algorithm_only_warns():
    with deterministic_algorithms(), pytest.warns(UserWarning, match="deterministic"):
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
    assert not torch.are_deterministic_algorithms_enabled()


@given(st.integers(0, 10**6))
def test_lengths_grow_little_on_a_gpu_and_not_at_all_on_a_cpu(length):
    padded = padded_length(length, torch.device("cuda"))
    assert length <= padded <= length + max(15, length / 16)
    assert padded_length(padded, torch.device("cuda")) == padded
    assert padded_length(length, torch.device("cpu")) == length


def test_a_gpu_sees_few_lengths():
    assert len({padded_length(length, torch.device("cuda")) for length in range(1, 4097)}) == 80
