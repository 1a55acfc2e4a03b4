import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr.inference.chain_words import time_votes
from asr.inference.transcript import Word
from asr.search.consensus import Vote, consensus, draw_paths
from asr.search.lattice import LINK, Lattice

KINDS = np.arange(10)


def lattice_of(sentences):
    """A tree with a path for each sentence, of the given probability. One sentence may end within another."""
    nodes = {(): 0}
    links = []
    for sentence in sentences:
        for length, word in enumerate(sentence, 1):
            if sentence[:length] not in nodes:
                nodes[sentence[:length]] = len(nodes)
                links.append((nodes[sentence[: length - 1]], len(nodes) - 1, 0, word, 0.0, 0.0))
    final = np.array([-math.log(sentences[prefix]) if prefix in sentences else np.inf for prefix in nodes])
    return Lattice.without_frames(np.array(links, LINK), final, True)


def labels_of(sentences, kinds=KINDS):
    return [vote.label for vote in consensus(lattice_of(sentences), 1.0, 0.0, kinds)]


@given(st.dictionaries(st.lists(st.integers(1, 3), max_size=3).map(tuple), st.floats(0.1, 1), min_size=1, max_size=5))
def test_paths_are_drawn_as_often_as_they_are_likely(sentences):
    drawn = Counter(tuple(path) for path in draw_paths(lattice_of(sentences), 1.0, 0.0, 1000))
    assert drawn.keys() <= sentences.keys()
    for sentence, weight in sentences.items():
        assert drawn[sentence] / 1000 == pytest.approx(weight / sum(sentences.values()), abs=0.07)


@given(st.lists(st.integers(1, 9), max_size=8))
def test_a_single_path_is_its_own_consensus(sentence):
    assert labels_of({tuple(sentence): 1.0}) == sentence


def test_words_that_most_paths_share_win_over_the_best_path():
    others = {(1, 2, 3, last): 0.15 for last in range(4, 9)}
    assert labels_of({(1, 9, 3, 4): 0.25} | others) == [1, 2, 3, 4]
    assert labels_of({(1, 3, 4): 0.25} | others) == [1, 2, 3, 4]
    assert labels_of({(1, 2, 9, 3, 4): 0.25} | others) == [1, 2, 3, 4]


def test_labels_of_one_kind_pool_their_votes():
    sentences = {(1,): 0.35} | {(label,): 0.65 / 8 for label in range(2, 10)}
    assert labels_of(sentences) == [1]
    assert labels_of(sentences, KINDS.clip(max=2))[0] >= 2


def test_a_voted_word_takes_the_time_of_its_slot_and_an_inserted_one_has_a_length():
    def spans(slots, best):
        timed = time_votes([Vote(slot, 1, 0.5) for slot in slots], ["", "x"], best, 9)
        return [(word.start, word.end) for word in timed]

    touching = [Word("a", 0, 4, 1.0), Word("b", 4, 8, 1.0)]
    assert spans([1, 3], touching) == [(0, 4), (4, 8)]
    assert spans(range(5), touching) == [(0, 1), (1, 3), (3, 5), (5, 7), (7, 8)]
    assert spans([0], []) == [(0, 9)]
