"""The decoder of a chain model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.data.batch import Padded
from asr.graphs.chain_lang import ChainLang
from asr.graphs.letter_graph import CONTINUES, is_over_letters, join_letters
from asr.graphs.pronouncer import SILENCE
from asr.graphs.tree import UNSEEN
from asr.inference.chain_words import ChainWordTimer, join_timed_letters, time_votes
from asr.inference.copies import averaged_over_copies
from asr.inference.decoding import Hypotheses, Recognition
from asr.inference.graph_decoder import EVEN_WEIGHT, GraphDecoder
from asr.inference.pauses import LOUDNESS_FRAME_SECONDS
from asr.inference.transcript import Word
from asr.models.chain import ChainModel
from asr.ops.transfer import to_device
from asr.search import DecodeSettings
from asr.search.compacting import compact
from asr.search.consensus import consensus
from asr.search.lattice import Lattice

CHAIN_DECODE_KEYS = ("copies", "copy_warp", "phone_penalty", "xent_share")
_LEAST_PRIOR = 1e-6


@dataclass(frozen=True)
class ChainDecoder(GraphDecoder[ChainModel]):
    """Searches a graph with the outputs of the chain head, and times words by their phones."""

    timer: ChainWordTimer

    def run_network(self, model: ChainModel, features: Padded) -> tuple[Tensor, Tensor]:
        return averaged_over_copies(partial(self._score_pdfs, model), features, self.settings)

    def _score_pdfs(self, model: ChainModel, features: Padded) -> tuple[Tensor, Tensor]:
        if not self.settings.xent_share:
            outputs, frames, _ = model(features.values, features.lengths)
            return outputs, frames
        outputs, frames, xent_logits = model.forward_with_xent(features.values, features.lengths)
        # Dividing a posterior by its prior makes it a likelihood, as the chain head's output is.
        xent_outputs = xent_logits.log_softmax(2) - to_device(self._log_priors, outputs.device)
        return outputs.lerp(xent_outputs, self.settings.xent_share), frames

    def search(
        self, model: ChainModel, outputs: Tensor, frames: Tensor, loudness: Sequence[NDArray] | None
    ) -> Iterator[Recognition]:
        if self.settings.phone_penalty:
            outputs = outputs - self.settings.phone_penalty * to_device(self._begins_phone, outputs.device)
        return super().search(model, outputs, frames, loudness)

    @cached_property
    def _log_priors(self) -> Tensor:
        return torch.from_numpy(np.log(pdf_priors(self.timer.lang).clip(min=_LEAST_PRIOR))).float()

    @cached_property
    def _begins_phone(self) -> Tensor:
        """This is 1 for each pdf with which a phone other than silence begins, and 0 for the others."""
        lang = self.timer.lang
        first_pdfs = lang.tree[:, SILENCE + 1 :]
        begins = np.isin(np.arange(lang.pdfs), first_pdfs[first_pdfs != UNSEEN])
        return torch.from_numpy(begins).float()

    @cached_property
    def _spells(self) -> bool:
        return is_over_letters(self.graph.words)

    def lattice_inputs(self) -> dict[str, Any]:
        usual = DecodeSettings()
        changed = [key for key in CHAIN_DECODE_KEYS if getattr(self.settings, key) != getattr(usual, key)]
        return super().lattice_inputs() | {key: getattr(self.settings, key) for key in changed}

    def choose_labels(self, lattice: Lattice, acoustic_scale: float, penalty: float) -> list[int]:
        if not self.settings.consensus:
            return super().choose_labels(lattice, acoustic_scale, penalty)
        return [vote.label for vote in consensus(lattice, acoustic_scale, penalty, self._kinds)]

    def recognise_with_times(self, lattice: Lattice, loudness: NDArray) -> Recognition:
        if not self.settings.consensus:
            return super().recognise_with_times(lattice, loudness)
        # The paths are drawn from the very lattice that the decode stage draws from, so that both give the same words.
        without_frames = self._rescored(compact(lattice))
        votes = {
            (lm_weight, penalty): consensus(without_frames, EVEN_WEIGHT / lm_weight, penalty, self._kinds)
            for lm_weight, penalty in self.swept_weights
        }
        hypotheses: Hypotheses = {
            weights: self.words_of([vote.label for vote in voted]) for weights, voted in votes.items()
        }
        lm_weight, penalty = self.swept_weights[0]
        words = self.graph.words
        best = self.timer.timed_words(self._rescored(lattice), words, EVEN_WEIGHT / lm_weight, penalty, loudness)
        timed = time_votes(votes[lm_weight, penalty], words, best, len(loudness) * LOUDNESS_FRAME_SECONDS)
        return Recognition(hypotheses, self._joined(timed), lattice.complete)

    @cached_property
    def _kinds(self) -> NDArray:
        """The label that stands for each label in a vote. A letter is the same letter whether or not it ends a word."""
        words = self.graph.words
        if not self._spells:
            return np.arange(len(words))
        labels = {word: label for label, word in enumerate(words)}
        return np.array([labels[word.removesuffix(CONTINUES)] for word in words])

    def words_of(self, labels: Sequence[int]) -> list[str]:
        words = super().words_of(labels)
        return join_letters(words) if self._spells else words

    def timed_words(self, lattice: Lattice, acoustic_scale: float, penalty: float, loudness: NDArray) -> list[Word]:
        return self._joined(self.timer.timed_words(lattice, self.graph.words, acoustic_scale, penalty, loudness))

    def _joined(self, timed: list[Word]) -> list[Word]:
        return join_timed_letters(timed) if self._spells else timed


def pdf_priors(lang: ChainLang) -> NDArray:
    """Return the share of the frames that each pdf has on the denominator's paths."""
    graph = lang.denominator
    arc_probabilities = graph.occupancy()[graph.source] * np.exp(graph.weight)
    return np.bincount(graph.pdf, arc_probabilities, lang.pdfs) / arc_probabilities.sum()
