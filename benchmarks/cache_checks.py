"""The processor time that a run spends on checking a cache with as many recordings as LibriSpeech has.

The recordings are tiny, since a run that finds them unchanged reads none. The features are in the page cache.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asr.features.store import FRAMES, FeatureStore, write_features
from asr.integrity import sampled_sha256
from asr.runs.cache import Entry

BINS = 80
FRAMES_PER_UTTERANCE = 1200
STORED_UTTERANCES = 1000


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def measure_download(cache_dir: Path, recordings: int) -> None:
    def write_recordings(folder: Path) -> dict[str, Any]:
        for number in range(recordings):
            path = folder / f"files/LibriSpeech/train/{number // 100}/{number}.flac"
            if number % 100 == 0:
                path.parent.mkdir(parents=True)
            path.write_text(str(number))
        return {}

    def look_at_each_file() -> None:
        for path in entry.folder.rglob("*.flac"):
            path.stat()

    entry = Entry(cache_dir, "download", {}, is_bulky=True)
    entry.fill(write_recordings)
    checking = seconds(Entry(cache_dir, "download", {}, is_bulky=True).result)
    print(f"a download of {recordings:,} files: {checking:.1f} s, {checking / seconds(look_at_each_file):.1f}× listing")


def measure_features(folder: Path) -> None:
    def read_unchecked() -> None:
        for index in range(STORED_UTTERANCES):
            np.fromfile(folder / FRAMES, np.float32, matrix.numel(), offset=index * matrix.nbytes)

    def read_checked() -> None:
        for index in range(STORED_UTTERANCES):
            store[index]

    matrix = torch.randn(FRAMES_PER_UTTERANCE, BINS)
    write_features(folder, repeat(matrix, STORED_UTTERANCES))
    store = FeatureStore(folder, BINS)
    print(f"sampling a file of features: {seconds(lambda: sampled_sha256(folder / FRAMES)):.2f} s")
    checked, unchecked = (1000 * seconds(read) / STORED_UTTERANCES for read in (read_checked, read_unchecked))
    print(f"reading 12 s of features: {checked:.2f} ms, and {unchecked:.2f} ms without the checksum")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=int, nargs="?", default=280_000)
    recordings = parser.parse_args().recordings
    with tempfile.TemporaryDirectory() as folder:
        measure_download(Path(folder), recordings)
        measure_features(Path(folder))


if __name__ == "__main__":
    main()
