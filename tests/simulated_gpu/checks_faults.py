"""Seeded faults, which prove that the simulator still sees. test_simulator.py runs this file on the simulated GPU."""

import pytest
import torch
import triton
import triton.language as tl

from asr.ops import use_kernels
from asr.ops.resample import resample
from asr.ops.transfer import to_device
from simulated_gpu import recording, simulating

CUDA = torch.device("cuda")


@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(target + index, 2 * tl.load(source + index, index < count), index < count)


@triton.jit
def add_up(source, total, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.atomic_add(total + 0 * index, tl.load(source + index))


def doubled(x, room=None):
    out = torch.empty(room or len(x), dtype=x.dtype, device=CUDA)
    double[1,](x, out, len(x), BLOCK=8)
    return out


def milliseconds(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def test_a_mask_left_on_the_host():
    x = torch.ones(3, device=CUDA)
    with pytest.raises(RuntimeError, match="same device"):
        x.masked_fill(torch.arange(3) > 1, 0)
    assert (x * torch.tensor(2.0)).tolist() == [2, 2, 2]  # torch allows a scalar


def test_a_host_tensor_passed_to_a_kernel():
    with pytest.raises(ValueError, match="cpu tensor"):
        doubled(torch.ones(3))


def test_a_blocking_copy():
    torch.cuda.set_sync_debug_mode("error")
    try:
        to_device(torch.ones(3), CUDA)
        with pytest.raises(RuntimeError, match=r"synchronizing CUDA operation.*checks_faults.py:\d+"):
            torch.ones(3).to(CUDA, non_blocking=True)  # from memory that is not pinned
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_kernels_output_that_is_too_short():
    x = torch.ones(5, device=CUDA)
    assert doubled(x).tolist() == [2] * 5
    assert doubled(x, room=6)[5].isnan()
    with pytest.raises(IndexError, match="double: a store is out of bounds"):
        doubled(x, room=4)


def test_a_buffer_reused_before_its_copy_on_a_side_stream_is_waited_for():
    stream = torch.cuda.Stream()
    buffer = torch.ones(3, pin_memory=True)
    with torch.cuda.stream(stream):
        buffer.to(CUDA, non_blocking=True)
        stream.synchronize()
        buffer.fill_(2)
        buffer.to(CUDA, non_blocking=True)
        buffer.fill_(3)
    with pytest.raises(RuntimeError, match="changed in flight"):
        stream.synchronize()


def test_a_copy_on_a_side_stream_used_before_it_is_waited_for():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = to_device(torch.ones(3), CUDA)
    for use in torch.sum, doubled:
        with pytest.raises(RuntimeError, match="no wait for the stream"):
            use(x)
    torch.cuda.current_stream().wait_stream(stream)
    x.record_stream(torch.cuda.current_stream())
    assert x.sum() == 3


def test_floats_added_in_no_fixed_order():
    x = torch.ones(4, device=CUDA)
    with recording() as records:
        add_up[1,](x, torch.zeros(1, device=CUDA), BLOCK=4)
        add_up[1,](x.long(), torch.zeros(1, dtype=torch.int64, device=CUDA), BLOCK=4)
        x.index_add(0, x.long(), x)
    assert sorted(site.what for site in records.unordered_sums.elements()) == ["add_up", "index_add"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_kernel_made_to_give_wrong_numbers(dtype):
    x = torch.full([1], 2, dtype=dtype, device=CUDA)
    with simulating(fault="wrong:double"):
        assert doubled(x).item() == 5
    with simulating(fault="wrong:add_up"):
        assert doubled(x).item() == 4


def test_the_clock_counts_launches_and_a_kernel_can_be_made_slow():
    x = torch.ones(3, device=CUDA)
    three_ops = milliseconds(lambda: x + x + x - x)
    assert three_ops == pytest.approx(3 * milliseconds(lambda: doubled(x))) and three_ops > 0
    with simulating(fault="slow:double"):
        assert milliseconds(lambda: doubled(x)) > 1000 * three_ops


def test_the_stock_bodies_can_be_made_slow():
    x = torch.ones(1, 50, device=CUDA)

    def time_with(kernels):
        with use_kernels(kernels):
            return milliseconds(lambda: resample(x, torch.tensor([50]), torch.tensor([1.1])))

    with simulating(fault="slow_stock"):
        assert time_with("torch") > 1000 * time_with("fused")


def test_a_missing_compiler():
    with simulating(fault="no_compiler"), pytest.raises(RuntimeError, match="Failed to find C compiler"):
        doubled(torch.ones(3, device=CUDA))


def test_kernels_can_be_skipped():
    with simulating(run_kernels=False), recording() as records:
        assert doubled(torch.ones(3, device=CUDA)).isnan().all()
    assert records.launches == {"double": 1}
