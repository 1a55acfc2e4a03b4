"""Reads batches ahead in the worker processes of torch's DataLoader."""

import copyreg
import io
import math
import pickle
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from asr.data.batch import Batch, Padded, SpeechDataset
from asr.errors import UserError
from asr.processes import forking_workers, serve_parent
from asr.progress import warn

_BATCHES_AHEAD = 4  # of all workers together, and at least one for each
_LARGE_INPUTS = 2**20  # bytes


def load_in_workers(
    dataset: SpeechDataset, batches: Iterable[list[int]], workers: int, pin_memory: bool
) -> Generator[Batch, None, None]:
    """Yield `dataset[indices]` for each list of indices, in order and on the host.

    With `pin_memory`, the data loader's own thread moves large inputs to pinned memory, ready to be copied to a GPU.
    """
    loader = DataLoader(
        _Parcels(dataset),
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        prefetch_factor=math.ceil(_BATCHES_AHEAD / workers),
        pin_memory=pin_memory,
        worker_init_fn=serve_parent,
        generator=torch.Generator(),  # or the loader would draw its workers' seeds from the global generator
    )
    warned = False
    # The iterator has no name here, or an error's traceback would keep it and its workers alive.
    for parcel in _start_workers(loader):
        if isinstance(parcel, Exception):
            raise parcel
        if parcel.lacked_shared_memory and not warned:
            warned = True
            warn(
                "there is too little shared memory for the data loader's workers, so they send batches through a "
                "pipe, which is slower. Enlarge /dev/shm (in Docker, with --shm-size), or lower train.workers."
            )
        yield parcel.open()


def _start_workers(loader: "DataLoader[_Parcel | Exception]") -> "Iterator[_Parcel | Exception]":
    with forking_workers():
        return iter(loader)


@dataclass(frozen=True)
class _Parcel:
    """A batch on its way from a worker.

    torch gives each tensor that crosses between processes a file of shared memory and a connection of its own. That
    pays only for large inputs, so all else travels as bytes.
    """

    pickled_batch: bytes
    large_inputs: Tensor | None = None  # if given, the pickled batch lacks the values of its inputs
    lacked_shared_memory: bool = False

    @classmethod
    def of(cls, batch: Batch) -> "_Parcel":
        if batch.inputs.values.nbytes < _LARGE_INPUTS:
            return cls(_pickled(batch))
        try:
            shared = batch.inputs.values.share_memory_()
        except RuntimeError:
            return cls(_pickled(batch), lacked_shared_memory=True)
        return cls(_pickled(replace(batch, inputs=Padded(torch.empty(0), batch.inputs.lengths))), shared)

    def pin_memory(self) -> "_Parcel":
        """DataLoader calls this in its own thread."""
        return self if self.large_inputs is None else replace(self, large_inputs=self.large_inputs.pin_memory())

    def open(self) -> Batch:
        batch: Batch = pickle.loads(self.pickled_batch)
        if self.large_inputs is None:
            return batch
        return replace(batch, inputs=Padded(self.large_inputs, batch.inputs.lengths))


class _Parcels(Dataset[_Parcel | Exception]):
    def __init__(self, dataset: SpeechDataset) -> None:
        self._dataset = dataset

    def __getitem__(self, indices: list[int]) -> _Parcel | Exception:
        try:
            return _Parcel.of(self._dataset[indices])
        except (UserError, OSError) as error:
            return error  # if it were raised here, DataLoader would put a traceback into its message


def _pickled(batch: Batch) -> bytes:
    """Pickle the batch with its tensors as numpy arrays, which load many times faster."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, Tensor: lambda tensor: (_as_tensor, (tensor.numpy(),))}
    pickler.dump(batch)
    return file.getvalue()


def _as_tensor(array: NDArray) -> Tensor:
    return torch.from_numpy(array)
