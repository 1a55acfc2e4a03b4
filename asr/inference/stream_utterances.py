"""Follows a transducer's search through a stream, times its words, and finds where each utterance ends."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from asr.inference.endpoints import LONGEST_SECONDS
from asr.inference.pauses import LOUDNESS_FRAME_SECONDS, frame_samples, levels, loudness
from asr.inference.transcript import Word
from asr.inference.transducer_words import words_of_tokens
from asr.search.emissions import Emission
from asr.search.stream import SearchStream
from asr.text.units import WORD_START, Units

_KEPT_SILENCE_SECONDS = 5.0  # before an utterance's first token, so that the start of its first word can be found


class Utterances:
    """Searches the chunks of one stream. It keeps only the utterance that is still going on.

    Args:
        search: A search that has seen no frames.
        units: The model's tokenizer.
        subsampling: The number of 10 ms frames for each of the encoder's frames.
        sample_rate: The model's sample rate.
        pause_seconds: An utterance ends once no token has been emitted for this long. With None, no pause ends one.
    """

    def __init__(
        self, search: SearchStream, units: Units, subsampling: int, sample_rate: int, pause_seconds: float | None
    ) -> None:
        self._search = search
        self._units = units
        self._subsampling = subsampling
        self._sample_rate = sample_rate
        self._frame_seconds = subsampling * frame_samples(sample_rate) / sample_rate
        self._pause_frames = math.inf if pause_seconds is None else pause_seconds / self._frame_seconds
        self._settled: list[Emission] = []  # the utterance's tokens that the search will not change any more
        self._first_frame = 0  # of the encoder, at which `_levels` begins
        self._levels: NDArray = np.zeros(0)
        self._timed: tuple[list[Emission], list[Word]] = [], []  # the latest guess, and the words made of it

    def accept(self, encoded: Tensor, samples: NDArray) -> list[Word]:
        """Search one more chunk, given the audio that it stands for. Return the words of an utterance that it ends."""
        search = self._search
        self._settled += search.accept(encoded)
        self._levels = np.concatenate([self._levels, levels(samples, self._sample_rate)])
        if not search.has_tokens:
            self._forget_before(search.frames - round(_KEPT_SILENCE_SECONDS / self._frame_seconds))
        elif search.frames_since_token >= self._pause_frames:
            return self.finish()
        elif (search.frames - self._first_frame) * self._frame_seconds >= LONGEST_SECONDS:
            return self._split()
        return []

    def partial(self) -> list[Word]:
        """Return the best guess at the words of the utterance that is going on."""
        guess = self._settled + self._search.pending
        if guess != self._timed[0]:
            self._timed = guess, self._words(guess, self._search.frames)
        return self._timed[1]

    def finish(self) -> list[Word]:
        """End the utterance, and return its words."""
        emissions = self._settled + self._search.finish()
        words = self._words(emissions, self._search.frames)
        self._settled = []
        # The next word may have begun already, though none of its tokens has been emitted.
        self._forget_before(math.ceil(words[-1].end / self._frame_seconds) if words else self._search.frames)
        return words

    def _split(self) -> list[Word]:
        """End an overlong utterance at the longest gap before a word. The search goes on, so no word is broken."""
        settled = self._settled
        half_longest = LONGEST_SECONDS / self._frame_seconds / 2
        if self._search.frames_since_token >= half_longest:
            return self.finish()
        if len(settled) < 2 or settled[-1].frame < self._first_frame + half_longest:
            return []  # beam search has not yet decided on enough words, which it does within a bounded time
        later_half = range(len(settled) // 2, len(settled))
        word_starts = [index for index in later_half if self._units.symbols[settled[index].token][0] == WORD_START]
        # A script without spaces has no word starts.
        cut = max(word_starts or later_half, key=lambda index: (settled[index].frame - settled[index - 1].frame, index))
        border = self._end_of_word(cut)
        words = self._words(settled[:cut], border)
        self._settled = settled[cut:]
        self._forget_before(border)
        return words

    def _end_of_word(self, tokens: int) -> int:
        """Return the frame by which the word that holds the last letter of so many settled tokens has ended."""
        spelt = "".join(self._units.symbols[emission.token] for emission in self._settled[:tokens])
        letters = len(spelt.replace(WORD_START, ""))
        # The words after it take part, since a word's sound is found by where its neighbour's begins.
        for word in self._words(self._settled + self._search.pending, self._search.frames):
            letters -= len(word.text)
            if letters <= 0:
                return min(math.ceil(word.end / self._frame_seconds), self._search.frames)
        return self._search.frames

    def _forget_before(self, frame: int) -> None:
        frame = min(max(frame, self._first_frame), self._search.frames)
        self._levels = self._levels[(frame - self._first_frame) * self._subsampling :]
        self._first_frame = frame

    def _words(self, emissions: Sequence[Emission], stop_frame: int) -> list[Word]:
        """Return the words of tokens that were emitted before `stop_frame`, with their times in the stream."""
        if not emissions:
            return []
        frames = max(1, stop_frame - self._first_frame)
        token_frames = np.array([emission.frame for emission in emissions]) - self._first_frame
        words = words_of_tokens(
            self._units,
            [emission.token for emission in emissions],
            token_frames.clip(0, frames - 1),
            np.array([emission.confidence for emission in emissions]),
            frames,
            loudness(self._levels)[: frames * self._subsampling],
        )
        return [replace(word, start=self._time(word.start), end=self._time(word.end)) for word in words]

    def _time(self, time_in_levels: float) -> float:
        # At a sample rate such as 22,050 Hz, a frame's whole number of samples is not quite 10 ms.
        frame = self._first_frame + time_in_levels / LOUDNESS_FRAME_SECONDS / self._subsampling
        return round(frame * self._frame_seconds, 3)
