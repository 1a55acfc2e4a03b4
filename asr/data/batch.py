"""Utterances padded into batches."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from asr.audio.segments import as_float
from asr.data.utterance import Utterance
from asr.errors import UserError
from asr.ops.transfer import to_device

Encode = Callable[[str], list[int]]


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
        self.utterances, self.read, self._encode, self._encode_ctc = utterances, read, encode, encode_ctc

    def __getitem__(self, indices: list[int]) -> Batch | UserError:
        try:
            inputs = [self.read(index) for index in indices]
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        if len({x.dtype for x in inputs}) > 1:
            inputs = [as_float(x) for x in inputs]
        return self.batch(indices, Padded.of(inputs))

    def batch(self, indices: list[int], inputs: Padded) -> Batch:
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
        # With a generator of its own, the loader leaves the global one alone.
        for batch in DataLoader(self, None, sampler=batches, num_workers=workers, generator=torch.Generator()):
            if isinstance(batch, UserError):
                raise batch
            yield batch.to(device)
