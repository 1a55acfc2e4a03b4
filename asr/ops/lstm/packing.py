"""A padded batch as rows without padding: step after step, and in each step the longest utterance first."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.ops.transfer import to_device


class Packing:
    """Moves a batch between its padded form and its packed rows.

    The utterances that are still running are the first rows of every step, so finished ones cost nothing.
    """

    def __init__(self, lengths: Tensor, max_frames: int, device: torch.device) -> None:
        self.batch = len(lengths)
        self.max_frames = max_frames
        self.steps = int(lengths.max())
        running = self.batch - lengths.bincount(minlength=max_frames + 1).cumsum(0)
        starts = F.pad(running.cumsum(0), (1, 0))
        self.starts: list[int] = starts.tolist()  # each step's first row; the last two are the number of rows
        self.rows = self.starts[-1]
        self.running = self.starts[1]  # the utterances that have a first step
        place_by_length = lengths.argsort(descending=True, stable=True).argsort()
        in_one_copy = to_device(torch.cat([place_by_length, lengths, starts]), device)
        place_by_length, lengths, starts = in_one_copy.tensor_split([self.batch, 2 * self.batch])
        self.device_starts = starts.int()
        real = torch.arange(max_frames, device=device) < lengths[:, None]
        self._row_of_frame = torch.where(real, starts[:max_frames] + place_by_length[:, None], self.rows).flatten()
        frames = torch.arange(self.batch * max_frames, device=device)
        self._frame_of_row = frames.new_empty(self.rows + 1).scatter_(0, self._row_of_frame, frames)[:-1]

    def chunks(self, steps: int) -> list[slice]:
        """Split the steps into runs of this many, and return the rows of each run."""
        return [slice(*ends) for ends in pairwise([*self.starts[: self.steps : steps], self.rows])]

    def pack(self, padded: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the rows of the real frames of `padded` (B, T, width)."""
        return torch.index_select(padded.flatten(0, 1), 0, self._frame_of_row, out=out)

    def unpack(self, rows: Tensor) -> Tensor:
        """Return the padded form. `rows` must end in one spare row, which is cleared here and fills the padding."""
        rows[self.rows].zero_()
        padded = rows.new_empty(self.batch, self.max_frames, rows.shape[1])
        torch.index_select(rows, 0, self._row_of_frame, out=padded.flatten(0, 1))
        return padded
