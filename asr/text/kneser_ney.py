"""Interpolated, modified Kneser-Ney smoothing (Chen and Goodman, 1998)."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from asr.text.ngrams import END, NEVER, START, Ngram, NgramModel

_DEFAULT_DISCOUNTS = (0.5, 1.0, 1.5)  # KenLM's, for text too small or too regular to estimate discounts from


def discounts(counts: Iterable[int]) -> tuple[float, ...]:
    """Estimate the discounts for n-grams that were seen once, twice, and three times or more."""
    seen = Counter(counts)
    if not all(seen[k] for k in (1, 2, 3, 4)):
        return _DEFAULT_DISCOUNTS
    y = seen[1] / (seen[1] + 2 * seen[2])
    found = tuple(k - (k + 1) * y * seen[k + 1] / seen[k] for k in (1, 2, 3))
    return found if min(found) > 0 else _DEFAULT_DISCOUNTS


def _adjusted_counts(sentences: Iterable[Sequence[str]], order: int) -> list[Counter[Ngram]]:
    """Count the n-grams of each order as Kneser-Ney does.

    At the highest order, and at the start of a sentence, these are plain counts. Any other n-gram counts once for each
    different word that precedes it.
    """
    counts: list[Counter[Ngram]] = [Counter() for _ in range(order)]
    for sentence in sentences:
        words = (START, *sentence, END)
        for stop in range(2, len(words) + 1):
            counts[min(stop, order) - 1][words[max(0, stop - order) : stop]] += 1
    for n in range(order - 1, 0, -1):
        counts[n - 1].update(ngram[1:] for ngram in counts[n])
    return counts


def estimate(sentences: Iterable[Sequence[str]], order: int, vocabulary: Iterable[str] = ()) -> NgramModel:
    """Estimate an n-gram model. Words of `vocabulary` that the sentences lack get the probability of an unseen word."""
    counts = _adjusted_counts(sentences, order)
    for word in vocabulary:
        counts[0].setdefault((word,), 0)
    probabilities: list[dict[Ngram, float]] = [{(): 1 / len(counts[0])}]
    backoffs: dict[Ngram, float] = {}
    for seen in counts:
        discount = (0.0, *discounts(seen.values()))
        totals: dict[Ngram, float] = defaultdict(float)
        discounted: dict[Ngram, float] = defaultdict(float)
        for ngram, count in seen.items():
            totals[ngram[:-1]] += count
            discounted[ngram[:-1]] += discount[min(count, 3)]
        backoffs |= {history: discounted[history] / total for history, total in totals.items()}
        lower = probabilities[-1]
        probabilities.append(
            {
                ngram: (count - discount[min(count, 3)]) / totals[ngram[:-1]] + backoffs[ngram[:-1]] * lower[ngram[1:]]
                for ngram, count in seen.items()
            }
        )
    orders = [
        {ngram: (math.log10(value), math.log10(backoffs.get(ngram, 1))) for ngram, value in level.items()}
        for level in probabilities[1:]
    ]
    orders[0][START,] = NEVER, math.log10(backoffs.get((START,), 1))
    return NgramModel(orders)
