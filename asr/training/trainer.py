"""The one training loop."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from asr.criteria import Criterion, Loss
from asr.data.batch import Batch, SpeechDataset
from asr.data.loader import MicroBatchLoader
from asr.data.micro_batches import MicroBatchSplitter
from asr.data.sampler import BucketSampler
from asr.data.utterance_table import durations_of
from asr.errors import UserError, some
from asr.features.fbank import FRAME_SHIFT
from asr.features.front_end import TrainingFrontEnd
from asr.ops.kernels import Call, recording_calls, use_kernels
from asr.optim import Lamb, Pipeline
from asr.optim.schedules import Horizon, Schedule
from asr.parallel import shards
from asr.parallel.model import ParallelModel
from asr.processes import deferred_stop
from asr.progress import bar, note, warn
from asr.seeds import derive_seed
from asr.training import dashboard, health, memory
from asr.training.average import MovingAverage
from asr.training.bounds import BoundTally, describe_bounds
from asr.training.callbacks import Callbacks
from asr.training.checkpoints import CheckpointFolder
from asr.training.events import EventFile
from asr.training.health import Position
from asr.training.invariance import disable_randomness
from asr.training.settings import TrainSettings
from asr.training.statistics import RunningStatistics
from asr.training.step_log import LogSettings, StepLog

_BLANK_PHASE = 0.25  # the share of training in which it is normal to emit only blanks


class Validation(NamedTuple):
    figures: dict[str, float]  # by tag
    transcripts: Sequence[tuple[str, Sequence[str], Sequence[str]]]  # id, reference, hypothesis
    only_blanks: bool = False


@dataclass
class Trainer:
    """Everything random follows from (seed, step), so a resumed run needs no generator's state.

    Every rank runs the same code and decides on the same figures, so all meet in the same collectives.
    """

    parallel: ParallelModel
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
        settings, steps = self.settings, self.settings.epochs * len(self.sampler)
        self.model, self.ranks = self.parallel.model, self.parallel.ranks
        self.horizon = Horizon(len(self.sampler), min(steps, settings.max_steps or steps))
        self.average = MovingAverage(self.model, settings.ema_decay, settings.ema_warmup, self.parallel.whole_copy)
        self.tally = BoundTally(self.optimizer, self.schedule.warmup_steps(self.horizon))
        self.position, self.best_wer = Position(), float("inf")
        self._statistics = RunningStatistics(self.model)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.precision = "bf16" if settings.uses_bf16(self.device) else "float32"
        self._warned: set[str] = set()
        self._latest_ids: list[str] = []
        self._stop_requested: Callable[[], bool] = bool
        self._stopping = False
        self.model.train()
        if settings.rank_invariant:
            disable_randomness(self.model)

    @cached_property
    def splitter(self) -> MicroBatchSplitter:
        limits = self.settings.pass_utterances, self.settings.pass_seconds, self.settings.pass_cells
        return MicroBatchSplitter(durations_of(self.dataset.utterances), self.dataset.label_counts(), *limits)

    @cached_property
    def loader(self) -> MicroBatchLoader:
        """From the position at which it is first asked for."""
        share, shares, done = self.parallel.data_parallel_rank, self.parallel.data_parallel_size, self.position.step
        return MicroBatchLoader(
            self.dataset, self.sampler, self.splitter, share, shares, done, self.horizon.total_steps
        )

    def fit(self, events: EventFile, checkpoints: CheckpointFolder, callbacks: Callbacks | None = None) -> None:
        """Train from `position` to the end. SIGTERM and Ctrl-C save after the step, then raise KeyboardInterrupt."""
        note("\n".join(describe_bounds(self.optimizer)))
        if not self._finished():
            with memory.out_of_memory_as(self._too_large), deferred_stop() as self._stop_requested:
                self._fit(events, checkpoints, callbacks or Callbacks())
            if self._stopping or self.ranks.add_up(self._stop_requested())[0]:
                note(f"stopped on request, with a checkpoint after step {self.position.step}")
                raise KeyboardInterrupt
        if self.position.reached_target:
            note(f"dev WER is at or below train.stop_wer={self.settings.stop_wer:g}, so training ends here")
        note("\n".join(self.tally.summary()))
        for message in self.tally.warnings().values():
            warn(message)

    def _fit(self, events: EventFile, checkpoints: CheckpointFolder, callbacks: Callbacks) -> None:
        horizon, position = self.horizon, self.position
        log = StepLog(events, self.log_settings, isinstance(self.optimizer, Lamb), self.ranks)
        started = time.monotonic() - position.seconds

        def save() -> None:
            position.seconds = time.monotonic() - started
            events.sync()  # a checkpoint must not be ahead of the curves
            self.ranks.on_rank_zero(partial(checkpoints.save, position.step, self.state_dict()))

        callbacks.run_started()
        self.check_largest_batches_fit()
        with (
            bar("train", horizon.total_steps, "step", initial=position.step) as progress,
            closing(self.updates()) as updates,
        ):
            while not (self._finished() or self._stopping):
                epoch = horizon.epoch(position.step + 1)
                if position.step % horizon.steps_per_epoch == 0:
                    callbacks.epoch_started(epoch)
                self.step(next(updates), log)
                progress.update()
                validating = self._due(self.settings.validate_epochs * horizon.steps_per_epoch)
                saving = self._due(self.settings.checkpoint_steps) or self._stopping
                if validating or saving or len(log) >= self.log_settings.flush_steps:
                    progress.set_postfix(epoch=epoch, loss=self._flush(log), refresh=False)
                if self._due(horizon.steps_per_epoch):
                    callbacks.epoch_ended(epoch)
                if validating:
                    callbacks.validation_started(epoch)
                    try:
                        wer = self._validate(events, checkpoints)
                    except UserError:
                        save()
                        raise
                    callbacks.validation_ended(epoch, wer)
                if self._finished():
                    callbacks.run_ended(position.reached_target)
                if saving or self._finished():
                    save()

    def updates(self) -> Generator[Iterator[Batch], None, None]:
        """This rank's passes of each update from `position` on."""
        workers = self.settings.worker_count(self.device, self.ranks.on_this_machine)
        return self.loader.updates(self.device, workers)

    def step(self, passes: Batch | Iterable[Batch], log: StepLog) -> None:
        """One update, from the summed gradients of all ranks' passes. Nothing here waits for the device."""
        self.position.step += 1
        step, counts = self.position.step, self.parallel.reports_for_replica
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = self.schedule.rate(peak, step, self.horizon)
        self.optimizer.zero_grad()
        statistics = self._statistics.snapshot()
        ids, losses, stand_in = self._accumulate([passes] if isinstance(passes, Batch) else passes, step)
        ids, losses = ids * counts, losses if counts else [_void(losses[0])]

        own_frames = sum(loss.frames for loss in losses)
        frames, samples, stops = self.ranks.add_up(own_frames, len(ids), self._stop_requested())
        divisor, self._stopping = self._divisor(frames, samples), stops > 0
        self.parallel.finish_gradients(stand_in / divisor)
        self.optimizer.step()
        skipped = self.optimizer.report.skipped
        self._statistics.settle(statistics, skipped, len(ids) / samples if self.ranks.count > 1 else None)
        self.average.update(step, skipped)

        self.position.samples += samples
        known = {"train/lr": self.optimizer.param_groups[0]["lr"], "train/samples": self.position.samples}
        terms = [{"train/loss": x.total} | {f"train/{k}_loss": part for k, part in x.parts.items()} for x in losses]
        measured = {tag: reduce(torch.add, (each[tag] for each in terms)) / divisor for tag in terms[0]}
        log.add(step, known, measured, self.optimizer.report, ids, torch.cat([loss.unalignable for loss in losses]))

    def _accumulate(self, passes: Iterable[Batch], step: int) -> tuple[list[str], list[Loss], int]:
        """Forward and backward. Returns the ids, each pass's loss, and what the gradients are divided by so far."""
        stream = f" of share {self.parallel.data_parallel_rank}" if self.parallel.data_parallel_rank else ""
        _seed_dropout(derive_seed(self.seed, f"dropout{stream}", step), self.device)
        ids, losses, stand_in = list[str](), list[Loss](), 1
        for number, (batch, following) in enumerate(pairwise(chain(passes, [None]))):
            assert batch is not None
            self._latest_ids = batch.ids or self._latest_ids
            seed = derive_seed(self.seed, f"augment {number}{stream}" if number else f"augment{stream}", step)
            batch = replace(batch, inputs=self.front_end(batch.inputs, seed))
            if not batch.ids:
                with self._statistics.preserved():
                    (0 * (loss := self._loss(batch, step, following is None)).total).backward()
                losses.append(_void(loss))
                continue
            loss = self._loss(batch, step, following is None)
            if (
                number == 0 and self.parallel.data_parallel_size == 1
            ):  # for an update of one pass, this is already right
                stand_in = self._divisor(loss.frames, len(batch.ids))
            (loss.total / stand_in).backward()
            ids += batch.ids
            losses.append(
                loss._replace(total=loss.total.detach(), parts={k: x.detach() for k, x in loss.parts.items()})
            )
        return ids, losses, stand_in

    def _divisor(self, frames: int, utterances: int) -> int:
        return {"frame": max(frames, 1), "utterance": utterances, "sum": 1}[self.loss_per]

    def check_largest_batches_fit(self) -> None:
        """Forward and backward, at the slowest speed that augmentation can draw."""
        largest = self.loader.largest
        with memory.rehearsal(self.model, self.position.step == 0, self.device):
            for members, batch in zip(largest, self.dataset.load(largest, self.device), strict=True):
                self._latest_ids = batch.ids
                frames = self.splitter.durations[members].max() / FRAME_SHIFT / (1 - self.front_end.augment.speed)
                features = memory.lengthen(self.front_end(batch.inputs, 0), frames)
                self._loss(replace(batch, inputs=features), self.position.step + 1, True).total.backward()

    def largest_op_calls(self) -> list[Call]:
        """Return the op calls of the largest micro-batches, as stock torch makes them. All ranks must call this."""
        with (
            use_kernels("torch"),
            recording_calls() as calls,
            torch.no_grad(),
            memory.out_of_memory_as(self._too_large),
            memory.rehearsal(self.model, False, self.device),
        ):
            for batch in self.dataset.load(self.loader.largest, self.device):
                self._latest_ids = batch.ids
                features = self.front_end(batch.inputs, 0)
                self._loss(replace(batch, inputs=features), self.position.step + 1, True)
        return calls

    def _loss(self, batch: Batch, step: int, last: bool) -> Loss:
        with torch.autocast(self.device.type, torch.bfloat16, self.precision == "bf16"):
            return self.parallel.run(partial(self.criterion, self.model, batch, step / self.horizon.total_steps), last)

    def _finished(self) -> bool:
        return self.position.reached_target or self.position.step >= self.horizon.total_steps

    def _too_large(self) -> str:
        seconds, cells = self.splitter.seconds(self.loader.largest[0]), self.splitter.cells(self.loader.largest[-1])
        return (
            f"{self.device.type} ran out of memory on a batch of {len(self._latest_ids)} utterances "
            f"({some(self._latest_ids)}). A pass holds up to {seconds:.0f} s and {cells:.3g} cells. Try "
            f"train.pass_seconds={seconds / 2:.3g} or train.pass_cells={cells / 2:.3g}: each update is then split "
            "into smaller passes, and keeps its size."
        )

    def weights(self) -> dict[str, Any]:
        """Whole in any layout, as is `state_dict`. All ranks must call these together."""
        return {"model": self.parallel.state_dict(), "average": self.average.model.state_dict()}

    def state_dict(self) -> dict[str, Any]:
        return self.weights() | {
            "position": vars(self.position),
            "optimizer": shards.gathered(self.optimizer.state_dict()),
            "bounds": self.tally.state_dict(),
            "best_wer": self.best_wer,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position, self.best_wer = Position(**state["position"]), state.get("best_wer", self.best_wer)
        self.parallel.load_state_dict(state["model"])
        self.average.load_state_dict(state["average"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.tally.load_state_dict(state["bounds"])

    def _due(self, interval: int) -> bool:
        return self.position.step % interval == 0 or self.position.step == self.horizon.total_steps

    def ids_at(self, step: int) -> list[str]:
        return [self.dataset.utterances[index].id for index in self.loader.batch_at(step)]

    def _flush(self, log: StepLog) -> float:
        """Fetch and log the queued steps; returns their mean loss."""
        fetched = log.flush()
        self.tally.add(fetched.steps, fetched.reports)
        reason = getattr(self.criterion, "unalignable_reason", "were left out of a loss").rstrip(".")
        health.check_unalignable(fetched, self.position, len(self.dataset.utterances), reason)
        health.check_skipped(fetched, self.position, self.settings.max_skipped_steps, self.ids_at)
        return float(fetched.measured["train/loss"].mean())

    def _validate(self, events: EventFile, checkpoints: CheckpointFolder) -> float:
        """Returns the dev WER."""
        step, result = self.position.step, self.validate(self.average.model)
        events.add_summary(step, dashboard.scalars(result.figures))
        if samples := result.transcripts[: self.log_settings.transcripts]:
            events.add_summary(step, dashboard.transcripts("dev/transcripts", samples))
        events.flush()
        figures = ", ".join(f"{tag} {value:.2f}" for tag, value in result.figures.items())
        note(f"epoch {self.horizon.epoch(step)}, step {step}: {figures}")
        warnings = self.tally.warnings() if step < self.horizon.total_steps else {}  # `fit` ends with them
        if result.only_blanks and step > _BLANK_PHASE * self.horizon.total_steps:
            warnings["blanks"] = health.ONLY_BLANKS
        for topic in sorted(warnings.keys() - self._warned):
            self._warned.add(topic)
            warn(warnings[topic])
        if (wer := result.figures["dev/wer"]) <= self.best_wer:
            self.best_wer = wer
            self.ranks.on_rank_zero(partial(checkpoints.save_best, self.weights() | {"step": step, "wer": wer}))
        self.position.reached_target = self.settings.stop_wer is not None and wer <= self.settings.stop_wer
        return wer


def _void(loss: Loss) -> Loss:
    """With the same terms, but adding nothing to the log."""
    zero = torch.zeros_like(loss.total)
    return Loss(zero, 0, dict.fromkeys(loss.parts, zero), loss.unalignable[:0])


def _seed_dropout(seed: int, device: torch.device) -> None:
    # torch.manual_seed would also seed every other kind of device, which takes a millisecond.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
