"""A stream's memory for an hour beside that for six minutes, and its WER on audio unlike the training utterances.

Each run needs its corpus and cache. Without one, a streaming model is trained on the demo first.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from asr import Recognizer
from asr.audio.segments import read_audio
from asr.runs import RunFolder
from asr.scoring import score
from asr.stages import prepare
from asr.stages.context import Context

SAMPLE_RATE = 16000
BLOCK = SAMPLE_RATE // 10


def read_set(run: Path, name: str) -> tuple[list[NDArray], list[list[str]]]:
    """Return the samples and the words of each utterance of a run's set."""
    folder = RunFolder(run)
    settings = folder.read_settings()
    utterances = prepare.utterances(Context(settings, folder, settings.cache_path, torch.device("cpu")), name)
    return [read_audio(each, SAMPLE_RATE).numpy() for each in utterances], [each.text.split() for each in utterances]


def with_room_noise(clip: NDArray, seconds: float) -> NDArray:
    """Return a clip that is followed by noise with the level and the spectrum of its quietest 50 ms."""
    size = SAMPLE_RATE // 20
    frames = clip[: len(clip) // size * size].reshape(-1, size)
    quietest = frames[frames.var(1).argmin()]
    window = np.hanning(size)
    taps = (quietest - quietest.mean()) * window / np.linalg.norm(window)
    white = np.random.default_rng(0).standard_normal(round(seconds * SAMPLE_RATE) + size - 1)
    return np.concatenate([clip, np.convolve(white, taps, "valid") + quietest.mean()]).astype(np.float32)


def conditions(clips: list[NDArray]) -> Iterator[tuple[str, list[NDArray]]]:
    """Yield the name of each condition, and the audio of each of its streams."""
    yield "a stream for each utterance", clips
    yield "the same, 20 dB louder", [clip * 10 for clip in clips]
    yield "the same, 20 dB quieter", [clip / 10 for clip in clips]
    yield "the same, between 0.5 s of zeros", [np.pad(clip, SAMPLE_RATE // 2) for clip in clips]
    yield "one stream, without pauses", [np.concatenate(clips)]
    yield "one stream, with 1.5 s of room noise", [np.concatenate([with_room_noise(clip, 1.5) for clip in clips])]


def measure_accuracy(run: Path, name: str, overrides: list[str]) -> None:
    """Print the WER of a set in each condition."""
    recognizer = Recognizer(run, overrides)
    clips, texts = read_set(run, name)
    reference = {"all": [word for text in texts for word in text]}
    for condition, streams in conditions(clips):
        transcripts = [recognizer.transcribe(samples, SAMPLE_RATE, stream=True) for samples in streams]
        found = {"all": [word.text for transcript in transcripts for word in transcript.words]}
        print(f"  {name} WER, {condition}: {score(reference, found).rate:.2f}%", flush=True)


def measure_memory(run: Path, clips: list[NDArray], overrides: list[str]) -> None:
    """Stream the clips over and over for an hour, and print the process's peak memory after 6 and 60 minutes."""
    stream = Recognizer(run, overrides).stream(SAMPLE_RATE)
    joined = np.concatenate(clips)
    words = 0
    peaks = []
    started = time.process_time()
    for block in range(1, 3600 * SAMPLE_RATE // BLOCK + 1):
        stream.accept(joined.take(np.arange((block - 1) * BLOCK, block * BLOCK), mode="wrap"))
        words += sum(len(utterance.words) for utterance in stream.take_utterances())
        seconds = block * BLOCK / SAMPLE_RATE
        if seconds in (360, 3600):
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
            factor = (time.process_time() - started) / seconds
            print(
                f"  {seconds / 60:.0f} minutes: {words} words, real-time factor {factor:.3f}, "
                f"{peaks[-1]:.1f} MiB ({peaks[-1] / peaks[0]:.3f}×)",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", metavar="EXP_DIR")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--set", default="test", help="the run's set to stream")
    parser.add_argument("--only", choices=["memory", "accuracy"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = options.run or Path(scratch, "demo")
        if not options.run:
            settings = ["encoder=tdnnf_streaming", "train.epochs=16", f"exp_dir={run}", f"cache_dir={scratch}/cache"]
            subprocess.run([sys.executable, "-m", "asr", "run", *settings], check=True, stdout=subprocess.DEVNULL)
        if options.only != "accuracy":  # this comes first, since the peak of other work would hide any growth
            measure_memory(run, read_set(run, options.set)[0], options.overrides)
        if options.only != "memory":
            measure_accuracy(run, options.set, options.overrides)


if __name__ == "__main__":
    main()
