"""Run folders with chosen errors and curves, written without training."""

import json

import numpy as np
import yaml

from asr.board import dashboard
from asr.board.events import EventFile
from asr.scoring import write_transcripts

SPEAKERS, UTTERANCES, WORDS = 10, 6, 20


def made_run(folder, seed=1, wer=10, dev_wer=None, word="right", wrong="wrong", info=None, **settings):
    """`wer` None leaves the run without results. In `settings`, optim__lr stands for optim.lr."""
    config = {"recipe": "made", "seed": seed}
    for key, value in settings.items():
        section, name = key.split("__")
        config.setdefault(section, {})[name] = value
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "run.json").write_text(json.dumps({"format": 1} | (info or {})))
    if wer is None:
        return folder
    draw, results = np.random.default_rng(seed), {}
    ids = [f"s{speaker}-{number}" for speaker in range(SPEAKERS) for number in range(UTTERANCES)]
    for name, rate in ("dev", wer if dev_wer is None else dev_wer), ("test", wer):
        hyps = {each: np.where(draw.random(WORDS) < rate / 100, wrong, word).tolist() for each in ids}
        write_transcripts(folder / name / "hyp.txt", hyps)
        write_transcripts(folder / name / "ref.txt", {each: [word] * WORDS for each in ids})
        write_transcripts(folder / name / "utt2spk", {each: [each[:2]] for each in ids})
        results[name] = {"hyp": f"{name}/hyp.txt", "ref": f"{name}/ref.txt"}
    (folder / "results.json").write_text(json.dumps(results))
    return folder


def log_steps(folder, figures, first_step=1, batch=10):
    """`figures` has a list of values for each tag, one a step."""
    events = EventFile(folder / "tensorboard", first_step)
    for step, values in enumerate(zip(*figures.values(), strict=True), first_step):
        known = dict(zip(figures, values, strict=True))
        events.add_summary(step, dashboard.scalars({"train/samples": batch * step} | known))
    events.close()
