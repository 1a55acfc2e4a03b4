"""Tags such as [noise], <unk> and !SIL, which stand in a transcript for something that is not a word."""

import re

# The group makes `TAG.split` return the tags too, at the odd places.
TAG = re.compile(r"(\[[^\s\[\]]+\]|<[^\s<>]+>|!SIL(?![A-Za-z])|(?<!\S)!(?i:sil)(?!\w))")


def is_tag(word: str) -> bool:
    return TAG.fullmatch(word) is not None


def cut_at_tags(text: str) -> list[str]:
    """Return the tags of a text and the stretches between them, in their order."""
    return [part for part in TAG.split(text) if part]
