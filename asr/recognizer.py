"""Transcribing with a trained run."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from asr.audio.recordings import of_array, open_file
from asr.audio.resampling import resampled
from asr.errors import UserError, check_range
from asr.features.front_end import filter_bank
from asr.inference.pieces import Lengths
from asr.inference.transcriber import Transcriber
from asr.inference.transcript import Transcript, Word
from asr.kernel_choice import choices_without_trial
from asr.ops import use_kernels
from asr.runs.kept import kept_lengths
from asr.stages.families import family_of
from asr.stages.trained_run import TrainedRun

__all__ = ["Recognizer", "Transcript", "Word"]


class Recognizer:
    """A model of either family, loaded from its run's folder alone.

    `overrides`, such as ["decode=beam", "device=cpu"], apply on top of the run's settings.
    `piece_seconds` limits the pieces that a long recording is cut into.
    """

    def __init__(
        self, exp_dir: str | os.PathLike[str], overrides: Sequence[str] = (), *, piece_seconds: float | None = None
    ) -> None:
        check_range("piece_seconds", piece_seconds, 2, 600)
        run = TrainedRun.open(Path(exp_dir), [overrides] if isinstance(overrides, str) else overrides)
        context, settings = run.context, run.context.settings
        find_words = family_of(context).word_finder(*run.load(), other_lm="lm.arpa" in run.changed)
        lengths = Lengths(piece_seconds / 2, piece_seconds) if piece_seconds else kept_lengths(context.folder)
        bank, batch_seconds = filter_bank(settings.features).to(context.device), settings.decode.batch_seconds
        run_info = context.folder.read_info() if context.folder.info.exists() else {}
        self._kernels = choices_without_trial(settings.kernels, context.device, run_info)
        self._transcriber = Transcriber(find_words, settings.features, bank, lengths, batch_seconds, context.device)

    @property
    def sample_rate(self) -> int:
        """The model's. Audio at any other is resampled."""
        return self._transcriber.features.sample_rate

    def transcribe(
        self,
        audio: Any,
        sample_rate: int | None = None,
        *,
        channel: int | None = None,
        progress: Callable[[float], object] | None = None,
    ) -> Transcript:
        """`audio` is a file's path, or an array or tensor of samples with their `sample_rate`.

        `progress` is called now and then with the share of the audio that has been read.
        """
        if isinstance(audio, str | os.PathLike) != (sample_rate is None):
            raise UserError("give a file's path without a sample_rate, or samples with theirs")
        with open_file(Path(audio)) if sample_rate is None else nullcontext(of_array(audio, sample_rate)) as recording:
            read = 0

            def counted() -> Iterator[NDArray]:
                nonlocal read
                for block in recording.channel(channel):
                    read += len(block)
                    if progress:
                        progress(read / max(read, recording.samples))
                    yield block

            with use_kernels(**self._kernels):
                words = tuple(self._transcriber.words(resampled(counted(), int(recording.rate), self.sample_rate)))
        return Transcript(words, round(read / recording.rate, 3))
