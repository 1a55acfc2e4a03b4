"""Turns a stream of samples into timed words, with a model of any family."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from numpy.typing import NDArray
from torch import nn

from asr.audio.digital_silence import Seams, cut_silence
from asr.audio.resampling import resampled
from asr.audio.silence import trim_silence
from asr.data.batch import Padded
from asr.devices import full_precision
from asr.features import FrontEndSettings
from asr.inference.decoding import Decoder
from asr.inference.pauses import LOUDNESS_FRAME_SECONDS, frame_samples, levels, loudness
from asr.inference.pieces import Lengths, Piece, cut, silences_in
from asr.inference.transcript import Word
from asr.progress import note

_GAP_FRAMES = 5  # a digital silence of this many frames is a likely border between two words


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
        self._cuts_silence = features.outside_corpus().cuts_silence
        self._owes_note = self._cuts_silence and not features.cuts_silence
        self._lengths = lengths
        self._batch_samples = batch_seconds * features.sample_rate
        self._device = device

    def words(self, blocks: Iterable[NDArray], sample_rate: int) -> Iterator[Word]:
        """Yield the words in the blocks of samples of one channel. One batch is held in memory at a time."""
        seams = Seams()
        if self._cuts_silence:
            blocks = cut_silence(blocks, sample_rate, seams)
        pieces = cut(resampled(blocks, sample_rate, self.sample_rate), self.sample_rate, self._lengths, seams)
        for batch in self._batches(map(self._trimmed, pieces)):
            yield from self._batch_words(batch, seams)
        if seams and self._owes_note:
            self._owes_note = False
            note(
                "digital silence is cut out of the audio, though this model's training kept it. If the training "
                "audio had much of it, as synthetic speech does, set features.digital_silence=keep."
            )

    def _batches(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        batch: list[Piece] = []
        for piece in pieces:
            padded_samples = (len(batch) + 1) * max(len(each.samples) for each in (piece, *batch))
            if batch and padded_samples > self._batch_samples:
                yield batch
                batch = []
            batch.append(piece)
        if batch:
            yield batch

    def _trimmed(self, piece: Piece) -> Piece:
        if not self._trim_db:
            return piece
        whole = torch.from_numpy(piece.samples)
        kept = trim_silence(whole, self._trim_db)
        return Piece(piece.start + int(kept.storage_offset() - whole.storage_offset()), kept.numpy())

    @torch.no_grad()
    def _batch_words(self, batch: list[Piece], seams: Seams) -> list[Word]:
        audio = Padded.of([torch.from_numpy(piece.samples) for piece in batch]).to(self._device)
        with full_precision():
            features = Padded(*self._front_end(audio.values, audio.lengths))
        loudnesses = [self._loudness(piece, seams) for piece in batch]
        recognitions = self._decoder.decode(self._model, features, loudnesses).recognitions
        words = []
        for piece, recognition in zip(batch, recognitions, strict=True):
            assert recognition.timed_words is not None, "a decoder that is given the loudness must time its words"
            for word in recognition.timed_words:
                start, end = seams.real_span(self._time(piece, word.start), self._time(piece, word.end))
                words.append(replace(word, start=round(start, 3), end=round(end, 3)))
        return words

    def _loudness(self, piece: Piece, seams: Seams) -> NDArray:
        """Return the loudness of a piece's frames, with a pause of one frame wherever digital silence was cut out."""
        loud = loudness(levels(piece.samples, self.sample_rate))
        gaps = [frame for frame, length in silences_in(piece, self.sample_rate, seams) if length >= _GAP_FRAMES]
        loud[gaps] = loud[gaps].clip(max=0)
        return loud

    def _time(self, piece: Piece, time_in_piece: float) -> float:
        """Turn a time in a piece into one in the recording without its digital silence."""
        # At a sample rate such as 22,050 Hz, a frame's whole number of samples is not quite 10 ms.
        sample = time_in_piece / LOUDNESS_FRAME_SECONDS * frame_samples(self.sample_rate)
        return (piece.start + min(sample, len(piece.samples))) / self.sample_rate
