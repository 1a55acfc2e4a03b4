import subprocess
import sys

import pytest
import torch

from simulated_gpu import Settings, call_on_simulated_gpu, pytest_on_simulated_gpu, run_on_simulated_gpu

FOLDER = "tests/simulated_gpu"


@pytest.mark.slow
def test_it_sees_the_seeded_faults():
    pytest_on_simulated_gpu(f"{FOLDER}/checks_faults.py")


@pytest.mark.slow
def test_torch_works_on_it_and_programs_wait_for_each_other():
    pytest_on_simulated_gpu(f"{FOLDER}/checks_torch.py", f"{FOLDER}/checks_waiting.py")


@pytest.mark.slow
def test_rules_in_stock_torch_and_the_tdt_loss_do_not_wait_for_it():
    pytest_on_simulated_gpu(f"{FOLDER}/checks_optimizers.py", f"{FOLDER}/checks_tdt.py")


def hip_version_and_whether_a_kernel_hangs():
    launch = "from simulated_gpu.checks_faults import *; print(flush=True); doubled(torch.ones(1, device=CUDA))"
    with subprocess.Popen([sys.executable, "-P", "-c", launch], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        try:
            child.wait(1)
        except subprocess.TimeoutExpired:
            child.kill()
            return torch.version.hip, True
    return torch.version.hip, False


@pytest.mark.slow
def test_a_function_is_called_there_and_its_children_inherit_the_settings():
    found = call_on_simulated_gpu(hip_version_and_whether_a_kernel_hangs, hip=True, fault="hang:double")
    assert found == ("7.0.0", True)


@pytest.mark.slow
def test_each_process_leaves_its_records():
    child = "import torch; torch.ones(1, device='cuda').neg()"
    parent = "import subprocess, sys, torch; torch.zeros(1, device='cuda'); subprocess.run(sys.argv[1:])"
    done = run_on_simulated_gpu(["-c", parent, sys.executable, "-c", child])
    assert (done.returncode, done.stderr) == (0, "")
    assert done.records.ops == {"zeros": 1}
    assert [records.ops for records in done.child_records] == [{"ones": 1, "neg": 1}]


def test_an_unknown_fault_is_refused():
    with pytest.raises(ValueError, match="unknown fault 'hangs:_frames'"):
        Settings(fault="hangs:_frames")
