"""Tiny runs that a release has stored, and the program that stores them.

    python tests/released/stored_runs.py tests/released/COMMIT

Run it with that release installed. It uses only public names. A stored folder is never changed afterwards.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.optimizer import register_optimizer_step_post_hook

from asr import Recognizer
from asr.cli import main

TONES = {"ONE": 400, "TWO": 900, "GO": 2000}
STEPS = 120
STOP_STEP = 114
TAGS = ("train/loss", "grad/norm", "change/total")

_AN4 = "corpus.root=corpus train.global_batch=8"
_TDNNF = "model.width=24 model.bottleneck=8 model.dilations=[1,2]"
_CHAIN = "model.head_bottleneck=8 decode.lm_weights=[9,10] decode.penalties=[0]"
_COMMON = f"device=cpu cache_dir=cache train.max_steps={STEPS} train.validate_epochs=50 log.layer_steps=1000"
COMMANDS = {
    "transducer": f"an4/rnnt {_AN4} {_TDNNF} model.channels=2 model.joint_width=16 model.embedding=4 optim.lr=0.02",
    "chain": f"an4/tdnn {_AN4} {_TDNNF} {_CHAIN} model.channels=2 optim=max_change",
    "chain_with_deltas": (
        f"an4/tdnn {_AN4} {_TDNNF} {_CHAIN} model.channels=0 model.full_rate_layers=1 "
        "features.train_from=audio optim.lr=0.01"
    ),
    "lstm": (
        f"librispeech/rnnt corpus=an4 {_AN4} units.kind=word features.num_mel_bins=16 model.width=16 "
        "model.lower_layers=1 model.upper_layers=1 model.predictor_width=8 model.predictor_layers=1 "
        "model.joint_width=16 model.init_scale=1 schedule.warmup_epochs=0 optim.lr=0.03 train.ema_decay=0.5 "
        "train.stop_wer=null train.pass_utterances=4 log.mlperf=false loss.ctc_weight=1 augment.time_masks=1 "
        "augment.frequency_masks=0 decode.blank_penalty=1 decode.max_symbols=2"
    ),
    "custom": (
        f"custom/rnnt corpus.train=corpus/wav/train {_TDNNF} model.channels=2 model.joint_width=16 "
        "model.embedding=4 optim.lr=0.02"
    ),
}


def command(name):
    """The arguments of `asr` that made the run, in a working folder with the corpus in it."""
    return ["run", *COMMANDS[name].split(), *_COMMON.split(), "exp_dir=run"]


def write_corpus(root):
    """Write tones in AN4's layout, with a transcript beside each. The bytes are the same with any library."""
    draw = np.random.RandomState(0)  # numpy promises that this generator's stream never changes
    (root / "etc").mkdir(parents=True)
    (root / "etc/an4.dic").write_text("ONE W AH N\nTWO T UW\nGO G OW\n")
    for part, speakers in ("train", "abcdefghij"), ("test", "z"):
        folder = root / "wav" / part
        folder.mkdir(parents=True)
        lines = []
        for name in [f"an{index}-{speaker}-b" for speaker in speakers for index in range(6)]:
            words = [list(TONES)[choice] for choice in draw.randint(3, size=draw.randint(1, 4))]
            _write_tones(folder / f"{name}.wav", words, draw)
            (folder / f"{name}.txt").write_text(" ".join(words) + "\n")
            lines.append(f"<s> {' '.join(words)} </s> ({name})\n")
        (root / f"etc/an4_{part}.transcription").write_text("".join(lines))


def _write_tones(path, words, draw):
    times = np.arange(3200) / 16000
    tones = [np.pad(np.sin(2 * np.pi * TONES[word] * times), draw.randint(800, 2000)) for word in words]
    clean = np.round(10_000 * np.concatenate(tones))
    samples = (clean + draw.randint(-500, 501, len(clean))).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, len(samples), "NONE", ""))
        file.writeframes(samples.tobytes())


def transcripts(run, corpus):
    """Each test recording's words, with their times."""
    recognizer = Recognizer(run, ["device=cpu"])
    paths = sorted((corpus / "wav/test").glob("*.wav"))
    return {path.stem: [[w.text, w.start, w.end] for w in recognizer.transcribe(path).words] for path in paths}


def curves(run, steps):
    events = EventAccumulator(str(run / "tensorboard"), {"scalars": 0}).Reload()
    return {tag: [event.value for event in events.Scalars(tag) if event.step in steps] for tag in TAGS}


def cache_keys(cache):
    """The keys of the entries that do not depend on where the corpus lies."""
    return sorted(
        f"{stage}/{path.parent.name}"
        for stage in ("features", "lang", "graph")
        for path in cache.glob(f"{stage}/*/done.json")
    )


def stop_after(steps):
    """Within this context, training is asked to stop during the step before `steps`, and so takes one more."""
    taken = []

    def count(*_):
        taken.append(None)
        if len(taken) == steps - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    return register_optimizer_step_post_hook(count)


def store(name, folder):
    run = Path("run")
    write_corpus(Path("corpus"))
    with stop_after(STOP_STEP):
        assert main(command(name)) == 1
    shutil.copytree(run, folder / "stopped", ignore=shutil.ignore_patterns(".lock"))
    expected = {"stopped": transcripts(run, Path("corpus"))}
    assert main(command(name)) == 0
    shutil.copytree(run, folder / "finished", ignore=shutil.ignore_patterns(".lock", "step-*.pt"))
    expected["finished"] = transcripts(run, Path("corpus"))
    expected["first_steps"] = curves(run, range(1, 4))
    expected["last_steps"] = curves(run, range(STOP_STEP + 1, STEPS + 1))
    expected["cache_keys"] = cache_keys(Path("cache"))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    target = Path(sys.argv[1]).resolve()
    for run_name in COMMANDS:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            store(run_name, target / run_name)
