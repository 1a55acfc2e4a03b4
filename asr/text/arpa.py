"""Reads and writes ARPA files. They are read in large pieces, so that one of many gigabytes takes minutes."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asr.errors import UserError
from asr.files import atomic, first_lines, text_blocks
from asr.text.ngram_rows import Rows, distinct, model_of_rows
from asr.text.ngrams import END, MAX_NGRAMS, MOST_NGRAMS, NEVER, START, NgramModel, sort_vocabulary

_HEADER_BYTES = 2**22  # the counts must come this early in the file
_BYTES_PER_NGRAM = 250  # far more than the mean of a real file, in any script
_PIECE_CHARACTERS = 2**24
_BLANKS = " \t\f\v"  # as in KenLM and Kaldi, any other kind of space may be a word or part of one
_UNUSUAL_SPACE = re.compile(rf"[^\S{_BLANKS}]")
_COUNT = re.compile(r"ngram\s+(\d{1,30})\s*=\s*(\d{1,30})")
_HEADING = re.compile(r"\n[^\S\n]*(\\\d+-grams:|\\end\\)[^\S\n]*\x1a?(?=\n)")


class _BadRow(Exception):
    """A line is no n-gram of its section."""


def promised_sizes(path: Path) -> list[int]:
    """Return the number of n-grams that the file's header promises for each order, 1-grams first."""
    return [count for _, count in sorted(_read_header(path)[0].items())]


def check_size(path: Path, max_ngrams: int | None) -> int:
    """Return the number of n-grams that the file's header promises. Raises `UserError` if it is over the limit."""
    total = sum(promised_sizes(path))
    if max_ngrams is not None and total > max_ngrams:
        raise UserError(
            f"{path} has {total:,} n-grams, over the limit of {max_ngrams / 1e6:g} million "
            f"(lm.max_ngrams={max_ngrams}). Prune the model, or raise the limit if there is memory for it."
        )
    if total > MOST_NGRAMS:
        raise UserError(f"{path} has {total:,} n-grams, and no more than {MOST_NGRAMS:,} can be held. Prune the model.")
    return total


def read_arpa(
    path: Path, max_ngrams: int | None = MAX_NGRAMS, on_progress: Callable[[int], object] = lambda ngrams: None
) -> NgramModel:
    """Read an ARPA file, plain or gzipped. Whatever precedes its data section is taken as a comment."""
    total = check_size(path, max_ngrams)
    promised, header_lines = _read_header(path)
    sections = _Sections(path, promised, header_lines + 1)
    for piece in _pieces(path, header_lines, total):
        on_progress(sections.read(piece))
        if sections.has_ended:
            break
    else:
        raise _cut_short(path)
    for mark in START, END:
        if mark not in sections.numbers:
            raise UserError(f"{path} has no 1-gram for {mark}. Estimate the model with sentence marks.")
    return model_of_rows(list(sections.numbers), sections.orders)


def write_arpa(model: NgramModel, path: Path) -> None:
    """Write a model as an ARPA file. Empty orders are written too, or the back-off weights below would be lost."""
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        file.write("\\data\\\n" + "".join(f"ngram {n}={size}\n" for n, size in enumerate(model.sizes, 1)))
        histories = [""]
        for n in range(1, model.order + 1):
            file.write(f"\n\\{n}-grams:\n")
            longer = []
            for history, word, score, backoff in zip(*(column.tolist() for column in model.level(n)), strict=True):
                ngram = histories[history] + model.vocabulary[word]
                longer.append(ngram + " ")
                file.write(f"{score:.6f}\t{ngram}\t{backoff:.6f}\n" if backoff else f"{score:.6f}\t{ngram}\n")
            histories = longer
        file.write("\n\\end\\\n")


def _read_header(path: Path) -> tuple[dict[int, int], int]:
    """Return the count that is promised for each order, and the number of the line that heads the 1-grams."""
    lines = ((number, line.strip()) for number, line in enumerate(first_lines(path, _HEADER_BYTES), 1) if line.strip())
    if not any(line == "\\data\\" for _, line in lines):
        raise UserError(
            f"{path} has no line \\data\\ in its first {_HEADER_BYTES // 2**20} MiB, so it is no ARPA file. "
            "Give the text form of the model, in UTF-8. Plain sentences belong in lm.corpus."
        )
    promised: dict[int, int] = {}
    for number, line in lines:
        if line == "\\1-grams:" and 1 in promised:
            return promised, number
        count = _COUNT.fullmatch(line)
        if not count:
            raise UserError(f"{path}:{number}: expected a line such as 'ngram 1=100', or after those \\1-grams:")
        promised[int(count[1])] = int(count[2])
    raise _cut_short(path)


def _pieces(path: Path, header_lines: int, ngrams: int) -> Iterator[str]:
    """Yield the text after the header, in pieces of whole lines."""
    limit = _HEADER_BYTES + ngrams * _BYTES_PER_NGRAM
    too_large = UserError(
        f"{path}: is over the limit of {limit / 2**20:g} MiB for one such file. "
        f"Its header promises only {ngrams:,} n-grams, so restore the file or correct the counts."
    )
    if os.path.getsize(path) > limit:
        raise too_large
    text = ""
    for block in text_blocks(path):
        limit -= len(block)
        if limit < 0:
            raise too_large
        text += block
        while header_lines and "\n" in text:
            *header, text = text.split("\n", header_lines)
            header_lines -= len(header)
        if len(text) >= _PIECE_CHARACTERS:
            stop = text.rfind("\n") + 1
            if not stop and len(text) > _HEADER_BYTES:
                raise UserError(f"{path} has a line of over {_HEADER_BYTES // 2**20} MiB. Restore the file.")
            yield text[:stop]
            text = text[stop:]
    yield text + "\n"


class _Sections:
    """Gathers the n-grams of an ARPA file, from its first 1-gram up to the end mark."""

    def __init__(self, path: Path, promised: dict[int, int], line_number: int) -> None:
        self.numbers: dict[str, int] = {}
        self.orders: list[Rows] = []
        self.has_ended = False
        self._path = path
        self._promised = promised
        self._line_number = line_number
        self._vocabulary = pa.array([], pa.string())
        self._parts: list[Rows] = []

    def read(self, piece: str) -> int:
        """Take some more whole lines, and return how many they are."""
        first_line = self._line_number
        # Searching for a backslash is many times quicker than searching for the pattern.
        stretches = _HEADING.split("\n" + piece) if "\\" in piece else ["\n" + piece]
        stretches[-1] = stretches[-1].removesuffix("\n")
        for rows, heading in zip(stretches[::2], [*stretches[1::2], None], strict=True):
            self._read_rows(rows)
            if heading:
                self._end_section(heading)
            if self.has_ended:
                break
        return self._line_number - first_line

    def _read_rows(self, text: str) -> None:
        """Read lines of the current section, each of which follows its line feed."""
        try:
            self._parts.append(self._parse(text))
        except _BadRow:
            raise self._first_fault(text.split("\n")[1:]) from None
        self._line_number += text.count("\n")

    def _parse(self, text: str) -> Rows:
        n = len(self.orders) + 1
        malformed = _BadRow(f"expected a log-probability of at most 0, {n} word(s) and perhaps a back-off weight.")
        lines = pc.ascii_trim_whitespace(pc.split_pattern(pa.array([text]), "\n").values)
        is_blank = pc.or_(pc.equal(lines, ""), pc.utf8_is_space(lines))
        rows = pc.ascii_split_whitespace(lines.filter(pc.invert(is_blank)))
        offsets = rows.offsets.to_numpy() if len(rows) else np.zeros(1, np.int32)
        starts = offsets[:-1]
        has_backoff = np.diff(offsets) == n + 2
        if not (has_backoff | (np.diff(offsets) == n + 1)).all():
            raise malformed
        backoff = np.zeros(len(rows), np.float32)
        try:
            score = rows.values.take(starts).cast(pa.float32()).to_numpy()
            backoff[has_backoff] = rows.values.take(starts[has_backoff] + n + 1).cast(pa.float32()).to_numpy()
        except pa.ArrowInvalid:
            raise malformed from None
        if not ((score <= 1e-4) & (backoff < np.inf)).all():
            raise malformed
        words = rows.values.take((starts[:, None] + np.arange(1, n + 1)).ravel())
        return Rows(self._numbered(words).reshape(-1, n), score.clip(NEVER), backoff.clip(NEVER))

    def _numbered(self, words: pa.Array) -> np.ndarray:
        if not self.orders:
            return np.array([self.numbers.setdefault(word, len(self.numbers)) for word in words.to_pylist()], np.int32)
        numbers = pc.index_in(words, self._vocabulary)
        if numbers.null_count:
            raise _BadRow(f"'{words.filter(numbers.is_null())[0]}' has no 1-gram. Add one, or remove this line.")
        return np.asarray(numbers.to_numpy())

    def _first_fault(self, lines: list[str]) -> UserError:
        """Find the first bad line by halving, and describe it."""
        low, high = 0, len(lines)
        while True:
            middle = max(low + 1, (low + high) // 2)
            try:
                self._parse("\n".join(lines[low:middle]))
                low = middle
            except _BadRow as fault:
                high = middle
                if high == low + 1:
                    return UserError(f"{self._path}:{self._line_number + low}: {fault}{_about_space(lines[low])}")

    def _end_section(self, heading: str) -> None:
        n = len(self.orders) + 1
        place = f"{self._path}:{self._line_number}"
        self._line_number += 1
        self.has_ended = heading == "\\end\\"
        if not self.has_ended and (heading != f"\\{n + 1}-grams:" or n + 1 not in self._promised):
            raise UserError(f"{place}: {heading} is not the next section that the header promises. Restore the file.")
        rows = Rows(*map(np.concatenate, zip(*self._parts, strict=True)))
        self._parts = []
        if n == 1:
            vocabulary, new_numbers = sort_vocabulary(list(self.numbers))
            rows = rows._replace(words=new_numbers[rows.words])
            self.numbers = {word: number for number, word in enumerate(vocabulary)}
            self._vocabulary = pa.array(vocabulary, pa.string())
        rows = distinct(rows, len(self.numbers))
        promised = self._promised[n]
        if len(rows.score) != promised:
            found = "more" if len(rows.score) > promised else f"{len(rows.score)} different ones"
            raise UserError(
                f"{self._path} promises {promised} {n}-grams and holds {found}. "
                f"Restore the file, or correct its line 'ngram {n}='."
            )
        if self.has_ended and any(count for order, count in self._promised.items() if order > n):
            raise UserError(f"{place}: the {n + 1}-grams are missing. Restore the file.")
        self.orders.append(rows)


def _about_space(line: str) -> str:
    space = _UNUSUAL_SPACE.search(line)
    return f" The line holds U+{ord(space[0]):04X}, which looks like a space but separates nothing." if space else ""


def _cut_short(path: Path) -> UserError:
    return UserError(f"{path} ends without the line \\end\\, so it was cut short. Restore the file.")
