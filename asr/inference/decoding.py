"""The interface of a family's decoder, which validation, the decode stage and transcription all use."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from asr.data.batch import Batch, Padded, SpeechDataset
from asr.data.sampler import evaluation_batches
from asr.devices import full_precision
from asr.errors import TrainingDiverged, UserError
from asr.inference.transcript import Word
from asr.ops.wide_products import fast_wide_products
from asr.search.lattice import Lattice

Weights = tuple[int, float]  # an LM weight and a word insertion penalty
Hypotheses = dict[Weights | None, list[str]]
ModelT = TypeVar("ModelT", bound=nn.Module)


class Recognition(NamedTuple):
    """What a decoder found in one utterance.

    Attributes:
        hypotheses: The words for each pair of weights that the decoder sweeps, or under None if it sweeps none.
        timed_words: The words of the first hypothesis with their times and confidences, if those were asked for.
        complete: Whether the search reached the end of a sentence. If not, the best unfinished path was taken.
        lattice: The compact lattice from before rescoring, if the decoder makes one.
        first_pass: The hypotheses from before rescoring, if the decoder rescores.
    """

    hypotheses: Hypotheses
    timed_words: list[Word] | None = None
    complete: bool = True
    lattice: Lattice | None = None
    first_pass: Hypotheses | None = None

    @property
    def words(self) -> list[str]:
        """The words of the first hypothesis, which is the only one unless weights are swept."""
        return next(iter(self.hypotheses.values()))


class DecodedBatch(NamedTuple):
    """What a decoder made of one batch.

    Attributes:
        outputs: The network's outputs, of shape (batch, frames, width), from which a loss can be computed.
        frames: The number of real output frames in each utterance.
        recognitions: The result for each utterance. It may be read once, and reading may wait for the search.
    """

    outputs: Tensor
    frames: Tensor
    recognitions: Iterable[Recognition]


class Decoder(ABC, Generic[ModelT]):
    """Turns features into words, with any model of one family. It holds the search's settings and language model."""

    @abstractmethod
    def run_network(self, model: ModelT, features: Padded) -> tuple[Tensor, Tensor]:
        """Return the outputs that the search reads, and the number of real frames in each utterance."""

    @abstractmethod
    def search(
        self, model: ModelT, outputs: Tensor, frames: Tensor, loudness: Sequence[NDArray] | None
    ) -> Iterable[Recognition]:
        """Return what is found in each utterance.

        With `loudness`, which is each utterance's `asr.inference.pauses.loudness`, also find the words' times.
        """

    @property
    def swept_weights(self) -> list[Weights]:
        """The pairs of LM weight and insertion penalty for which one search gives words. Most decoders have none."""
        return []

    def sweeping(self, lm_weights: Sequence[int], penalties: Sequence[float]) -> Self:
        """Return the same decoder for other weights. A decoder that has `swept_weights` must define this."""
        raise NotImplementedError

    def with_hotwords(self, phrases: Iterable[str]) -> Self:
        """Return the same decoder with these phrases as its hotwords, in place of any that it has."""
        if phrases:
            raise UserError("hotwords need a transducer, and this model is none. Give it a language model instead.")
        return self

    def lattice_inputs(self) -> dict[str, Any] | None:
        """Return what the lattices depend on, besides the model and the features. Most decoders make none."""
        return None

    def recognise_lattice(self, lattice: Lattice) -> Recognition:
        """Return what is found in the lattice of an earlier search. A decoder that makes lattices must define this."""
        raise NotImplementedError

    @torch.no_grad()
    def decode(
        self, model: ModelT, features: Padded, loudness: Sequence[NDArray] | None = None, check_finite: bool = True
    ) -> DecodedBatch:
        """Run the network and the search on one batch of features."""
        # Rounding to fewer bits would let a transcript depend on the batch that it is in.
        with full_precision():
            with fast_wide_products(model):
                outputs, frames = self.run_network(model, features)
            if check_finite and not outputs.isfinite().all():
                raise TrainingDiverged(
                    "the model's outputs are not finite: training diverged. Train with a lower optim.lr."
                )
            return DecodedBatch(outputs, frames, self.search(model, outputs, frames, loudness))

    def decode_set(
        self,
        model: ModelT,
        dataset: SpeechDataset,
        batch_seconds: float,
        device: torch.device,
        check_finite: bool = True,
    ) -> Iterator[tuple[Batch, DecodedBatch]]:
        """Yield each batch of a data set, with what it was decoded to."""
        batches = evaluation_batches([utterance.duration for utterance in dataset.utterances], batch_seconds)
        # Each batch is handed out once the next has begun, so that no search thread waits for a long utterance.
        waiting = []
        for batch in dataset.load(batches, device):
            waiting.append((batch, self.decode(model, batch.inputs, check_finite=check_finite)))
            if len(waiting) > 1:
                yield waiting.pop(0)
        yield from waiting
