"""A TDNN-F encoder that streams: its lowest layers read a few frames ahead, and the others only the past."""

from dataclasses import dataclass
from typing import cast

import torch.nn.functional as F
from torch import Tensor

from asr.errors import check_fields, check_range
from asr.models.encoders.base import Encoder
from asr.models.encoders.streaming import MOST_CHUNK_FRAMES, StreamingEncoder
from asr.models.encoders.tdnnf import TdnnfEncoder, TdnnfEncoderSettings
from asr.models.layers import frame_mask
from asr.models.streaming import RunningMean, after_past
from asr.models.tdnnf import TdnnfLayer


@dataclass(frozen=True)
class StreamingTdnnfEncoderSettings(TdnnfEncoderSettings):
    """A stack of TDNN-F layers that can run while the audio arrives. It takes raw log-mel features.

    Attributes:
        chunk: The number of output frames that a stream computes at once. It has no effect on their values.
            With 0, the encoder takes whole utterances, and cannot stream.
        look_ahead: The number of later output frames that each one depends on: at most the sum of `dilations`.
        mean_frames: The running mean that is subtracted from the features remembers about this many of their frames.
        mean_of_each_bin: Whether each mel bin has a running mean of its own, which removes a microphone's response.
            If false, all share one, which removes only the recording's level.
    """

    chunk: int = 2
    look_ahead: int = 5
    mean_frames: int = 200
    mean_of_each_bin: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, "mean_frames", 1)
        check_fields(self, "chunk", 0, MOST_CHUNK_FRAMES)
        check_range("look_ahead", self.look_ahead, 0, sum(self.dilations))

    def build(self, input_dim: int) -> "StreamingTdnnfEncoder":
        return StreamingTdnnfEncoder(self, input_dim)


class StreamingTdnnfEncoder(TdnnfEncoder, StreamingEncoder):
    """The streaming TDNN-F encoder. Its weights have the names and the shapes of the offline one's.

    Args:
        settings: The sizes of the layers, and the look-ahead.
        input_dim: The number of values in each feature frame.
    """

    def __init__(self, settings: StreamingTdnnfEncoderSettings, input_dim: int) -> None:
        super().__init__(settings, input_dim)
        self.running_mean = RunningMean(settings.mean_frames, settings.mean_of_each_bin)
        self.chunk = settings.chunk
        last_frame_read = settings.look_ahead * self.subsampling + self.subsampler.reach
        self.look_ahead = last_frame_read - (self.subsampling - 1)
        unspent = settings.look_ahead
        for layer in self._layers():
            layer.ahead = min(layer.dilation, unspent)
            unspent -= layer.ahead

    def _layers(self) -> list[TdnnfLayer]:
        return cast(list[TdnnfLayer], list(self.layers))

    def _centred(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if features.shape[1] == 0:
            features = F.pad(features, (0, 0, 0, 1))
        mask = frame_mask(lengths, features)
        return self.running_mean(features, mask)[0], mask

    def output_lengths(self, lengths: Tensor) -> Tensor:
        # A stream cannot know that a clip will be too short, so no clip is.
        return Encoder.output_lengths(self, lengths)

    def initial_state(self, batch: int) -> list[Tensor]:
        shapes = [(1, self.bins + 1), (self.subsampler.reach, self.bins)]
        shapes += [(layer.behind, self.width) for layer in self._layers()]
        return [self.norm.running_mean.new_zeros(batch, *shape) for shape in shapes]

    def step(self, features: Tensor, lengths: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        sums, past_features, *pasts = state
        mask = frame_mask(lengths, features)
        x, sums = self.running_mean(features[..., : self.bins], mask, sums)
        x, past_features = after_past(past_features, self.input_norm(x, mask), self.step_shift)
        x = self.subsampler.within(x)
        mask = frame_mask(self.output_lengths(lengths), x)
        x = self.norm(x, mask, relu=True)
        new_state = [sums[:, self.step_shift - 1 : self.step_shift], past_features]
        for layer, past in zip(self._layers(), pasts, strict=True):
            x, past = after_past(past, x, self.chunk)
            x = layer.within(x, mask)
            new_state.append(past)
        return x, new_state
