"""A Conformer encoder that streams: its convolutions are causal, and it attends within chunks and to their past."""

from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor

from asr.errors import SettingError, check_fields
from asr.models.conformer.block import BlockPast, ConformerBlock
from asr.models.encoders.conformer import ConformerEncoder, ConformerEncoderSettings
from asr.models.encoders.streaming import MOST_CHUNK_FRAMES, StreamingEncoder
from asr.models.layers import MaskedBatchNorm, frame_mask
from asr.models.streaming import RunningMean, after_past


@dataclass(frozen=True)
class StreamingConformerEncoderSettings(ConformerEncoderSettings):
    """A Conformer that can run while the audio arrives, at several latencies, and also on whole utterances.

    Attributes:
        attention_reach: In each block, a frame attends to its own chunk and to this many output frames before that.
            Without chunks, it attends to this many on each side.
        normalise: Only `running_mean` needs no future: it subtracts the mean so far, and applies batch norm.
        chunk: The number of output frames in a chunk, outside training. It can be changed for a trained model.
            With 0, the encoder takes whole utterances, and cannot stream.
        training_chunks: Each micro-batch is trained with one of these numbers of frames in a chunk, drawn at random.
            0 stands for the whole utterance.
        mean_frames: The running mean remembers about this many feature frames.
        mean_of_each_bin: Whether each mel bin has a running mean of its own, which removes a microphone's response.
            If false, all share one, which removes only the recording's level.
    """

    normalise: str = "running_mean"
    chunk: int = 7
    training_chunks: tuple[int, ...] = (2, 4, 7, 16, 0, 0)
    mean_frames: int = 200
    mean_of_each_bin: bool = True

    normalisations: ClassVar[tuple[str, ...]] = ("running_mean",)
    causal: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, "mean_frames", 1)
        check_fields(self, "chunk", 0, MOST_CHUNK_FRAMES)
        if self.attention_reach is None:
            raise SettingError("attention_reach", None, "a number, since a stream cannot keep all of its past")
        if min(self.training_chunks, default=-1) < 0:
            wanted = "a list of one or more numbers, each at least 0"
            raise SettingError("training_chunks", list(self.training_chunks), wanted)

    def build(self, input_dim: int) -> "StreamingConformerEncoder":
        return StreamingConformerEncoder(self, input_dim)


class StreamingConformerEncoder(ConformerEncoder, StreamingEncoder):
    """The streaming Conformer encoder. Its weights have the names and the shapes of the offline one's.

    Args:
        settings: The sizes of the layers and of the chunks.
        input_dim: The number of values in each feature frame.
    """

    input_norm: MaskedBatchNorm

    def __init__(self, settings: StreamingConformerEncoderSettings, input_dim: int) -> None:
        super().__init__(settings, input_dim)
        assert settings.attention_reach is not None
        self.reach = settings.attention_reach
        self.kernel = settings.kernel
        self.input_norm = MaskedBatchNorm(self.bins)
        self.running_mean = RunningMean(settings.mean_frames, settings.mean_of_each_bin)
        self.chunk = settings.chunk
        self.training_chunks = settings.training_chunks
        self.look_ahead = self.subsampler.reach - (self.subsampling - 1)

    def _centred(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        mask = frame_mask(lengths, features)
        return self.running_mean(features, mask)[0], mask

    def _next_chunk(self) -> int:
        if not self.training:
            return self.chunk
        return self.training_chunks[int(torch.randint(len(self.training_chunks), ()))]

    def initial_state(self, batch: int) -> list[Tensor]:
        shapes: list[tuple[int, ...]] = [(1, self.bins + 1), (self.reach, 1), *self.subsampler.past_shapes]
        for _ in self.layers:
            shapes += [(self.reach, self.width), (self.reach, self.width), (self.kernel - 1, self.width)]
        return [self.input_norm.running_mean.new_zeros(batch, *shape) for shape in shapes]

    def step(self, features: Tensor, lengths: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        pasts = iter(state)
        mask = frame_mask(lengths, features)
        x, sums = self.running_mean(features[..., : self.bins], mask, next(pasts))
        past_mask = next(pasts)
        stage_pasts = [next(pasts) for _ in self.subsampler.stages]
        x, stage_pasts = self.subsampler.step(self.input_norm(x, mask), lengths, stage_pasts, self.step_shift)
        x = x * self.input_scale
        mask, past_mask = after_past(past_mask, frame_mask(self.output_lengths(lengths), x), self.chunk)
        # Only distances matter, so each step counts its frames anew, and no angle grows with the stream.
        positions = self._positions(mask)
        new_state = [sums[:, self.step_shift - 1 : self.step_shift], past_mask, *stage_pasts]
        for layer in cast(list[ConformerBlock], self.layers):
            x, past = layer.step(x, mask, positions, BlockPast(next(pasts), next(pasts), next(pasts)))
            new_state += past
        return x, new_state
