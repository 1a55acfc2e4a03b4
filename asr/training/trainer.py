"""The one training loop, for every model family and every parallel layout."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asr.board import dashboard
from asr.board.events import EventFile
from asr.criteria import Criterion
from asr.data.batch import Batch, SpeechDataset
from asr.data.loader import MicroBatchLoader
from asr.data.micro_batches import MicroBatchSplitter
from asr.data.sampler import Sampler
from asr.data.utterance_table import durations_of
from asr.devices import deterministic_algorithms
from asr.errors import TrainingDiverged, UserError, some
from asr.features.front_end import TrainingFrontEnd
from asr.models.frozen import frozen_names
from asr.ops.kernels import Call, recording_calls, use_kernels
from asr.optim import Pipeline
from asr.optim.logs.overview import Overview
from asr.optim.schedules import Horizon, Schedule
from asr.parallel import shards
from asr.parallel.model import ParallelModel
from asr.processes import deferred_stop
from asr.progress import bar, note, warn
from asr.training import health, memory, stepping
from asr.training.accumulation import GradientAccumulator, loss_divisor
from asr.training.average import MovingAverage
from asr.training.block_wrappers import BlockWrappers
from asr.training.bounds import BoundTally, describe_bounds, describe_rules
from asr.training.callbacks import Callbacks
from asr.training.checkpoints import CheckpointFolder
from asr.training.health import Position
from asr.training.invariance import disable_randomness
from asr.training.precision import precision_for_new_run, precision_for_resumed_run
from asr.training.profiler import StepProfiler
from asr.training.reading import GuardedReading, StepNotTaken
from asr.training.settings import LogSettings, TrainSettings
from asr.training.speed import Stopwatch
from asr.training.statistics import RunningStatistics
from asr.training.step_log import StepLog

_BLANK_PHASE = 0.25  # the fraction of training in which it is normal to emit only blanks


class Validation(NamedTuple):
    """The result of decoding the dev set."""

    figures: dict[str, float]  # by TensorBoard tag
    transcripts: Sequence[tuple[str, Sequence[str], Sequence[str]]]  # id, reference, hypothesis
    only_blanks: bool = False
    has_loss: bool = False  # whether dev/loss covers any utterance


@dataclass
class Trainer:
    """Trains a model, with its validations and checkpoints.

    Everything random follows from the seed and the step, so a resumed run needs no generator's state. Every rank runs
    the same code and decides on the same figures, so that all meet in the same collectives. That includes building it.

    `further_validations` are those of the sets that are only watched, by name. `frozen_file` names the file beside the
    checkpoints that holds the frozen parameters, if the checkpoints leave them out.
    """

    parallel: ParallelModel
    criterion: Criterion
    optimizer: Pipeline
    schedule: Schedule
    front_end: TrainingFrontEnd
    dataset: SpeechDataset
    sampler: Sampler
    validate: Callable[[nn.Module], Validation]
    settings: TrainSettings
    log_settings: LogSettings
    loss_per: str
    seed: int
    device: torch.device
    further_validations: Mapping[str, Callable[[nn.Module], Validation]] = field(default_factory=dict)
    frozen_file: str | None = None

    def __post_init__(self) -> None:
        settings = self.settings
        self.model = self.parallel.model
        self.ranks = self.parallel.ranks
        steps = settings.epochs * len(self.sampler)
        self.horizon = Horizon(len(self.sampler), min(steps, settings.max_steps or steps))
        self.position = Position()
        self.best_wer = math.inf
        self.average = MovingAverage(self.model, settings.ema_decay, settings.ema_warmup, self.parallel.whole_copy)
        self.tally = BoundTally(self.optimizer, self.schedule.warmup_steps(self.horizon))
        self.overview = Overview(self.optimizer)
        self._statistics = RunningStatistics(self.model)
        self._accumulator = GradientAccumulator(
            parallel=self.parallel,
            criterion=self.criterion,
            front_end=self.front_end,
            block_wrappers=BlockWrappers(self.model, settings.compile, settings.activation_checkpointing),
            statistics=self._statistics,
            precision=precision_for_new_run(settings, self.model, self.device, self.ranks),
            loss_per=self.loss_per,
            total_steps=self.horizon.total_steps,
            seed=self.seed,
            device=self.device,
        )
        self._peak_learning_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._warned_topics: set[str] = set()
        self._stop_requested: Callable[[], bool] = lambda: False  # of this rank, by a signal during `fit`
        self._stopping = False  # whether all ranks have agreed to stop
        self._spare_filler: Batch | None = None  # read in advance, for a step whose own data cannot be read
        self._clock_start = 0.0
        self.model.train()
        if settings.rank_invariant:
            disable_randomness(self.model)

    @property
    def precision(self) -> str:
        """The type of the matrix products, "bf16" or "float32". Loading a checkpoint may change it."""
        return self._accumulator.precision

    @cached_property
    def splitter(self) -> MicroBatchSplitter:
        return MicroBatchSplitter(
            durations_of(self.dataset.utterances),
            self.dataset.label_counts(),
            max_utterances=self.settings.pass_utterances,
            max_seconds=self.settings.pass_seconds,
            max_cells=self.settings.pass_cells,
        )

    @cached_property
    def loader(self) -> MicroBatchLoader:
        """The data loader. It starts after the step at which it is first used, so load any checkpoint before that."""
        return MicroBatchLoader(
            self.dataset,
            self.sampler,
            self.splitter,
            self.parallel.data_parallel_rank,
            self.parallel.data_parallel_size,
            steps_done=self.position.step,
            total_steps=self.horizon.total_steps,
        )

    def updates(self) -> Generator[Iterator[Batch], None, None]:
        """For each step that is still to come, yield this rank's micro-batches, to be handed to `step`."""
        workers = self.settings.worker_count(self.device, self.ranks.on_this_machine)
        return self.loader.updates(self.device, workers)

    def step(self, micro_batches: Batch | Iterable[Batch], log: StepLog) -> None:
        """Take one optimizer step on the summed gradients of all ranks' micro-batches.

        The trainer itself never waits for a GPU here. Some ops' stock bodies and other people's optimizers do.
        If any rank cannot read its micro-batches, all raise `StepNotTaken`.
        """
        if isinstance(micro_batches, Batch):
            micro_batches = [micro_batches]
        stopwatch = Stopwatch(self.device)
        reading = GuardedReading(stopwatch.timing_waits(micro_batches), self._fillers_after, self.parallel)
        self.position.step += 1
        self._set_learning_rates()
        self.optimizer.zero_grad()
        statistics_before = self._statistics.snapshot()

        with deterministic_algorithms(self.settings.deterministic):
            batches = list(reading) if stepping.takes_two_passes(self.optimizer) else reading
            own = self._accumulator.accumulate(batches, self.position.step)
            # A request to stop and a failure to read travel with the counts, so that all ranks stop at the same step.
            frames, utterances, stop_requests, failed_readings = self.ranks.add_up(
                own.frames, len(own.ids), int(self._stop_requested()), int(reading.error is not None)
            )
            if failed_readings:
                self.position.step -= 1
                self._statistics.restore(statistics_before)
                raise StepNotTaken(reading.error_of_any_rank())
            divisor = loss_divisor(self.loss_per, frames, utterances)
            self.parallel.finish_gradients(own.divided_by / divisor)
            repeat = partial(self._accumulator.repeat, batches, self.position.step, own.divided_by / divisor)
            stepping.step(self.optimizer, utterances / divisor, 1 / own.divided_by, repeat)

        skipped = self.optimizer.report.skipped  # whether a gradient was not finite; it stays on the device
        if self.ranks.count > 1:
            self._statistics.average_over_ranks(statistics_before, weight=len(own.ids) / utterances)
        self._statistics.restore_if(skipped, statistics_before)
        self.average.update(self.position.step, skipped)

        self.position.samples += utterances
        self._stopping = stop_requests > 0
        stopwatch.stop()
        known = {"train/lr": self.optimizer.param_groups[0]["lr"], "train/samples": self.position.samples}
        log.add(self.position.step, known, own, divisor, frames, self.optimizer.report, stopwatch)

    def _fillers_after(self, read: int) -> list[Batch]:
        """Return what keeps this rank in step with the others, if it could read only that many micro-batches."""
        if self._spare_filler is None:
            return []
        plan = self.loader.plan(self.loader.batch_at(self.position.step))
        return [self._spare_filler] * (len(plan.micro_batches) + len(plan.fillers) - read)

    def _set_learning_rates(self) -> None:
        for group, peak in zip(self.optimizer.param_groups, self._peak_learning_rates, strict=True):
            group["lr"] = self.schedule.rate(peak, self.position.step, self.horizon)

    def fit(self, events: EventFile, checkpoints: CheckpointFolder, callbacks: Callbacks | None = None) -> None:
        """Train from `position` to the end. SIGTERM and Ctrl-C save after the step, then raise KeyboardInterrupt."""
        rules = [*describe_rules(self.optimizer), *stepping.describe_layers(self.optimizer)]
        note("\n".join([*describe_bounds(self.optimizer), *rules]))
        if not self._finished() or self.position.owes_validation:
            with memory.out_of_memory_as(self._out_of_memory_message), deferred_stop() as stop_requested:
                self._stop_requested = stop_requested
                self._train(events, checkpoints, callbacks or Callbacks())
            if self._stopping or any(self.ranks.gather(stop_requested())):
                note(f"stopped on request, with a checkpoint after step {self.position.step}")
                raise KeyboardInterrupt
        if self.position.reached_target:
            note(f"dev WER is at or below train.stop_wer={self.settings.stop_wer:g}, so training ends here")
        note("\n".join(self.tally.summary()))
        for message in self.tally.warnings().values():
            warn(message)

    def _train(self, events: EventFile, checkpoints: CheckpointFolder, callbacks: Callbacks) -> None:
        """Run the steps. Whatever ends them, the overview shows them all, and a failure to read loses none."""
        first_step = self.position.step
        self._clock_start = time.monotonic() - self.position.seconds
        log = StepLog(events, self.log_settings, bool(self.optimizer.lamb_groups), self.ranks)
        callbacks.run_started()
        self.check_largest_batches_fit()
        if self.ranks.count > 1:
            self._spare_filler = replace(self.dataset[self.loader.largest[0][:1]], is_filler=True)
        try:
            self._run_steps(log, events, checkpoints, callbacks)
        except TrainingDiverged:
            self.overview.write(events)
            raise
        except StepNotTaken as error:
            if self.position.step == first_step:
                raise error.cause from None
            if len(log):
                self._flush_and_check(log)
            self._save_before_error(events, checkpoints)
            raise error.cause from None

    def _run_steps(self, log: StepLog, events: EventFile, checkpoints: CheckpointFolder, callbacks: Callbacks) -> None:
        horizon = self.horizon
        position = self.position
        remaining = range(position.step + 1, horizon.total_steps + 1)
        if position.step == 0 and self.settings.init_from:
            self._validate_further(events)  # what the source knew, against which forgetting shows
        if position.owes_validation:
            self._validate(events, checkpoints, callbacks)
            self._end_step(events, checkpoints, callbacks, saving=True)
        with (
            bar("train", horizon.total_steps, "step", initial=position.step) as progress,
            closing(self.updates()) as updates,
            closing(StepProfiler(events, self.log_settings, remaining, self.device)) as profiler,
        ):
            while not (self._finished() or self._stopping):
                epoch = horizon.epoch(position.step + 1)
                if position.step % horizon.steps_per_epoch == 0:
                    callbacks.epoch_started(epoch)
                with profiler.around(position.step + 1):
                    self.step(next(updates), log)
                progress.update()
                validating = self._due(self.settings.validate_epochs * horizon.steps_per_epoch)
                saving = self._due(self.settings.checkpoint_steps) or self._stopping
                if validating or saving or len(log) >= self.log_settings.flush_steps:
                    mean_loss = self._flush_and_check(log)
                    progress.set_postfix(epoch=epoch, loss=mean_loss, refresh=False)
                if self._due(horizon.steps_per_epoch):
                    callbacks.epoch_ended(epoch)
                if validating:
                    self._validate(events, checkpoints, callbacks)
                self._end_step(events, checkpoints, callbacks, saving)

    def _end_step(self, events: EventFile, checkpoints: CheckpointFolder, callbacks: Callbacks, saving: bool) -> None:
        """Write the overview and a checkpoint, as far as they are due. The last step has both."""
        if self._finished():
            callbacks.run_ended(self.position.reached_target)
        if self.overview.is_due() or self._finished() or self._stopping:
            self.overview.write(events)
        if saving or self._finished():
            self._save(events, checkpoints)

    def _save(self, events: EventFile, checkpoints: CheckpointFolder) -> None:
        self.position.seconds = time.monotonic() - self._clock_start
        events.sync()  # a checkpoint must not be ahead of the curves
        self.ranks.on_rank_zero(partial(checkpoints.save, self.position.step, self.state_dict()))

    def _save_before_error(self, events: EventFile, checkpoints: CheckpointFolder) -> None:
        """Save, so that mending the data or the decoding settings costs no step."""
        self.overview.write(events)
        self._save(events, checkpoints)
        note(
            f"stopped by the error below, with a checkpoint after step {self.position.step}. "
            "Once its cause is mended, the same command goes on from there."
        )

    def _finished(self) -> bool:
        return self.position.reached_target or self.position.step >= self.horizon.total_steps

    def _due(self, interval: int) -> bool:
        return self.position.step % interval == 0 or self.position.step == self.horizon.total_steps

    def _flush_and_check(self, log: StepLog) -> float:
        """Write the queued steps to the log, stop a run that cannot learn, and return those steps' mean loss."""
        fetched = log.flush()
        self.tally.add(fetched.steps, fetched.reports)
        self.overview.add(fetched.steps, fetched.reports, fetched.losses, fetched.ids)
        reason = getattr(self.criterion, "unalignable_reason", "were left out of a loss").rstrip(".")
        health.check_unalignable(fetched, self.position, len(self.dataset.utterances), reason)
        health.check_steps(fetched, self.position, self.settings.max_skipped_steps)
        return float(fetched.measured["train/loss"].mean())

    def _validate(self, events: EventFile, checkpoints: CheckpointFolder, callbacks: Callbacks) -> None:
        """Decode dev with the averaged weights. If that fails, save a checkpoint that still owes this validation."""
        epoch = self.horizon.epoch(self.position.step)
        callbacks.validation_started(epoch)
        self.position.owes_validation = True
        try:
            result = self.validate(self.average.model)
            self._validate_further(events)
        except (UserError, OSError):
            self._save_before_error(events, checkpoints)
            raise
        self.position.owes_validation = False
        self._record_validation(result, events, checkpoints)
        callbacks.validation_ended(epoch, result.figures["dev/wer"])

    def _validate_further(self, events: EventFile) -> None:
        """Decode each further set with the averaged weights, and log its figures under its name."""
        step = self.position.step
        for name, validate in self.further_validations.items():
            result = validate(self.average.model)
            figures = {tag.replace("dev/", f"further/{name}/"): value for tag, value in result.figures.items()}
            self._log_validation(events, figures, f"further/{name}/transcripts", result)
            note(f"step {step}: {_listed(figures)}")

    def _log_validation(self, events: EventFile, figures: dict[str, float], text_tag: str, result: Validation) -> None:
        step = self.position.step
        events.add_summary(step, dashboard.scalars(figures))
        samples = result.transcripts[: self.log_settings.transcripts]
        if samples:
            events.add_summary(step, dashboard.transcripts(text_tag, samples))
        events.flush()

    def _record_validation(self, result: Validation, events: EventFile, checkpoints: CheckpointFolder) -> None:
        """Log the result, and keep the weights if they are the best so far."""
        step = self.position.step
        self._log_validation(events, result.figures, "dev/transcripts", result)
        note(f"epoch {self.horizon.epoch(step)}, step {step}: {_listed(result.figures)}")
        if step == self.horizon.total_steps:
            health.check_end(self.position, result.figures["dev/loss"] if result.has_loss else None)
        self._warn_of_new_troubles(result)
        wer = result.figures["dev/wer"]
        if wer <= self.best_wer:
            self.best_wer = wer
            self.ranks.on_rank_zero(partial(checkpoints.save_best, self.weights() | {"step": step, "wer": wer}))
        self.position.reached_target = self.settings.stop_wer is not None and wer <= self.settings.stop_wer

    def _warn_of_new_troubles(self, result: Validation) -> None:
        progress = self.position.step / self.horizon.total_steps
        warnings = self.tally.warnings() if progress < 1 else {}  # `fit` ends with them
        if result.only_blanks and progress > _BLANK_PHASE:
            warnings["blanks"] = health.ONLY_BLANKS
        for topic in sorted(warnings.keys() - self._warned_topics):
            self._warned_topics.add(topic)
            warn(warnings[topic])

    def check_largest_batches_fit(self) -> None:
        """Run the largest micro-batches forward and backward, as long as speed perturbation can make them."""
        slowest_speed = 1 - self.front_end.augment.speed
        with (
            deterministic_algorithms(self.settings.deterministic),  # which may need other amounts of memory
            memory.leaving_no_trace(self.model),
            memory.room_for_optimizer(self.model, self.device, needed=self.position.step == 0),
        ):
            for members in self.loader.largest:
                frames = math.ceil(self.splitter.durations[members].max() / self.front_end.frame_shift / slowest_speed)
                loss = self._accumulator.forward(self.dataset[members], self.position.step + 1, min_frames=frames)
                loss.total.backward()

    def largest_op_calls(self) -> list[Call]:
        """Return the op calls of the largest micro-batches, as stock torch makes them. All ranks must call this."""
        with (
            use_kernels("torch"),
            recording_calls() as calls,
            torch.no_grad(),
            memory.out_of_memory_as(self._out_of_memory_message),
            memory.leaving_no_trace(self.model),
        ):
            for members in self.loader.largest:
                self._accumulator.forward(self.dataset[members], self.position.step + 1)
        return calls

    def _out_of_memory_message(self) -> str:
        ids = self._accumulator.latest_ids
        seconds = self.splitter.seconds(self.loader.largest[0])
        cells = self.splitter.cells(self.loader.largest[-1])
        return (
            f"{self.device.type} ran out of memory on a micro-batch of {len(ids)} utterances ({some(ids)}). The "
            f"largest hold {seconds:.0f} s and {cells:.3g} cells. Try train.pass_seconds={seconds / 2:.3g} or "
            f"train.pass_cells={cells / 2:.3g}: each step then keeps its batch size, and accumulates gradients over "
            "smaller micro-batches."
        )

    def weights(self) -> dict[str, Any]:
        """Return the last and the averaged weights, as whole tensors. All ranks must call this together."""
        left_out = frozen_names(self.model) if self.frozen_file else set()
        both = {"model": self.parallel.state_dict(left_out), "average": self.average.model.state_dict()}
        for name in left_out:
            del both["average"][name]
        return both | {"frozen": self.frozen_file} if self.frozen_file else both

    def frozen_weights(self) -> dict[str, Tensor]:
        """Return the frozen parameters themselves, whole."""
        whole = self.parallel.whole_copy.state_dict()
        return {name: whole[name] for name in sorted(frozen_names(self.model))}

    def state_dict(self) -> dict[str, Any]:
        """Return all that a run resumes from, as whole tensors. All ranks must call this together."""
        return self.weights() | {
            "position": vars(self.position),
            "optimizer": shards.gathered(self.optimizer.state_dict()),
            "bounds": self.tally.state_dict(),
            "overview": self.overview.state_dict(),
            "best_wer": self.best_wer,
            "precision": self.precision,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint, which any layout may have written. All ranks must call this together.

        If the checkpoint leaves out the frozen parameters, the model must hold them already.
        """
        self.position = Position(**state["position"])
        self.best_wer = state["best_wer"]
        precision = precision_for_resumed_run(state["precision"], self.settings, self.device, self.ranks)
        self._accumulator.precision = precision
        self.frozen_file = state.get("frozen")
        for load, kind in (self.parallel.load_state_dict, "model"), (self.average.load_state_dict, "average"):
            load(self.frozen_weights() | state[kind] if self.frozen_file else state[kind])
        self.optimizer.load_state_dict(state["optimizer"])
        self.tally.load_state_dict(state["bounds"])
        if "overview" in state:  # without it, the heat maps and the largest steps begin at this step
            self.overview.load_state_dict(state["overview"])


def _listed(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{tag} {value:.2f}" for tag, value in figures.items())
