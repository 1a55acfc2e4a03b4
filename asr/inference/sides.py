"""Joins the words of the sides of a call into one conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from asr.audio.channels import ChannelLevels
from asr.inference.transcript import Word

_TURN_PAUSE_SECONDS = 0.5  # a speaker's turn ends at a pause of this length


def join_sides(words_by_channel: Mapping[int, Sequence[Word]], levels: ChannelLevels) -> list[Word]:
    """Return the words of all sides, turn by turn, so that an interruption does not break a sentence up.

    A word that has only leaked into a side from another is left out. Words get their channel if several sides speak.
    """
    turns: list[list[Word]] = []
    for channel, words in words_by_channel.items():
        others = [other for other in words_by_channel if other != channel]
        turn: list[Word] = []
        for word in words:
            if any(levels.is_crosstalk(channel, other, word.start, word.end) for other in others):
                continue
            if not turn or word.start - turn[-1].end >= _TURN_PAUSE_SECONDS:
                turn = []
                turns.append(turn)
            turn.append(replace(word, channel=channel, attached=word.attached and bool(turn)))
    turns.sort(key=lambda turn: turn[0].start)
    joined = [word for turn in turns for word in turn]
    if len({word.channel for word in joined}) == 1:
        return [replace(word, channel=None) for word in joined]
    return joined
