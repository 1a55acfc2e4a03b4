"""Files of a shared cache that only save work, such as known checksums.

A user who may not write to the cache gets a personal copy. Otherwise each of that user's runs would hash a whole corpus
again, since even the `chmod` that makes a cache read-only changes the stamp of every file in it.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from asr.files import read_memo, unless_read_only, write_text


def read_shared_memo(path: Path) -> dict[str, Any]:
    """Read the memo at `path`, or the user's own copy of it if that is newer. A missing or damaged one is empty."""
    return read_memo(max(path, _personal_copy(path), key=_modified_ns))


def write_shared_memo(path: Path, content: dict[str, Any]) -> bool:
    """Write the memo at `path`, or else the user's own copy of it. Return whether either was allowed."""
    text = json.dumps(content)
    for place in path, _personal_copy(path):
        with unless_read_only():
            write_text(place, text)
            return True
    return False


def personal_folder() -> Path:
    """Return the folder of this user's copies of memos."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "asr", "memos")


def _personal_copy(path: Path) -> Path:
    key = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]
    return personal_folder() / f"{key}.json"


def _modified_ns(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return -1
