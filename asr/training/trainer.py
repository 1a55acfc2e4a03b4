"""The one training loop."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import chain, count, islice, tee
from typing import Any, NamedTuple

import torch
from torch import nn

from asr.criteria import Criterion, Loss
from asr.data.batch import Batch, SpeechDataset
from asr.data.fbank import FRAME_SHIFT
from asr.data.front_end import TrainingFrontEnd
from asr.data.passes import PassSplitter
from asr.data.prefetch import prefetch
from asr.data.sampler import BucketSampler
from asr.data.utterance_table import durations_of
from asr.errors import UserError, some
from asr.optim import Lamb, Pipeline
from asr.optim.schedules import Horizon, Schedule
from asr.progress import bar, note, warn
from asr.seeds import derive_seed
from asr.training import dashboard, memory
from asr.training.average import MovingAverage
from asr.training.bounds import BoundTally, describe_bounds
from asr.training.checkpoints import CheckpointFolder
from asr.training.events import EventFile
from asr.training.milestones import Milestones
from asr.training.settings import TrainSettings
from asr.training.step_log import LogSettings, StepLog

_HOPELESS_STEPS = 50  # skipped in a row


class Validation(NamedTuple):
    figures: dict[str, float]  # by tag
    transcripts: Sequence[tuple[str, Sequence[str], Sequence[str]]]  # id, reference, hypothesis


@dataclass
class Position:
    step: int = 0
    samples: int = 0
    seconds: float = 0.0
    skipped_in_a_row: int = 0
    reached_target: bool = False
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
        self.average = MovingAverage(self.model, self.settings.ema_decay, self.settings.ema_warmup)
        self.tally = BoundTally(self.optimizer, self.schedule.warmup_steps(self.horizon))
        self.position = Position()
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._bf16 = self.settings.uses_bf16(self.device)
        self._warned: set[str] = set()

    @cached_property
    def splitter(self) -> PassSplitter:
        limits = self.settings.pass_utterances, self.settings.pass_seconds, self.settings.pass_cells
        return PassSplitter(durations_of(self.dataset.utterances), self.dataset.label_counts(), *limits)

    @cached_property
    def _largest(self) -> list[list[int]]:
        """The largest passes of the coming epoch."""
        return self.splitter.largest(islice(self._batches(), self.horizon.steps_per_epoch))

    def fit(self, events: EventFile, checkpoints: CheckpointFolder, milestones: Milestones | None = None) -> None:
        """Train from `position` to the end."""
        note("\n".join(describe_bounds(self.optimizer)))
        self.model.train()
        if not self._finished():
            with memory.out_of_memory_as(self._too_large):
                self._fit(events, checkpoints, milestones or Milestones())
        if self.position.reached_target:
            note(f"dev WER is at or below train.stop_wer={self.settings.stop_wer:g}, so training ends here")
        self._report()

    def _fit(self, events: EventFile, checkpoints: CheckpointFolder, milestones: Milestones) -> None:
        horizon, position = self.horizon, self.position
        log = StepLog(events, self.log_settings, isinstance(self.optimizer, Lamb))
        started = time.monotonic() - position.seconds

        def save() -> None:
            position.seconds = time.monotonic() - started
            checkpoints.save(position.step, self.state_dict())

        milestones.run_started()
        self.try_largest_passes()
        with (
            bar("train", horizon.total_steps, "step", initial=position.step) as progress,
            closing(self.updates()) as updates,
        ):
            while not self._finished():
                epoch = horizon.epoch(position.step + 1)
                if position.step % horizon.steps_per_epoch == 0:
                    milestones.epoch_started(epoch)
                self.step(next(updates), log)
                progress.update()
                validating = self._due(self.settings.validate_epochs * horizon.steps_per_epoch)
                saving = self._due(self.settings.checkpoint_steps)
                if validating or saving or len(log) >= self.log_settings.flush_steps:
                    progress.set_postfix(epoch=epoch, loss=self._flush(log), refresh=False)
                if self._due(horizon.steps_per_epoch):
                    milestones.epoch_ended(epoch)
                if validating:
                    milestones.validation_started(epoch)
                    try:
                        wer = self._validate(events)
                    except UserError:
                        save()
                        raise
                    milestones.validation_ended(epoch, wer)
                if self._finished():
                    milestones.run_ended(position.reached_target)
                if saving or self._finished():
                    save()

    def updates(self) -> Generator[Iterator[Batch], None, None]:
        """The passes of each update from `position` on. One loader serves all, so it reads ahead across epochs."""
        plan, ahead = tee(map(self.splitter.split, self._batches()))
        if workers := self.settings.worker_count(self.device):
            passes = prefetch(self.dataset, chain.from_iterable(ahead), self.device, workers, self._largest[0])
        else:
            passes = self.dataset.load(chain.from_iterable(ahead), self.device)
        with closing(passes):
            for update in plan:
                yield islice(passes, len(update))

    def step(self, passes: Batch | Iterable[Batch], log: StepLog) -> None:
        """One update, from the summed gradients of its passes. Nothing here waits for the device."""
        self.position.step += 1
        step = self.position.step
        _seed_dropout(derive_seed(self.seed, "dropout", step), self.device)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = self.schedule.rate(peak, step, self.horizon)
        self.optimizer.zero_grad()
        ids, terms, unalignable, divisors = [], [], [], []
        for number, batch in enumerate([passes] if isinstance(passes, Batch) else passes):
            seed = derive_seed(self.seed, f"augment {number}" if number else "augment", step)
            loss = self._loss(replace(batch, inputs=self.front_end(batch.inputs, seed)), step)
            divisors.append({"frame": loss.frames, "utterance": len(batch.ids), "sum": int(not number)}[self.loss_per])
            # The update's frames are known only after its last pass, so the first one's stand in until then.
            (loss.total / divisors[0]).backward()
            named = {"train/loss": loss.total} | {f"train/{name}_loss": part for name, part in loss.parts.items()}
            terms.append({tag: term.detach() for tag, term in named.items()})
            ids += batch.ids
            unalignable.append(loss.unalignable)
        if (divisor := sum(divisors)) != divisors[0]:
            gradients = [param.grad for param in self.model.parameters() if param.grad is not None]
            torch._foreach_mul_(gradients, divisors[0] / divisor)
        self.optimizer.step()
        self.average.update(step)

        self.position.samples += len(ids)
        known = {"train/lr": self.optimizer.param_groups[0]["lr"], "train/samples": self.position.samples}
        measured = {tag: reduce(torch.add, (each[tag] for each in terms)) / divisor for tag in terms[0]}
        log.add(step, known, measured, self.optimizer.report, ids, torch.cat(unalignable))

    def try_largest_passes(self) -> None:
        """Forward and backward, at the slowest speed that augmentation can draw."""
        with memory.rehearsal(self.model, self.position.step == 0, self.device):
            for members, batch in zip(self._largest, self.dataset.load(self._largest, self.device), strict=True):
                frames = self.splitter.durations[members].max() / FRAME_SHIFT / (1 - self.front_end.augment.speed)
                features = memory.lengthen(self.front_end(batch.inputs, 0), frames)
                self._loss(replace(batch, inputs=features), self.position.step + 1).total.backward()

    def _loss(self, batch: Batch, step: int) -> Loss:
        with torch.autocast(self.device.type, torch.bfloat16, self._bf16):
            return self.criterion(self.model, batch, step / self.horizon.total_steps)

    def _batches(self) -> Iterator[list[int]]:
        first, done = divmod(self.position.step, self.horizon.steps_per_epoch)
        batches = chain.from_iterable(map(self.sampler.batches, count(first)))
        return islice(batches, done, done + self.horizon.total_steps - self.position.step)

    def _finished(self) -> bool:
        return self.position.reached_target or self.position.step >= self.horizon.total_steps

    def _too_large(self) -> str:
        seconds, cells = self.splitter.seconds(self._largest[0]), self.splitter.cells(self._largest[-1])
        return (
            f"{self.device.type} ran out of memory: a pass holds up to {seconds:.0f} s and {cells:.3g} cells. Try "
            f"train.pass_seconds={seconds / 2:.3g} or train.pass_cells={cells / 2:.3g}: each update is then split "
            "into smaller passes, and keeps its size."
        )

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
        reason = getattr(self.criterion, "unalignable_reason", "were left out of a loss")
        if fetched.unalignable and not position.unalignable:
            warn(
                f"{len(fetched.unalignable)} samples so far {reason.rstrip('.')}. They are {some(fetched.unalignable)}."
            )
        for name in fetched.unalignable:
            position.unalignable[name] = position.unalignable.get(name, 0) + 1
        if len(position.unalignable) == len(self.dataset.utterances) and not fetched.measured["train/loss"].any():
            raise UserError(f"there is nothing to learn from: all training utterances {reason.rstrip('.')}.")
        for skipped in fetched.reports.skipped.tolist():
            position.skipped_in_a_row = position.skipped_in_a_row + 1 if skipped else 0
        if position.skipped_in_a_row >= _HOPELESS_STEPS:
            raise UserError(
                f"training diverged: the {position.skipped_in_a_row} steps up to step {position.step} had gradients "
                "that are not finite. Lower optim.lr, or set optim.max_grad_norm or optim.max_change."
            )
        return float(fetched.measured["train/loss"].mean())

    def _validate(self, events: EventFile) -> float:
        """Returns the dev WER."""
        with memory.out_of_memory_as(lambda: "validation ran out of memory. Lower decode.batch_seconds."):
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
        wer = result.figures["dev/wer"]
        self.position.reached_target = self.settings.stop_wer is not None and wer <= self.settings.stop_wer
        return wer

    def _report(self) -> None:
        note("\n".join(self.tally.summary()))
        for message in self.tally.warnings().values():
            warn(message)


def _seed_dropout(seed: int, device: torch.device) -> None:
    # torch.manual_seed would also seed every other kind of device, which takes a millisecond.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
