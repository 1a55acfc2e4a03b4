"""Corpora of any size in LibriSpeech's layout, in which a few FLAC files are listed again and again."""

import os
import string
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, cycle, islice
from pathlib import Path

import numpy as np

_CHAPTER = 50  # utterances


def invented_texts(durations: Iterable[float]) -> Iterator[str]:
    """Yield a text for each duration, at the pace of LibriSpeech's readers and by Zipf's law over 90,000 words."""
    draw = np.random.default_rng(0)
    syllables = [a + b for a in string.ascii_uppercase for b in "AEIOU"]
    ranks = np.arange(1, 90_001)
    words = ["".join(syllables[i] for i in draw.integers(len(syllables), size=len(str(rank)))) for rank in ranks]
    limits = np.cumsum(1 / ranks)
    for seconds in durations:
        chosen = np.searchsorted(limits, limits[-1] * draw.random(max(1, round(2.72 * seconds))))
        yield " ".join(words[index] for index in chosen)


def typical_durations(size: int) -> list[float]:
    """Return durations like those of LibriSpeech's training sets: most are 12 to 16.7 s, and the mean is 12.3 s."""
    return np.interp((np.arange(size) + 0.5) / size, [0, 0.25, 0.5, 0.95, 1], [1.5, 11.6, 13.8, 15.9, 16.7]).tolist()


def write_part(folder: Path, recordings: Sequence[Path], texts: Iterable[str], size: int) -> None:
    """Write `size` utterances as hard links to the recordings in turn, each with the next of `texts`."""
    utterances = islice(zip(cycle(recordings), texts), size)
    for chapter in count():
        members = list(islice(utterances, _CHAPTER))
        if not members:
            return
        name = f"{folder.name}{chapter // 2}-{chapter}"
        place = folder / str(chapter // 2) / str(chapter)
        place.mkdir(parents=True)
        lines = []
        for number, (recording, text) in enumerate(members):
            os.link(recording, f"{place}/{name}-{number:04}.flac")
            lines.append(f"{name}-{number:04} {text}\n")
        (place / f"{name}.trans.txt").write_text("".join(lines))
