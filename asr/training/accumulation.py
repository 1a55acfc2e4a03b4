"""Gradient accumulation: runs one rank's micro-batches of a step forward and backward, and sums their losses."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.criteria import Criterion, Loss
from asr.data.batch import Batch, Padded
from asr.devices import rounded_length
from asr.features.front_end import TrainingFrontEnd
from asr.ops.transfer import sent_together, tensors_in
from asr.parallel.model import ParallelModel
from asr.seeds import derive_seed
from asr.training.block_wrappers import BlockWrappers
from asr.training.precision import BF16
from asr.training.statistics import RunningStatistics
from asr.training.two_copies import TwoCopies, mean_of_copies, with_targets_twice, without_masks


def loss_divisor(loss_per: str, frames: int, utterances: int) -> int:
    """Return what a step's summed loss is divided by, under `optim.loss_per`."""
    return {"frame": max(frames, 1), "utterance": utterances, "sum": 1}[loss_per]


@dataclass
class Accumulated:
    """What one rank's micro-batches of a step add up to.

    Attributes:
        ids: The ids of their utterances.
        frames: Their frames of the encoder's output.
        audio_seconds: Their seconds of audio, without padding and before augmentation.
        losses: The summed loss and each of its terms, by TensorBoard tag, on the device.
        unalignable: For each micro-batch, whether a loss left out each of its utterances.
        divided_by: The number that the gradients have been divided by so far.
    """

    ids: list[str] = field(default_factory=list)
    frames: int = 0
    audio_seconds: float = 0.0
    losses: dict[str, Tensor] = field(default_factory=dict)
    unalignable: list[Tensor] = field(default_factory=list)
    divided_by: int = 1

    def add(self, ids: list[str], loss: Loss) -> None:
        self.ids += ids
        self.frames += loss.frames
        self.unalignable.append(loss.unalignable)
        for tag, term in _by_tag(loss).items():
            self.losses[tag] = self.losses[tag] + term if tag in self.losses else term

    def add_nothing(self, loss: Loss) -> None:
        """Enter the terms of `loss` as zeros, since all ranks must log the same tags."""
        zero = torch.zeros_like(loss.total)
        self.add([], Loss(zero, 0, dict.fromkeys(loss.parts, zero), loss.unalignable[:0]))


@dataclass
class GradientAccumulator:
    """Takes micro-batches through the front end, the model and the criterion."""

    parallel: ParallelModel
    criterion: Criterion
    front_end: TrainingFrontEnd
    block_wrappers: BlockWrappers
    statistics: RunningStatistics
    precision: str
    loss_per: str
    total_steps: int
    seed: int
    device: torch.device

    def __post_init__(self) -> None:
        self.latest_ids: list[str] = []  # for the message if memory runs out
        self._may_round_padding = _gains_from_rounded_padding(self.parallel.whole_copy)

    def accumulate(self, micro_batches: Iterable[Batch], step: int) -> Accumulated:
        """Add each micro-batch's gradients to those of the parameters. The last one's exchange them between ranks."""
        _seed_dropout(self._stream_seed("dropout", step), self.device)
        accumulated = Accumulated()
        for index, (batch, is_last) in enumerate(_marking_last(micro_batches)):
            augment_seed = self._stream_seed(f"augment {index}" if index else "augment", step)
            if batch.is_filler:  # it takes part in the ranks' collectives, and must change nothing
                with self.statistics.preserved():
                    loss = self.forward(batch, step, augment_seed, is_last)
                    (0 * loss.total).backward()
            else:
                loss = self.forward(batch, step, augment_seed, is_last)
                if index == 0 and self.parallel.data_parallel_size == 1:
                    # The step's divisor is known only at its end, when the gradients are rescaled. If this
                    # micro-batch is the whole step, its own divisor is already right, which saves that work.
                    accumulated.divided_by = loss_divisor(self.loss_per, loss.frames, len(batch.ids))
                (loss.total / accumulated.divided_by).backward()
            if batch.is_filler or not self.parallel.reports_for_replica:
                accumulated.add_nothing(loss)
            else:
                accumulated.add(batch.ids, loss)
                accumulated.audio_seconds += self.front_end.seconds(batch.inputs.lengths)
        return accumulated

    def repeat(self, micro_batches: Iterable[Batch], step: int, factor: float) -> None:
        """Compute a step's gradients once more, times `factor`, with the same augmentation and dropout."""
        with self.statistics.preserved():
            self.accumulate(micro_batches, step)
        self.parallel.finish_gradients(factor)

    def forward(
        self, batch: Batch, step: int, augment_seed: int = 0, is_last: bool = True, min_frames: int = 0
    ) -> Loss:
        """Return the loss of a micro-batch, which may be on the host or on the device.

        `min_frames` lengthens all utterances with zeros until the longest has that many feature frames.
        """
        if not batch.is_filler:
            self.latest_ids = batch.ids
        draws = self.front_end.draw(batch.inputs.lengths, augment_seed)
        copies = None
        if getattr(self.criterion, "takes_two_copies", False):
            copies = TwoCopies.draw(self.front_end, draws.lengths, augment_seed)
            draws = without_masks(draws)
            batch = with_targets_twice(batch)
        output_lengths = self._output_lengths(draws.lengths if copies is None else copies.lengths)
        # All that the front end, the model and the loss will ask for on the device goes there in one copy.
        with sent_together(tensors_in([batch, draws, copies, output_lengths]), self.device):
            batch = batch.to(self.device)
            features = self.front_end(batch.inputs, augment_seed, draws)
            if copies is not None:
                features = copies.apply(features)
            features = _lengthened(features, min_frames)
            # cuDNN makes a plan for each new shape. So does a CPU in bf16, where the kept plans come to gigabytes.
            if self._may_round_padding and (self.device.type == "cuda" or self.precision == BF16):
                features = _with_rounded_padding(features)
            progress = step / self.total_steps
            compute_loss = partial(self.criterion, self.parallel.model, replace(batch, inputs=features), progress)
            with (
                torch.autocast(self.device.type, torch.bfloat16, self.precision == BF16),
                self.block_wrappers.applied(),
            ):
                loss = self.parallel.run(compute_loss, exchange_gradients=is_last)
        return loss if copies is None else mean_of_copies(loss)

    def _output_lengths(self, feature_lengths: Tensor) -> Tensor | None:
        output_lengths = getattr(self.parallel.model, "output_lengths", None)  # a user's own model need not have it
        return None if output_lengths is None else output_lengths(feature_lengths)

    def _stream_seed(self, purpose: str, step: int) -> int:
        # The names of the streams go into the hash, so another wording would change every run's random numbers.
        rank = self.parallel.data_parallel_rank
        return derive_seed(self.seed, f"{purpose} of share {rank}" if rank else purpose, step)


def _by_tag(loss: Loss) -> dict[str, Tensor]:
    terms = {f"train/{name}_loss": term.detach() for name, term in loss.parts.items()}
    return {"train/loss": loss.total.detach()} | terms


def _marking_last(micro_batches: Iterable[Batch]) -> Iterator[tuple[Batch, bool]]:
    for batch, following in pairwise(chain(micro_batches, [None])):
        assert batch is not None
        yield batch, following is None


def _lengthened(features: Padded, min_frames: int) -> Padded:
    extra = min_frames - features.values.shape[1]
    return Padded(F.pad(features.values, (0, 0, 0, extra)), features.lengths + extra) if extra > 0 else features


def _gains_from_rounded_padding(model: nn.Module) -> bool:
    """Return whether the model has convolutions, and is known to give the same results with more padding."""
    modules = list(model.modules())
    # Someone else's encoder may expect its longest utterance to fill the batch, as torchaudio's Conformer does.
    is_ours = all(type(module).__module__.partition(".")[0] in ("asr", "torch") for module in modules)
    return is_ours and any(isinstance(module, nn.Conv1d | nn.Conv2d) for module in modules)


def _with_rounded_padding(features: Padded) -> Padded:
    """Add padding, so that the batches of a run have few different shapes. The lengths stay as they are."""
    frames = features.values.shape[1]
    extra = rounded_length(frames) - frames
    return Padded(F.pad(features.values, (0, 0, 0, extra)), features.lengths) if extra else features


def _seed_dropout(seed: int, device: torch.device) -> None:
    # torch.manual_seed would also seed every other kind of device, which takes a millisecond.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
