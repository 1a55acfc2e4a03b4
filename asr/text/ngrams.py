"""Back-off n-gram models and their ARPA files."""

import math
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from sys import intern

from asr.errors import UserError
from asr.files import atomic, read_lines

START = "<s>"
END = "</s>"
UNKNOWN_WORD = "<unk>"
NEVER = -99.0  # how ARPA files write log 0

Ngram = tuple[str, ...]


@dataclass(frozen=True)
class NgramModel:
    """A back-off n-gram language model, as an ARPA file stores it."""

    orders: list[dict[Ngram, tuple[float, float]]]  # unigrams first: log10 of the probability and the back-off weight

    @property
    def words(self) -> list[str]:
        return [word for (word,) in self.orders[0] if word not in (START, END)]

    def log10(self, history: Sequence[str], word: str) -> float:
        """Return log10 P(word | history), backing off as needed. A word without a 1-gram gives minus infinity."""
        ngram = (*history, word)[-len(self.orders) :]
        backoff = 0.0
        while ngram not in self.orders[len(ngram) - 1]:
            if len(ngram) == 1:
                return -math.inf
            backoff += self.orders[len(ngram) - 2].get(ngram[:-1], (0, 0))[1]
            ngram = ngram[1:]
        return backoff + self.orders[len(ngram) - 1][ngram][0]

    def restricted(self, words: Container[str]) -> "NgramModel":
        """Return the model without the n-grams that hold a word outside `words`, or a misplaced <s> or </s>."""
        inner = {word for word in self.words if word in words}

        def possible(ngram: Ngram) -> bool:
            first = 1 if ngram[0] == START else 0
            stop = -1 if ngram[-1] == END else None
            return inner.issuperset(ngram[first:stop])

        return NgramModel([{ngram: row for ngram, row in order.items() if possible(ngram)} for order in self.orders])

    def write(self, path: Path) -> None:
        """Write the model as an ARPA file."""
        orders = self.orders  # empty orders are written too, or the back-off weights of the order below would be lost
        with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
            file.write("\\data\\\n" + "".join(f"ngram {n}={len(order)}\n" for n, order in enumerate(orders, 1)))
            for n, order in enumerate(orders, 1):
                file.write(f"\n\\{n}-grams:\n")
                for ngram, (score, backoff) in order.items():
                    tail = f"\t{backoff:.6f}" if backoff and n < len(orders) else ""
                    file.write(f"{score:.6f}\t{' '.join(ngram)}{tail}\n")
            file.write("\n\\end\\\n")

    @classmethod
    def read(cls, path: Path) -> "NgramModel":
        """Read an ARPA file, plain or gzipped. Whatever precedes its data section is taken as a comment."""
        lines = read_lines(path)
        if not any(line == "\\data\\" for _, line in lines):
            raise UserError(f"{path} has no line \\data\\, so it is no ARPA file. Give the text form of the model.")
        promised, model = _read_sections(path, lines)
        for n, order in enumerate(model.orders, 1):
            if len(order) != promised[n]:
                raise UserError(
                    f"{path} promises {promised[n]} {n}-grams and holds {len(order)} different ones. "
                    f"Restore the file, or correct its line 'ngram {n}='."
                )
        for mark in START, END:
            if not model.orders or (mark,) not in model.orders[0]:
                raise UserError(f"{path} has no 1-gram for {mark}. Estimate the model with sentence marks.")
        model._add_missing_histories()
        return model

    def _add_missing_histories(self) -> None:
        """Add the histories that pruning has removed, since a graph reaches an n-gram only through its history."""
        for n in range(len(self.orders) - 1, 1, -1):
            for ngram in self.orders[n]:
                if ngram[:-1] not in self.orders[n - 1]:
                    self.orders[n - 1][ngram[:-1]] = self.log10(ngram[:-2], ngram[-2]), 0.0


def _read_sections(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[dict[int, int], NgramModel]:
    """Read up to the end mark. Return the counts that the header gives for each order, and the model."""
    promised: dict[int, int] = {}
    orders: list[dict[Ngram, tuple[float, float]]] = []
    for number, line in lines:
        if line == "\\end\\":
            if len(orders) < max((n for n, count in promised.items() if count), default=0):
                raise UserError(f"{path}:{number}: the {len(orders) + 1}-grams are missing. Restore the file.")
            return promised, NgramModel(orders)
        if line == f"\\{len(orders) + 1}-grams:" and len(orders) + 1 in promised:
            orders.append({})
        elif orders:
            ngram, row = _read_row(f"{path}:{number}", line, len(orders))
            unknown = [word for word in ngram if (word,) not in orders[0]]
            if len(orders) > 1 and unknown:
                raise UserError(f"{path}:{number}: '{unknown[0]}' has no 1-gram. Add one, or remove this line.")
            orders[-1][ngram] = row
        elif match := re.fullmatch(r"ngram\s+(\d+)\s*=\s*(\d+)", line):
            promised[int(match[1])] = int(match[2])
        else:
            raise UserError(f"{path}:{number}: expected a line such as 'ngram 1=100', or after those \\1-grams:")
    raise UserError(f"{path} ends without the line \\end\\, so it was cut short. Restore the file.")


def _read_row(where: str, line: str, n: int) -> tuple[Ngram, tuple[float, float]]:
    fields = re.split("[ \t]+", line)
    try:
        score = float(fields[0])
        backoff = float(fields[n + 1]) if len(fields) == n + 2 else 0.0
    except ValueError:
        score = backoff = math.nan
    if len(fields) not in (n + 1, n + 2) or not (score <= 1e-4 and backoff < math.inf):
        raise UserError(f"{where}: expected a log-probability of at most 0, {n} word(s) and perhaps a back-off weight")
    return tuple(map(intern, fields[1 : n + 1])), (max(score, NEVER), max(backoff, NEVER))
