"""Measures how long after their sound a stream shows its words, and how much computing it takes."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from asr.audio.digital_silence import runs
from asr.inference.decoding import Decoder
from asr.inference.pauses import STRONG, frame_samples, levels, loudness
from asr.inference.stream import Stream, StreamingModel
from asr.inference.stream_encoding import Chunk
from asr.inference.transcript import Transcript
from asr.progress import bar
from asr.runs.migrations import Record

STREAMING = "streaming"  # under this key, a set's entry in results.json holds these figures
MOST_SECONDS = 300  # of a set's audio are streamed, since that takes far longer than decoding in batches
_SHORTEST_SOUND = 5  # in frames of 10 ms; a shorter one is a click


class _WatchedStream(Stream):
    """A stream that notes when each word took its present spelling and place.

    Time is that of the audio, and computing takes none. The last steps count as if the audio had gone on, or an
    utterance that is cut off tightly would show its last word earlier than live audio does.
    """

    def __init__(self, shared: StreamingModel, decoder: Decoder) -> None:
        super().__init__(shared, decoder, shared.sample_rate, pause_seconds=None)
        self._now = shared.look_ahead_seconds
        self._shown: list[tuple[str, float]] = []

    def shown_at(self, transcript: Transcript) -> list[float]:
        """Return the time since which each word of the latest transcript has stood."""
        texts = [word.text for word in transcript.words]
        kept = [old if old[0] == text else (text, self._now) for old, text in zip(self._shown, texts, strict=False)]
        self._shown = kept + [(text, self._now) for text in texts[len(kept) :]]
        return [since for _, since in self._shown]

    def _search_chunk(self, chunk: Chunk) -> None:
        super()._search_chunk(chunk)
        self._now += self._shared.chunk_seconds
        self.shown_at(self._transcript())


def measure_latency(
    shared: StreamingModel, decoder: Decoder, durations: Sequence[float], read: Callable[[int], Tensor], name: str
) -> Record:
    """Stream utterances from all over the set called `name`, and return the figures for its entry in results.json.

    `read` gives the samples of the utterance at an index, at the model's sample rate.
    """
    chosen = range(0, len(durations), max(1, math.ceil(sum(durations) / MOST_SECONDS)))
    word_delays: list[float] = []
    last_word_delays: list[float] = []
    audio_seconds = 0.0
    spent = np.zeros(2)
    _WatchedStream(shared, decoder).accept(np.zeros(shared.sample_rate, np.float32))  # first calls are slow
    with bar(f"stream {name}", len(chosen), "utt") as progress:
        for index in chosen:
            samples = read(index).numpy()[: MOST_SECONDS * shared.sample_rate]
            started = _clocks()
            stream = _WatchedStream(shared, decoder)
            stream.accept(samples)
            transcript = stream.finish()
            spent += _clocks() - started
            audio_seconds += len(samples) / shared.sample_rate
            shown_at = stream.shown_at(transcript)
            word_delays += [shown - word.end for shown, word in zip(shown_at, transcript.words, strict=True)]
            speech_end = _end_of_speech(samples, shared.sample_rate) if shown_at else None
            if speech_end is not None:
                last_word_delays.append(max(shown_at) - speech_end)
            progress.update()
    elapsed, processor = (spent / audio_seconds).round(4).tolist() if audio_seconds else (None, None)
    return {
        "chunk_seconds": round(shared.chunk_seconds, 4),
        "look_ahead_seconds": round(shared.look_ahead_seconds, 4),
        "utterances": len(chosen),
        "audio_seconds": round(audio_seconds, 2),
        "word_delay_seconds": _summary(word_delays),
        "last_word_delay_seconds": _summary(last_word_delays),
        "real_time_factor": elapsed,
        "processor_real_time_factor": processor,
    }


def _clocks() -> NDArray:
    return np.array([time.perf_counter(), time.process_time()])


def _end_of_speech(samples: NDArray, sample_rate: int) -> float | None:
    """Return the time at which the last strong sound ends, which is found without the model, or None without any."""
    level = levels(samples, sample_rate)
    sounds = runs(loudness(level, STRONG) > 0).tolist() if len(level) else []
    stops = [stop for start, stop in sounds if stop - start >= _SHORTEST_SOUND]
    return stops[-1] * frame_samples(sample_rate) / sample_rate if stops else None


def _summary(delays: Sequence[float]) -> Record | None:
    if not delays:
        return None
    median, ninetieth = np.percentile(delays, [50, 90]).round(3).tolist()
    return {"mean": round(float(np.mean(delays)), 3), "median": median, "p90": ninetieth}
