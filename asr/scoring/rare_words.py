"""Splits the word errors into those on listed rare words (B-WER) and those on all other words (U-WER).

The definition is that of Le et al., Interspeech 2021, whose published counts this reproduces.
"""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from asr.errors import UserError, some
from asr.files import read_lines
from asr.scoring.alignment import align
from asr.scoring.error_rate import Pair
from asr.text.phrases import CELL_MARKS, folded

_SUBSTITUTION_COST = 4
_GAP_COST = 3
_LIST_OF_WORDS = re.compile(r"""\[["'\]]""")  # how one begins, unlike a tag such as [noise]


class Errors(NamedTuple):
    """The number of reference words of one class, and the errors that count for it."""

    words: int
    insertions: int
    deletions: int
    substitutions: int

    @property
    def total(self) -> int:
        return self.insertions + self.deletions + self.substitutions

    @property
    def rate(self) -> float:
        """This is the error rate in percent. It is infinite if there are errors but no reference words."""
        if self.words:
            return 100 * self.total / self.words
        return math.inf if self.total else 0.0

    def line(self, label: str) -> str:
        """Return a line like compute-wer's first."""
        kinds = f"{self.insertions} ins, {self.deletions} del, {self.substitutions} sub"
        return f"%{label} {self.rate:.2f} [ {self.total} / {self.words}, {kinds} ]"


def split_errors(pairs: Mapping[str, Pair], rare_words: Mapping[str, Collection[str]]) -> tuple[Errors, Errors]:
    """Return the errors on each utterance's rare words, from `read_rare_words`, and those on its other words.

    An insertion counts for the class of the inserted word, and any other error for that of the reference word.
    """
    rare: Counter[str] = Counter()
    other: Counter[str] = Counter()
    fold = cache(_as_compared)
    for name, (ref, hyp) in pairs.items():
        for ref_word, hyp_word, kind in align(ref, hyp, _SUBSTITUTION_COST, _GAP_COST):
            word = hyp_word if kind == "I" else ref_word
            counts = rare if fold(word) in rare_words[name] else other
            counts[kind] += 1
    return _errors(rare), _errors(other)


def _errors(counts: Counter[str]) -> Errors:
    return Errors(counts["C"] + counts["D"] + counts["S"], counts["I"], counts["D"], counts["S"])


def read_rare_words(path: Path, utterances: Collection[str]) -> dict[str, set[str]]:
    """Return the folded rare words of each utterance, from one list for them all or from a line for each."""
    lines = list(read_lines(path))
    is_table = any(_LIST_OF_WORDS.search(line) for _, line in lines)
    listed = {line.split()[0] for _, line in lines}.intersection(utterances)
    if not is_table and 2 * len(listed) <= min(len(utterances), len(lines)):
        for number, line in lines:
            if "\t" in line.strip(CELL_MARKS):
                raise UserError(
                    f"{path}:{number}: has a tab, but is no utterance's line. Give one phrase on each line."
                )
        return dict.fromkeys(utterances, _words([line for _, line in lines]))
    found: dict[str, set[str]] = {}
    for number, line in lines:
        name, *words = line.split()
        if name not in utterances:
            name = name.strip('"')  # a spreadsheet may put every cell in quotes
        if name in found:
            raise UserError(f"{path}:{number}: the id '{name}' is on an earlier line too. Keep one of them.")
        found[name] = _words(_json_column(line, f"{path}:{number}") if is_table else words)
    missing = [name for name in utterances if name not in found]
    if missing:
        raise UserError(f"{path} has no line for {len(missing)} utterance(s): {some(missing)}. Add one for each.")
    return found


def _words(phrases: list[str]) -> set[str]:
    return {_as_compared(word) for phrase in phrases for word in phrase.split()} - {""}


def _as_compared(word: str) -> str:
    """Return a word in the form in which a hotword is matched, without the marks that a list leaves around it."""
    return folded(word).strip(CELL_MARKS)


def _json_column(line: str, place: str) -> list[str]:
    """Return the list in a line's third column, or in its second if it has only two."""
    try:
        [cells] = csv.reader([line], delimiter="\t")  # a spreadsheet puts the list in quotes
        words = json.loads(cells[:3][-1])
    except (csv.Error, ValueError, RecursionError):
        words = None
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise UserError(f'{place}: expected an id, a text and a list such as ["mated", "bhishma"], with tabs between')
    return words
