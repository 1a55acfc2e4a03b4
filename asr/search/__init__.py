"""Searches for the best transcript: batched on the device for a transducer, and through a graph for a chain model."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from asr.errors import SettingError, check_choice, check_fields, check_range
from asr.models.transducer import Transducer
from asr.search.beam import BeamSearch, beam_search
from asr.search.emissions import ChunkSearch
from asr.search.greedy import GreedySearch, greedy_search
from asr.search.scorers import Scorer

__all__ = ["DecodeSettings", "beam_search", "greedy_search", "search", "start_search"]


@dataclass(frozen=True)
class DecodeSettings:
    """How a trained model is decoded. A run can be decoded again with other values.

    Attributes:
        method: The search is "greedy" or "beam" for a transducer, "graph" for a chain model, and "greedy" or "graph"
            for a CTC model.
        beam: The number of hypotheses that beam search keeps. Paths with the same tokens are summed into one.
        max_symbols: The most tokens that a transducer may emit in one frame. A monotonic model never emits more than 1.
        max_tokens: Once a transcript has more than this many tokens, greedy search stops at the next frame.
        blank_penalty: This is subtracted from blank's logit. A larger value gives fewer deletions.
        fusion_weight: The weight of the natural log-probabilities of the n-gram in beam search.
        fusion_bonus: With a word n-gram, beam search adds this to a hypothesis's score for each word.
        fusion_blank_penalty: With an n-gram, beam search adds this to `blank_penalty`. That offsets the n-gram's charge
            for each token, which would otherwise favour deletions. It cannot be negative.
        letter_bonus: With an n-gram over letters, beam search adds this for each letter and each start of a word.
        hotwords: A file with a phrase on each line, which a transducer's beam search favours, in any case.
        hotword_bonus: Beam search adds this to a hypothesis's score for each letter of a hotword that it holds.
        checkpoint: The checkpoint to decode with: "final", "best", or another name in checkpoints/ without ".pt".
        averaged: Whether to decode with the moving average of the weights, and not those of the last step.
        batch_seconds: The seconds of audio in a decoding batch. It changes speed and memory, but not the transcripts.
        graph_beam: Graph search drops a path that costs this much more than the best one, like Kaldi's `--beam`.
        max_active: The most states that graph search keeps active in one frame.
        lattice_beam: The lattice keeps the paths that cost at most this much more than the best one.
        rescore_beam: Where paths with different histories meet, rescoring drops those that cost this much more than
            the best one.
        lm_weights: The language model weights that are tried on dev after graph search. At 10, acoustic and language
            model scores count equally.
        penalties: The word insertion penalties that are tried on dev after graph search.
        choose_by: The error rate on dev, "wer" or "cer", that chooses among those weights and penalties.
        graph_blank_penalty: A CTC model's graph search subtracts this from blank's log-probability, in place of
            `blank_penalty`. It needs a larger value than greedy search, since the n-gram charges for each word.
        copies: A chain model, or a transducer's encoder, reads this many copies of the features, each shifted by up to
            a frame and warped, and its outputs are averaged. The network then takes this many times as long, and the
            search no longer. A stream reads only one copy.
        copy_warp: The mel axes of those copies are scaled by evenly spaced factors within 1 ± this.
        phone_penalty: A chain model's graph search subtracts this from a path's score for each phone but silence.
        xent_share: This share of a chain model's scores comes from its cross-entropy head, which overfits less.
        consensus: Whether a chain model's transcript is the one that the lattice's paths vote for, word by word, in
            place of the best path.
    """

    method: str = "greedy"
    beam: int = 4
    max_symbols: int = 4
    max_tokens: int | None = None
    blank_penalty: float = 0.0
    fusion_weight: float = 0.3
    fusion_bonus: float = 1.5
    checkpoint: str = "final"
    averaged: bool = True
    batch_seconds: float = 200.0
    graph_beam: float = 15.0
    max_active: int = 7000
    lattice_beam: float = 8.0
    rescore_beam: float = 5.0
    lm_weights: tuple[int, ...] = tuple(range(7, 18))
    penalties: tuple[float, ...] = (0.0, 0.5, 1.0)
    choose_by: str = "wer"
    graph_blank_penalty: float = 0.0
    hotwords: str | None = None
    hotword_bonus: float = 0.8
    copies: int = 1
    copy_warp: float = 0.06
    phone_penalty: float = 0.0
    xent_share: float = 0.0
    letter_bonus: float = 1.0
    consensus: bool = False
    fusion_blank_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_choice("method", self.method, "greedy", "beam", "graph")
        check_choice("choose_by", self.choose_by, "wer", "cer")
        if not re.fullmatch(r"[\w-]+", self.checkpoint):
            raise SettingError(
                "checkpoint", self.checkpoint, "final, best, or another name in checkpoints/ without .pt"
            )
        check_range("graph_beam", self.graph_beam, 0, above=True)
        check_range("max_active", self.max_active, 1, 2**24)
        check_fields(self, "lattice_beam rescore_beam", 0)
        for name, low in ("lm_weights", 1), ("penalties", -100):
            if not getattr(self, name):
                raise SettingError(name, [], "a list of one or more numbers")
            for value in getattr(self, name):
                check_range(name, value, low, 100)
        check_fields(self, "beam max_symbols", 1, 1024)
        check_range("max_tokens", self.max_tokens, 1)
        check_fields(self, "blank_penalty graph_blank_penalty phone_penalty", -100, 100)
        check_range("fusion_blank_penalty", self.fusion_blank_penalty, 0, 100 - self.blank_penalty)
        check_range("copies", self.copies, 1, 99)
        check_range("copy_warp", self.copy_warp, 0, 0.5)
        check_range("xent_share", self.xent_share, 0, 1)
        check_range("fusion_weight", self.fusion_weight, 0, 100)
        check_fields(self, "fusion_bonus letter_bonus", -100, 100)
        check_range("hotword_bonus", self.hotword_bonus, 0, 100)
        check_range("batch_seconds", self.batch_seconds, 0, above=True)


def start_search(
    model: Transducer, batch: int, device: torch.device, settings: DecodeSettings, scorer: Scorer | None = None
) -> ChunkSearch:
    """Return the search that `settings` describe, for `batch` utterances. Only beam search uses the `scorer`."""
    if settings.method == "greedy":
        return GreedySearch(model, batch, device, settings.max_symbols, settings.blank_penalty, settings.max_tokens)
    scorers = [scorer] * batch if scorer else []
    return BeamSearch(model, batch, device, settings.beam, settings.max_symbols, settings.blank_penalty, scorers)


def search(
    model: Transducer, enc: Tensor, frames: Tensor, settings: DecodeSettings, fusion: Scorer | None = None
) -> list[list[int]]:
    """Decode a transducer's encoder output `enc` (B, T, H), of lengths `frames`, into each utterance's tokens."""
    return start_search(model, len(enc), enc.device, settings, fusion).whole(enc, frames)
