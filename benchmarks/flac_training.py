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
import whole_step
from made_corpus import invented_texts, typical_durations, write_part
from timing import DEVICE, header

from asr.compose import compose
from asr.data.batch import Batch
from asr.data.manifests import index_audio
from asr.features.fbank import FRAME_SHIFT
from asr.models.lstm import LstmTransducer
from asr.scoring import read_transcripts
from asr.stages import prepared_trainer
from asr.training.events import EventFile
from asr.training.step_log import StepLog
from asr.training.trainer import Trainer

ON_GPU = DEVICE.type == "cuda"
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
    """Coloured noise, which FLAC compresses about as well as speech."""
    draw, durations = np.random.default_rng(0), typical_durations(RECORDINGS)
    for seconds, text in zip(durations, invented_texts(durations), strict=True):
        yield np.convolve(draw.normal(0, 0.004, int(16000 * seconds)), 0.9 ** np.arange(32), "same"), text


def write_corpus(root: Path, source: Path | None) -> list[str]:
    """Returns the overrides that name it."""
    recordings, texts = [], []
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


def rate(step: Callable[[], int], warm_up: int, timed: int) -> float:
    """Utterances a second, where `step` returns how many it took. Warming up also uses up what was read ahead."""
    for wanted in warm_up, timed:
        start, done = time.perf_counter(), 0
        while done < wanted:
            done += step()
        if ON_GPU:
            torch.cuda.synchronize()
    return done / (time.perf_counter() - start)


def training_rate(trainer: Trainer, updates: Iterator[Iterator[Batch]], folder: Path) -> float:
    """With all that a training does at each step: features, augmentation, the moving average and the log."""

    def step() -> int:
        before = trainer.position.samples
        trainer.step(next(updates), log)
        if len(log) >= trainer.log_settings.flush_steps:
            log.flush()
        return trainer.position.samples - before

    with closing(EventFile(folder, 1)) as events:
        log = StepLog(events, trainer.log_settings, trust_ratios=True)
        return rate(step, WARM_UP, TIMED)


def synthetic_rate(model: LstmTransducer) -> float:
    """Seconds of audio a second."""
    size = 192 if ON_GPU else 4
    step, batch = whole_step.our_step(model), whole_step.random_batch(size, 250)
    return rate(lambda: step(batch) or size, 3 * size, 10 * size) * FRAME_SHIFT * int(batch.inputs.lengths.sum()) / size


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
            from_files = training_rate(trainer, updates, folder)
        seconds, workers = trainer.splitter.durations.mean(), trainer.settings.worker_count(DEVICE)
    print(f"{header()}; {workers} workers; utterances of {seconds:.1f} s on average")
    audio = from_files * seconds
    print(f"training from FLAC files: {from_files:,.0f} utterances, or {audio:,.0f} s of audio, a second")
    for label, model in ("with", whole_step.MLPERF), ("without", whole_step.NO_DROPOUT):
        synthetic = synthetic_rate(model)
        print(f"  {audio / synthetic:.0%} of the whole step on synthetic input {label} dropout ({synthetic:,.0f} s)")


if __name__ == "__main__":
    main()
