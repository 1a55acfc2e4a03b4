"""Checks runs against a convergence record. "Too fast" follows MLPerf's rule for reference convergence points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

import numpy as np
from scipy import special

from asr.studies.records import Point, Record

PASSES = "passes"
TOO_FAST = "too fast"
TOO_SLOW = "too slow"
NO_POINT = "no point for this batch size"
_CONFIDENCE = 0.95  # on each side


@dataclass(frozen=True)
class Expectation:
    """The mean and standard deviation of the samples that a record's runs needed to reach the target."""

    mean: float
    deviation: float
    runs: int

    @classmethod
    def of(cls, point: Point) -> "Expectation":
        # Three runs are all kept, since the t-test needs at least two.
        counted = _without_extremes(point.samples) if len(point.samples) > 3 else point.samples
        return cls(fmean(counted), pstdev(point.reached), len(counted))

    def accepted(self, runs: int) -> tuple[float, float]:
        """Return the range in which the mean of `runs` new runs passes. Each end is a one-sided t-test."""
        counted = len(_without_extremes(range(runs)))
        factor = special.stdtrit(self.runs + counted - 2, _CONFIDENCE) * math.sqrt(1 / self.runs + 1 / counted)
        return self.mean - factor * self.deviation, self.mean + factor * self.deviation


@dataclass(frozen=True)
class Check:
    """The verdict on new runs, with their mean and the limits that it was held to."""

    verdict: str
    mean: float  # in samples, as are the limits
    lowest: float | None
    highest: float | None


def _without_extremes(values: Sequence[float]) -> list[float]:
    """Drop the smallest and the largest value, if there are at least three. MLPerf calls this olympic scoring."""
    return sorted(values)[1:-1] if len(values) > 2 else list(values)


def _expectation(points: Sequence[Point], batch: float) -> Expectation | None:
    """Return the expectation at a batch size, interpolated between points. Outside their range, return None."""
    for point in points:
        if math.isclose(point.batch, batch, rel_tol=1e-6):
            return Expectation.of(point)
    if not points[0].batch < batch < points[-1].batch:
        return None
    above = next(index for index, point in enumerate(points) if point.batch > batch)
    ends = points[above - 1 : above + 1]
    batches = [point.batch for point in ends]
    known = [Expectation.of(point) for point in ends]
    return Expectation(
        float(np.interp(batch, batches, [each.mean for each in known])),
        float(np.interp(batch, batches, [each.deviation for each in known])),
        min(len(point.samples) for point in ends),
    )


def pruned(points: Sequence[Point]) -> list[Point]:
    """Drop the points that MLPerf regards as badly tuned.

    Those are the points at batch sizes below that of the fastest point, and those that lie above the straight line
    between their neighbours.
    """
    fastest = int(np.argmin([Expectation.of(point).mean for point in points]))
    kept = [points[fastest]]
    rest = points[fastest + 1 :]
    for point, following in zip(rest, [*rest[1:], None], strict=False):
        interpolated = following and _expectation([kept[-1], following], point.batch)
        if not interpolated or Expectation.of(point).mean <= interpolated.mean:
            kept.append(point)
    return kept


def check(record: Record, new: Point) -> Check:
    """Judge whether new runs needed about as many samples to reach the target as the record's runs did.

    The limit for "too fast" comes from the pruned points, as in MLPerf. The limit for "too slow" comes from all
    points, because otherwise the very runs of a pruned point would fail.
    """
    mean = fmean(_without_extremes(new.samples))
    runs = len(new.samples)
    fast_points = pruned(record.points)
    fast = _expectation(fast_points, max(new.batch, fast_points[0].batch))
    slow = _expectation(record.points, new.batch)
    # Reaching the target shows only at the next validation, so whichever side validates less often seems slower.
    lag = (new.validate_epochs - record.nearest(new.batch).validate_epochs) * new.samples_per_epoch
    lowest = fast.accepted(runs)[0] + min(lag, 0) if fast else None
    highest = slow.accepted(runs)[1] + max(lag, 0) if slow else None
    below_smallest_batch = new.batch < fast_points[0].batch and not slow
    if lowest is None or (mean < lowest and below_smallest_batch):
        verdict = NO_POINT
    elif mean < lowest:
        verdict = TOO_FAST
    elif mean == math.inf or (highest is not None and mean > highest):
        verdict = TOO_SLOW
    else:
        verdict = PASSES
    return Check(verdict, mean, lowest, highest)
