"""Runs the front end and a streaming encoder on audio as it arrives."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from asr.features.fbank import Fbank
from asr.models.encoders.streaming import StreamingEncoder


class Chunk(NamedTuple):
    """The result of one step of the encoder."""

    output: Tensor  # of shape (frames, width). Only a stream's last chunk has fewer frames than the encoder's `chunk`
    samples: NDArray  # the audio that these frames stand for, mirrored at the stream's end


def samples_for(front_end: Fbank, frames: int) -> int:
    """Return the number of samples up to the end of the window of the last of so many feature frames."""
    return (frames - 1) * front_end.shift + front_end.shift // 2 - front_end.length // 2 + front_end.length


class ChunkedEncoding:
    """Encodes one stream. Each step reads the same samples however the audio is cut, so the output is the same too.

    Args:
        front_end: Kaldi's filter bank, on `device`.
        encoder: An encoder in evaluation mode, on `device`.
        device: Where the features are computed and the encoder runs.
    """

    def __init__(self, front_end: Fbank, encoder: StreamingEncoder, device: torch.device) -> None:
        self._front_end = front_end
        self._encoder = encoder
        self._device = device
        self._state = encoder.initial_state(1)
        self._samples = np.zeros(0, np.float32)
        self._lead = 0  # the frames at the start of `_samples` that are kept only for a window to reach back into

    def accept(self, samples: NDArray) -> Iterator[Chunk]:
        """Take more float32 samples at the front end's rate, and yield each chunk that they complete."""
        self._samples = np.concatenate([self._samples, samples])
        while len(self._samples) >= samples_for(self._front_end, self._lead + self._encoder.step_frames):
            yield self._step()

    def finish(self) -> Iterator[Chunk]:
        """Yield the chunks that have been waiting for audio which will not come."""
        while self._front_end.output_lengths(torch.tensor(len(self._samples))) > self._lead:
            yield self._step()

    def _step(self) -> Chunk:
        encoder = self._encoder
        shift = self._front_end.shift
        features = self._features()
        lengths = torch.tensor([features.shape[1]])
        features = F.pad(features, (0, 0, 0, encoder.step_frames - features.shape[1]))
        output, self._state = encoder.step(features, lengths, self._state)
        output = output[0, : int(encoder.output_lengths(lengths))]
        count = len(output) * encoder.subsampling * shift
        own = self._samples[self._lead * shift :][:count]
        self._move_on()
        return Chunk(output, np.pad(own, (0, count - len(own)), "symmetric"))

    def _features(self) -> Tensor:
        """Return the next step's features (1, frames, bins), which are fewer than it reads only at the stream's end."""
        stop = self._lead + self._encoder.step_frames
        audio = torch.from_numpy(self._samples[: samples_for(self._front_end, stop)]).to(self._device)
        features, _ = self._front_end(audio[None], torch.tensor([len(audio)]))
        return features[:, self._lead : stop]

    def _move_on(self) -> None:
        shift = self._front_end.shift
        passed = self._lead + self._encoder.step_shift
        self._lead = min(passed, self._front_end.length // shift)
        self._samples = self._samples[(passed - self._lead) * shift :]
