"""Aligns the letters of a lexicon's words with their phones, by expectation maximisation.

A graphone is a letter together with the phones that it stands for in a word: none, one or a few. The word BOX is the
three graphones B:B, O:AA and X:K+S.
"""

from collections.abc import Sequence

import numba
import numpy as np
from numpy.typing import NDArray

MOST_PHONES = 3  # of one letter
_ITERATIONS = 8
# By its number of phones, the weight that a graphone starts with. Equal weights would not find one phone for a letter.
_FIRST_WEIGHTS = np.array([0.1, 1.0, 0.05, 0.002])
_kernel = numba.njit(cache=True, nogil=True)

Entry = tuple[Sequence[int], Sequence[int]]  # the numbers of a word's letters, and of its phones
Graphone = tuple[int, tuple[int, ...]]  # a letter's number, and those of its phones


def align(entries: Sequence[Entry]) -> list[list[Graphone]]:
    """Return the likeliest graphones of each entry. An entry has at most `MOST_PHONES` phones for each letter."""
    shapes = np.array([(len(letters), len(phones)) for letters, phones in entries], np.int64)
    all_letters = np.array([letter for letters, _ in entries for letter in letters], np.int64)
    all_phones = np.array([phone for _, phones in entries for phone in phones], np.int64)
    cells, sizes = _number_graphones(shapes, all_letters, all_phones)
    weights = _FIRST_WEIGHTS[sizes]
    for _ in range(_ITERATIONS):
        counts = _expected_counts(shapes, cells, weights)
        weights = counts / counts.sum()
    taken = iter(_best_sizes(shapes, cells, weights).tolist())
    alignments = []
    for letters, phones in entries:
        graphones = []
        start = 0
        for letter, size in zip(letters, taken, strict=False):
            graphones.append((letter, tuple(phones[start : start + size])))
            start += size
        alignments.append(graphones)
    return alignments


@_kernel
def _number_graphones(shapes: NDArray, letters: NDArray, phones: NDArray) -> tuple[NDArray, NDArray]:
    """Number every graphone that some alignment could use. Also return how many phones each one has.

    Each entry gets a table of cells. At [i, j, k] is the graphone of its letter i with the k phones from j on, or -1
    if no alignment can have that. The tables are returned end to end.
    """
    cells = np.full((shapes[:, 0] * (shapes[:, 1] + 1)).sum() * (MOST_PHONES + 1), -1, np.int32)
    phone_base = phones.max() + 2
    numbers = {-1: -1}  # this entry only tells numba the types
    sizes: list[int] = []
    remaining = cells
    for letter_count, phone_count in shapes:
        table, remaining = _next_table(remaining, letter_count, phone_count)
        for i in range(letter_count):
            for j in range(min(phone_count, MOST_PHONES * i) + 1):
                key = letters[i] + 1
                for k in range(min(MOST_PHONES, phone_count - j) + 1):
                    if k:
                        key = key * phone_base + phones[j + k - 1] + 1
                    if phone_count - j - k <= MOST_PHONES * (letter_count - i - 1):
                        sized_key = key * (MOST_PHONES + 1) + k
                        if sized_key not in numbers:
                            numbers[sized_key] = len(sizes)
                            sizes.append(k)
                        table[i, j, k] = numbers[sized_key]
        letters = letters[letter_count:]
        phones = phones[phone_count:]
    return cells, np.array(sizes)


@_kernel
def _next_table(cells: NDArray, letter_count: int, phone_count: int) -> tuple[NDArray, NDArray]:
    """Split the first entry's table off the others."""
    size = letter_count * (phone_count + 1) * (MOST_PHONES + 1)
    return cells[:size].reshape(letter_count, phone_count + 1, MOST_PHONES + 1), cells[size:]


@_kernel
def _completions(table: NDArray, weights: NDArray, best_only: bool) -> NDArray:
    """Return, at [i, j], the weight of all ways to align what follows i letters and j phones, or of the best way."""
    letter_count, columns, _ = table.shape
    rest = np.zeros((letter_count + 1, columns))
    rest[-1, -1] = 1.0
    for i in range(letter_count - 1, -1, -1):
        for j in range(columns):
            for k in range(MOST_PHONES + 1):
                if table[i, j, k] >= 0:
                    through = weights[table[i, j, k]] * rest[i + 1, j + k]
                    rest[i, j] = max(rest[i, j], through) if best_only else rest[i, j] + through
    return rest


@_kernel
def _expected_counts(shapes: NDArray, cells: NDArray, weights: NDArray) -> NDArray:
    counts = np.zeros_like(weights)
    for letter_count, phone_count in shapes:
        table, cells = _next_table(cells, letter_count, phone_count)
        rest = _completions(table, weights, False)
        reached = np.zeros_like(rest)
        reached[0, 0] = 1 / rest[0, 0]
        for i in range(letter_count):
            for j in range(phone_count + 1):
                for k in range(MOST_PHONES + 1):
                    graphone = table[i, j, k]
                    if graphone >= 0:
                        arriving = reached[i, j] * weights[graphone]
                        reached[i + 1, j + k] += arriving
                        counts[graphone] += arriving * rest[i + 1, j + k]
    return counts


@_kernel
def _best_sizes(shapes: NDArray, cells: NDArray, weights: NDArray) -> NDArray:
    """Return the number of phones of each letter of each entry, on the likeliest alignment."""
    sizes = np.zeros(shapes[:, 0].sum(), np.int64)
    place = 0
    for letter_count, phone_count in shapes:
        table, cells = _next_table(cells, letter_count, phone_count)
        rest = _completions(table, weights, True)
        j = 0
        for i in range(letter_count):
            best = 0.0
            for k in range(MOST_PHONES + 1):
                through = weights[table[i, j, k]] * rest[i + 1, j + k] if table[i, j, k] >= 0 else 0.0
                # The two Ls of ALL tie but for rounding. The margin gives the phone to the same one in every word.
                if through > best * (1 + 1e-9):
                    best = through
                    sizes[place] = k
            j += sizes[place]
            place += 1
    return sizes
