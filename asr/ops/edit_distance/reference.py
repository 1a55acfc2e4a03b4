"""The edit distance in plain Python, with the whole table, for checking the kernels."""

from collections.abc import Sequence


def edit_distance(ref: Sequence[object], hyp: Sequence[object]) -> tuple[int, int, int]:
    """Return the insertions, deletions and substitutions that turn `ref` into `hyp`."""
    table = {(0, j): (0, j, 0) for j in range(len(ref) + 1)}
    for i in range(1, len(hyp) + 1):
        table[i, 0] = (i, 0, 0)
        for j in range(1, len(ref) + 1):
            above = table[i - 1, j]
            left = table[i, j - 1]
            corner = table[i - 1, j - 1]
            substitutions = 0 if ref[j - 1] == hyp[i - 1] else 1
            insertion = (above[0] + 1, above[1], above[2])
            deletion = (left[0], left[1] + 1, left[2])
            diagonal = (corner[0], corner[1], corner[2] + substitutions)
            table[i, j] = min(insertion, deletion, diagonal, key=sum)  # the first of equals wins
    return table[len(hyp), len(ref)]
