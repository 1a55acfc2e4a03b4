"""Utterances padded into batches."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, get_worker_info

from asr.data.audio import as_float
from asr.data.manifests import Utterance
from asr.errors import UserError
from asr.ops.transfer import to_device

Encode = Callable[[str], list[int]]
_BATCHES_AHEAD = 8  # and at least one for each worker


@dataclass(frozen=True)
class Padded:
    """Sequences padded along dimension 1. Their lengths stay on the CPU, so reading them never waits for a GPU."""

    values: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, sequences: list[Tensor]) -> "Padded":
        return cls(pad_sequence(sequences, batch_first=True), torch.tensor([len(x) for x in sequences]))

    def to(self, device: torch.device) -> "Padded":
        return Padded(to_device(self.values, device), self.lengths)


@dataclass(frozen=True)
class Batch:
    ids: list[str]
    inputs: Padded  # features (B, T, bins), or audio (B, N) that the front end turns into them
    tokens: Padded
    ctc_targets: Padded | None = None
    numerators: Any = None  # the graphs of the transcripts, with `.to(device)`

    def to(self, device: torch.device) -> "Batch":
        parts = {name: part for name, part in vars(self).items() if name != "ids" and part is not None}
        return replace(self, **{name: part.to(device) for name, part in parts.items()})

    def pin_memory(self) -> "Batch":
        """The loader calls this in a thread of its own. The other tensors are small."""
        return replace(self, inputs=Padded(self.inputs.values.pin_memory(), self.inputs.lengths))


def _pad_inputs(inputs: list[Tensor]) -> Padded:
    """In a worker, straight into the shared memory that the batch would otherwise be copied to."""
    if len({x.dtype for x in inputs}) > 1:
        inputs = [as_float(x) for x in inputs]
    if get_worker_info() is None:
        return Padded.of(inputs)
    lengths, first = torch.tensor([len(x) for x in inputs]), inputs[0]
    shape = len(inputs), int(lengths.max()), *first.shape[1:]
    storage = torch.UntypedStorage._new_shared(max(1, math.prod(shape)) * first.itemsize)
    values = first.new_empty(0).set_(storage, 0, shape)
    for row, x in zip(values, inputs, strict=True):
        row[: len(x)], row[len(x) :] = x, 0
    return Padded(values, lengths)


class SpeechDataset(Dataset[Batch | UserError]):
    """Maps a list of utterance numbers to their batch."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        read: Callable[[int], Tensor],
        encode: Encode,
        encode_ctc: Encode | None = None,
        numerators: Callable[[list[str]], Any] | None = None,
    ) -> None:
        self._numerators = numerators
        self.utterances, self._read, self._encode, self._encode_ctc = utterances, read, encode, encode_ctc

    def __getitem__(self, indices: list[int]) -> Batch | UserError:
        try:
            inputs = _pad_inputs([self._read(index) for index in indices])
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        chosen = [self.utterances[index] for index in indices]

        def targets(encode: Encode) -> Padded:
            return Padded.of([torch.tensor(encode(utterance.text), dtype=torch.int64) for utterance in chosen])

        ctc_targets = targets(self._encode_ctc) if self._encode_ctc else None
        numerators = self._numerators([utterance.text for utterance in chosen]) if self._numerators else None
        return Batch([utterance.id for utterance in chosen], inputs, targets(self._encode), ctc_targets, numerators)

    def label_counts(self) -> NDArray:
        """The tokens of each transcript. No token spans two words, so each word is encoded only once."""
        count = cache(lambda word: len(self._encode(word)))
        return np.fromiter((sum(map(count, utterance.text.split())) for utterance in self.utterances), np.int64)

    def load(
        self, batches: Iterable[list[int]], device: torch.device, workers: int = 0
    ) -> Generator[Batch, None, None]:
        """With workers, `batches` is read ahead, and copies to a GPU run beside its work."""
        pinning = device.type == "cuda" and workers > 0
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=batches,
            num_workers=workers,
            pin_memory=pinning,
            prefetch_factor=math.ceil(_BATCHES_AHEAD / workers) if workers else None,
            generator=torch.Generator(),  # with one of its own, the loader leaves the global one alone
        )
        stream = torch.cuda.Stream(device) if pinning else None
        for batch in loader:
            if isinstance(batch, UserError):
                raise batch
            yield (replace(batch, inputs=_copy_on(stream, batch.inputs)) if stream else batch).to(device)


def _copy_on(stream: torch.cuda.Stream, inputs: Padded) -> Padded:
    user = torch.cuda.current_stream(stream.device)
    with torch.cuda.stream(stream):
        copied = inputs.to(stream.device)
    user.wait_stream(stream)
    copied.values.record_stream(user)
    return copied
