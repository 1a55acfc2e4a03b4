"""Self-attention that knows how far apart two frames are, but not where they lie in the utterance."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.streaming import after_past

_LONGEST_WAVE = 10000.0  # the sinusoids' frequencies fall from 1 to about 1 / this, in radians for each frame
_QUERIES_AT_ONCE = 512  # outside training; so the memory for a long recording grows only in proportion to its length
_FEWEST_TRAINING_QUERIES = 64  # in a span; with fewer, the slices' gradients take more time than is saved


def _angles(positions: Tensor, width: int) -> Tensor:
    """Return the phases (positions, width / 2) of the sinusoids that encode these positions."""
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=positions.dtype) / width
    return positions[:, None] / _LONGEST_WAVE**exponents


def _frame_numbers(like: Tensor) -> Tensor:
    """Return 0, 1, 2 and so on for the frames of `like` (B, T, C), in at least float32."""
    return torch.arange(like.shape[1], device=like.device).to(torch.promote_types(like.dtype, torch.float32))


def _zero_where(condition: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where the condition holds, and -inf elsewhere."""
    return torch.where(condition, 0.0, -torch.inf).to(dtype)


# The frames of a group of queries that is computed at once, those of the keys that it needs, and a bias that is 0 where
# a query attends to a key and -inf elsewhere. In a named tuple, the slices would make torch compile each length anew.
_Span = tuple[slice, slice, Tensor]


class SelfAttention(nn.Module):
    """Multi-head self-attention. A subclass adds the positions.

    Args:
        width: The number of channels of the input and of the output.
        heads: The number of heads.
        reach: A frame attends to this many frames on each side, or to all if it is None.
        dropout: The probability of dropout on the attention weights.
        bias: Whether the four projections have biases.
    """

    def __init__(self, width: int, heads: int, reach: int | None, dropout: float, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.head_width = width // heads
        self.reach = reach
        self.dropout = dropout
        self.query = nn.Linear(width, width, bias)
        self.key = nn.Linear(width, width, bias)
        self.value = nn.Linear(width, width, bias)
        self.merge = nn.Linear(width, width, bias)

    def positions(self, x: Tensor) -> Tensor:
        """Return the table that `forward` needs for an input like x. It holds no weights, so all layers share it."""
        raise NotImplementedError

    def forward(self, x: Tensor, mask: Tensor, positions: Tensor, chunk: int = 0) -> Tensor:
        """Transform x (B, T, width). `mask` (B, T, 1) is 1 on real frames and 0 on padding.

        With a `chunk`, a frame attends to all frames of its own chunk of that many, and to the `reach` before those.
        """
        query = self.query(x)
        return self._output(query, self.key(x), self.value(x), positions, self._spans(mask, chunk, query.dtype))

    def step(
        self, x: Tensor, mask: Tensor, positions: Tensor, past_keys: Tensor, past_values: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output for one chunk, and the past keys and values of the next.

        `mask` and `positions` cover the past frames and then those of x.
        """
        chunk = x.shape[1]
        past = past_keys.shape[1]
        key, past_keys = after_past(past_keys, self.key(x), chunk)
        value, past_values = after_past(past_values, self.value(x), chunk)
        query = F.pad(self.query(x), (0, 0, past, 0))
        frame = torch.arange(past + chunk, device=x.device)
        attends = (mask[:, None, None, :, 0] > 0) | (frame[past:, None] == frame)
        span = slice(past, past + chunk), slice(0, past + chunk), _zero_where(attends, query.dtype)
        return self._output(query, key, value, positions, [span]), past_keys, past_values

    def _output(self, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, spans: Iterable[_Span]) -> Tensor:
        """Return the layer's output for the spans' queries, given the three projections (B, T, width) of all frames."""
        raise NotImplementedError

    def _by_head(self, x: Tensor) -> Tensor:
        """Map (B, T, width) to (B, heads, T, head width)."""
        return x.reshape(x.shape[0], x.shape[1], self.heads, self.head_width).transpose(1, 2)

    def _spans(self, mask: Tensor, chunk: int, dtype: torch.dtype) -> Iterator[_Span]:
        for queries, keys in self._groups(mask, chunk):
            yield queries, keys, self._hiding(mask, queries, keys, chunk, dtype)

    def _group_size(self, on_cpu: bool) -> int | None:
        """Return the number of queries in a span, or None if one span holds them all."""
        if torch.jit.is_tracing():
            return None
        if not self.training:
            return _QUERIES_AT_ONCE
        if self.reach is None or not on_cpu or torch.compiler.is_compiling():
            return None
        # Most pairs of frames are out of each other's reach. Leaving them out saves a CPU more than the slices cost.
        return max(_FEWEST_TRAINING_QUERIES, 2 * self.reach)

    def _groups(self, mask: Tensor, chunk: int) -> list[tuple[slice, slice]]:
        """Return the frames of each span's queries and keys."""
        frames = mask.shape[1]
        size = self._group_size(mask.is_cpu)
        if size is None or frames <= size:
            return [(slice(0, frames), slice(0, frames))]
        reach = frames if self.reach is None else self.reach + chunk
        spans = []
        for start in range(0, frames, size):
            stop = min(start + size, frames)
            spans.append((slice(start, stop), slice(max(0, start - reach), min(stop + reach, frames))))
        return spans

    def _hiding(self, mask: Tensor, queries: slice, keys: slice, chunk: int, dtype: torch.dtype) -> Tensor:
        """Return a span's bias. Padding too gets at least one key, since a softmax over none is not a number."""
        frame = torch.arange(mask.shape[1], device=mask.device)
        is_real = mask[:, None, None, keys, 0] > 0
        if self.reach is None:
            return _zero_where(is_real | (frame[keys] == 0), dtype)
        distance = frame[queries, None] - frame[keys]
        if chunk:
            from_chunk_start = frame[keys] - frame[queries, None] // chunk * chunk
            near = _zero_where((from_chunk_start >= -self.reach) & (from_chunk_start < chunk), dtype)
        else:
            near = _zero_where(distance.abs() <= self.reach, dtype)
        return torch.maximum(_zero_where(is_real, dtype) + near, _zero_where(distance == 0, dtype))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        """Return the weighted sums of the values. `bias` is added to the scores."""
        dropout = self.dropout if self.training else 0.0
        if not (query.is_cpu and query.dtype == torch.bfloat16 and self.training):
            return F.scaled_dot_product_attention(query, key, value, bias, dropout)
        # On a CPU, the fused kernel is no faster in bf16 than in float32, so plain products take half its time.
        scores = (query * self.head_width**-0.5) @ key.transpose(2, 3)
        return F.dropout((scores + bias).softmax(3), dropout) @ value

    def _merged(self, parts: list[Tensor]) -> Tensor:
        """Return the layer's output, given the heads' results (B, heads, queries, head width) for each span."""
        attended = parts[0] if len(parts) == 1 else torch.cat(parts, 2)
        return self.merge(attended.transpose(1, 2).flatten(2))


class RotaryAttention(SelfAttention):
    """Turns each pair of channels of the queries and keys by an angle that grows with time (Su et al., 2021).

    Their products then depend on the distance alone. No score needs a term of its own, which saves time and memory.
    """

    def positions(self, x: Tensor) -> Tensor:
        angles = _angles(_frame_numbers(x), self.head_width)
        cosines = torch.cat([angles.cos(), angles.cos()], 1)
        sines = torch.cat([-angles.sin(), angles.sin()], 1)
        return torch.stack([cosines, sines]).repeat(1, 1, self.heads)

    def _output(self, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, spans: Iterable[_Span]) -> Tensor:
        query = self._by_head(self._turned(query, positions))
        key = self._by_head(self._turned(key, positions))
        value = self._by_head(value)
        parts = []
        for queries, keys, hiding in spans:
            parts.append(self._attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], hiding))
        return self._merged(parts)

    def _turned(self, x: Tensor, positions: Tensor) -> Tensor:
        """Turn x (B, T, width). Each channel in the first half of a head is paired with one in the second."""
        cosines, sines = positions.to(x.dtype).unbind()
        partners = x.reshape(-1, 2, self.head_width // 2).flip(1).reshape(x.shape)
        return x * cosines + partners * sines


class TransformerXlAttention(SelfAttention):
    """Adds to each score the query's product with a learnt code of the distance (Dai et al., 2019)."""

    def __init__(self, width: int, heads: int, reach: int | None, dropout: float, bias: bool) -> None:
        super().__init__(width, heads, reach, dropout, bias)
        self.distance = nn.Linear(width, width, bias=False)
        # These are vectors, not a row for each head, so that Muon does not take them for matrices.
        self.content_bias = nn.Parameter(torch.zeros(width))
        self.distance_bias = nn.Parameter(torch.zeros(width))

    def positions(self, x: Tensor) -> Tensor:
        """Return the sinusoids (1, 2T, width) of the distances from T - 1 down to -T."""
        frame = _frame_numbers(x)
        angles = _angles(torch.cat([frame.flip(0), -1 - frame]), self.heads * self.head_width)
        return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)[None].to(x.dtype)

    def _output(self, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, spans: Iterable[_Span]) -> Tensor:
        frames = query.shape[1]
        for_content = self._by_head(query + self.content_bias.to(query.dtype))
        for_distance = self._by_head((query + self.distance_bias.to(query.dtype)) * self.head_width**-0.5)
        key = self._by_head(key)
        value = self._by_head(value)
        codes = self._by_head(self.distance(positions))
        parts = []
        for queries, keys, hiding in spans:
            needed = slice(frames - queries.stop + keys.start, frames - queries.start + keys.stop)
            bias = _by_key(for_distance[:, :, queries] @ codes[:, :, needed].transpose(2, 3))
            bias = bias + hiding
            parts.append(self._attend(for_content[:, :, queries], key[:, :, keys], value[:, :, keys], bias))
        return self._merged(parts)


def _by_key(by_distance: Tensor) -> Tensor:
    """Map scores (B, heads, Q, Q + K) for falling distances to scores (B, heads, Q, K) for the keys.

    Query i finds key j in column Q - 1 - i + j. Reading the same memory in rows that are one shorter undoes that slant.
    """
    batch, heads, queries, distances = by_distance.shape
    straightened = by_distance.flatten(2)[:, :, queries - 1 : -1].reshape(batch, heads, queries, distances - 1)
    return straightened[..., : distances - queries]
