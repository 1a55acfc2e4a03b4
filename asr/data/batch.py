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
from torch.utils.data import Dataset

from asr.audio.segments import as_float
from asr.data.utterance import Utterance
from asr.data.utterance_table import UtteranceTable
from asr.ops.transfer import sent_together, tensors_in, to_device

Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class Padded:
    """Sequences padded along dimension 1. Their lengths stay on the CPU, so reading them never waits for a GPU."""

    values: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, sequences: list[Tensor]) -> "Padded":
        """Pad the sequences with zeros to the length of the longest."""
        return cls(pad_sequence(sequences, batch_first=True), torch.tensor([len(x) for x in sequences]))

    def to(self, device: torch.device) -> "Padded":
        return Padded(to_device(self.values, device), self.lengths)


@dataclass(frozen=True)
class Batch:
    """The utterances of one forward pass, with the targets that the model's family needs.

    Attributes:
        ids: The utterances' ids.
        inputs: Features (B, T, bins), or audio (B, N) that the front end turns into features.
        tokens: The transcripts' tokens.
        ctc_targets: The targets of a transducer's CTC head, if it has one.
        numerators: The graphs of the transcripts, for LF-MMI. They have a method `to(device)`.
        is_filler: Whether the batch runs only to keep this rank in step with the others, and adds to no gradient.
    """

    ids: list[str]
    inputs: Padded
    tokens: Padded
    ctc_targets: Padded | None = None
    numerators: Any = None
    is_filler: bool = False

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on the device, which takes one copy. All lengths stay on the CPU."""
        with sent_together(tensors_in(self), device):
            return replace(
                self,
                inputs=self.inputs.to(device),
                tokens=self.tokens.to(device),
                ctc_targets=None if self.ctc_targets is None else self.ctc_targets.to(device),
                numerators=None if self.numerators is None else self.numerators.to(device),
            )


class SpeechDataset(Dataset[Batch]):
    """Maps a list of indices into `utterances` to their batch.

    Args:
        utterances: The utterances of the set.
        read: Returns the features or the audio of the utterance at an index.
        encode: Turns a transcript into tokens.
        encode_ctc: Turns a transcript into the targets of the CTC head.
        numerators: Turns a batch's transcripts into their LF-MMI graphs.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        read: Callable[[int], Tensor],
        encode: Encode,
        encode_ctc: Encode | None = None,
        numerators: Callable[[list[str]], Any] | None = None,
    ) -> None:
        self.utterances = utterances
        self.read = read
        self._encode = encode
        self._encode_ctc = encode_ctc
        self._numerators = numerators

    def __getitem__(self, indices: list[int]) -> Batch:
        inputs = [self.read(index) for index in indices]
        if len({x.dtype for x in inputs}) > 1:  # 16-bit audio beside audio of another depth
            inputs = [as_float(x) for x in inputs]
        chosen = [self.utterances[index] for index in indices]
        texts = [utterance.text for utterance in chosen]
        return Batch(
            ids=[utterance.id for utterance in chosen],
            inputs=Padded.of(inputs),
            tokens=_encoded(texts, self._encode),
            ctc_targets=_encoded(texts, self._encode_ctc) if self._encode_ctc else None,
            numerators=self._numerators(texts) if self._numerators else None,
        )

    def label_counts(self) -> NDArray:
        """Return the number of tokens in each transcript."""
        # No token spans two words, so each word needs encoding only once.
        count = cache(lambda word: len(self._encode(word)))
        if isinstance(self.utterances, UtteranceTable):
            return self.utterances.sum_over_words(count)
        return np.fromiter((sum(map(count, utterance.text.split())) for utterance in self.utterances), np.int64)

    def load(self, batches: Iterable[list[int]], device: torch.device) -> Generator[Batch, None, None]:
        """Read each list of indices in this process, and yield its batch on the device."""
        for indices in batches:
            yield self[indices].to(device)


def _encoded(texts: list[str], encode: Encode) -> Padded:
    return Padded.of([torch.tensor(encode(text), dtype=torch.int64) for text in texts])
