"""A simulated GPU, on which the product's CUDA branches run unchanged. It is no GPU run, and says nothing of speed.

Tensors on `cuda:0` keep their values in host memory. torch's CPU kernels compute the torch ops, and Triton's
interpreter runs the Triton kernels. That cannot be undone, so it happens in a process of its own. The environment
switches it on, which carries it into every child process too. Tests skip where `why_unavailable` gives a reason.

From an ordinary test:

    done = run_on_simulated_gpu(["-m", "asr", "run", "an4/rnnt"], cwd=tmp_path, fault="hang:forward_steps")
    done.returncode, done.stdout, done.stderr, done.records.launches, done.child_records
    result = call_on_simulated_gpu(function, *arguments, capability=(7, 5))  # any module-level function
    pytest_on_simulated_gpu("tests/ops/test_ctc.py", "-k", "triton")  # many checks for one start-up

All three take the fields of `Settings` as keywords. Inside such a process:

    with recording() as records:  # see `Records`
        ...
    with simulating(run_kernels=False, fault="slow:_frames"):  # other settings for a while, also for children
        ...
    with interleaved(seed=0, resident=2):  # the programs of each launch run side by side
        ...

The simulator raises on mixed devices, on a host tensor passed to a kernel, on a kernel's access out of bounds, on the
use of CUDA in a forked child, and on copies that race with the host or with another stream. `empty` gives NaN or large
integers. Events read a clock that counts ops and launches.

It does not simulate TF32, weak memory order, the threads within a program, CUDA graphs, NCCL or `torch.compile`.
Rules about dtypes are those of the CPU's kernels, and the ops that wait are a list in operators.py.
"""

from simulated_gpu.interleaving import Deadlock, interleaved
from simulated_gpu.processes import (
    call_on_simulated_gpu,
    pytest_on_simulated_gpu,
    run_on_simulated_gpu,
    why_unavailable,
)
from simulated_gpu.records import Records, recording
from simulated_gpu.settings import Settings, is_simulated, simulating

__all__ = [
    "Deadlock",
    "Records",
    "Settings",
    "call_on_simulated_gpu",
    "interleaved",
    "is_simulated",
    "pytest_on_simulated_gpu",
    "recording",
    "run_on_simulated_gpu",
    "simulating",
    "why_unavailable",
]
