"""Finds the file that a setting names by its path or by its address. An address is downloaded into the cache."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from asr.corpora.fetch import fetch
from asr.errors import UserError, explaining_full_disk
from asr.integrity import file_digest
from asr.progress import note, warn
from asr.runs.cache import Entry

VERSION = 1
_ADDRESS = re.compile(r"https?://", re.IGNORECASE)
_CHECKSUM = re.compile(r"(md5)=([0-9a-f]{32})|(sha256)=([0-9a-f]{64})")
_UNFINISHED = "download.part"


def is_address(name: str | None) -> bool:
    """Return whether a setting's value names a download."""
    return bool(name and _ADDRESS.match(name))


def named_file(cache_dir: Path, key: str, name: str) -> Path:
    """Return the absolute path of the file that the setting `key` names, after downloading it if need be.

    An address may end in `#md5=…` or `#sha256=…`. The download is then checked, and any mirror gives the same entry.
    """
    if not is_address(name):
        path = Path(name).expanduser()
        if not path.is_file():
            raise UserError(f"{key}: {path} is not a file. Check the path.")
        return path.resolve()
    url, _, checksum = name.partition("#")
    checksum = checksum.lower()
    if checksum and not _CHECKSUM.fullmatch(checksum):
        raise UserError(f"{key}: '{checksum}' is no checksum. After the #, write md5= or sha256= and all its digits.")
    entry = Entry(cache_dir, "download", {"version": VERSION, "file": checksum or url}, is_bulky=True)
    if not entry.is_filled():
        entry.fill(partial(_download, key, url, checksum), keep=_UNFINISHED)
    return (entry.folder / str(entry.result()["name"])).resolve()


def _download(key: str, url: str, checksum: str, folder: Path) -> dict[str, Any]:
    unfinished = folder / _UNFINISHED
    advice = f"Run again, or set {key} to a copy on disk."
    if not checksum:
        warn(f"{url} is not checked, since {key} does not end in #md5=… or #sha256=…")
    note(f"fetching {url}")
    with explaining_full_disk(unfinished):
        fetch(url, unfinished, advice)
    algorithm, _, expected = checksum.partition("=")
    if checksum and (found := file_digest(unfinished, algorithm)) != expected:
        unfinished.unlink()
        raise UserError(f"{url} has the checksum {found}, but {key} gives {expected}. It was discarded. {advice}")
    last_part = url.partition("?")[0].rpartition("/")[2]
    name = "file-" + re.sub(r"[^\w.-]", "_", last_part, flags=re.ASCII)[-100:]
    unfinished.rename(folder / name)
    return {"name": name}
