"""Turns a stream of samples into timed words, with a model of any family."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from numpy.typing import NDArray
from torch import nn

from asr.audio.silence import trim_silence
from asr.data.batch import Padded
from asr.devices import full_precision
from asr.features import FrontEndSettings
from asr.inference.decoding import Decoder
from asr.inference.pauses import LOUDNESS_FRAME_SECONDS, frame_samples, levels, loudness
from asr.inference.pieces import Lengths, Piece, cut
from asr.inference.transcript import Word


class Transcriber:
    """Cuts a recording into pieces, and decodes them in batches.

    Args:
        model: A model in evaluation mode, on `device`.
        decoder: The decoder of the model's family.
        features: The model's front end.
        lengths: The lengths that the pieces should have.
        batch_seconds: The most audio in one batch, counting its padding.
        device: Where the features are computed and the model runs.
    """

    def __init__(
        self,
        model: nn.Module,
        decoder: Decoder,
        features: FrontEndSettings,
        lengths: Lengths,
        batch_seconds: float,
        device: torch.device,
    ) -> None:
        self.sample_rate = features.sample_rate
        self._model = model
        self._decoder = decoder
        self._front_end = features.build().to(device)
        self._trim_db = features.trim_db
        self._lengths = lengths
        self._batch_samples = batch_seconds * features.sample_rate
        self._device = device

    def words(self, blocks: Iterable[NDArray]) -> Iterator[Word]:
        """Yield the words in blocks of samples at the model's sample rate. One batch is held in memory at a time."""
        batch: list[Piece] = []
        for piece in map(self._trimmed, cut(blocks, self.sample_rate, self._lengths)):
            padded_samples = (len(batch) + 1) * max(len(each.samples) for each in (piece, *batch))
            if batch and padded_samples > self._batch_samples:
                yield from self._batch_words(batch)
                batch = []
            batch.append(piece)
        if batch:
            yield from self._batch_words(batch)

    def _trimmed(self, piece: Piece) -> Piece:
        if not self._trim_db:
            return piece
        whole = torch.from_numpy(piece.samples)
        kept = trim_silence(whole, self._trim_db)
        return Piece(piece.start + int(kept.storage_offset() - whole.storage_offset()), kept.numpy())

    @torch.no_grad()
    def _batch_words(self, batch: list[Piece]) -> list[Word]:
        audio = Padded.of([torch.from_numpy(piece.samples) for piece in batch]).to(self._device)
        with full_precision():
            features = Padded(*self._front_end(audio.values, audio.lengths))
        loudnesses = [loudness(levels(piece.samples, self.sample_rate)) for piece in batch]
        recognitions = self._decoder.decode(self._model, features, loudnesses).recognitions
        words = []
        for piece, recognition in zip(batch, recognitions, strict=True):
            assert recognition.timed_words is not None, "a decoder that is given the loudness must time its words"
            for word in recognition.timed_words:
                start = self._time_in_recording(piece, word.start)
                end = self._time_in_recording(piece, word.end)
                words.append(replace(word, start=start, end=end))
        return words

    def _time_in_recording(self, piece: Piece, time_in_piece: float) -> float:
        # At a sample rate such as 22,050 Hz, a frame's whole number of samples is not quite 10 ms.
        sample = time_in_piece / LOUDNESS_FRAME_SECONDS * frame_samples(self.sample_rate)
        return round((piece.start + min(sample, len(piece.samples))) / self.sample_rate, 3)
