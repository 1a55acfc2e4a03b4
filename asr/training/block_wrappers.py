"""Applies `train.compile` and `train.activation_checkpointing` to each block of a model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from asr.errors import UserError
from asr.models.blocks import blocks_of
from asr.ops.kernels import current_choices, use_kernels
from asr.progress import note, warn

Forward = Callable[..., Any]

# Stock torch draws the random numbers, so that compiling changes no dropout mask.
_COMPILE_OPTIONS: dict[str, Any] = {"dynamic": True, "options": {"fallback_random": True}}
# All blocks of one class count against one limit, and each dilation, with and without dropout, is compiled apart.
_RECOMPILE_LIMIT = 64


class BlockWrappers:
    """Puts a compiled or checkpointed `forward` in place of each block's own, inside `applied()` only.

    No module is replaced, so parameters keep their names, and the hooks of FSDP stay around the wrapped `forward`.
    """

    def __init__(self, model: nn.Module, compile: bool, activation_checkpointing: bool) -> None:
        self._forwards: dict[nn.Module, Forward] = {}
        if not (compile or activation_checkpointing):
            return
        blocks = blocks_of(model)
        if not blocks:
            warn("the model names no blocks, so train.compile and train.activation_checkpointing have no effect")
            return
        # An LSTM is one call of cuDNN or of our kernels, which leaves the compiler nothing to fuse.
        compiled = [block for block in blocks if compile and not _is_recurrent(block)]
        recomputed = [block for block in blocks if activation_checkpointing and not _has_cudnn_dropout(block)]
        for block in blocks:
            forward = _compiled(block.forward) if block in compiled else block.forward
            self._forwards[block] = partial(_checkpointed, block, forward) if block in recomputed else forward
        if compile:
            note(f"compiling {len(compiled)} of the model's {len(blocks)} blocks; recurrent ones are never compiled")
        if activation_checkpointing:
            note(f"the activations of {len(recomputed)} blocks are computed again in the backward pass")
        if activation_checkpointing and len(recomputed) < len(blocks):
            warn(
                f"{len(blocks) - len(recomputed)} block(s) keep their activations, since they use the `dropout` of a "
                "torch.nn.LSTM, GRU or RNN, whose masks cuDNN cannot draw again. Put nn.Dropout between single layers."
            )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Wrap the blocks until the context ends. Without gradients they stay as they are."""
        forwards = self._forwards if torch.is_grad_enabled() else {}
        for block, forward in forwards.items():
            vars(block)["forward"] = forward
        try:
            yield
        finally:
            for block in forwards:
                del vars(block)["forward"]


def _is_recurrent(block: nn.Module) -> bool:
    return any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in block.modules())


def _has_cudnn_dropout(block: nn.Module) -> bool:
    """Return whether, on a GPU, the block draws dropout masks from cuDNN's own state, which torch cannot restore."""
    return any(isinstance(module, nn.RNNBase) and module.dropout > 0 for module in block.modules())


def _compiled(forward: Forward) -> Forward:
    from torch._dynamo import config, exc  # here, since importing the compiler takes seconds

    compiled = torch.compile(forward, **_COMPILE_OPTIONS)

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            # DDP's gradient exchange can overlap between blocks, so no block needs splitting for it.
            with config.patch(recompile_limit=_RECOMPILE_LIMIT, optimize_ddp=False):
                return compiled(*args, **kwargs)
        except (exc.BackendCompilerFailed, exc.ShortenTraceback) as error:
            cause = " ".join(str(error).partition("\n\n")[0].split())[:300]
            raise UserError(
                f"train.compile=true failed ({cause}). Compiling needs a C++ compiler on a CPU, and Triton and a C "
                "compiler on a GPU. Install them, or set train.compile=false."
            ) from None

    return run


class _Buffer(NamedTuple):
    module: nn.Module
    name: str
    value: Tensor


def _checkpointed(block: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` without keeping its activations. torch restores the random state and autocast to recompute it."""
    copies = [_Buffer(module, name, value.clone()) for module, name, value in _buffers_of(block)]
    kernel_choices = current_choices()

    def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        return nullcontext(), _as_in_the_first_pass(block, copies, kernel_choices)

    def call(*values: Any) -> Any:
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    # torch restores the random state only of the devices that it finds among the positional arguments.
    return checkpoint(call, *args, *kwargs.values(), use_reentrant=False, context_fn=contexts)


@contextmanager
def _as_in_the_first_pass(block: nn.Module, copies: list[_Buffer], kernel_choices: Mapping[str, str]) -> Iterator[None]:
    """Recompute on copies of the buffers, so that batch norm's running statistics move only once.

    On a GPU, the backward pass runs in a thread of autograd's own, which has not seen the run's `use_kernels`.
    """
    originals = _buffers_of(block)
    _install(copies)
    try:
        with use_kernels(**kernel_choices):
            yield
    finally:
        _install(originals)


def _buffers_of(block: nn.Module) -> list[_Buffer]:
    return [
        _Buffer(module, name, value)
        for module in block.modules()
        for name, value in module.named_buffers(recurse=False)
    ]


def _install(buffers: list[_Buffer]) -> None:
    for module, name, value in buffers:
        setattr(module, name, value)
