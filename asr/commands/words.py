"""Sorts the words of a command line that takes both paths and overrides."""

import os
import re
from collections.abc import Sequence


def paths_and_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the paths, and the words that look like KEY=VALUE or ~KEY and are not the name of a file."""
    paths: list[str] = []
    overrides: list[str] = []
    for word in words:
        is_override = re.match(r"~[a-z]|\+*[\w.]+=", word) and not os.path.exists(os.path.expanduser(word))
        (overrides if is_override else paths).append(word)
    return paths, overrides
