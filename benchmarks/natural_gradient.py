"""Whole training steps of an4/tdnn with optim=natural_gradient, beside optim=adam, on one CPU thread or on a GPU.

All take the same batches, and take turns after every step.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path

import torch
from timing import DEVICE, ON_GPU, header

from asr.board.events import EventFile
from asr.compose import compose
from asr.stages import prepared_trainer
from asr.training.step_log import StepLog

CONTENDERS = (
    "optim=natural_gradient optim.rank_in=20 optim.rank_out=80",  # Kaldi's ranks
    "optim=natural_gradient optim.rank_in=10 optim.rank_out=20",
)
WARM_UP_STEPS = 12  # the estimates are updated at each of the first 11 steps, and later at every fourth


def stepper(recipe: str, overrides: list[str], stack: ExitStack) -> Callable[[], float]:
    """Return a function that takes the run's next step, and returns its seconds: processor time on a CPU."""
    with redirect_stdout(sys.stderr):
        trainer = prepared_trainer(compose(recipe, overrides), DEVICE)
    updates = stack.enter_context(closing(trainer.updates()))
    log = StepLog(stack.enter_context(closing(EventFile(None, 1))), trainer.log_settings, False)
    clock = time.perf_counter if ON_GPU else time.process_time

    def step() -> float:
        start = clock()
        trainer.step(next(updates), log)
        if ON_GPU:
            torch.cuda.synchronize()
        return clock() - start

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", help="AN4's folder; without it, the same model trains on the demo corpus")
    parser.add_argument("--cache", help="a cache_dir that keeps the features for the next time")
    parser.add_argument("--steps", type=int, default=96)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # as `asr run` does
    corpus = f"corpus.root={options.corpus}" if options.corpus else "corpus=demo"
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        common = [corpus, f"cache_dir={options.cache or scratch / 'cache'}", "train.workers=0"]
        sides = [
            stepper("an4/tdnn", [*common, *overrides.split(), f"exp_dir={scratch / str(number)}"], stack)
            for number, overrides in enumerate(["optim=adam", *CONTENDERS])
        ]
        rounds = [[step() for step in sides] for _ in range(WARM_UP_STEPS + options.steps)][WARM_UP_STEPS:]
    adam, *ours = (1e3 * sum(seconds) / options.steps for seconds in zip(*rounds, strict=True))
    print(f"{header()}; {options.steps} steps of an4/tdnn with {corpus}; optim=adam takes {adam:.1f} ms a step")
    for overrides, milliseconds in zip(CONTENDERS, ours, strict=True):
        print(f"  {overrides}: {milliseconds:.1f} ms, {milliseconds / adam:.2f}× as long")


if __name__ == "__main__":
    main()
