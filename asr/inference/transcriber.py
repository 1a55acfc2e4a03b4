"""Turns a stream of samples into timed words, with a model of any family."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from numpy.typing import NDArray
from torch import nn

from asr.audio.digital_silence import Seams, cut_silence
from asr.audio.resampling import resampled
from asr.audio.room_tone import with_room_tone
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
_EDGE_SECONDS = 0.015  # pieces end on whole frames, and so up to this far from the silence that bounds them


class _Heard(NamedTuple):
    """A piece as the model hears it: with any room tone, and trimmed."""

    piece: Piece
    samples: NDArray
    lead: int  # the samples that precede the piece's first; negative if that is trimmed off


class Transcriber:
    """Cuts a recording into pieces, and decodes them in batches.

    Args:
        model: A model in evaluation mode, on `device`.
        features: The model's front end.
        lengths: The lengths that the pieces should have.
        batch_seconds: The most audio in one batch, counting its padding.
        device: Where the features are computed and the model runs.
    """

    def __init__(
        self,
        model: nn.Module,
        features: FrontEndSettings,
        lengths: Lengths,
        batch_seconds: float,
        device: torch.device,
    ) -> None:
        self.sample_rate = features.sample_rate
        self._model = model
        self._front_end = features.build().to(device)
        self._trim_db = features.trim_db
        self._cuts_silence = features.outside_corpus().cuts_silence
        self._owes_note = self._cuts_silence and not features.cuts_silence
        self._lengths = lengths
        self._batch_samples = batch_seconds * features.sample_rate
        self._device = device

    def words(self, decoder: Decoder, blocks: Iterable[NDArray], sample_rate: int) -> Iterator[Word]:
        """Yield the words in the blocks of samples of one channel. One batch is held in memory at a time."""
        seams = Seams()
        if self._cuts_silence:
            blocks = cut_silence(blocks, sample_rate, seams)
        pieces = cut(resampled(blocks, sample_rate, self.sample_rate), self.sample_rate, self._lengths, seams)
        for batch in self._batches(self._heard(piece, seams) for piece in pieces):
            yield from self._batch_words(decoder, batch, seams)
        if seams and self._owes_note:
            self._owes_note = False
            note(
                "digital silence is cut out of the audio, though this model's training kept it. If the training "
                "audio had much of it, as synthetic speech does, set features.digital_silence=keep."
            )

    def _batches(self, pieces: Iterable[_Heard]) -> Iterator[list[_Heard]]:
        batch: list[_Heard] = []
        for piece in pieces:
            padded_samples = (len(batch) + 1) * max(len(each.samples) for each in (piece, *batch))
            if batch and padded_samples > self._batch_samples:
                yield batch
                batch = []
            batch.append(piece)
        if batch:
            yield batch

    def _heard(self, piece: Piece, seams: Seams) -> _Heard:
        before = self._silence_at(piece.start, seams)
        after = self._silence_at(piece.start + len(piece.samples), seams)
        samples, lead = with_room_tone(piece.samples, self.sample_rate, before, after)
        if not self._trim_db:
            return _Heard(piece, samples, lead)
        whole = torch.from_numpy(samples)
        kept = trim_silence(whole, self._trim_db)
        return _Heard(piece, kept.numpy(), lead - int(kept.storage_offset() - whole.storage_offset()))

    def _silence_at(self, sample: int, seams: Seams) -> int:
        """Return the samples of digital silence that were cut out at the edge of a piece."""
        time = sample / self.sample_rate
        silences = seams.between(time - _EDGE_SECONDS, time + _EDGE_SECONDS)
        return round(self.sample_rate * sum(seconds for _, seconds in silences))

    @torch.no_grad()
    def _batch_words(self, decoder: Decoder, batch: list[_Heard], seams: Seams) -> list[Word]:
        audio = Padded.of([torch.from_numpy(piece.samples) for piece in batch]).to(self._device)
        with full_precision():
            features = Padded(*self._front_end(audio.values, audio.lengths))
        loudnesses = [self._loudness(piece, seams) for piece in batch]
        recognitions = decoder.decode(self._model, features, loudnesses).recognitions
        words = []
        for piece, recognition in zip(batch, recognitions, strict=True):
            assert recognition.timed_words is not None, "a decoder that is given the loudness must time its words"
            for word in recognition.timed_words:
                start, end = seams.real_span(self._time(piece, word.start), self._time(piece, word.end))
                words.append(replace(word, start=round(start, 3), end=round(end, 3)))
        return words

    def _loudness(self, heard: _Heard, seams: Seams) -> NDArray:
        """Return the loudness of a piece's frames, with a pause of one frame wherever digital silence was cut out."""
        loud = loudness(levels(heard.samples, self.sample_rate))
        silences = silences_in(Piece(heard.piece.start - heard.lead, heard.samples), self.sample_rate, seams)
        gaps = [frame for frame, length in silences if length >= _GAP_FRAMES]
        loud[gaps] = loud[gaps].clip(max=0)
        return loud

    def _time(self, heard: _Heard, time_in_piece: float) -> float:
        """Turn a time in a piece into one in the recording without its digital silence."""
        # At a sample rate such as 22,050 Hz, a frame's whole number of samples is not quite 10 ms.
        sample = time_in_piece / LOUDNESS_FRAME_SECONDS * frame_samples(self.sample_rate)
        own_sample = min(sample, len(heard.samples)) - heard.lead
        return (heard.piece.start + min(max(own_sample, 0), len(heard.piece.samples))) / self.sample_rate
