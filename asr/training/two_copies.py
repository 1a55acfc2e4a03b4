"""Gives a criterion two copies of a micro-batch that differ only in SpecAugment's masks, as CR-CTC needs."""

from dataclasses import replace
from typing import NamedTuple

import torch

from asr.criteria import Loss
from asr.data.batch import Batch, Padded
from asr.features.augment import SpecAugment
from asr.features.front_end import Draws, TrainingFrontEnd
from asr.seeds import derive_seed


class TwoCopies(NamedTuple):
    """The masks of both copies, and the lengths of their features. All of the first copy's rows come first."""

    masks: SpecAugment
    lengths: torch.Tensor

    @classmethod
    def draw(cls, front_end: TrainingFrontEnd, lengths: torch.Tensor, seed: int) -> "TwoCopies":
        """Draw the masks for features of these lengths, without touching the device."""
        generator = torch.Generator().manual_seed(derive_seed(seed, "two copies"))
        lengths = lengths.repeat(2)
        return cls(SpecAugment.draw(lengths, front_end.dimension, front_end.augment, generator), lengths)

    def apply(self, features: Padded) -> Padded:
        return self.masks.apply(_twice(features))


def without_masks(draws: Draws) -> Draws:
    """Return the part of the augmentation that the two copies share, so that their frames stay aligned."""
    return draws._replace(feature_changes=[each for each in draws.feature_changes if not isinstance(each, SpecAugment)])


def with_targets_twice(batch: Batch) -> Batch:
    """Return the batch with the targets of both copies. Its inputs are copied only after the front end."""
    ctc_targets = None if batch.ctc_targets is None else _twice(batch.ctc_targets)
    return replace(batch, tokens=_twice(batch.tokens), ctc_targets=ctc_targets)


def mean_of_copies(loss: Loss) -> Loss:
    """Turn the loss of both copies into that of the micro-batch, in which each utterance counts once."""
    parts = {name: part / 2 for name, part in loss.parts.items()}
    utterances = len(loss.unalignable) // 2
    return Loss(loss.total / 2, loss.frames // 2, parts, loss.unalignable[:utterances])


def _twice(padded: Padded) -> Padded:
    return Padded(torch.cat([padded.values, padded.values]), padded.lengths.repeat(2))
