"""Processor time and memory of importing a large corpus with custom/rnnt, and of a new run's start from the cache.

Utterances last 2 to 6 s. Their recordings have 200 samples a second, so that reading the bytes takes no time.
"""

import argparse
import gzip
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import wave
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from made_corpus import invented_texts

RATE = 200
SECONDS = (2, 3, 4, 5, 6)
PER_RECORDING = 100
PER_SHARD = 1000
SETTINGS = (
    "model.width=16 model.bottleneck=8 model.channels=2 model.dilations=[1] model.joint_width=16 units.kind=char "
    "train.batch_seconds=200 features.train_from=audio kernels=torch device=cpu"
)
# Each phase is a new run, which ends with this stage.
PHASES = {"import": "prepare", "units and report, once": "lang", "cached start, up to the first step": "train"}
UP_TO_THE_FIRST_STEP = """
import os, sys
from asr.cli import main
from asr.training.trainer import Trainer
Trainer.step = lambda *_: os._exit(0)
sys.exit(main(sys.argv[1:]))
"""

Utterances = Iterator[tuple[int, int, str]]  # the number, the seconds and the text of each


def recording(seconds: int) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(bytes(index % 251 for index in range(2 * RATE * seconds)))
    return content.getvalue()


def write_kaldi(folder: Path, utterances: Utterances) -> Path:
    """A Kaldi data folder with a hundred segments in each recording."""
    content = recording(PER_RECORDING * max(SECONDS))
    (folder / "wav").mkdir()
    with (
        (folder / "wav.scp").open("w") as recordings,
        (folder / "segments").open("w") as segments,
        (folder / "text").open("w") as texts,
        (folder / "utt2spk").open("w") as speakers,
    ):
        for number, seconds, text in utterances:
            talk, position = divmod(number, PER_RECORDING)
            if not position:
                path = folder / f"wav/talk{talk:06}.wav"
                os.link(folder / "wav/talk000000.wav", path) if talk else path.write_bytes(content)
                print(f"talk{talk:06}", path, file=recordings)
            name, start = f"talk{talk:06}-{position:03}", position * max(SECONDS)
            print(name, f"talk{talk:06}", start, start + seconds, file=segments)
            print(name, text, file=texts)
            print(name, f"speaker{talk:06}", file=speakers)
    return folder


def write_jsonl(folder: Path, utterances: Utterances) -> Path:
    """A manifest in NeMo's form, with a file for each utterance."""
    contents = {seconds: recording(seconds) for seconds in SECONDS}
    with (folder / "manifest.jsonl").open("w") as manifest:
        while part := list(islice(utterances, PER_SHARD)):
            place = folder / f"audio/{part[0][0]:08}"
            place.mkdir(parents=True)
            first_paths: dict[int, str] = {}
            for number, seconds, text in part:
                path = f"{place}/{number:08}.wav"
                first = first_paths.setdefault(seconds, path)
                Path(path).write_bytes(contents[seconds]) if first == path else os.link(first, path)
                print(json.dumps({"audio_filepath": path, "duration": seconds, "text": text}), file=manifest)
    return folder / "manifest.jsonl"


def write_shar(folder: Path, utterances: Utterances) -> Path:
    """Shar shards of a thousand WAV files each."""
    contents = {seconds: recording(seconds) for seconds in SECONDS}
    while part := list(islice(utterances, PER_SHARD)):
        shard = f"{part[0][0] // PER_SHARD:06}"
        with (
            gzip.open(folder / f"cuts.{shard}.jsonl.gz", "wt", compresslevel=1) as cuts,
            tarfile.open(folder / f"recording.{shard}.tar", "w") as tar,
        ):
            for number, seconds, text in part:
                span = {"id": f"u{number:08}", "start": 0, "duration": seconds, "channel": 0}
                source = {"type": "shar", "channels": [0], "source": ""}
                audio = {"id": span["id"], "sources": [source], "sampling_rate": RATE, "duration": seconds}
                supervision = span | {"recording_id": span["id"], "text": text}
                print(json.dumps(span | {"supervisions": [supervision], "recording": audio}), file=cuts)
                for suffix, content in ("wav", contents[seconds]), ("json", json.dumps(audio).encode()):
                    header = tarfile.TarInfo(f"{span['id']}.{suffix}")
                    header.size = len(content)
                    tar.addfile(header, io.BytesIO(content))
    return folder


WRITERS = {"kaldi": write_kaldi, "jsonl": write_jsonl, "shar": write_shar}


def measure(root: Path, sets: list[str], last_stage: str) -> tuple[float, float]:
    """Start a new run that ends with `last_stage`, and return its processor seconds and its peak GiB."""
    places = f"cache_dir={root / 'cache'}", f"exp_dir={root / 'runs' / last_stage}"
    command = [sys.executable, "-c", UP_TO_THE_FIRST_STEP, "run", "custom/rnnt", "--stop-stage", last_stage]
    with (root / "log").open("w") as log:
        _, status, usage = os.wait4(subprocess.Popen([*command, *places, *sets, *SETTINGS.split()], stderr=log).pid, 0)
    if status:
        sys.exit((root / "log").read_text())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


def write_sets(root: Path, layout: str, size: int) -> list[str]:
    """Write a training set of this size and two tiny other sets, and return the overrides that name them."""
    texts = list(invented_texts(islice(cycle(SECONDS), min(size, 50_000))))
    overrides = []
    for name, count in ("train", size), ("dev", 2), ("test", 2):
        (root / name).mkdir()
        path = WRITERS[layout](root / name, zip(range(count), cycle(SECONDS), cycle(texts)))
        overrides.append(f"corpus.{name}={path}")
    return overrides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[100_000, 1_000_000], help="training utterances")
    parser.add_argument("--layouts", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--import-only", action="store_true", help="leave out the later phases")
    options = parser.parse_args()
    for layout in options.layouts:
        for size in options.sizes:
            print(f"{layout}, {size:,} utterances", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                sets = write_sets(Path(folder), layout, size)
                for phase, stage in islice(PHASES.items(), 1 if options.import_only else None):
                    seconds, memory = measure(Path(folder), sets, stage)
                    print(f"  {phase}: {seconds:.1f} s of processor time, {memory:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
