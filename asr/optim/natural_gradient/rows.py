"""The rows that a layer multiplies by its weight, and what preconditioning asks of them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Rows:
    """A matrix X with a row for each frame of x (..., width), without the ones of a bias.

    Attributes:
        frames: x as a matrix.
        width: The number of columns of X.
        splicing: The number of frames in each sequence and the dilation, if X is still to be spliced from `frames`.
    """

    splicing = (0, 0)

    def __init__(self, x: Tensor) -> None:
        self.width = x.shape[-1]
        self.frames = x.reshape(-1, self.width)

    def norms(self) -> Tensor:
        """Return the norm of each row."""
        return torch.linalg.vector_norm(self.frames, dim=1)

    def projected(self, directions: Tensor) -> Tensor:
        """Return directions @ Xᵀ. A CPU computes this a fifth faster than its transpose."""
        return torch.mm(directions, self.frames.T)

    def weighted_sums(self, weights: Tensor) -> Tensor:
        """Return weights @ X."""
        return torch.mm(weights, self.frames)

    def matrix(self) -> Tensor:
        """Return X."""
        return self.frames


class SplicedRows(Rows):
    """Rows that join the frames t − d, t and t + d of x (B, T, C), with zeros beyond the ends.

    It multiplies first and shifts the narrow result, which saves copying x three times.
    """

    def __init__(self, x: Tensor, dilation: int) -> None:
        super().__init__(x)
        self.width *= 3
        self.splicing = x.shape[1], dilation
        self._batch_shape = x.shape[:2]
        self._dilation = dilation

    def norms(self) -> Tensor:
        squares = super().norms().square_().view(self._batch_shape)
        return self._shifted_sum(squares, squares, squares).sqrt_().view(-1)

    def projected(self, directions: Tensor) -> Tensor:
        by_offset = super().projected(directions.reshape(-1, self.frames.shape[1]))
        return self._shifted_sum(*by_offset.view(-1, 3, *self._batch_shape).unbind(1)).flatten(1)

    def weighted_sums(self, weights: Tensor) -> Tensor:
        earlier, own, later = self._neighbours(weights)
        by_offset = super().weighted_sums(torch.stack([later, own, earlier], 1).reshape(-1, len(self.frames)))
        return by_offset.view(-1, self.width)

    def matrix(self) -> Tensor:
        return torch.cat(self._neighbours(self.frames.T)).flatten(1).T

    def _neighbours(self, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the columns of the frames t − d, t and t + d, each as (height, B, T)."""
        own = columns.unflatten(1, self._batch_shape)
        padded = F.pad(own, (self._dilation, self._dilation))
        return padded[..., : -2 * self._dilation], own, padded[..., 2 * self._dilation :]

    def _shifted_sum(self, from_earlier: Tensor, from_own: Tensor, from_later: Tensor) -> Tensor:
        total = from_own.clone(memory_format=torch.contiguous_format)
        total[..., self._dilation :].add_(from_earlier[..., : -self._dilation])
        total[..., : -self._dilation].add_(from_later[..., self._dilation :])
        return total


def convolution_rows(convolution: nn.Conv1d, x: Tensor) -> Rows:
    """Return what each output frame reads of x (..., channels, T), in the order of the flattened weight."""
    mode = "constant" if convolution.padding_mode == "zeros" else convolution.padding_mode
    padded = F.pad(x, convolution._reversed_padding_repeated_twice, mode)
    (dilation,) = convolution.dilation
    windows = padded.unfold(-1, dilation * (convolution.kernel_size[0] - 1) + 1, convolution.stride[0])
    return Rows(windows[..., ::dilation].transpose(-3, -2).flatten(-2))
