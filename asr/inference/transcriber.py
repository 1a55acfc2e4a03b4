"""From a stream of samples to timed words, for either family."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from numpy.typing import NDArray
from torch import nn

from asr.audio.silence import trim_silence
from asr.data.batch import Padded
from asr.devices import full_precision
from asr.features.fbank import FRAME_SHIFT, FeatureSettings
from asr.inference.pauses import frame_samples, levels, loudness
from asr.inference.pieces import Lengths, Piece, cut
from asr.inference.transcript import Word

# From a batch of features, and the loudness of their frames, to each row's words. Times count 10 ms a frame.
FindWords = Callable[[Padded, Sequence[NDArray]], Iterable[list[Word]]]


@dataclass(frozen=True)
class Transcriber:
    find_words: FindWords
    features: FeatureSettings
    filter_bank: nn.Module
    lengths: Lengths
    batch_seconds: float
    device: torch.device

    def words(self, blocks: Iterable[NDArray]) -> Iterator[Word]:
        """`blocks` are at the features' rate. Only one batch of pieces is held at a time."""
        batch: list[Piece] = []
        for piece in map(self._trimmed, cut(blocks, self.features.sample_rate, self.lengths)):
            padded = (len(batch) + 1) * max(len(each.samples) for each in (piece, *batch))
            if batch and padded > self.batch_seconds * self.features.sample_rate:
                yield from self._batch_words(batch)
                batch = []
            batch.append(piece)
        if batch:
            yield from self._batch_words(batch)

    def _trimmed(self, piece: Piece) -> Piece:
        if not self.features.trim_db:
            return piece
        whole = torch.from_numpy(piece.samples)
        kept = trim_silence(whole, self.features.trim_db)
        return Piece(piece.start + int(kept.storage_offset() - whole.storage_offset()), kept.numpy())

    @torch.no_grad()
    def _batch_words(self, batch: list[Piece]) -> list[Word]:
        rate = self.features.sample_rate
        audio = Padded.of([torch.from_numpy(piece.samples) for piece in batch]).to(self.device)
        with full_precision():
            features = Padded(*self.filter_bank(audio.values, audio.lengths))
            found = list(self.find_words(features, [loudness(levels(piece.samples, rate)) for piece in batch]))

        def in_recording(piece: Piece, time: float) -> float:
            # At a rate such as 22,050 Hz, a frame is not quite 10 ms.
            return round((piece.start + min(time / FRAME_SHIFT * frame_samples(rate), len(piece.samples))) / rate, 3)

        return [
            replace(word, start=in_recording(piece, word.start), end=in_recording(piece, word.end))
            for piece, words in zip(batch, found, strict=True)
            for word in words
        ]
