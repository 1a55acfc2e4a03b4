"""Finds the file of `decode.hotwords`, and keeps a copy of it in the run's folder."""

from pathlib import Path

from asr.errors import UserError
from asr.integrity import file_sha256
from asr.runs import RunFolder
from asr.runs.kept import KeptLm
from asr.search import DecodeSettings

_KEPT_FOLDER = "hotwords"
_KEPT_FILE = "phrases.txt"


def is_used(decode: DecodeSettings) -> bool:
    """Return whether the settings ask for hotwords."""
    return bool(decode.hotwords) and decode.method == "beam"


def find(decode: DecodeSettings, folder: RunFolder | None = None) -> Path:
    """Return the file. If that of the run in `folder` is gone, return the folder's copy of it."""
    path = Path(str(decode.hotwords)).expanduser()
    if path.is_file():
        return path
    if folder is not None and folder.read_config()["decode"].get("hotwords") == decode.hotwords:
        kept = KeptLm(folder, _KEPT_FOLDER)
        if kept.key():
            return kept.folder / _KEPT_FILE
    raise UserError(f"decode.hotwords: {path} is not a file. Give a file with a phrase on each line, or null.")


def keep(decode: DecodeSettings, folder: RunFolder) -> None:
    """Copy the file into the run's folder, for `find`."""
    kept = KeptLm(folder, _KEPT_FOLDER)
    if is_used(decode):
        path = find(decode, folder)
        kept.keep(file_sha256(path), {_KEPT_FILE: path})
    else:
        kept.discard()
