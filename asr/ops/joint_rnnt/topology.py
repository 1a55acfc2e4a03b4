"""The arcs that leave each cell of a transducer's lattice. Cell (t, u) is frame t, with u labels emitted."""

from dataclasses import dataclass
from typing import NamedTuple

# A cell's scores are log-probabilities in this order, and so are the posteriors that belong to them.
BLANK = 0
LABEL = 1
FIRST_DURATION = 2


class Arc(NamedTuple):
    """One way to leave a cell."""

    token: int  # BLANK or LABEL, which is also the number of labels that the arc moves on by
    frames: int  # that it moves on by
    duration: int  # the index of its duration among a cell's scores, or 0 in a lattice without durations


@dataclass(frozen=True)
class Topology:
    """Describes an RNN-T's lattice or, with `durations`, a TDT's. A path leads from (0, 0) to exactly (T, U)."""

    blank: int
    monotonic: bool = False  # an RNN-T's label also moves on to the next frame, and so may end a path
    durations: tuple[int, ...] = ()
    sigma: float = 0.0  # is taken from the log-probability of every arc

    @property
    def arcs(self) -> list[Arc]:
        """The arcs that leave a cell far from the lattice's edges."""
        if not self.durations:
            return [Arc(BLANK, 1, 0), Arc(LABEL, int(self.monotonic), 0)]
        numbered = list(enumerate(self.durations, FIRST_DURATION))
        blanks = [Arc(BLANK, frames, index) for index, frames in numbered if frames > 0]
        return blanks + [Arc(LABEL, frames, index) for index, frames in numbered]

    @property
    def scores_per_cell(self) -> int:
        """The number of log-probabilities that a cell's arcs are made of."""
        return FIRST_DURATION + len(self.durations)

    def tokens(self, rows: int) -> int:
        """Return how many of the output layer's `rows` are tokens. The durations come after them."""
        return rows - len(self.durations)
