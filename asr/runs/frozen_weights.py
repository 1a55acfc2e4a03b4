"""Stores a large model's frozen weights once, in a file that all of the run's checkpoints name, and loads them."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from asr.errors import UserError
from asr.progress import note
from asr.runs.folder import RunFolder
from asr.runs.migrations import current_format
from asr.training import checkpoints

FEWEST_BYTES = 2**28  # fewer frozen weights stay in each checkpoint, which then needs no other file


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Return a hash of the tensors' names, shapes and values."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def store_apart(folder: RunFolder, weights: Mapping[str, Tensor]) -> str | None:
    """Store the frozen weights of a run before its first step. Return their file's name, or None if they are few."""
    if sum(tensor.nbytes for tensor in weights.values()) < FEWEST_BYTES:
        return None
    path = folder.checkpoints / f"frozen-{weights_digest(weights)}.weights"
    for earlier in folder.frozen_files():
        earlier.unlink()
    folder.checkpoints.mkdir(exist_ok=True)
    for other in folder.neighbours():
        with suppress(OSError, UserError):  # the other run lacks the file, has a damaged one, or it cannot be linked
            other.read_checkpoint(other.checkpoints / path.name, mapped=True)
            os.link(other.checkpoints / path.name, path)
            note(f"the frozen weights are in {path}, which shares its room on the disk with {other.path}")
            return path.name
    checkpoints.save(path, {"model": dict(weights), "average": dict(weights)}, current_format("checkpoint"))
    note(f"the frozen weights are stored once, in {path}")
    return path.name


def share_memory(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Let the model's frozen parameters be those of `weights` that fit them, and not copies, if they are many.

    Where `weights` are mapped from a file, such a parameter takes memory only while it is in use, and runs share that.
    """
    frozen = {name: param for name, param in model.named_parameters() if not param.requires_grad and name in weights}
    if sum(param.nbytes for param in frozen.values()) < FEWEST_BYTES:
        return
    for name, param in frozen.items():
        given = weights[name]
        if (given.shape, given.dtype, given.device) == (param.shape, param.dtype, param.device):
            param.data = given


def load_sharing_memory(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load all of a model's weights, of which the frozen ones are not copied if they are many."""
    share_memory(model, weights)
    model.load_state_dict(weights)  # copying a tensor onto itself touches no memory
