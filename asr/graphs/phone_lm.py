"""The unsmoothed phone n-gram of the denominator.

Kaldi draws each optional silence and pronunciation at random. Here every choice counts by its probability, so no
seed is needed, and each variant of a training transcript has a path.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from asr.graphs.pronouncer import NO_PHONE, SILENCE, Phones

Counts = dict[Phones, dict[int, float]]  # history -> next phone -> expected count
_HISTORY_LENGTH = 3


def _empty_counts() -> Counts:
    return defaultdict(lambda: defaultdict(float))


def expected_counts(transcripts: Iterable[Sequence[Mapping[Phones, float]]], at_edges: float, between: float) -> Counts:
    """Count phone 4-grams, weighting each pronunciation and optional silence by its probability.

    A transcript is a list with the probabilities of each word's pronunciations. `at_edges` is the probability of a
    silence at either end of an utterance, and `between` that of one between two words.
    """
    spoken: dict[tuple[Phones, Phones], float] = defaultdict(float)  # (history, stretch of phones) -> count

    def advance(histories: dict[Phones, float], choices: Sequence[tuple[Phones, float]]) -> dict[Phones, float]:
        """Count each choice of phones after each history, and return the probabilities of the new histories."""
        after: dict[Phones, float] = defaultdict(float)
        for history, history_probability in histories.items():
            for phones, probability in choices:
                if probability:
                    spoken[history, phones] += history_probability * probability
                    after[(history + phones)[-_HISTORY_LENGTH:]] += history_probability * probability
        return after

    for words in transcripts:
        histories = {(NO_PHONE,) * _HISTORY_LENGTH: 1.0}
        for index, variants in enumerate(words):
            silence = between if index else at_edges
            histories = advance(histories, [((SILENCE,), silence), ((), 1 - silence)])
            histories = advance(histories, list(variants.items()))
        advance(histories, [((SILENCE,), at_edges if words else 1.0)])
    counts = _empty_counts()
    for (history, phones), count in spoken.items():
        for phone in phones:
            counts[history][phone] += count
            history = (*history[1:], phone)
    return dict(counts)


def shorten_histories(counts: Counts, length: int, keep: frozenset[Phones] = frozenset()) -> Counts:
    """Cut every history that is not in `keep` to its last `length` phones, and merge the counts."""
    merged = _empty_counts()
    for history, following in counts.items():
        target = merged[history if history in keep else history[-length:]]
        for phone, count in following.items():
            target[phone] += count
    return dict(merged)


def select_histories(counts: Counts, order: int, extra: int) -> Counts:
    """Reduce 4-gram counts to the histories of an n-gram of this order.

    All histories of up to two phones are kept. Order 4 adds the `extra` histories of three phones that raise the
    likelihood of the training text most.
    """
    short = shorten_histories(counts, min(order - 1, 2))
    if order < 4:
        return short
    totals = {history: sum(following.values()) for history, following in short.items()}

    def gain(history: Phones) -> float:
        """Return how much the log-likelihood rises if this history of three phones is kept."""
        own = counts[history]
        lower = short[history[1:]]
        ratio = totals[history[1:]] / sum(own.values())
        return sum(count * math.log(ratio * count / lower[phone]) for phone, count in own.items())

    gains = {history: gain(history) for history in counts}
    best = sorted(counts, key=lambda history: (-gains[history], history))[:extra]
    return shorten_histories(counts, 2, keep=frozenset(history for history in best if gains[history] > 1e-9))
