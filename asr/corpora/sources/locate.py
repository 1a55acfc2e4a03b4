"""Finding the audio file that a path in a manifest refers to."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from asr.corpora.sources.rows import AUDIO_SUFFIXES, has_audio_suffix

_AUDIO_FOLDERS = ("clips", "wavs", "wav", "audio")  # where corpora such as Common Voice and LJSpeech keep audio
_DATA_ROOT = re.compile(r"^(\$\{?data_root\}?|\{data_root\})[/\\]")  # SpeechBrain's placeholder for the root


class Locator:
    """Finds the audio files that one manifest names.

    A relative path is tried from `root`, from the manifest's folder, from the working folder, and then from the usual
    audio folders inside the first two.
    """

    def __init__(self, manifest_folder: Path, root: str | None) -> None:
        given = [Path(root).expanduser()] if root else []
        inner = [folder / name for folder in (*given, manifest_folder) for name in _AUDIO_FOLDERS]
        self._bases = [str(base) for base in (*given, manifest_folder, Path.cwd(), *inner) if base.is_dir()]
        self._real_folders: dict[str, str] = {}
        self.found_with_other_suffix = 0  # a count of files

    def find(self, written: str) -> str | None:
        """Return the file's full path, which is the same however the manifest spells it, or None if it is missing."""
        name = os.path.expanduser(_DATA_ROOT.sub("", written))
        if found := self._first_existing([name]):
            return found
        # The manifest may have Windows's separators, or another Unicode form of accents than the file system has.
        spellings = list(dict.fromkeys(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")))
        if found := self._first_existing(spellings):
            return found
        stems = [each.rpartition(".")[0] if has_audio_suffix(each) else each for each in spellings]
        found = self._first_existing([f"{stem}.{suffix}" for suffix in AUDIO_SUFFIXES for stem in stems])
        if found and has_audio_suffix(name):
            self.found_with_other_suffix += 1
        return found

    def _first_existing(self, names: Sequence[str]) -> str | None:
        path = next(filter(os.path.isfile, self._candidates(names)), None)
        if path is None:
            return None
        folder, name = os.path.split(path)
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], name)

    def linked_folders(self) -> list[str]:
        """List the folders of the files found so far that were reached through a link, as they were spelt."""
        return [folder for folder, real in self._real_folders.items() if os.path.normpath(folder) != real]

    def _candidates(self, names: Sequence[str]) -> Iterator[str]:
        for name in names:
            yield from [name] if os.path.isabs(name) else (os.path.join(base, name) for base in self._bases)
