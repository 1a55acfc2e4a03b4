"""The 95% interval of Kaldi's compute-wer-bootci."""

from dataclasses import dataclass

import numpy as np

from asr.scoring.error_rate import Score

_DRAWS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"Set1: %WER {self.mean:.2f} 95% Conf Interval [ {self.low:.2f}, {self.high:.2f} ]"


def bootstrap_interval(score: Score, replicates: int = 10_000, seed: int = 0) -> Interval:
    """Resample utterances; give the replicates' mean and 1.96 standard deviations to either side."""
    errors, lengths, count = score.edits.sum(1), score.lengths, len(score.pairs)
    if not score.tokens:
        return Interval(score.rate, score.rate, score.rate)
    generator, rows, parts = np.random.default_rng(seed), max(1, _DRAWS_AT_ONCE // count), []
    for done in range(0, replicates, rows):
        drawn = generator.integers(count, size=(min(rows, replicates - done), count))
        wrong, tokens = errors[drawn].sum(1), lengths[drawn].sum(1)
        parts.append(100 * wrong[tokens > 0] / tokens[tokens > 0])  # a draw of empty references has no rate
    rates = np.concatenate(parts)
    mean, margin = float(rates.mean()), 1.96 * float(rates.std())
    return Interval(mean, mean - margin, mean + margin)
