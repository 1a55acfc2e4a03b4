"""The order in which a set's utterances are stored, and so the order in which their features are computed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr.audio.members import member_at

NO_SHARD = -1


class ReadingOrder(NamedTuple):
    """The utterances of a set in a new order."""

    indices: NDArray  # the place that each had before
    shards: NDArray  # the number of each one's shard, or `NO_SHARD`


def reading_order(ids: Sequence[str], audio: Sequence[str]) -> ReadingOrder:
    """Put the utterances in files first, sorted by id, and then those of one shard after another, as they lie in it.

    Shards are numbered by their first id, so the order stays the same when a corpus moves.
    """
    by_id = np.array(sorted(range(len(ids)), key=ids.__getitem__), np.int64)
    shards = np.full(len(ids), NO_SHARD, np.int32)
    offsets = np.zeros(len(ids), np.int64)
    numbers: dict[str, int] = {}
    for place, index in enumerate(by_id):
        if member := member_at(audio[index]):
            shards[place] = numbers.setdefault(member.shard, len(numbers))
            offsets[place] = member.offset
    order = np.lexsort((offsets, shards))  # which is stable
    return ReadingOrder(by_id[order], shards[order])
