"""Training steps of mini_librispeech/tdnn, with the loading of their batches, beside another installation of asr.

Without --against, the peer is this installation with kernels=torch. Each side is a process of its own. They take the
same batches, and take turns after every step.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path

import torch

# Every release has these names, since the other installation runs this file too.
import asr.ops
from asr.compose import compose
from asr.devices import choose_device, device_name
from asr.stages import prepared_trainer
from asr.training.step_log import EventFile, StepLog  # releases define EventFile in different modules

WARM_UP_STEPS = 3


def serve(recipe: str, overrides: list[str]) -> None:
    """Take a step for each line of standard input, and print its wall time and its processor time in ms."""
    device = choose_device("auto")
    torch.set_flush_denormal(True)  # as `asr run` does
    with redirect_stdout(sys.stderr):
        settings = compose(recipe, overrides)
        trainer = prepared_trainer(settings, device)
    with ExitStack() as stack:
        if "kernels=torch" in overrides:
            stack.enter_context(asr.ops.use_kernels("torch"))
        if hasattr(trainer, "updates"):
            batches = trainer.updates()
        else:  # the release 0.1.0
            batches = trainer.dataset.load(trainer.sampler.batches(0), device)  # type: ignore[attr-defined, assignment]
        events = stack.enter_context(closing(EventFile(Path(settings.values["exp_dir"]), 1)))
        log = StepLog(events, settings.log, False)
        for _ in sys.stdin:
            wall_start = time.perf_counter()
            processor_start = time.process_time()
            trainer.step(next(batches), log)
            log.flush()  # this waits for a GPU
            print(1e3 * (time.perf_counter() - wall_start), 1e3 * (time.process_time() - processor_start), flush=True)


def timed_step(side: subprocess.Popen[str]) -> list[float]:
    """Let one side take a step, and return its wall time and its processor time in ms."""
    assert side.stdin is not None and side.stdout is not None
    print(file=side.stdin, flush=True)
    reply = side.stdout.readline()
    if not reply:
        sys.exit("One side has failed; see its error above.")
    return [float(number) for number in reply.split()]


def compare(options: argparse.Namespace, scratch: Path) -> None:
    """Start both sides, and print the mean time of their steps."""
    if options.corpus:
        arguments = ["mini_librispeech/tdnn", f"corpus.root={options.corpus}"]
    else:
        arguments = ["demo", "model=chain_medium", "loss=lfmmi", "decode=graph"]
    arguments.append(f"cache_dir={options.cache or scratch / 'cache'}")
    command = ["-P", __file__, "--serve", *arguments]
    commands = {
        "ours": [sys.executable, *command, f"exp_dir={scratch / 'ours'}"],
        "peer": [options.against or sys.executable, *command, f"exp_dir={scratch / 'peer'}"],
    }
    if not options.against:
        commands["peer"].append("kernels=torch")
    with ExitStack() as stack:
        sides = [
            stack.enter_context(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            for words in commands.values()
        ]
        rounds = [[timed_step(side) for side in sides] for _ in range(WARM_UP_STEPS + options.steps)][WARM_UP_STEPS:]
    print(f"{device_name(choose_device('auto'))}, torch {torch.__version__}; {options.steps} steps of {arguments[0]}")
    for column, clock in enumerate(("wall time", "processor time")):
        ours, peer = (statistics.mean(times[side][column] for times in rounds) for side in (0, 1))
        name = options.against or "kernels=torch"
        print(f"  {clock}: {ours:.0f} ms a step, {name} {peer:.0f} ms: {peer / ours:.2f}× as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", help="LibriSpeech's folder; without it, the same model trains on the demo corpus")
    parser.add_argument("--against", metavar="PYTHON", help="the interpreter of the other installation")
    parser.add_argument("--cache", help="a cache_dir that keeps the features for the next time")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--serve", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve[0], options.serve[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options, Path(scratch))


if __name__ == "__main__":
    main()
