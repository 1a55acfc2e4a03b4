"""Splits words into the tokens that an error rate counts."""

import re
from collections.abc import Callable, Collection, Sequence

from asr.text.scripts import UNSPACED
from asr.text.tags import TAG, cut_at_tags, is_tag

Splitter = Callable[[Sequence[str]], list[str]]

# Besides the letters of those scripts: rarer Han and kana, and the punctuation that stands among them without spaces.
_ALONE = f"{UNSPACED}\u3000-\u303f\u31f0-\u31ff\uf900-\ufaff\uff01-\uff0f\uff1a-\uff20\uff61-\uff9f"
_MIXED_TOKEN = re.compile(f"[{_ALONE}]|[^{_ALONE}]+")


def characters(words: Sequence[str]) -> list[str]:
    """Split words into the tokens of CER. These are code points, but a tag such as [noise] is one token."""
    return _split_around_tags(words, list)


def mixed_tokens(words: Sequence[str]) -> list[str]:
    """Split words into the tokens of the mixed error rate: characters in scripts without spaces, and else words."""
    return _split_around_tags(words, _MIXED_TOKEN.findall)


def tokens_without(words: Sequence[str], split: Splitter, ignored: Collection[str]) -> list[str]:
    """Split words into tokens, and leave out each word, tag or token that is `ignored`."""
    if not ignored:
        return split(words)
    # An ignored tag goes even from within a word, which otherwise stays whole.
    parts = (part for word in words if word not in ignored for part in _cut_at(word, ignored))
    return [token for token in split([part for part in parts if part not in ignored]) if token not in ignored]


def _cut_at(word: str, ignored: Collection[str]) -> list[str]:
    spaced = TAG.sub(lambda tag: " " if tag[0] in ignored else tag[0], word)
    return [part for part in spaced.split(" ") if part]


def _split_around_tags(words: Sequence[str], split: Callable[[str], list[str]]) -> list[str]:
    tokens = []
    for word in words:
        for part in [word] if word.isalnum() else cut_at_tags(word):
            tokens += [part] if is_tag(part) else split(part)
    return tokens
