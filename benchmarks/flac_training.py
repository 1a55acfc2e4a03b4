"""Training librispeech/rnnt from FLAC files, beside the whole step on synthetic input that is already on the device."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import cycle
from pathlib import Path

import numpy as np
import soundfile
import torch
from made_corpus import invented_texts, typical_durations, write_part
from timing import DEVICE, ON_GPU, header
from whole_step import SIZES

from asr.board.events import EventFile
from asr.compose import compose
from asr.data.batch import Batch
from asr.data.manifests import index_audio
from asr.doctor.whole_step import our_step, random_batch
from asr.features.fbank import FeatureSettings
from asr.scoring import read_transcripts
from asr.stages import prepared_trainer
from asr.training.step_log import StepLog
from asr.training.trainer import Trainer

RECORDINGS = 200
LISTED, WARM_UP, TIMED = (6144, 8192, 20480) if ON_GPU else (400, 8, 16)  # utterances
ON_CPU = "model.width=128 model.predictor_width=64 model.joint_width=64 train.global_batch=4"


def transcoded(corpus: Path) -> Iterator[tuple[np.ndarray, str]]:
    texts = {name: words for path in corpus.rglob("*.trans.txt") for name, words in read_transcripts(path).items()}
    paths = [path for path in index_audio(corpus).values() if path.stem in texts]
    if len(paths) < RECORDINGS:
        raise SystemExit(
            f"{corpus} has {len(paths)} transcribed recordings, not {RECORDINGS}. Name LibriSpeech's folder."
        )
    for index in np.random.default_rng(0).permutation(len(paths))[:RECORDINGS]:
        yield soundfile.read(paths[index])[0], " ".join(texts[paths[index].stem])


def made_up() -> Iterator[tuple[np.ndarray, str]]:
    """Yield texts with coloured noise, which FLAC compresses about as well as speech."""
    draw = np.random.default_rng(0)
    durations = typical_durations(RECORDINGS)
    for seconds, text in zip(durations, invented_texts(durations), strict=True):
        yield np.convolve(draw.normal(0, 0.004, int(16000 * seconds)), 0.9 ** np.arange(32), "same"), text


def write_corpus(root: Path, source: Path | None) -> list[str]:
    """Write a corpus in LibriSpeech's layout, and return the overrides that name it."""
    recordings = []
    texts = []
    for number, (audio, text) in enumerate(transcoded(source) if source else made_up()):
        recordings.append(root / f"{number}.flac")
        soundfile.write(recordings[-1], audio, 16000, "PCM_16")
        texts.append(text)
    for name, size in ("train", LISTED), ("dev", 1), ("test", 1):
        write_part(root / name, recordings, cycle(texts), size)
    return [
        f"corpus.root={root}",
        "corpus.train=train",
        "corpus.dev=dev",
        "corpus.test=test",
        f"cache_dir={root}/cache",
    ]


def utterances_per_second(step: Callable[[], int], warm_up: int, timed: int) -> float:
    """Time `step`, which returns how many utterances it took. The warm-up also uses up what was read ahead."""
    for wanted in warm_up, timed:
        start = time.perf_counter()
        done = 0
        while done < wanted:
            done += step()
        if ON_GPU:
            torch.cuda.synchronize()
    return done / (time.perf_counter() - start)


def training_speed(trainer: Trainer, updates: Iterator[Iterator[Batch]], folder: Path) -> float:
    """Return utterances a second, with all the work of a step: features, augmentation, moving average and log."""

    def step() -> int:
        before = trainer.position.samples
        trainer.step(next(updates), log)
        if len(log) >= trainer.log_settings.flush_steps:
            log.flush()
        return trainer.position.samples - before

    with closing(EventFile(folder, 1)) as events:
        log = StepLog(events, trainer.log_settings, trust_ratios=True)
        return utterances_per_second(step, WARM_UP, TIMED)


def synthetic_speed(dropout: bool) -> float:
    """Return the seconds of audio that the bare step trains on in a second."""
    size = 192 if ON_GPU else 4
    step = our_step(DEVICE, SIZES, dropout)
    batch = random_batch(size, 250, SIZES.classes, DEVICE)
    seconds_each = FeatureSettings().frame_shift * int(batch.inputs.lengths.sum()) / size
    return seconds_each * utterances_per_second(lambda: step(batch) or size, 3 * size, 10 * size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--corpus", type=Path, help="a folder of LibriSpeech to take recordings from; without it, noise"
    )
    parser.add_argument("overrides", nargs="*", help="of the recipe")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        overrides = [
            *write_corpus(folder, options.corpus),
            f"exp_dir={folder}/run",
            *([] if ON_GPU else ON_CPU.split()),
        ]
        trainer = prepared_trainer(compose("librispeech/rnnt", [*overrides, *options.overrides]), DEVICE)
        trainer.check_largest_batches_fit()
        with closing(trainer.updates()) as updates:
            from_files = training_speed(trainer, updates, folder)
        seconds = trainer.splitter.durations.mean()
        workers = trainer.settings.worker_count(DEVICE)
    print(f"{header()}; {workers} workers; utterances of {seconds:.1f} s on average")
    audio = from_files * seconds
    print(f"training from FLAC files: {from_files:,.0f} utterances, or {audio:,.0f} s of audio, a second")
    for label, dropout in ("with", True), ("without", False):
        synthetic = synthetic_speed(dropout)
        print(f"  {audio / synthetic:.0%} of the whole step on synthetic input {label} dropout ({synthetic:,.0f} s)")


if __name__ == "__main__":
    main()
