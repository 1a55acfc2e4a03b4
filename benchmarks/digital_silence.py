"""A run's test WER with 0.1 to 5 s of zeros before, after or inside each utterance, beside its WER without them.

It is measured by `asr eval`, by `asr transcribe` and, if the run can be exported, by sherpa-onnx.
Each run needs its corpus and cache. Without one, the demo is trained first. The exit status is 1 if zeros at either
end move a WER by more than one point.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d

from asr import Recognizer
from asr.audio.segments import read_audio
from asr.data.utterance import Utterance
from asr.errors import UserError
from asr.evaluation.evaluate import evaluate
from asr.export.sherpa import export
from asr.inference.pauses import frame_samples, levels, loudness
from asr.progress import logger
from asr.runs import RunFolder
from asr.scoring import read_transcripts, score
from asr.stages.corpus_parts import read_part

SAMPLE_RATE = 16000
SECONDS = (0.1, 1.0, 5.0)
PLACES = {"before": 0.0, "after": 1.0, "inside": 0.5}  # as fractions of the utterance
ALLOWED_POINTS = 1.0
GATE_FRAMES = 11  # the gate stays open for 50 ms on each side of a sound

Change = Callable[[NDArray], NDArray]


def with_zeros(samples: NDArray, place: float, seconds: float) -> NDArray:
    at = round(place * len(samples))
    return np.concatenate([samples[:at], np.zeros(round(seconds * SAMPLE_RATE), samples.dtype), samples[at:]])


def gated(samples: NDArray) -> NDArray:
    """Replace the pauses by zeros, as a noise gate does. Unlike added zeros, this takes some of the audio away."""
    is_open = maximum_filter1d(loudness(levels(samples, SAMPLE_RATE)) > 0, GATE_FRAMES)
    gain = np.repeat(is_open, frame_samples(SAMPLE_RATE))
    return samples[: len(gain)] * gain


def exported(run: Path) -> Any:
    """Return sherpa-onnx's recognizer of a run's export, or None if the run cannot be exported."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            loading_code = export(run, Path(folder))
        except UserError:
            return None
        names: dict[str, Any] = {}
        exec(loading_code, names)
    return names["recognizer"]


def export_error_rate(recognizer: Any, utterances: Sequence[Utterance], clips: Sequence[NDArray]) -> float:
    found = {}
    for utterance, clip in zip(utterances, clips, strict=True):
        stream = recognizer.create_stream()
        stream.accept_waveform(SAMPLE_RATE, clip)
        recognizer.decode_stream(stream)
        found[utterance.id] = "".join(stream.result.tokens).split()
    return score({utterance.id: utterance.text.split() for utterance in utterances}, found).rate


def error_rates(
    run: Path, overrides: Sequence[str], utterances: Sequence[Utterance], clips: Sequence[NDArray]
) -> tuple[float, float]:
    """Return the WER of these clips by `asr eval`, which reads audio as training does, and by `asr transcribe`."""
    references = {utterance.id: utterance.text.split() for utterance in utterances}
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "data")
        data.mkdir()
        paths = {utterance.id: data / f"{number}.wav" for number, utterance in enumerate(utterances)}
        for path, clip in zip(paths.values(), clips, strict=True):
            soundfile.write(path, clip, SAMPLE_RATE, "FLOAT")
        (data / "wav.scp").write_text("".join(f"{key} {path}\n" for key, path in paths.items()), "utf-8")
        (data / "text").write_text("".join(f"{each.id} {each.text}\n" for each in utterances), "utf-8")
        evaluate(run, [str(data)], overrides, Path(name, "out"), False)
        decoded = read_transcripts(next(Path(name, "out").rglob("hyp.txt")))
        recognizer = Recognizer(run, overrides)
        transcribed = {key: recognizer.transcribe(path).text.split() for key, path in paths.items()}
    return score(references, decoded).rate, score(references, transcribed).rate


def measure(run: Path, overrides: Sequence[str], lengths: Sequence[float]) -> float:
    """Print the table of one run. Return the most points by which zeros at either end have moved a WER."""
    folder = RunFolder(run)
    settings = folder.read_settings()
    utterances, _ = read_part(folder, "test", {}, settings.cache_dir)
    clips = [read_audio(utterance, SAMPLE_RATE).numpy() for utterance in utterances]
    sherpa = None if overrides else exported(run)
    columns = ["eval", "transcribe", "sherpa-onnx"] if sherpa else ["eval", "transcribe"]
    print(f"{settings.recipe}: WER in percent on {len(clips)} utterances")
    print(" " * 24 + "".join(f"{column:>12}" for column in columns))

    def row(label: str, change: Change) -> NDArray:
        changed = list(map(change, clips))
        rates = list(error_rates(run, overrides, utterances, changed))
        if sherpa:
            rates.append(export_error_rate(sherpa, utterances, changed))
        print(f"  {label:22}" + "".join(f"{rate:12.2f}" for rate in rates), flush=True)
        return np.array(rates)

    plain = row("as it is", np.copy)
    largest = 0.0
    for name, place in PLACES.items():
        for seconds in lengths:
            rates = row(f"{seconds:g} s of zeros {name}", partial(with_zeros, place=place, seconds=seconds))
            if name != "inside":
                largest = max(largest, np.abs(rates - plain).max())
    row("through a noise gate", gated)
    print(f"  zeros at either end move the WER by at most {largest:.2f} points")
    return largest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="*", metavar="EXP_DIR")
    parser.add_argument("--seconds", type=float, nargs="+", default=SECONDS, help="the lengths of the zeros")
    parser.add_argument("--keep", action="store_true", help="decode with features.digital_silence=keep, to compare")
    options = parser.parse_args()
    logger.setLevel(logging.WARNING)
    overrides = ["features.digital_silence=keep"] if options.keep else []
    with tempfile.TemporaryDirectory() as name:
        runs = options.runs or [Path(name, "demo")]
        if not options.runs:
            command = [sys.executable, "-m", "asr", "run", "train.epochs=16", f"exp_dir={runs[0]}"]
            subprocess.run([*command, f"cache_dir={name}/cache"], check=True, stdout=subprocess.DEVNULL)
        largest = max(measure(run, overrides, options.seconds) for run in runs)
    if largest > ALLOWED_POINTS and not options.keep:
        sys.exit(f"zeros at an end moved a WER by {largest:.2f} points")


if __name__ == "__main__":
    main()
