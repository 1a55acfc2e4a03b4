"""Which of the `decode` keys each search reads, so that a family can tell which have no effect on it."""

from collections.abc import Collection
from dataclasses import fields

from asr.search import DecodeSettings

_EVERY_SEARCH = ("method", "checkpoint", "averaged", "batch_seconds", "choose_by")
_COPIES = ("copies", "copy_warp")
_FUSION = ("fusion_weight", "fusion_bonus", "fusion_blank_penalty", "letter_bonus")
_GRAPH = ("graph_beam", "max_active", "lattice_beam", "rescore_beam", "lm_weights", "penalties")

TRANSDUCER = ("beam", "max_symbols", "max_tokens", "blank_penalty", "hotwords", "hotword_bonus", *_FUSION, *_COPIES)
CHAIN = ("phone_penalty", "xent_share", "consensus", *_GRAPH, *_COPIES)
CTC_GRAPH = ("graph_blank_penalty", *_GRAPH)
CTC = ("blank_penalty", *CTC_GRAPH)


def all_but(read: Collection[str]) -> list[str]:
    """Return the full names of the `decode` keys that are neither in `read` nor read by every search."""
    names = [field.name for field in fields(DecodeSettings)]
    return [f"decode.{name}" for name in names if name not in read and name not in _EVERY_SEARCH]
