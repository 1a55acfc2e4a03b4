"""Finding the file that a manifest means."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from asr.corpora.sources.rows import AUDIO_SUFFIXES, has_audio_suffix

_AUDIO_FOLDERS = ("clips", "wavs", "wav", "audio")  # Common Voice's, LJSpeech's, and the like
_DATA_ROOT = re.compile(r"^(\$\{?data_root\}?|\{data_root\})[/\\]")  # SpeechBrain's


class Locator:
    def __init__(self, manifest_folder: Path, root: str | None) -> None:
        given = [Path(root).expanduser()] if root else []
        inner = [folder / name for folder in (*given, manifest_folder) for name in _AUDIO_FOLDERS]
        self._bases = [str(base) for base in (*given, manifest_folder, Path.cwd(), *inner) if base.is_dir()]
        self._real_folder = cache(os.path.realpath)
        self.other_suffix = 0  # files that were found only under another suffix

    def find(self, written: str) -> str | None:
        """The full path, which is the same however the manifest spells it."""
        name = os.path.expanduser(_DATA_ROOT.sub("", written))
        if found := self._first([name]):
            return found
        # Windows's separators, and macOS's way of storing accents.
        spellings = list({unicodedata.normalize(form, name.replace("\\", "/")): 0 for form in ("NFC", "NFD")})
        if found := self._first(spellings):
            return found
        stems = [each.rpartition(".")[0] if has_audio_suffix(each) else each for each in spellings]
        found = self._first([f"{stem}.{suffix}" for suffix in AUDIO_SUFFIXES for stem in stems])
        self.other_suffix += bool(found) and has_audio_suffix(name)
        return found

    def _first(self, names: Sequence[str]) -> str | None:
        if not (path := next(filter(os.path.isfile, self._places(names)), None)):
            return None
        folder, name = os.path.split(path)
        return os.path.join(self._real_folder(folder), name)

    def _places(self, names: Sequence[str]) -> Iterator[str]:
        for name in names:
            yield from [name] if os.path.isabs(name) else (os.path.join(base, name) for base in self._bases)
