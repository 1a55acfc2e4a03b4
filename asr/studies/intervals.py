"""Intervals that cover both the seeds and the test set.

Errors come as (..., runs, speakers) and reference tokens as (..., speakers); leading axes are separate experiments.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

ALPHA = 0.05


@dataclass(frozen=True)
class Estimate:
    """In percent. With fewer than two speakers that have words, all but the mean is NaN."""

    mean: NDArray
    standard_error: NDArray
    degrees: NDArray  # of freedom

    @property
    def low(self) -> NDArray:
        return self.mean - self._margin()

    @property
    def high(self) -> NDArray:
        return self.mean + self._margin()

    @property
    def p(self) -> NDArray:
        """Two-sided, against a true value of 0."""
        return 2 * special.stdtr(self.degrees, -np.abs(self.mean) / np.maximum(self.standard_error, 1e-9))

    def _margin(self) -> NDArray:
        return special.stdtrit(self.degrees, 1 - ALPHA / 2) * self.standard_error


def error_rate(errors: NDArray, tokens: NDArray) -> Estimate:
    """The rate to expect from a new seed on new speakers."""
    return _estimate(errors.mean(-2), [errors], tokens)


def difference(first: NDArray, second: NDArray, tokens: NDArray) -> Estimate:
    """The first system's rate less the second's. Speakers are paired; seeds are not."""
    return _estimate(first.mean(-2) - second.mean(-2), [first, second], tokens)


@np.errstate(divide="ignore", invalid="ignore")
def _estimate(by_speaker: NDArray, systems: list[NDArray], tokens: NDArray) -> Estimate:
    """A t interval. A bootstrap's percentiles are too narrow for three seeds or ten speakers."""
    total = tokens.sum(-1)
    speakers = total**2 / (tokens**2).sum(-1)  # in effect: a few long ones outweigh the others
    # A system with one run is taken to vary as the other does.
    known = [errors for errors in systems if errors.shape[-2] > 1]
    weights = [1 / errors.shape[-2] + len(systems) - len(known) for errors in known]
    parts = [(_jackknife(by_speaker, tokens), np.maximum(speakers - 1, 1))]
    chance = np.zeros_like(parts[0][0])
    for errors, weight in zip(known, weights, strict=True):
        degrees = errors.shape[-2] - 1
        parts.append((weight * np.var(100 * errors.sum(-1) / total[..., None], axis=-1, ddof=1), degrees))
        residuals = errors - errors.mean(-2, keepdims=True)
        chance += weight * _jackknife(residuals, tokens[..., None, :]).sum(-1) / degrees
    of_speakers, both = parts[0][0], np.sum([part for part, _ in parts], 0)
    # One seed's luck with one speaker shows in the spread of the speakers and in that of the seeds. It counts once.
    variance = both - np.minimum(chance, np.minimum(of_speakers, both - of_speakers))
    satterthwaite = both**2 / np.sum([part**2 / degrees for part, degrees in parts], 0)
    usable = np.count_nonzero(tokens, axis=-1) > 1
    return Estimate(
        100 * by_speaker.sum(-1) / total,
        np.where(usable, np.sqrt(variance), np.nan),
        np.where(both > 1e-18, satterthwaite, 1.0),
    )


def _jackknife(errors: NDArray, tokens: NDArray) -> NDArray:
    """The variance of the rate over draws of speakers, from the resamples that leave out one each."""
    rates = 100 * (errors.sum(-1, keepdims=True) - errors) / (tokens.sum(-1, keepdims=True) - tokens)
    return (tokens.shape[-1] - 1) * np.var(rates, axis=-1)


def holm(p: NDArray) -> NDArray:
    """Holm's p-values: below ALPHA, the chance of any false finding along the last axis is below ALPHA."""
    order = np.argsort(p, axis=-1)
    stepped = np.maximum.accumulate(np.take_along_axis(p, order, -1) * np.arange(p.shape[-1], 0, -1), axis=-1)
    return np.take_along_axis(np.minimum(stepped, 1), np.argsort(order, axis=-1), -1)
