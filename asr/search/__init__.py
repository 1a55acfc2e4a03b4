"""Transducer search, for a whole batch at once on the model's device."""

from dataclasses import dataclass

from torch import Tensor

from asr.errors import check_choice, check_fields, check_range
from asr.models.transducer import Transducer
from asr.search.beam import beam_search
from asr.search.greedy import greedy_search

__all__ = ["DecodeSettings", "beam_search", "greedy_search", "search"]


@dataclass(frozen=True)
class DecodeSettings:
    method: str = "greedy"
    beam: int = 4
    max_symbols: int = 4  # tokens in one frame; a monotonic model never emits more than 1
    max_tokens: int | None = None  # greedy search ends at the first frame that begins with more
    blank_penalty: float = 0.0  # taken from blank's logit; more gives fewer deletions
    averaged: bool = True  # use the moving average of the weights
    batch_seconds: float = 200.0

    def __post_init__(self) -> None:
        check_choice("method", self.method, "greedy", "beam")
        check_fields(self, "beam max_symbols", 1, 1024)
        check_range("max_tokens", self.max_tokens, 1)
        check_range("blank_penalty", self.blank_penalty, -100, 100)
        check_range("batch_seconds", self.batch_seconds, 0, above=True)


def search(model: Transducer, enc: Tensor, frames: Tensor, settings: DecodeSettings) -> list[list[int]]:
    """The tokens of each utterance, from the encoder's output (B, T, H) and its lengths."""
    if settings.method == "greedy":
        return greedy_search(model, enc, frames, settings.max_symbols, settings.blank_penalty)
    return beam_search(model, enc, frames, settings.beam, settings.max_symbols, settings.blank_penalty)[0]
