"""train.activation_checkpointing and train.compile, against the same steps without them."""

import copy
import threading

import pytest
import torch
from torch import nn
from training.trainers import take_steps, tone_trainer

from asr.errors import UserError
from asr.models.encoders.conformer import ConformerEncoderSettings
from asr.ops.kernels import current_choices, use_kernels
from asr.training.block_wrappers import BlockWrappers

CHECKPOINTING = "train.activation_checkpointing=true"


class Stack(nn.Sequential):
    def list_blocks(self):
        return list(self)


def saved_bytes(trainer):
    """Return the bytes that autograd keeps for the backward pass of the largest micro-batch."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        trainer.check_largest_batches_fit()
    return sum(sizes)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("transducer", "model.dropout=0.2 train.pass_utterances=3"),
        ("chain", "train.precision=bf16"),
        ("conformer", "train.precision=bf16 encoder.positions=transformer_xl encoder.attention_dropout=0.1"),
        pytest.param("lstm", "model.dropout=0.3", marks=pytest.mark.slow),
    ],
)
def test_checkpointing_keeps_less_and_changes_no_number(tmp_path, model, overrides):
    plain = tone_trainer(tmp_path, model, *overrides.split())
    checkpointed = tone_trainer(tmp_path, model, *overrides.split(), CHECKPOINTING)
    torch.testing.assert_close(take_steps(checkpointed, 3), take_steps(plain, 3), atol=0, rtol=0)
    assert saved_bytes(checkpointed) < saved_bytes(plain)


def test_torchs_own_batch_norm_and_dropout_are_recomputed_faithfully():
    plain = Stack(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Tanh()) for _ in range(2)))
    checkpointed = copy.deepcopy(plain)
    buffers = list(checkpointed.buffers())
    for model in plain, checkpointed:
        torch.manual_seed(1)
        with BlockWrappers(model, compile=False, activation_checkpointing=model is checkpointed).applied():
            loss = model(torch.randn(6, 4)).square().sum()
        loss.backward()
    found, expected = ([model.state_dict(), [x.grad for x in model.parameters()]] for model in (checkpointed, plain))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert checkpointed[0][1].num_batches_tracked == 1
    assert all(now is before for now, before in zip(checkpointed.buffers(), buffers, strict=True))


def test_a_block_with_cudnns_own_dropout_is_not_recomputed(capsys):
    model = Stack(nn.GRU(2, 2, num_layers=2, dropout=0.5), nn.GRU(2, 2))
    calls = []
    for block in model:
        block.check_forward_args = lambda *_, block=block: calls.append(block)
    with BlockWrappers(model, compile=False, activation_checkpointing=True).applied():
        loss = sum(block(input=torch.ones(3, 1, 2))[0].sum() for block in model)
    loss.backward()
    assert [calls.count(block) for block in model] == [1, 2]
    assert "warning: 1 block(s) keep their activations" in capsys.readouterr().err


def test_a_backward_pass_in_another_thread_recomputes_with_the_same_kernels():
    seen = []

    class Block(nn.Module):
        def forward(self, x):
            seen.append(current_choices()["norm_block"])
            return x.tanh()

    model = Stack(Block())
    with use_kernels(norm_block="torch"), BlockWrappers(model, compile=False, activation_checkpointing=True).applied():
        loss = model(torch.ones(2, requires_grad=True)).sum()
    thread = threading.Thread(target=loss.backward)  # as autograd does for a GPU
    thread.start()
    thread.join()
    assert seen == ["torch", "torch"]


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Traces as `train.compile` does, refuses graph breaks, and runs the graphs without generating code."""
    graphs = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # which may raise, to have it traced anew
        graphs.append(graph)
        return compiled

    options = {"dynamic": True, "fullgraph": True, "backend": backend}
    monkeypatch.setattr("asr.training.block_wrappers._COMPILE_OPTIONS", options)
    yield graphs
    torch.compiler.reset()


@pytest.mark.parametrize("model", ["transducer", pytest.param("chain", marks=pytest.mark.slow)])
def test_compiled_blocks_take_the_same_steps_and_serve_every_shape_and_dropout(tmp_path, compiled_graphs, model):
    expected = take_steps(tone_trainer(tmp_path, model, "optim=sgd", "optim.lr=0.01"), 8)
    trainer = tone_trainer(tmp_path, model, "optim=sgd", "optim.lr=0.01", "train.compile=true", CHECKPOINTING)
    torch.testing.assert_close(take_steps(trainer, 8), expected, atol=1e-4, rtol=1e-3)
    most_graphs = {"transducer": 1, "chain": 3}[model]  # for chain: a head, and a layer with and without dropout
    assert 1 <= len(compiled_graphs) <= most_graphs


@pytest.mark.slow
def test_one_graph_serves_every_block_of_a_conformer_and_every_shape(compiled_graphs):
    plain = ConformerEncoderSettings(width=12, layers=2, feed_forward=20).build(9)
    compiled = copy.deepcopy(plain)
    for model in plain, compiled:
        wrappers = BlockWrappers(model, compile=model is compiled, activation_checkpointing=False)
        torch.manual_seed(1)
        for lengths in [100, 70, 31], [190, 150, 3, 80, 9]:
            with wrappers.applied():
                output, _ = model(torch.randn(len(lengths), lengths[0], 9), torch.tensor(lengths))
            output.sin().sum().backward()
    found, expected = ([param.grad for param in model.parameters()] for model in (compiled, plain))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert len(compiled_graphs) == 1


@pytest.mark.slow
def test_an_lstm_is_left_uncompiled_and_the_run_says_so(tmp_path, compiled_graphs, capsys):
    found = take_steps(tone_trainer(tmp_path, "lstm", "train.compile=true"), 1)
    assert "compiling 0 of the model's 3 blocks" in capsys.readouterr().err and not compiled_graphs
    torch.testing.assert_close(found, take_steps(tone_trainer(tmp_path, "lstm"), 1), atol=0, rtol=0)


@pytest.mark.slow
def test_inductors_code_takes_the_same_steps(tmp_path):
    common = "optim=sgd", "optim.lr=0.01", "model.dropout=0.2"
    expected = take_steps(tone_trainer(tmp_path, "transducer", *common), 3)
    found = take_steps(tone_trainer(tmp_path, "transducer", *common, "train.compile=true"), 3)
    torch.compiler.reset()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_a_missing_compiler_is_one_clear_error(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", (None, str(tmp_path / "no-compiler")))
    model = Stack(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    wrappers = BlockWrappers(model, compile=True, activation_checkpointing=False)
    with wrappers.applied(), pytest.raises(UserError, match=r"no-compiler.* set train.compile=false"):
        model(torch.ones(2, 3))
    torch.compiler.reset()


def test_a_model_without_blocks_gets_a_warning(capsys):
    BlockWrappers(nn.Linear(1, 1), compile=False, activation_checkpointing=True)
    assert "warning: the model names no blocks" in capsys.readouterr().err
