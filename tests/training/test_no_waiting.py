"""Without a GPU, the meta device stands in for one: it has no values, so any wait for a value raises.

The kernels' launches do nothing here. Unlike the simulated GPU, this works with every version of torch.
"""

import contextlib
import sys

import pytest
import torch
from support import tone_chain_recipe, tone_recipe, write_tone_corpus
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from asr.compose import compose
from asr.ops import transfer
from asr.search import search
from asr.stages import prepared_trainer, run_stages
from asr.training.step_log import StepLog

META = torch.device("meta")


class AsStrictAsCuda(TorchDispatchMode):
    """Refuses to mix devices, and any copy from the host but `to_device`'s, the only one that does not wait."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in tensors) and any(x.is_cpu for x in tensors):
            frame = sys._getframe()
            while frame and frame.f_code is not transfer.to_device.__code__:
                frame = frame.f_back
            assert frame, f"{func} takes a tensor from the host"
        return result


@pytest.fixture
def trainer_on_meta(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    write_tone_corpus(tmp_path / "corpus")

    def build(overrides, recipe=tone_recipe):
        _, name, *words = recipe(tmp_path, *overrides.split())
        run_stages(settings := compose(name, words), last="lang")
        monkeypatch.setattr(
            triton.runtime.jit.KernelInterface, "__getitem__", lambda *_: lambda *args, **_: launches.append(args)
        )
        monkeypatch.setattr("asr.ops.kernels.FUSED_MODULES", {"meta": "gpu"})
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
        return settings, prepared_trainer(settings, META)

    launches = []
    yield build
    assert not any(isinstance(x, torch.Tensor) and x.is_cpu for args in launches for x in args)


@pytest.mark.parametrize(
    ("overrides", "recipe"),
    [
        ("optim=adam", tone_recipe),
        ("optim=lamb features.train_from=audio model.joint_dropout=0.1", tone_recipe),
        ("optim=max_change model.monotonic=false", tone_recipe),
        ("optim=max_change", tone_chain_recipe),
    ],
)
@pytest.mark.slow
def test_only_logging_waits_for_the_device(trainer_on_meta, overrides, recipe):
    settings, trainer = trainer_on_meta(overrides, recipe)
    log = StepLog(None, settings.log, False)
    with AsStrictAsCuda():
        for batch in trainer.dataset.load(trainer.sampler.batches(0)[:2], META):
            trainer.step(batch, log)
    assert len(log) == 2 and all(param.grad is not None for param in trainer.model.parameters())
    with pytest.raises(NotImplementedError, match="meta"):
        log.flush()


@pytest.mark.parametrize(
    "overrides",
    [
        "decode=greedy",
        pytest.param("decode=beam", marks=pytest.mark.slow),
        pytest.param("decode=beam model.monotonic=false", marks=pytest.mark.slow),
        pytest.param("decode=greedy model.durations=[0,1,2]", marks=pytest.mark.slow),
        pytest.param("decode=beam model.durations=[0,1,2] decode.max_symbols=1", marks=pytest.mark.slow),
    ],
)
def test_search_waits_only_for_its_result(trainer_on_meta, monkeypatch, overrides):
    settings, trainer = trainer_on_meta(overrides)
    batch = next(trainer.dataset.load([[0, 1]], META))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda _: sys.exit("fetching the result"))
    with AsStrictAsCuda(), pytest.raises(SystemExit, match="fetching the result"):
        enc, frames, _ = trainer.average.model.encode(batch.inputs.values, batch.inputs.lengths)
        search(trainer.average.model, enc, frames, settings.decode)


def test_the_stand_in_notices_a_blocking_copy():
    with AsStrictAsCuda(), pytest.raises(AssertionError, match="from the host"):
        torch.ones(2).to(META)
