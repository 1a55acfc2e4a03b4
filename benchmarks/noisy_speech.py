"""Runs' WERs on speech that is mixed with noise, to tell what `augment.noise` is worth.

Give noise of kinds that no run was trained with. Pink noise and babble are always added. The mixing is torchaudio's,
and shares no code with that of training. All runs hear the same mixtures, and must have the same corpus.
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray
from torchaudio.functional import add_noise

from asr.audio.recordings import open_file
from asr.audio.resampling import resampled
from asr.audio.segments import read_audio
from asr.corpora.sources.rows import has_audio_suffix
from asr.data.manifests import files_under
from asr.data.utterance import Utterance
from asr.evaluation.evaluate import evaluate
from asr.progress import logger
from asr.runs import RunFolder
from asr.scoring import read_transcripts, score
from asr.stages.corpus_parts import read_part

SAMPLE_RATE = 16000
SYNTHETIC_SAMPLES = 2**20
BABBLE_VOICES = 6
LOWEST_PINK_HERTZ = 20


def clips_of(run: Path, part: str) -> tuple[Sequence[Utterance], list[NDArray]]:
    folder = RunFolder(run)
    utterances, _ = read_part(folder, part, {}, folder.read_settings().cache_dir)
    return utterances, [read_audio(utterance, SAMPLE_RATE).numpy() for utterance in utterances]


def joined(clips: Sequence[NDArray]) -> NDArray:
    return np.concatenate([clip / clip.std() for clip in clips if clip.any()])


def recorded_noise(folder: Path) -> NDArray:
    clips = []
    for file in filter(has_audio_suffix, files_under(folder)):
        with open_file(Path(file)) as recording:
            blocks = resampled(recording.channel(None), recording.sample_rate, SAMPLE_RATE)
            clips.append(np.trim_zeros(np.concatenate(list(blocks))))
    return joined(clips)


def pink_noise(draw: np.random.Generator) -> NDArray:
    hertz = np.fft.rfftfreq(SYNTHETIC_SAMPLES, 1 / SAMPLE_RATE)
    gains = (hertz >= LOWEST_PINK_HERTZ) / np.sqrt(hertz.clip(LOWEST_PINK_HERTZ))
    return np.fft.irfft(np.fft.rfft(draw.normal(size=SYNTHETIC_SAMPLES)) * gains)


def babble(speech: Sequence[NDArray], draw: np.random.Generator) -> NDArray:
    voices = [joined([speech[index] for index in draw.permutation(len(speech))]) for _ in range(BABBLE_VOICES)]
    return np.sum([np.resize(voice, SYNTHETIC_SAMPLES) for voice in voices], axis=0)


def mixed(clips: Sequence[NDArray], noise: NDArray, snr: float, draw: np.random.Generator) -> Iterator[NDArray]:
    for clip in clips:
        stretch = noise.take(draw.integers(len(noise)) + np.arange(len(clip)), mode="wrap").astype(np.float32)
        yield add_noise(torch.from_numpy(clip), torch.from_numpy(stretch), torch.tensor(snr)).numpy()


def write_set(folder: Path, utterances: Sequence[Utterance], conditions: dict[str, list[NDArray]]) -> None:
    """Write all conditions as one Kaldi folder. Each id starts with the number of its condition."""
    recordings: list[str] = []
    texts: list[str] = []
    for number, clips in enumerate(conditions.values()):
        for utterance, clip in zip(utterances, clips, strict=True):
            path = folder / f"{len(recordings)}.wav"
            soundfile.write(path, clip, SAMPLE_RATE, "FLOAT")
            recordings.append(f"{number}-{utterance.id} {path}\n")
            texts.append(f"{number}-{utterance.id} {utterance.text}\n")
    (folder / "wav.scp").write_text("".join(recordings), "utf-8")
    (folder / "text").write_text("".join(texts), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="EXP_DIR")
    parser.add_argument("--noise", type=Path, nargs="+", default=[], metavar="DIR", help="a folder for each kind")
    parser.add_argument("--snr", type=float, default=5.0, help="in decibels")
    parser.add_argument("--part", choices=("dev", "test"), default="test", help="the babble is made of the other one")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for `asr eval`")
    options = parser.parse_args()
    logger.setLevel(logging.WARNING)
    draw = np.random.default_rng(0)
    utterances, clips = clips_of(options.runs[0], options.part)
    _, other_speech = clips_of(options.runs[0], "dev" if options.part == "test" else "test")
    noises = {"pink": pink_noise(draw), "babble": babble(other_speech, draw)}
    noises |= {folder.name: recorded_noise(folder) for folder in options.noise}
    conditions = {"clean": clips} | {kind: list(mixed(clips, each, options.snr, draw)) for kind, each in noises.items()}
    references = {utterance.id: utterance.text.split() for utterance in utterances}
    print(f"WER in percent on {len(clips)} utterances of {options.part}, with noise at {options.snr:g} dB")
    print("".join(f"{kind:>12}" for kind in [*conditions, "all noise"]))
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "data")
        data.mkdir()
        write_set(data, utterances, conditions)
        for index, run in enumerate(options.runs):
            out = Path(name, str(index))
            evaluate(run, [str(data)], options.set, out, False)
            decoded = read_transcripts(next(out.rglob("hyp.txt")))
            rates = [
                score(references, {key: decoded[f"{number}-{key}"] for key in references}).rate
                for number in range(len(conditions))
            ]
            print("".join(f"{rate:12.2f}" for rate in [*rates, np.mean(rates[1:])]), run, flush=True)


if __name__ == "__main__":
    main()
