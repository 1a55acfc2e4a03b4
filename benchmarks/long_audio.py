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
import yaml

from asr.audio.segments import read_audio
from asr.files import read_json
from asr.runs import RunFolder
from asr.scoring import score
from asr.settings import Settings
from asr.stages import prepare
from asr.stages.context import Context

ASR = sys.executable, "-m", "asr"
RATE = 16000
# A child's peak memory starts at its parent's, so a process without torch stands between.
REPORT_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def transcribe(run: Path, samples: np.ndarray, scratch: Path) -> tuple[list[str], float, float]:
    """The words, the processor's seconds and the peak MiB of the whole command."""
    soundfile.write(path := scratch / "joined.wav", samples, RATE)
    command, before = [sys.executable, "-c", REPORT_PEAK, *ASR, "transcribe", str(run), str(path)], os.times()
    line, peak = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return line.split()[1:], sum(os.times()[2:4]) - sum(before[2:4]), int(peak) / 1024


def measure(run: Path, scratch: Path) -> None:
    folder = RunFolder(run)
    settings = Settings.parse(yaml.safe_load(folder.config.read_bytes()))
    utterances = prepare.utterances(Context(settings, folder, Path(settings.cache_dir), torch.device("cpu")), "test")
    clips, reference = (
        [read_audio(each, RATE).numpy() for each in utterances],
        " ".join(each.text for each in utterances),
    )
    print(f"{settings.recipe}: WER {read_json(folder.results)['test']['wer']:.2f}% on {len(clips)} utterances")
    for gap in 0.5, 0.0:
        joined = np.concatenate([np.pad(clip, (0, int(gap * RATE))) for clip in clips])
        rate = score({"all": reference.split()}, {"all": transcribe(run, joined, scratch)[0]}).rate
        print(f"  joined with {gap:g} s of zeros between them: {rate:.2f}%", flush=True)
    first = 0.0
    for minutes in 6, 60:
        words, seconds, peak = transcribe(run, np.resize(joined, minutes * 60 * RATE), scratch)
        first = first or peak
        print(f"  {minutes} minutes: {len(words)} words in {seconds:.1f} s, {peak:.0f} MiB ({peak / first:.2f}×)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="*", metavar="EXP_DIR")
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name:
        if not runs:
            runs, places = [Path(name, "demo")], [f"exp_dir={name}/demo", f"cache_dir={name}/cache"]
            subprocess.run([*ASR, "run", "train.epochs=16", *places], check=True, stdout=subprocess.DEVNULL)
        for run in runs:
            measure(run, Path(name))


if __name__ == "__main__":
    main()
