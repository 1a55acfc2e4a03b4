"""Recognises speech while it arrives, with a transducer that has a streaming encoder."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from asr.audio.live_resampling import LiveResampler
from asr.audio.recordings import of_array
from asr.devices import full_precision
from asr.errors import TrainingDiverged, UserError
from asr.features import FrontEndSettings
from asr.features.fbank import Fbank
from asr.inference.decoding import Decoder
from asr.inference.endpoints import PAUSE_SECONDS, check_pause
from asr.inference.stream_encoding import Chunk, ChunkedEncoding, samples_for
from asr.inference.stream_utterances import Utterances
from asr.inference.transcript import Transcript, Word
from asr.inference.transducer_decoder import TransducerDecoder
from asr.models.encoders.streaming import StreamingEncoder
from asr.models.transducer import Transducer
from asr.ops import use_kernels


def streaming_obstacle(model: nn.Module, features: FrontEndSettings) -> str | None:
    """Return why a model cannot stream, with the cure, or None if it can."""
    cure = "Train one with the recipe custom/streaming."
    if not isinstance(model, Transducer):
        return f"only a transducer can. {cure}"
    if not isinstance(model.encoder, StreamingEncoder):
        return f"its encoder needs the whole utterance. {cure}"
    if not model.encoder.chunk:
        return "encoder.chunk=0 stands for whole utterances. Set it to the number of frames in a chunk."
    if type(features.build()) is not Fbank:
        return f"only Kaldi's filter bank is computed piece by piece, and it has other features. {cure}"
    return None


class StreamingModel:
    """The parts that all streams of a model share. No stream changes them.

    Args:
        model: A model in evaluation mode, on `device`. If it cannot stream, `UserError` is raised.
        features: The model's front end.
        device: Where the features are computed and the model runs.
        kernels: The choice of a kernel for each op.
    """

    def __init__(
        self, model: nn.Module, features: FrontEndSettings, device: torch.device, kernels: Mapping[str, str]
    ) -> None:
        obstacle = streaming_obstacle(model, features)
        if obstacle:
            raise UserError(f"this model cannot stream: {obstacle}")
        self.model = cast(Transducer, model)
        self.encoder = cast(StreamingEncoder, self.model.encoder)
        self.front_end = cast(Fbank, features.build().to(device))
        self.sample_rate = features.sample_rate
        self.device = device
        self.kernels = kernels

    @property
    def chunk_seconds(self) -> float:
        """The audio from one step of the encoder to the next."""
        return self.encoder.step_shift * self.front_end.shift / self.sample_rate

    @property
    def look_ahead_seconds(self) -> float:
        """The audio beyond its chunk that a step waits for, up to the end of the last feature's window."""
        return samples_for(self.front_end, self.encoder.look_ahead) / self.sample_rate


class Stream:
    """One speaker's audio, which is recognised while it arrives. `Recognizer.stream` makes it.

    The results do not depend on how the audio is cut into calls. One thread at a time may use a stream.
    """

    def __init__(
        self, shared: StreamingModel, decoder: Decoder, sample_rate: int, pause_seconds: float | None = PAUSE_SECONDS
    ) -> None:
        assert isinstance(decoder, TransducerDecoder)
        check_pause("pause_seconds", pause_seconds)
        self._shared = shared
        self._sample_rate = int(of_array([], sample_rate).sample_rate)
        self._resampler = LiveResampler(self._sample_rate, shared.sample_rate)
        self._encoding = ChunkedEncoding(shared.front_end, shared.encoder, shared.device)
        with self._computing():
            search = decoder.stream(shared.model)
        self._utterances = Utterances(
            search, decoder.units, shared.encoder.subsampling, shared.sample_rate, pause_seconds
        )
        self._samples = 0
        self._ended: list[Transcript] = []
        self._ended_words: tuple[Word, ...] = ()
        self._words: tuple[Word, ...] | None = ()  # of the transcript so far, or None if they are out of date
        self._is_finished = False

    def accept(self, samples: Any) -> Transcript:
        """Take any number of further samples, and return the transcript so far.

        Args:
            samples: One channel, as an array or a tensor of floats from -1 to 1, of int16 or of int32.

        Returns:
            The words of the utterances that have ended and have not been taken, and then the best guess at the one
            that is going on. Only that guess can still change.
        """
        if self._is_finished:
            raise UserError("this stream is finished. Make a new one with Recognizer.stream.")
        if isinstance(samples, bytes | bytearray | memoryview):
            raise UserError('a stream takes samples, not bytes. For 16-bit audio, give numpy.frombuffer(data, "<i2").')
        recording = of_array(samples, self._sample_rate)
        if recording.channels > 1:
            raise UserError(f"a stream takes one channel, and these samples have {recording.channels}. Pick one.")
        blocks = list(recording.channel(0))  # all are checked first, so a refused call leaves the stream as it was
        self._samples += recording.samples
        with self._computing():
            for block in blocks:
                self._search(self._encoding.accept(self._resampler.accept(block)))
        return self._transcript()

    def finish(self) -> Transcript:
        """End the audio, and return the final transcript of all utterances that have not been taken."""
        if not self._is_finished:
            self._is_finished = True
            with self._computing():
                self._search(self._encoding.accept(self._resampler.finish()))
                self._search(self._encoding.finish())
                self._end(self._utterances.finish())
            self._words = None
        return self._transcript()

    def take_utterances(self) -> list[Transcript]:
        """Return the utterances that have ended, and forget them.

        Their times count from the stream's start, and each one's `duration` is the end of its last word.
        """
        ended = self._ended
        if ended:
            self._ended = []
            self._ended_words = ()
            self._words = None
        return ended

    @contextmanager
    def _computing(self) -> Iterator[None]:
        # A state that was made in the caller's inference mode could not be changed by a later call outside it.
        with torch.inference_mode(False), torch.no_grad(), full_precision(), use_kernels(**self._shared.kernels):
            yield

    def _search(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._search_chunk(chunk)

    def _search_chunk(self, chunk: Chunk) -> None:
        encoded = self._shared.model.to_joint(chunk.output)
        if not encoded.isfinite().all():
            raise TrainingDiverged(
                "the model's outputs are not finite. Give samples from -1 to 1; if these are, training diverged."
            )
        self._end(self._utterances.accept(encoded, chunk.samples))
        self._utterances.partial()  # a new guess is timed at once, or its times would depend on when it is asked for
        self._words = None

    def _end(self, words: list[Word]) -> None:
        if words:
            final = self._within_audio(words)
            self._ended.append(Transcript(final, final[-1].end))
            self._ended_words += final

    def _transcript(self) -> Transcript:
        if self._words is None:
            self._words = self._ended_words + self._within_audio(self._utterances.partial())
        return Transcript(self._words, self._seconds())

    def _seconds(self) -> float:
        return round(self._samples / self._sample_rate, 3)

    def _within_audio(self, words: list[Word]) -> tuple[Word, ...]:
        """Cut the words' times off at the end of the audio, which the encoder's last frame may outlast."""
        end = self._seconds()
        return tuple(word if word.end <= end else replace(word, start=min(word.start, end), end=end) for word in words)
