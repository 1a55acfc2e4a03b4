"""`asr transcribe` on a run's test set joined into one recording: its WER, and an hour's memory beside six minutes'.

Each run needs its corpus and cache. Without one, the demo is trained first.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch

from asr.audio.segments import read_audio
from asr.runs import RunFolder
from asr.scoring import score
from asr.stages import prepare
from asr.stages.context import Context

ASR = sys.executable, "-m", "asr"
SAMPLE_RATE = 16000
# A child's peak memory starts at its parent's, so a process without torch stands between.
REPORT_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def transcribe(run: Path, samples: np.ndarray, scratch: Path) -> tuple[list[str], float, float]:
    """Run `asr transcribe` on the samples, and return the words, its processor time in seconds and its peak MiB."""
    path = scratch / "joined.wav"
    soundfile.write(path, samples, SAMPLE_RATE)
    command = [sys.executable, "-c", REPORT_PEAK, *ASR, "transcribe", str(run), str(path)]
    before = os.times()
    line, peak_kib = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return line.split()[1:], seconds, int(peak_kib) / 1024


def measure(run: Path, scratch: Path) -> None:
    """Print the WER of the joined test set, and the time and memory of 6 and of 60 minutes of it."""
    folder = RunFolder(run)
    settings = folder.read_settings()
    utterances = prepare.utterances(Context(settings, folder, settings.cache_path, torch.device("cpu")), "test")
    clips = [read_audio(utterance, SAMPLE_RATE).numpy() for utterance in utterances]
    reference = [word for utterance in utterances for word in utterance.text.split()]
    print(f"{settings.recipe}: WER {folder.read_results()['test']['wer']:.2f}% on {len(clips)} utterances")
    for gap in 0.5, 0.0:
        joined = np.concatenate([np.pad(clip, (0, int(gap * SAMPLE_RATE))) for clip in clips])
        wer = score({"all": reference}, {"all": transcribe(run, joined, scratch)[0]}).rate
        print(f"  joined with {gap:g} s of zeros between them: {wer:.2f}%", flush=True)
    peaks = []
    for minutes in 6, 60:
        words, seconds, peak = transcribe(run, np.resize(joined, minutes * 60 * SAMPLE_RATE), scratch)
        peaks.append(peak)
        print(f"  {minutes} minutes: {len(words)} words in {seconds:.1f} s, {peak:.0f} MiB ({peak / peaks[0]:.2f}×)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="*", metavar="EXP_DIR")
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name:
        if not runs:
            runs = [Path(name, "demo")]
            places = [f"exp_dir={name}/demo", f"cache_dir={name}/cache"]
            subprocess.run([*ASR, "run", "train.epochs=16", *places], check=True, stdout=subprocess.DEVNULL)
        for run in runs:
            measure(run, Path(name))


if __name__ == "__main__":
    main()
