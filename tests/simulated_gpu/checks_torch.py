"""torch on the simulated GPU does what it does on a real one. test_simulator.py runs this file there."""

import copy
import io
import multiprocessing
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from simulated_gpu import recording, simulating


def packed_lstm(x, lstm):
    packed = nn.utils.rnn.pack_padded_sequence(x, torch.tensor([3, 5, 2, 5]), batch_first=True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(lstm(packed)[0], batch_first=True)[0]


def ctc(x, _):
    targets = torch.tensor([[1, 2]] * 4, device=x.device)
    return F.ctc_loss(x.log_softmax(2).transpose(0, 1), targets, torch.full([4], 5), torch.full([4], 2))


def bags(x, _):
    indices = torch.tensor([0, 3, 3, 7], device=x.device)
    offsets = torch.tensor([0, 1], device=x.device)
    return F.embedding_bag(indices, x.flatten(0, 1), offsets, mode="sum", per_sample_weights=x[0, 0, :4])


def lstm_cell(x, lstm):
    return torch.lstm_cell(x[:, 0], (x[:, 1], x[:, 2]), *lstm.all_weights[0])[0]


OPS = {
    "lstm": lambda x, lstm: lstm(x)[0],
    "packed lstm": packed_lstm,
    "lstm cell": lstm_cell,
    "ctc": ctc,
    "embedding_bag": bags,
    "logcumsumexp": lambda x, _: x.logcumsumexp(1),
    "cummin": lambda x, _: x.cummin(1).values,
    "foreach": lambda x, _: torch.stack(torch._foreach_norm(torch._foreach_mul(list(x), 2.0))),
    "convolution": lambda x, _: F.conv1d(x, x[:2, :, :3], dilation=2),
    "batch norm": lambda x, _: F.batch_norm(x, None, None, training=True),
    "attention": lambda x, _: F.scaled_dot_product_attention(x, x, x),
    "spectrum": lambda x, _: torch.fft.rfft(x).abs(),
    "indexing": lambda x, _: x[x > 0],
}


@pytest.mark.parametrize("name", OPS)
def test_values_and_gradients_are_the_cpus(name):
    x = torch.randn(4, 5, 6)
    lstm = nn.LSTM(6, 6, 2, batch_first=True)
    outcomes = []
    for device in "cpu", "cuda":
        leaf = x.to(device, copy=True).requires_grad_()
        result = OPS[name](leaf, lstm.to(device))
        result.sin().sum().backward()
        assert result.device.type == leaf.grad.device.type == device
        outcomes.append([result, leaf.grad])
    assert_close(*outcomes)


def test_an_lstm_in_bfloat16_and_its_backward_pass_only_in_training_mode():
    lstm = nn.LSTM(6, 8).to("cuda", torch.bfloat16)
    x = torch.randn(5, 2, 6, device="cuda", dtype=torch.bfloat16)
    lstm(x)[0].sum().backward()
    assert lstm.weight_hh_l0.grad.dtype == torch.bfloat16 and lstm.weight_hh_l0.grad.isfinite().all()
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        lstm.eval()(x)[0].sum().backward()


def test_autocast_follows_cudas_lists():
    x = torch.randn(3, 3, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        product = x @ x
        assert product.dtype == torch.bfloat16
        assert product.exp().dtype == torch.float32  # the CPU's autocast would leave it in bfloat16
    assert torch.mm(product, product, out_dtype=torch.float32).dtype == torch.float32


@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_torchs_optimizers_step_as_on_the_cpu(kind):
    params = [torch.ones(3, device=device, requires_grad=True) for device in ("cpu", "cuda")]
    for param in params:
        param.grad = torch.arange(3.0, device=param.device)
        nn.utils.clip_grad_norm_([param], 1.0)
        torch.optim.AdamW([param], 0.1, **{kind: True}).step()
    assert_close(*params)


def test_empty_tensors_are_poisoned():
    assert torch.empty(3, device="cuda").isnan().all()
    assert torch.ones(3, device="cuda").new_empty(2, dtype=torch.int64).min() > 10**9


def test_a_result_may_go_into_a_tensor_without_elements():
    out = torch.empty(0, device="cuda")
    torch.add(torch.ones(3, device="cuda"), 1, out=out)
    assert out.tolist() == [2, 2, 2]


def test_tensors_are_saved_loaded_and_copied():
    x = torch.arange(6.0, device="cuda")[2:]
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for other in torch.load(file), copy.deepcopy(x):
        assert other.is_cuda and other.data_ptr() != x.data_ptr() and other.tolist() == [2, 3, 4, 5]


def test_the_device_has_random_numbers_of_its_own_which_checkpointing_replays():
    host_state = torch.get_rng_state()
    x = torch.ones(100, device="cuda", requires_grad=True)
    dropped = checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=False)
    dropped.sum().backward()
    assert torch.equal(x.grad, dropped) and not torch.equal(dropped, F.dropout(x, 0.5))
    assert torch.equal(torch.get_rng_state(), host_state)
    draws = [torch.rand(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1)) for _ in range(2)]
    assert torch.equal(*draws)


def test_memory_is_counted_and_can_run_out():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    x = torch.ones(1000, device="cuda")
    assert torch.cuda.memory_allocated() - before == 4000
    del x
    assert torch.cuda.memory_allocated() == before == torch.cuda.max_memory_allocated() - 4000
    with simulating(memory=before + 100):
        assert torch.cuda.mem_get_info() == (100, before + 100)
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(1000, device="cuda")


def test_ops_copies_and_waits_are_recorded_with_their_lines():
    pinned = torch.ones(4).pin_memory()
    with recording() as records:
        x = pinned.to("cuda", non_blocking=True)
        x[x > 0] = 2  # one constant under a mask needs no wait
        line = sys._getframe().f_lineno + 1
        x.view(2, 2).sum().item()
    [wait] = records.waits_inside("test_ops_copies_and_waits_are_recorded_with_their_lines")
    assert (wait.file, wait.line) == ("tests/simulated_gpu/checks_torch.py", line)
    assert records.copies_to_device.total() == 1
    assert records.ops == {"gt": 1, "index_put_": 1, "sum": 1, "_local_scalar_dense": 1}


def test_a_copy_to_the_host_arrives_when_it_is_waited_for():
    arriving = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    assert arriving.isnan().all()
    torch.cuda.current_stream().record_event().synchronize()
    assert arriving.tolist() == [1, 1]


def test_the_card_is_what_the_settings_say():
    assert torch.cuda.get_device_name() == "Simulated GPU" and torch.cuda.get_device_capability() == (9, 0)
    with simulating(capability=(7, 5)):
        assert not torch.cuda.is_bf16_supported(including_emulation=False)
        assert torch.ones(1, device="cuda").item() == 1
    with simulating(capability=(7, 0)), pytest.raises(RuntimeError, match="no kernel image"):
        torch.ones(1, device="cuda")
    with simulating(capability=(7, 0), arch_list=("sm_70",)):
        assert torch.cuda.get_arch_list() == ["sm_70"] and torch.ones(1, device="cuda").item() == 1


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_forked_workers_feed_the_thread_that_pins_memory():
    torch.ones(1, device="cuda")
    batches = list(DataLoader(torch.arange(8), 2, num_workers=2, pin_memory=True, multiprocessing_context="fork"))
    with recording() as records:
        moved = [batch.to("cuda", non_blocking=True) for batch in batches]
    assert not records.waits and torch.cat(moved).tolist() == list(range(8))


def test_a_forked_child_cannot_use_the_device():
    x = torch.ones(1, device="cuda")

    def use():
        with pytest.raises(RuntimeError, match="forked subprocess"):
            x + 1

    child = multiprocessing.get_context("fork").Process(target=use)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_process_that_needs_no_torch_imports_none():
    subprocess.run([sys.executable, "-c", "import sys; assert 'torch' not in sys.modules"], check=True)
