"""Finding the manifests and folders that a setting names: several may be joined by +, and each may end in :PART."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from asr.errors import UserError, some, suggestion


def find_paths(written: str, bases: Sequence[Path]) -> list[Path]:
    """Return the full paths that a setting names, each from the first of `bases` that has it, or none if one lacks."""
    whole = _find(written, bases)  # a + may be part of a name
    found = [whole] if whole else [_find(text, bases) for text in written.split("+")]
    return list(filter(None, found)) if all(found) else []


def _find(text: str, bases: Sequence[Path]) -> Path | None:
    candidates = (base / os.path.expanduser(text) for base in bases if text and not text.startswith(":"))
    return next((path.absolute() for path in candidates if os.path.exists(split_part(path)[0])), None)


def split_part(named: Path) -> tuple[Path, str | None]:
    """Split a name such as GigaSpeech.json:XS into the path and the part. A file's own name may hold a colon too."""
    path, _, part = str(named).rpartition(":")
    if os.path.exists(named) or not (path and part):
        return named, None
    return Path(path), part


def matching_parts(name: str, parts: Collection[str]) -> list[str]:
    """Return the parts that a name may mean. A part such as polish/train may be named by its end alone."""
    if name in parts:
        return [name]
    return [part for part in parts if f"/{part}".casefold().endswith(f"/{name}".casefold())]


def choose_part(name: str, parts: Collection[str], owner: object) -> str:
    """Return the one part that a name means. `owner` is what has the parts, for messages."""
    matches = matching_parts(name, parts)
    if len(matches) > 1:
        raise UserError(f"{owner} has several parts named '{name}': {some(matches, 20)}. Name one in full.")
    if not matches:
        raise UserError(f"{owner} has no part '{name}'.{suggestion(name, parts)} It has {some(sorted(parts), 20)}.")
    return matches[0]
