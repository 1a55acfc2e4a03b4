"""Confidence intervals for error rates, which cover the noise of both the seeds and the test set.

Error counts have the shape (..., runs, speakers), and counts of reference tokens (..., speakers). Leading axes are
separate experiments.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

ALPHA = 0.05


@dataclass(frozen=True)
class Estimate:
    """An error rate or a difference, in percent. With fewer than two speakers, only the mean is a number."""

    mean: NDArray
    standard_error: NDArray
    degrees_of_freedom: NDArray

    @property
    def low(self) -> NDArray:
        return self.mean - self._margin()

    @property
    def high(self) -> NDArray:
        return self.mean + self._margin()

    @property
    def p(self) -> NDArray:
        """This is the two-sided p-value against a true value of 0."""
        return 2 * special.stdtr(self.degrees_of_freedom, -np.abs(self.mean) / np.maximum(self.standard_error, 1e-9))

    def _margin(self) -> NDArray:
        return special.stdtrit(self.degrees_of_freedom, 1 - ALPHA / 2) * self.standard_error


def error_rate(errors: NDArray, tokens: NDArray) -> Estimate:
    """Estimate the error rate that a new seed would have on new speakers."""
    return _estimate(errors.mean(-2), [errors], tokens)


def difference(first: NDArray, second: NDArray, tokens: NDArray) -> Estimate:
    """Estimate the first system's error rate minus the second's. Speakers are paired; seeds are not."""
    return _estimate(first.mean(-2) - second.mean(-2), [first, second], tokens)


@np.errstate(divide="ignore", invalid="ignore")
def _estimate(by_speaker: NDArray, systems: list[NDArray], tokens: NDArray) -> Estimate:
    """Estimate the error rate of the counts in `by_speaker`, whose seed noise comes from the runs of `systems`.

    The interval is Student's, because a bootstrap's percentiles are too narrow for three seeds or ten speakers.
    """
    total_tokens = tokens.sum(-1)
    effective_speakers = total_tokens**2 / (tokens**2).sum(-1)  # a few talkative speakers outweigh the others
    speaker_variance = _jackknife(by_speaker, tokens)
    parts = [(speaker_variance, np.maximum(effective_speakers - 1, 1))]  # each variance, with its degrees of freedom
    # A system with one run is assumed to vary over seeds as much as the other system does.
    with_several_runs = [errors for errors in systems if errors.shape[-2] > 1]
    with_one_run = len(systems) - len(with_several_runs)
    chance_variance = np.zeros_like(speaker_variance)
    for errors in with_several_runs:
        runs = errors.shape[-2]
        weight = 1 / runs + with_one_run
        error_rates = 100 * errors.sum(-1) / total_tokens[..., None]
        parts.append((weight * np.var(error_rates, axis=-1, ddof=1), runs - 1))
        residuals = errors - errors.mean(-2, keepdims=True)
        chance_variance += weight * _jackknife(residuals, tokens[..., None, :]).sum(-1) / (runs - 1)
    summed = np.sum([part for part, _ in parts], 0)
    # One seed's luck with one speaker shows both in the spread of the speakers and in that of the seeds.
    counted_twice = np.minimum(chance_variance, np.minimum(speaker_variance, summed - speaker_variance))
    satterthwaite = summed**2 / np.sum([part**2 / degrees for part, degrees in parts], 0)
    enough_speakers = np.count_nonzero(tokens, axis=-1) > 1
    return Estimate(
        mean=100 * by_speaker.sum(-1) / total_tokens,
        standard_error=np.where(enough_speakers, np.sqrt(summed - counted_twice), np.nan),
        degrees_of_freedom=np.where(summed > 1e-18, satterthwaite, 1.0),
    )


def _jackknife(errors: NDArray, tokens: NDArray) -> NDArray:
    """Estimate the error rate's variance over choices of speakers, by leaving out one speaker at a time."""
    error_rates = 100 * (errors.sum(-1, keepdims=True) - errors) / (tokens.sum(-1, keepdims=True) - tokens)
    return (tokens.shape[-1] - 1) * np.var(error_rates, axis=-1)


def holm(p: NDArray) -> NDArray:
    """Correct the p-values along the last axis for multiple tests, by Holm's method.

    If only corrected values below ALPHA count as findings, the chance of any false finding is below ALPHA.
    """
    order = np.argsort(p, axis=-1)
    stepped = np.maximum.accumulate(np.take_along_axis(p, order, -1) * np.arange(p.shape[-1], 0, -1), axis=-1)
    return np.take_along_axis(np.minimum(stepped, 1), np.argsort(order, axis=-1), -1)
