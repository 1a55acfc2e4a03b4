"""A padded batch as rows without padding: step after step, and in each step the longest utterance first."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.ops.transfer import to_device


class Packing:
    """Utterances that are still running are the first rows of every step, so finished ones cost nothing."""

    def __init__(self, lengths: Tensor, max_frames: int, device: torch.device) -> None:
        self.batch, self.max_frames, self.steps = len(lengths), max_frames, int(lengths.max())
        running = self.batch - lengths.bincount(minlength=max_frames + 1).cumsum(0)
        starts = F.pad(running.cumsum(0), (1, 0))
        self.starts: list[int] = starts.tolist()  # each step's first row; the last two are the number of rows
        self.rows, self.running = self.starts[-1], self.starts[1]
        rank = lengths.argsort(descending=True, stable=True).argsort()
        rank, lengths, starts = to_device(torch.cat([rank, lengths, starts]), device).tensor_split(
            [self.batch, 2 * self.batch]
        )
        self.device_starts = starts.int()
        real = torch.arange(max_frames, device=device) < lengths[:, None]
        self._row_of_frame = torch.where(real, starts[:max_frames] + rank[:, None], self.rows).flatten()
        frames = torch.arange(self.batch * max_frames, device=device)
        self._frame_of_row = frames.new_empty(self.rows + 1).scatter_(0, self._row_of_frame, frames)[:-1]

    def chunks(self, steps: int) -> list[slice]:
        """The rows of each run of `steps` steps."""
        return [slice(*ends) for ends in pairwise([*self.starts[: self.steps : steps], self.rows])]

    def pack(self, padded: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.index_select(padded.flatten(0, 1), 0, self._frame_of_row, out=out)

    def unpack(self, rows: Tensor) -> Tensor:
        """`rows` ends in one spare row, which is cleared here and fills the padding."""
        rows[self.rows].zero_()
        padded = rows.new_empty(self.batch, self.max_frames, rows.shape[1])
        torch.index_select(rows, 0, self._row_of_frame, out=padded.flatten(0, 1))
        return padded
