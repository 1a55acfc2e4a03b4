"""What logging every minibatch and layer costs, as a share of a training step. Arguments are those of `asr run`."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import torch
from timing import DEVICE, header
from torch.utils.tensorboard import SummaryWriter

from asr.compose import compose
from asr.optim import Lamb
from asr.stages import prepared_trainer
from asr.training.events import EventFile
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
            if epoch:  # the first round warms up
                stepping, logging = stepping + middle - start, logging + time.perf_counter() - middle
                steps += len(fetched.steps)
    per_layer = 4 * len(fetched.reports.layer_names) + trust_ratios * len(fetched.reports.tensor_names)
    start = time.perf_counter()
    with SummaryWriter(scratch / "peer") as writer:
        for step in range(steps):
            for index in range(per_layer):
                writer.add_scalar(f"change/layer/encoder.layers.{index}.weight", 0.5, step)
    peer = time.perf_counter() - start
    print(f"{header()}; {recipe} {' '.join(overrides)}: a step takes {1e3 * stepping / steps:.1f} ms")
    print(f"logging {1e3 * logging / steps:.3f} ms a step, {logging / stepping:.2%} of it")
    print(f"SummaryWriter, {per_layer} per-layer scalars alone: {1e3 * peer / steps:.2f} ms, {peer / stepping:.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
