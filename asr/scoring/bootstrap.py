"""The 95% interval of Kaldi's compute-wer-bootci."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from asr.scoring.error_rate import Score

_DRAWS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Interval:
    """An error rate and its 95% confidence interval, in percent.

    `is_known` is false for a single utterance. Resampling that says nothing, so both ends then equal the mean.
    """

    mean: float
    low: float
    high: float
    is_known: bool = True

    def __str__(self) -> str:
        if not self.is_known:
            return f"Set1: %WER {self.mean:.2f} (one utterance gives no confidence interval)"
        return f"Set1: %WER {self.mean:.2f} 95% Conf Interval [ {self.low:.2f}, {self.high:.2f} ]"

    def stored(self) -> dict[str, float] | None:
        """Return the two ends as results.json holds them, or None if the interval is not known."""
        return {"low": round(self.low, 2), "high": round(self.high, 2)} if self.is_known else None


def describe_rate(error_rate: float, ends: Mapping[str, float] | None) -> str:
    """Return an error rate with its stored interval, such as "2.20% [1.12, 3.28]", or alone if it has none."""
    if not ends:
        return f"{error_rate:.2f}%"
    low = max(0.0, ends["low"])  # the first release stored ends below 0
    return f"{error_rate:.2f}% [{low:.2f}, {ends['high']:.2f}]"


def bootstrap_interval(score: Score, replicates: int = 10_000, seed: int = 0) -> Interval:
    """Resample the utterances, and return the mean error rate of the replicates ± 1.96 standard deviations.

    No error rate is negative, so the lower end stops at 0.
    """
    if len(score.pairs) == 1:
        return Interval(score.rate, score.rate, score.rate, is_known=False)
    if not score.tokens:
        return Interval(score.rate, score.rate, score.rate)
    errors = score.edits.sum(1)
    lengths = score.lengths
    utterances = len(score.pairs)
    generator = np.random.default_rng(seed)
    replicates_at_once = max(1, _DRAWS_AT_ONCE // utterances)
    parts = []
    for done in range(0, replicates, replicates_at_once):
        drawn = generator.integers(utterances, size=(min(replicates_at_once, replicates - done), utterances))
        drawn_errors = errors[drawn].sum(1)
        drawn_tokens = lengths[drawn].sum(1)
        has_tokens = drawn_tokens > 0  # a draw of empty references has no error rate
        parts.append(100 * drawn_errors[has_tokens] / drawn_tokens[has_tokens])
    error_rates = np.concatenate(parts)
    mean = float(error_rates.mean())
    margin = 1.96 * float(error_rates.std())
    return Interval(mean, max(0.0, mean - margin), mean + margin)
