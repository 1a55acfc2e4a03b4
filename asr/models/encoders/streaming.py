"""The interface of an encoder that can run chunk by chunk, while the audio arrives."""

from abc import abstractmethod

from torch import Tensor, nn

from asr.models.encoders.base import Encoder

MOST_CHUNK_FRAMES = 500  # of the output


class StreamingEncoder(Encoder):
    """An encoder whose output for a chunk of frames depends only on the past and on a fixed look-ahead.

    In evaluation mode, `forward` on a whole utterance gives what `step` gives chunk by chunk.

    Attributes:
        chunk: The number of output frames of each step. It may be changed between streams. With 0, the encoder takes
            whole utterances only, and uses all the context that it can.
        look_ahead: The number of feature frames beyond its chunk that a step reads.
    """

    chunk: int
    look_ahead: int

    @property
    def step_shift(self) -> int:
        """The number of feature frames from the start of one step to the start of the next."""
        return self.chunk * self.subsampling

    @property
    def step_frames(self) -> int:
        """The number of feature frames that a step reads."""
        return self.step_shift + self.look_ahead

    @abstractmethod
    def initial_state(self, batch: int) -> list[Tensor]:
        """Return the state of `batch` streams before their first step.

        Each tensor holds float zeros, has a row for each stream, and keeps its shape from step to step.
        """

    @abstractmethod
    def step(self, features: Tensor, lengths: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Encode one chunk of each stream. No argument is changed.

        Args:
            features: The chunk and its look-ahead, of shape (batch, `step_frames`, input_dim).
            lengths: The number of real frames in each row, on the CPU. It is `step_frames` until a stream ends.
            state: What the step before returned.

        Returns:
            The output, of shape (batch, `chunk`, width), and the state for the next step.
        """


def streaming_encoder_of(model: nn.Module) -> StreamingEncoder | None:
    """Return the encoder of a model of any family, if it can run in chunks and is set to do so."""
    encoder = getattr(model, "encoder", None)
    return encoder if isinstance(encoder, StreamingEncoder) and encoder.chunk else None
