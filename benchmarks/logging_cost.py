"""What logging every step and layer costs, as a fraction of a training step. Arguments are those of `asr run`."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import torch
from timing import DEVICE, header
from torch.utils.tensorboard import SummaryWriter

from asr.board import dashboard
from asr.board.events import EventFile
from asr.compose import compose
from asr.optim import Lamb
from asr.stages import prepared_trainer
from asr.training.step_log import StepLog

ROUNDS = 5


def main(scratch: Path, recipe: str = "demo", *overrides: str) -> None:
    settings = compose(recipe, [f"cache_dir={scratch}/cache", *overrides, f"exp_dir={scratch}/run"])
    trainer = prepared_trainer(settings, DEVICE)
    trust_ratios = isinstance(trainer.optimizer, Lamb)
    stepping = logging = 0.0
    steps = 0
    with contextlib.closing(EventFile(scratch / "ours", 1)) as events:
        log = StepLog(events, settings.log, trust_ratios)
        for epoch in range(1 + ROUNDS):
            start = time.perf_counter()
            for batch in trainer.dataset.load(trainer.sampler.batches(epoch)[: settings.log.flush_steps], DEVICE):
                trainer.step(batch, log)
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            middle = time.perf_counter()
            fetched = log.flush()
            trainer.tally.add(fetched.steps, fetched.reports)
            trainer.overview.add(fetched.steps, fetched.reports, fetched.losses, fetched.ids)
            if epoch:  # the first round warms up
                stepping += middle - start
                logging += time.perf_counter() - middle
                steps += len(fetched.steps)
    per_layer = 4 * len(fetched.reports.layer_names)
    if trust_ratios:
        per_layer += len(fetched.reports.tensor_names)
    print(f"{header()}; {recipe} {' '.join(overrides)}: a step takes {1e3 * stepping / steps:.1f} ms")
    print(f"logging {1e3 * logging / steps:.3f} ms a step, {logging / stepping:.2%} of it")
    for label, one_event in ("an event for each", False), ("in one event", True):
        peer = summary_writer_seconds(scratch / "peer", steps, per_layer, one_event)
        print(
            f"SummaryWriter, {per_layer} layers' scalars, {label}: {1e3 * peer / steps:.2f} ms, {peer / stepping:.1%}"
        )


def summary_writer_seconds(folder: Path, steps: int, scalars: int, one_event: bool) -> float:
    """Return the time that torch's writer takes for this many scalars at each step."""
    values = {f"change/layer/encoder.layers.{index}.weight": 0.5 for index in range(scalars)}
    start = time.perf_counter()
    with SummaryWriter(folder) as writer:
        for step in range(steps):
            if one_event:
                writer.file_writer.add_summary(dashboard.scalars(values), step)
            else:
                for tag, value in values.items():
                    writer.add_scalar(tag, value, step)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
