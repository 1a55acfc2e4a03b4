"""Reads plain text for a language model, and brings it into the form of the transcripts."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from asr.errors import UserError
from asr.files import all_lines
from asr.text.normalise import Normaliser

_MOST_BYTES = 2**30  # about 190 million English words, whose 4-gram takes about 20 GB to estimate
_LINES_LOOKED_AT = 1000
_FEWEST_LINES_WITH_IDS = 3
_FITTING_SHARE = 0.98


def read_sentences(path: Path) -> list[str]:
    """Return the lines of a text that are not blank. A file that is empty, or of another kind, is refused."""
    cure = "Take a part of it, or estimate the model with KenLM or SRILM and name the ARPA file in lm.arpa."
    lines = [line for line in all_lines(path, _MOST_BYTES, cure) if line.strip()]
    if not lines:
        raise UserError(f"lm.corpus: {path} has no words. Give plain text, with a sentence on each line.")
    _check_is_plain(path, lines[:_LINES_LOOKED_AT])
    return lines


def _check_is_plain(path: Path, lines: list[str]) -> None:
    """Refuse an ARPA file, a manifest or a table, whose other fields would become words of the model."""
    first_words = [line.split(maxsplit=1)[0] for line in lines]
    if "\\data\\" in first_words:
        raise UserError(f"lm.corpus: {path} is an ARPA file, and not plain text. Name it in lm.arpa.")
    if all(word.startswith('{"') for word in first_words):
        raise UserError(f"lm.corpus: {path} has JSON lines. Give only their sentences, as `jq -r .text` prints them.")
    ids = dict.fromkeys(word for word in first_words if any(map(str.isdigit, word)))
    if len(ids) >= max(len(lines) - 1, _FEWEST_LINES_WITH_IDS):  # a table's header has no id
        raise UserError(
            f"lm.corpus: the lines of {path} start with ids, such as {next(iter(ids))}. "
            "Give only the sentences, or name a Kaldi text file in lm.text."
        )


def normaliser_like(transcripts: Iterable[str]) -> Callable[[str], str]:
    """Return a function that gives text the case and the punctuation of transcripts that came ready-made.

    A word that the transcripts have stays as it is. If no usual rules fit them, so does every other word.
    """
    counts = Counter(word for text in transcripts for word in text.split())

    def fits(rules: Normaliser) -> bool:
        return sum(count for word, count in counts.items() if rules(word) == word) >= _FITTING_SHARE * counts.total()

    def candidates() -> Iterator[Normaliser]:
        for punctuation, case in itertools.product(("remove", "keep"), ("upper", "lower", "keep")):
            yield Normaliser(case=case, punctuation=punctuation)

    rules: Callable[[str], str] = next(filter(fits, candidates()), str)

    @cache
    def normalise_word(word: str) -> str:
        return word if word in counts else rules(word)

    return lambda text: " ".join(map(normalise_word, text.split()))
