"""The one training loop."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asr.criteria import Criterion
from asr.data.batch import Batch, SpeechDataset
from asr.data.front_end import TrainingFrontEnd
from asr.data.sampler import BucketSampler
from asr.errors import UserError, check_choice, check_fields, check_range, some
from asr.optim import Lamb, Pipeline
from asr.optim.schedules import Horizon, Schedule
from asr.progress import bar, note, warn
from asr.seeds import derive_seed
from asr.training import dashboard
from asr.training.average import MovingAverage
from asr.training.bounds import BoundTally, describe_bounds
from asr.training.checkpoints import CheckpointFolder
from asr.training.events import EventFile
from asr.training.step_log import LogSettings, StepLog

_HOPELESS_STEPS = 50  # skipped in a row


@dataclass(frozen=True)
class TrainSettings:
    epochs: int = 30
    max_steps: int | None = None  # if this ends training sooner, the schedule is fitted to it
    global_batch: int | None = None  # utterances in an update; unset, batches are filled up to `batch_seconds`
    batch_seconds: float = 100.0
    buckets: int = 10
    min_seconds: float = 0.1  # shorter and longer training utterances are set aside and listed
    max_seconds: float = 40.0
    ema_decay: float = 0.99
    precision: str = "auto"  # bf16 on a GPU that has it, else float32
    workers: int = 0
    validate_epochs: int = 1
    checkpoint_steps: int = 500
    keep_checkpoints: int = 2

    def __post_init__(self) -> None:
        check_fields(self, "epochs max_steps global_batch buckets validate_epochs checkpoint_steps keep_checkpoints", 1)
        check_fields(self, "batch_seconds", 0, above=True)
        check_range("min_seconds", self.min_seconds, 0.02)
        check_range("max_seconds", self.max_seconds, self.min_seconds, above=True)
        check_range("ema_decay", self.ema_decay, 0, 1, below=True)
        check_range("workers", self.workers, 0)
        check_choice("precision", self.precision, "auto", "bf16", "float32")

    def uses_bf16(self, device: torch.device) -> bool:
        if self.precision == "auto":
            return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return self.precision == "bf16"


class Validation(NamedTuple):
    figures: dict[str, float]  # by tag
    transcripts: Sequence[tuple[str, Sequence[str], Sequence[str]]]  # id, reference, hypothesis


@dataclass
class Position:
    step: int = 0
    samples: int = 0
    seconds: float = 0.0
    skipped_in_a_row: int = 0
    unalignable: dict[str, int] = field(default_factory=dict)  # how often a loss left out each utterance


@dataclass
class Trainer:
    """Everything random follows from (seed, step), so a resumed run needs no generator's state."""

    model: nn.Module
    criterion: Criterion
    optimizer: Pipeline
    schedule: Schedule
    front_end: TrainingFrontEnd
    dataset: SpeechDataset
    sampler: BucketSampler
    validate: Callable[[nn.Module], Validation]
    settings: TrainSettings
    log_settings: LogSettings
    loss_per: str
    seed: int
    device: torch.device

    def __post_init__(self) -> None:
        steps = self.settings.epochs * len(self.sampler)
        self.horizon = Horizon(len(self.sampler), min(steps, self.settings.max_steps or steps))
        self.average = MovingAverage(self.model, self.settings.ema_decay)
        self.tally = BoundTally(self.optimizer, self.schedule.warmup_steps(self.horizon))
        self.position = Position()
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._bf16 = self.settings.uses_bf16(self.device)
        self._warned: set[str] = set()

    def fit(self, events: EventFile, checkpoints: CheckpointFolder) -> None:
        """Train from `position` to the end."""
        horizon, position = self.horizon, self.position
        log = StepLog(events, self.log_settings, isinstance(self.optimizer, Lamb))
        note("\n".join(describe_bounds(self.optimizer)))
        started = time.monotonic() - position.seconds
        self.model.train()
        with bar("train", horizon.total_steps, "step", initial=position.step) as progress:
            while position.step < horizon.total_steps:
                epoch, done = divmod(position.step, horizon.steps_per_epoch)
                batches = self.sampler.batches(epoch)[done:][: horizon.total_steps - position.step]
                for batch in self.dataset.load(batches, self.device, self.settings.workers):
                    self.step(batch, log)
                    progress.update()
                    validating = self._due(self.settings.validate_epochs * horizon.steps_per_epoch)
                    saving = self._due(self.settings.checkpoint_steps)
                    if validating or saving or len(log) >= self.log_settings.flush_steps:
                        progress.set_postfix(epoch=epoch + 1, loss=self._flush(log), refresh=False)
                    if validating:
                        self._validate(events)
                    if saving:
                        position.seconds = time.monotonic() - started
                        checkpoints.save(position.step, self.state_dict())
        self._report()

    def step(self, batch: Batch, log: StepLog) -> None:
        """One update. Nothing here waits for the device."""
        self.position.step += 1
        self.position.samples += len(batch.ids)
        step = self.position.step
        _seed_dropout(derive_seed(self.seed, "dropout", step), self.device)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = self.schedule.rate(peak, step, self.horizon)
        batch = replace(batch, inputs=self.front_end(batch.inputs, derive_seed(self.seed, "augment", step)))
        with torch.autocast(self.device.type, torch.bfloat16, self._bf16):
            loss = self.criterion(self.model, batch, step / self.horizon.total_steps)
        divisor = {"frame": loss.frames, "utterance": len(batch.ids), "sum": 1}[self.loss_per]
        objective = loss.total / divisor
        self.optimizer.zero_grad()
        objective.backward()
        self.optimizer.step()
        self.average.update(step)

        known = {"train/lr": self.optimizer.param_groups[0]["lr"], "train/samples": self.position.samples}
        measured: dict[str, Tensor] = {"train/loss": objective.detach()}
        measured |= {f"train/{name}_loss": part.detach() / divisor for name, part in loss.parts.items()}
        log.add(step, known, measured, self.optimizer.report, batch.ids, loss.unalignable)

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": vars(self.position),
            "model": self.model.state_dict(),
            "average": self.average.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "bounds": self.tally.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = Position(**state["position"])
        self.model.load_state_dict(state["model"])
        self.average.model.load_state_dict(state["average"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.tally.load_state_dict(state["bounds"])

    def _due(self, interval: int) -> bool:
        return self.position.step % interval == 0 or self.position.step == self.horizon.total_steps

    def _flush(self, log: StepLog) -> float:
        """Fetch and log the queued steps; returns their mean loss."""
        fetched, position = log.flush(), self.position
        self.tally.add(fetched.steps, fetched.reports)
        if fetched.unalignable and not position.unalignable:
            reason = getattr(self.criterion, "unalignable_reason", "had too few frames for their transcript.")
            warn(
                f"{len(fetched.unalignable)} samples so far {reason.rstrip('.')}. They are {some(fetched.unalignable)}."
            )
        for name in fetched.unalignable:
            position.unalignable[name] = position.unalignable.get(name, 0) + 1
        for skipped in fetched.reports.skipped.tolist():
            position.skipped_in_a_row = position.skipped_in_a_row + 1 if skipped else 0
        if position.skipped_in_a_row >= _HOPELESS_STEPS:
            raise UserError(
                f"training diverged: the {position.skipped_in_a_row} steps up to step {position.step} had gradients "
                "that are not finite. Lower optim.lr, or set optim.max_grad_norm or optim.max_change."
            )
        return float(fetched.measured["train/loss"].mean())

    def _validate(self, events: EventFile) -> None:
        step, result = self.position.step, self.validate(self.average.model)
        events.add_summary(step, dashboard.scalars(result.figures))
        if samples := result.transcripts[: self.log_settings.transcripts]:
            events.add_summary(step, dashboard.transcripts("dev/transcripts", samples))
        events.flush()
        figures = ", ".join(f"{tag} {value:.2f}" for tag, value in result.figures.items())
        note(f"epoch {self.horizon.epoch(step)}, step {step}: {figures}")
        for bound, message in self.tally.warnings().items():
            if bound not in self._warned and step < self.horizon.total_steps:
                self._warned.add(bound)
                warn(message)

    def _report(self) -> None:
        note("\n".join(self.tally.summary()))
        for message in self.tally.warnings().values():
            warn(message)


def _seed_dropout(seed: int, device: torch.device) -> None:
    # torch.manual_seed would also seed every other kind of device, which takes a millisecond.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
