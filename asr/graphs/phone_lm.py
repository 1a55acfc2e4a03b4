"""The unsmoothed phone n-gram of the denominator.

Kaldi draws each optional silence and pronunciation at random. Here every choice counts by its probability, so no
seed is needed, and each variant of a training transcript has a path.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from asr.graphs.pronouncer import NO_PHONE, SILENCE, Phones

Counts = dict[Phones, dict[int, float]]  # history -> next phone -> expected count
_HISTORY = 3


def _table() -> Counts:
    return defaultdict(lambda: defaultdict(float))


def expected_counts(transcripts: Iterable[Sequence[Sequence[Phones]]], at_edges: float, between: float) -> Counts:
    """4-gram counts. A transcript is each word's pronunciations; the other two are probabilities of a silence."""
    spoken: dict[tuple[Phones, Phones], float] = defaultdict(float)  # (history, stretch of phones) -> count

    def advance(histories: dict[Phones, float], choices: Sequence[tuple[Phones, float]]) -> dict[Phones, float]:
        after: dict[Phones, float] = defaultdict(float)
        for history, share in histories.items():
            for phones, chance in choices:
                if chance:
                    spoken[history, phones] += share * chance
                    after[(history + phones)[-_HISTORY:]] += share * chance
        return after

    for words in transcripts:
        histories = {(NO_PHONE,) * _HISTORY: 1.0}
        for index, variants in enumerate(words):
            pause = between if index else at_edges
            histories = advance(histories, [((SILENCE,), pause), ((), 1 - pause)])
            histories = advance(histories, [(phones, 1 / len(variants)) for phones in variants])
        advance(histories, [((SILENCE,), at_edges if words else 1.0)])
    counts = _table()
    for (history, phones), count in spoken.items():
        for phone in phones:
            counts[history][phone] += count
            history = (*history[1:], phone)
    return dict(counts)


def shortened(counts: Counts, length: int, keep: frozenset[Phones] = frozenset()) -> Counts:
    """With every history that is not in `keep` cut to its last `length` phones."""
    merged = _table()
    for history, following in counts.items():
        target = merged[history if history in keep else history[-length:]]
        for phone, count in following.items():
            target[phone] += count
    return dict(merged)


def select_histories(counts: Counts, order: int, extra: int) -> Counts:
    """All histories of up to two phones and, at order 4, the `extra` of three that raise the likelihood most."""
    short = shortened(counts, min(order - 1, 2))
    if order < 4:
        return short
    totals = {history: sum(following.values()) for history, following in short.items()}

    def gain(history: Phones) -> float:
        own, lower = counts[history], short[history[1:]]
        ratio = totals[history[1:]] / sum(own.values())
        return sum(count * math.log(ratio * count / lower[phone]) for phone, count in own.items())

    ranked = sorted((-gain(history), history) for history in counts)[:extra]
    return shortened(counts, 2, frozenset(history for loss, history in ranked if loss < -1e-9))
