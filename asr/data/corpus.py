"""What a corpus in local/ provides."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from lhotse import MonoCut

from asr.errors import SettingError
from asr.text.lexicon import Lexicon


@dataclass(frozen=True)
class Corpus:
    """The fields of a subclass are its settings."""

    root: str | None = None  # a copy on disk; without it, `url` is downloaded
    train: str = "train"  # these three name parts of what `prepare` returns
    dev: str = "dev"
    test: str = "test"
    url: str | None = None  # a tar archive
    sha256: str | None = None  # of the archive
    content_sha256: str | None = None  # of the files in it, for hosts that pack an archive anew each time

    synthetic: ClassVar[bool] = False
    version: ClassVar[int] = 1  # raise it when `prepare` gives other results for the same files
    bundled: ClassVar[Path | None] = None  # the files, if they ship with the code

    def __post_init__(self) -> None:
        for name in "sha256", "content_sha256":
            if (value := getattr(self, name)) is not None and not re.fullmatch("[0-9a-f]{64}", value):
                raise SettingError(name, value, "64 lower-case hexadecimal digits, or null")
        if self.url is not None and not re.match("https?://.", self.url):
            raise SettingError("url", self.url, "an http or https address; for files on disk, set corpus.root")

    def inputs(self, root: Path) -> list[Path]:
        """Every file that `prepare`, `lexicon` or training reads. Their content keys the cache."""
        raise NotImplementedError

    def prepare(self, root: Path) -> dict[str, list[MonoCut]]:
        """The cuts of each part, with one supervision each."""
        raise NotImplementedError

    def lexicon(self, root: Path) -> Lexicon | None:
        return None
