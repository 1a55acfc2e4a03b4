"""Transcribes audio with the model of a trained run."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from asr.audio.channels import ChannelLevels
from asr.audio.recordings import Recording, of_array, open_file
from asr.errors import UserError, check_range
from asr.families.trained import TrainedRun
from asr.inference.decoding import Decoder
from asr.inference.endpoints import PAUSE_SECONDS
from asr.inference.pieces import Lengths
from asr.inference.sides import join_sides
from asr.inference.stream import Stream, StreamingModel
from asr.inference.transcriber import Transcriber
from asr.inference.transcript import Transcript, Word
from asr.kernel_choice import choices_without_trial
from asr.ops import use_kernels
from asr.runs.kept import kept_lengths

__all__ = ["Recognizer", "Stream", "Transcript", "Word"]

_Listener = Callable[[Iterable[NDArray], int], Iterable[Word]]  # finds the words in blocks of samples at a sample rate


class Recognizer:
    """A trained model of any family, loaded from its run's folder alone.

    Args:
        exp_dir: The run's folder. Nothing is written there.
        overrides: Changes to the run's decoding settings, such as ["decode=beam", "device=cpu", "kernels=torch"].
        piece_seconds: The longest piece that a long recording is cut into. By default it follows from the lengths of
            the utterances in the run's corpus.

    Attributes:
        checkpoint: The weights in use: their file as `path`, with `averaged`, `steps` and `sha256`.
    """

    def __init__(
        self, exp_dir: str | os.PathLike[str], overrides: Sequence[str] = (), *, piece_seconds: float | None = None
    ) -> None:
        check_range("piece_seconds", piece_seconds, 2, 600)
        run = TrainedRun(Path(exp_dir), [overrides] if isinstance(overrides, str) else overrides)
        settings = run.settings
        self._kernels = choices_without_trial(settings.kernels, run.device, run.folder.read_info())
        lang, model, self.checkpoint = run.load()
        lengths = Lengths(piece_seconds / 2, piece_seconds) if piece_seconds else kept_lengths(run.folder)
        self._decoder = run.decoder(lang)
        self._transcriber = Transcriber(model, settings.features, lengths, settings.decode.batch_seconds, run.device)
        self._make_streaming_model = partial(StreamingModel, model, settings.features, run.device, self._kernels)

    @property
    def sample_rate(self) -> int:
        """The sample rate that the model was trained at. Audio at any other is resampled."""
        return self._transcriber.sample_rate

    def transcribe(
        self,
        audio: Any,
        sample_rate: int | None = None,
        *,
        channel: int | None = None,
        progress: Callable[[float], object] | None = None,
        hotwords: Sequence[str] | None = None,
        stream: bool = False,
    ) -> Transcript:
        """Return the words of a recording, with their times and confidences.

        Args:
            audio: The path of a file, or an array or a tensor of samples.
            sample_rate: The sample rate of an array or a tensor. A file states its own.
            channel: The channel to listen to, counted from 0. By default, each that has a speaker of its own.
            progress: Is called now and then with the share of the audio that has been read, from 0 to 1.
            hotwords: Phrases for a transducer's beam search to favour in this call, in place of `decode.hotwords`.
            stream: Whether the recording goes through a stream, as live audio would, instead of being cut into pieces.
        """
        decoder = self._decoder_for(hotwords)
        listen: _Listener = partial(self._transcriber.words, decoder)
        if stream:
            listen = partial(_streamed_words, self._streaming_model, decoder)
        if isinstance(audio, str | os.PathLike) != (sample_rate is None):
            raise UserError("give a file's path without a sample_rate, or samples with theirs")
        opened = open_file(Path(audio)) if sample_rate is None else nullcontext(of_array(audio, sample_rate))
        with opened as recording, use_kernels(**self._kernels):
            if channel is None and recording.channels > 1:
                words = _words_of_all_sides(listen, recording, progress)
            else:
                words = _words(listen, recording, channel, _Progress(progress, recording.samples))
        return Transcript(tuple(words), round(recording.samples / recording.sample_rate, 3))

    def stream(
        self, sample_rate: int, *, pause_seconds: float | None = PAUSE_SECONDS, hotwords: Sequence[str] | None = None
    ) -> Stream:
        """Return a new stream, which recognises audio while it arrives. Raises `UserError` if the model cannot stream.

        Args:
            sample_rate: The sample rate of the audio that the stream will be given.
            pause_seconds: An utterance ends once no token has been emitted for this long. With None, no pause ends one.
            hotwords: Phrases for beam search to favour in this stream, in place of `decode.hotwords`.
        """
        return Stream(self._streaming_model, self._decoder_for(hotwords), sample_rate, pause_seconds)

    @cached_property
    def _streaming_model(self) -> StreamingModel:
        return self._make_streaming_model()

    def _decoder_for(self, hotwords: Sequence[str] | None) -> Decoder:
        if hotwords is None:
            return self._decoder
        return self._decoder.with_hotwords([hotwords] if isinstance(hotwords, str) else hotwords)


def _streamed_words(
    shared: StreamingModel, decoder: Decoder, blocks: Iterable[NDArray], sample_rate: int
) -> Iterator[Word]:
    stream = Stream(shared, decoder, sample_rate)
    for block in blocks:
        stream.accept(block)
        for utterance in stream.take_utterances():
            yield from utterance.words
    yield from stream.finish().words


def _words_of_all_sides(
    listen: _Listener, recording: Recording, report: Callable[[float], object] | None
) -> list[Word]:
    levels = ChannelLevels(recording.read(), int(recording.sample_rate), recording.channels)
    sides = levels.sides(recording.main_channel)
    progress = _Progress(report, len(sides) * recording.samples)
    words = {side: _words(listen, recording, side, progress) for side in sides}
    return join_sides(words, levels) if len(sides) > 1 else words[recording.main_channel]


def _words(listen: _Listener, recording: Recording, channel: int | None, progress: "_Progress") -> list[Word]:
    blocks = progress.counting(recording.channel(channel))
    return list(listen(blocks, int(recording.sample_rate)))


class _Progress:
    """Tells `report` what share of a total number of samples has been read."""

    def __init__(self, report: Callable[[float], object] | None, total: int) -> None:
        self._report = report
        self._total = total
        self._read = 0

    def counting(self, blocks: Iterable[NDArray]) -> Iterator[NDArray]:
        for block in blocks:
            self._read += len(block)
            if self._report:
                self._report(self._read / max(self._read, self._total))
            yield block
