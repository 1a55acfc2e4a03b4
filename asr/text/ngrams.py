"""Back-off n-gram models and their ARPA files."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

from asr.errors import UserError
from asr.files import atomic
from asr.text.arpa import MAX_NGRAMS, Order, read_orders
from asr.text.arpa import NEVER as NEVER
from asr.text.arpa import Ngram as Ngram

START = "<s>"
END = "</s>"
UNKNOWN_WORD = "<unk>"


@dataclass(frozen=True)
class NgramModel:
    """A back-off n-gram language model, as an ARPA file stores it."""

    orders: list[Order]  # unigrams first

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
    def read(cls, path: Path, max_ngrams: int | None = MAX_NGRAMS) -> "NgramModel":
        """Read an ARPA file, plain or gzipped. Whatever precedes its data section is taken as a comment."""
        model = cls(read_orders(path, max_ngrams))
        for mark in START, END:
            if (mark,) not in model.orders[0]:
                raise UserError(f"{path} has no 1-gram for {mark}. Estimate the model with sentence marks.")
        model._add_missing_histories()
        return model

    def _add_missing_histories(self) -> None:
        """Add the histories that pruning has removed, since a graph reaches an n-gram only through its history."""
        for n in range(len(self.orders) - 1, 1, -1):
            for ngram in self.orders[n]:
                if ngram[:-1] not in self.orders[n - 1]:
                    self.orders[n - 1][ngram[:-1]] = self.log10(ngram[:-2], ngram[-2]), 0.0
