"""The parts of the report that train on the demo corpus, which ships with the code."""

import contextlib
import itertools
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asr.board.events import EventFile
from asr.compose import compose
from asr.doctor.finding import Finding
from asr.doctor.sizes import Sizes
from asr.kernel_choice.measuring import relative_error
from asr.ops.kernels import AUTO, TORCH, current_choices
from asr.runs.folder import RunFolder
from asr.stages import prepared_trainer
from asr.training.step_log import StepLog

_SHORT_RUN_STEPS = 5
_SHORT_RUN_TOLERANCE = 2e-3
# Whether a step waits does not depend on the sizes, so the models and the batches are tiny.
_TINY_TDNNF = "model.width=16", "model.bottleneck=8", "model.channels=2", "model.dilations=[1]"
_TINY_TRANSDUCER = *_TINY_TDNNF, "model.joint_width=16"
_TINY_LSTM = "model.width=16", "model.predictor_width=16", "model.joint_width=16", "model.stacking=12"
_TINY_BATCHES = "corpus.train=dev", "train.global_batch=2"
# Together these take every op and every optimizer through a training step.
_VARIANTS = (
    ("optim=adam", *_TINY_TRANSDUCER),
    ("optim=lamb", "features.train_from=audio", *_TINY_TRANSDUCER),
    ("optim=max_change", "model.monotonic=false", *_TINY_TRANSDUCER),
    ("model=chain_small", "loss=lfmmi", "decode=graph", "lang.phone_order=2", *_TINY_TDNNF),
    ("model=mlperf", "features=mlperf", "augment=mlperf", *_TINY_LSTM),
)


class RunFailed(RuntimeError):
    """`asr run` ended with an error."""


def steps_without_waiting(device: torch.device, scratch: Path, steps: int = 5) -> str:
    """Take real training steps with torch set to raise an error at any wait for the GPU."""
    for number, overrides in enumerate(_VARIANTS):
        folder = scratch / f"unwaited-{number}"
        settings = compose("demo", [*overrides, *_TINY_BATCHES, f"cache_dir={scratch}", f"exp_dir={folder}"])
        trainer = prepared_trainer(settings, device)
        with contextlib.closing(EventFile(folder, 1)) as events, contextlib.closing(trainer.updates()) as updates:
            log = StepLog(events, settings.log, False)
            trainer.step(next(updates), log)  # the first step compiles and allocates
            torch.cuda.set_sync_debug_mode("error")
            try:
                for micro_batches in itertools.islice(updates, steps):
                    trainer.step(micro_batches, log)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            if log.flush().reports.skipped.any():
                raise AssertionError(f"a gradient was not finite with {' '.join(overrides)}")
    return f"none in {steps * len(_VARIANTS)} steps"


def waits(scratch: Path, device: torch.device, sizes: Sizes) -> Finding:
    """Check that no fused training step waits for the GPU."""
    return Finding.of(True, steps_without_waiting(device, scratch, sizes.unwaited_steps))


def demo(scratch: Path, device: torch.device, sizes: Sizes) -> Finding:
    """Start the demo, stop it with SIGTERM after its first checkpoint, resume it, and check its test WER."""
    folder = RunFolder(scratch / "demo")
    command = _command(folder, scratch, device, sizes, _kernel_overrides(AUTO))
    with (scratch / "demo.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as first:
        while first.poll() is None and not folder.has_step_checkpoint():
            time.sleep(0.01)
        first.send_signal(signal.SIGTERM)
    if not folder.has_step_checkpoint():
        raise RunFailed(_last_line((scratch / "demo.log").read_text(errors="replace")))
    _run(command)

    info = folder.read_info()
    wer = folder.read_results()["test"]["wer"]
    stops = [entry["step"] for entry in info.get("resumed", [])]
    passed = bool(stops) and (sizes.demo_wer is None or wer <= sizes.demo_wer)
    limit = "not checked at these sizes" if sizes.demo_wer is None else f"at most {sizes.demo_wer:g}% passes"
    resumed = f"resumed after step {stops[0]}" if stops else "NOT resumed"
    summary = f"test WER {wer:.2f}% ({limit}) after {info['steps']} steps in {info['train_seconds']:.0f} s, {resumed}"
    figures = {key: info[key] for key in ("steps", "train_seconds", "precision", "kernels")}
    return Finding.of(passed, summary, wer=wer, resumed_after=stops, **figures)


def one_rank(scratch: Path, device: torch.device, sizes: Sizes) -> Finding:
    """Take a few steps under DDP and under FSDP with one rank, and compare them with those of a plain run."""
    backend = "NCCL" if device.type == "cuda" else "Gloo"
    if not (dist.is_nccl_available() if device.type == "cuda" else dist.is_gloo_available()):
        return Finding("skipped", f"this torch has no {backend}")
    curves = {}
    for layout in "single", "ddp", "fsdp":
        folder = RunFolder(scratch / layout)
        overrides = [f"parallel={layout}", "parallel.processes=1", f"train.max_steps={_SHORT_RUN_STEPS}"]
        _run(_command(folder, scratch, device, sizes, [*overrides, *_kernel_overrides(), "--stop-stage=train"]))
        events = EventAccumulator(str(folder.tensorboard)).Reload()
        curves[layout] = [torch.tensor([x.value for x in events.Scalars(tag)]) for tag in ("train/loss", "grad/norm")]
    errors = {layout: relative_error(curves[layout], curves["single"]) for layout in ("ddp", "fsdp")}
    summary = (
        f"over {backend}, the losses and gradient norms of {_SHORT_RUN_STEPS} steps differ from a plain run's by "
        f"{errors['ddp']:.1e} under DDP and {errors['fsdp']:.1e} under FSDP"
    )
    return Finding.of(max(errors.values()) <= _SHORT_RUN_TOLERANCE, summary, backend=backend, errors=errors)


def _kernel_overrides(in_place_of_fused: str | None = None) -> list[str]:
    """Return overrides that keep a run away from the kernels that the report has found broken."""
    choices = current_choices()
    return [
        f"kernels.{op}={choice if choice == TORCH else in_place_of_fused or choice}" for op, choice in choices.items()
    ]


def _command(
    folder: RunFolder, scratch: Path, device: torch.device, sizes: Sizes, arguments: Sequence[str]
) -> list[str]:
    places = [f"exp_dir={folder.path}", f"cache_dir={scratch}", f"device={device.type}"]
    return [sys.executable, "-P", "-m", "asr", "run", "demo", *places, *arguments, *sizes.demo_overrides]


def _run(command: list[str]) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RunFailed(_last_line(done.stderr))


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]
