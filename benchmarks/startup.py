"""Time and memory from the command to the end of the first step, as the corpus grows to LibriSpeech's size.

The recipe is librispeech/rnnt with a tiny model and batch. The recordings are silent, so they take no time to hash.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import soundfile
from made_corpus import invented_texts, typical_durations, write_part

TINY = "model.width=16 model.predictor_width=16 model.joint_width=16 train.global_batch=8 train.max_steps=1"
PHASES = {"manifests, once": "features", "word pieces, once": "lang", "start of training": "train"}


def write_corpus(root: Path, size: int) -> None:
    durations = typical_durations(200)
    recordings = [root / f"{number}.flac" for number in range(len(durations))]
    for path, seconds in zip(recordings, durations, strict=True):
        soundfile.write(path, np.zeros(int(16000 * seconds), np.int16), 16000)
    for name, count in ("train", size), ("dev", 1), ("test", 1):
        write_part(root / name, recordings, invented_texts(cycle(durations)), count)


def measure(root: Path, last_stage: str) -> tuple[float, float, float]:
    """Run the stages up to `last_stage`, and return the wall seconds, the processor seconds and the peak GiB."""
    places = f"corpus.root={root}", f"cache_dir={root / 'cache'}", f"exp_dir={root / 'run'}"
    sets = "corpus.train=train", "corpus.dev=dev", "corpus.test=test"
    command = [sys.executable, "-m", "asr", "run", "librispeech/rnnt", "--stop-stage", last_stage, "device=cpu"]
    with (root / "log").open("w") as log:
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen([*command, *places, *sets, *TINY.split()], stderr=log).pid, 0)
    if status:
        sys.exit((root / "log").read_text())
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[28_000, 280_000], help="training utterances")
    first: dict[str, tuple[float, float, float]] = {}
    sizes = parser.parse_args().sizes
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(Path(folder), size)
            print(f"{size:,} utterances, {size / sizes[0]:g}× the first")
            for phase, stage in PHASES.items():
                found = measure(Path(folder), stage)
                wall, busy, memory = found
                before = first.setdefault(phase, found)
                print(
                    f"  {phase}: {wall:.1f} s ({wall / before[0]:.1f}×), {busy:.1f} s of processor time, "
                    f"{memory:.2f} GiB ({memory / before[2]:.1f}×)",
                    flush=True,
                )


if __name__ == "__main__":
    main()
