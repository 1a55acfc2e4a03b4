"""Finds the times and the confidences of the words on the best path of a chain model's lattice."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from asr.graphs.chain_lang import ChainLang
from asr.graphs.letter_graph import CONTINUES, spelt_word, word_places
from asr.graphs.pronouncer import SILENCE, Phones
from asr.graphs.tree import UNSEEN
from asr.inference.pauses import LOUDNESS_FRAME_SECONDS, without_pauses
from asr.inference.transcript import Word
from asr.search.consensus import Vote
from asr.search.lattice import Lattice

_TEMPERATURE = 2.0  # LF-MMI's posteriors are overconfident
_SLACK = 3  # the output frames by which another path's label may miss a word and still count as that word
_LENT_SHARE = 0.25  # of a word's time, which goes to a word that consensus puts beside it


@dataclass(frozen=True)
class ChainWordTimer:
    """Times words by their phones. `frame_seconds` is the time from one output frame of the model to the next."""

    lang: ChainLang
    frame_seconds: float

    @cached_property
    def _phone_of(self) -> dict[int, int]:
        """The phone that begins with each of the graph's input labels, for those labels that begin one."""
        return {pdf + 1: phone for row in self.lang.tree.tolist() for phone, pdf in enumerate(row) if pdf != UNSEEN}

    def timed_words(
        self, lattice: Lattice, vocabulary: Sequence[str], acoustic_scale: float, penalty: float, loudness: NDArray
    ) -> list[Word]:
        """Return the words of the lattice's best path. `vocabulary` holds the word of each output label."""
        path = lattice.best_path(acoustic_scale, penalty)
        labels = path["word"][path["word"] > 0].tolist()
        if not labels:
            return []
        texts = [vocabulary[label] for label in labels]
        # Determinising has moved the word labels, so the phones have to say where a word lies.
        inputs = path["input"][path["input"] > 0].tolist()
        phone_starts = [frame for frame, label in enumerate(inputs) if label in self._phone_of]
        phones = tuple(self._phone_of[inputs[frame]] for frame in phone_starts)
        pronunciations = [self.lang.pronouncer.variants(text.removesuffix(CONTINUES) or text) for text in texts]
        phone_ranges = match_phones(phones, pronunciations)
        spans = np.array([*phone_starts, len(inputs)])[np.array(phone_ranges)]
        posteriors = lattice.posteriors(acoustic_scale, penalty, _TEMPERATURE)
        confidences = word_confidences(lattice, posteriors, labels, spans)
        loudness_spans = np.rint(spans * self.frame_seconds / LOUDNESS_FRAME_SECONDS).astype(int)
        words = []
        for text, span, confidence in zip(texts, loudness_spans.tolist(), confidences, strict=True):
            # Nothing in LF-MMI keeps a word's phones from taking in the pauses around it.
            start, stop = without_pauses(loudness, *span)
            words.append(Word(text, start * LOUDNESS_FRAME_SECONDS, stop * LOUDNESS_FRAME_SECONDS, confidence))
        return words


def time_votes(votes: Sequence[Vote], vocabulary: Sequence[str], best: Sequence[Word], seconds: float) -> list[Word]:
    """Give each voted word the time of the best path's word that it replaces, or of the gap that it fills.

    A word that fills a gap also takes a part of each neighbour's time, as the gap itself may have none. Without any
    word on the best path, the gap is all of the utterance's `seconds`.
    """
    edges = [edge for word in best for edge in (word.start, word.end)]
    edges = [edges[0], *edges, edges[-1]] if best else [0.0, seconds]
    filled = {vote.slot for vote in votes}
    for index, word in enumerate(best):
        slot = 2 * index + 1
        lent = _LENT_SHARE * (word.end - word.start)
        if slot - 1 in filled:
            edges[slot] += lent
        if slot + 1 in filled:
            edges[slot + 1] -= lent
    last = len(edges) - 1
    return [
        Word(vocabulary[vote.label], edges[min(vote.slot, last)], edges[min(vote.slot + 1, last)], vote.share)
        for vote in votes
    ]


def join_timed_letters(marked: Sequence[Word]) -> list[Word]:
    """Put a letter graph's letters together into words, each as confident as its least confident letter."""
    texts = [letter.text for letter in marked]
    words = []
    for place in word_places(texts):
        letters = marked[place]
        confidence = min(letter.confidence for letter in letters)
        words.append(Word(spelt_word(texts[place]), letters[0].start, letters[-1].end, confidence))
    return words


def match_phones(phones: Phones, words: list[list[Phones]]) -> list[tuple[int, int]]:
    """Return the range of `phones` that each word takes, given its pronunciations. A silence may precede a word.

    A path that the beam left unfinished may stop inside a word, whether or not that word's label has come.
    """
    ways: dict[int, list[tuple[int, int]]] = {0: []}  # the ranges so far, by the number of phones that they use up
    for count, variants in enumerate(words, 1):
        is_last = count == len(words)
        longer = {}
        for used, ranges in ways.items():
            starts = [used, used + 1] if phones[used : used + 1] == (SILENCE,) else [used]
            for start in starts:
                for variant in variants:
                    heard = phones[start : start + len(variant)]
                    if heard == variant or (is_last and heard and heard == variant[: len(heard)]):
                        longer[start + len(heard)] = [*ranges, (start, start + len(heard))]
        ways = longer
    return ways[max(ways)]


def word_confidences(lattice: Lattice, posteriors: NDArray, labels: list[int], spans: NDArray) -> list[float]:
    """Return, for each word, the probability of the paths that have the same word in about the same place."""
    word_links = np.flatnonzero(lattice.links["word"])
    words = lattice.links["word"][word_links, None]
    frames = lattice.link_frames()[word_links, None]
    # A label comes no earlier than its word's first frame, and no later than the epsilons after its last.
    distances = np.maximum(spans[:, 0] - frames, frames + 0.5 - spans[:, 1]).clip(0)
    distances = np.where(words == labels, distances, np.inf)
    near = distances.min(1) <= _SLACK
    return list(np.bincount(distances.argmin(1)[near], posteriors[word_links[near]], len(labels)).clip(0, 1).tolist())
