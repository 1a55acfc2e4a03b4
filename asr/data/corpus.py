"""The base class of corpora. Each corpus in local/ is a subclass that turns its files into lhotse cuts."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from asr.errors import SettingError
from asr.text.lexicon import Lexicon

if TYPE_CHECKING:  # the settings import this module, and reading them must not load lhotse
    from lhotse import MonoCut


class Archive(NamedTuple):
    """One of several tar archives in which a corpus is published."""

    name: str  # its address, relative to corpus.url
    md5: str


class Remark(NamedTuple):
    """A message about the corpus, which is printed whenever the prepare stage runs."""

    message: str
    left_out: Sequence[str] = ()  # ids of unused utterances; they are listed in a file, and make the message a warning


class Inputs(list[str]):
    """The files of a corpus, with further paths to watch. `inputs` may return this in place of a list.

    Args:
        files: Every file whose content matters.
        consulted: Other files and folders in which a change may alter that list, or the content of a file in it.
    """

    def __init__(self, files: Iterable[str], consulted: Iterable[str]) -> None:
        super().__init__(files)
        self.consulted = list(consulted)


class Parts(dict[str, Sequence["MonoCut"]]):
    """The cuts of each part, with a report on how they were chosen. `prepare` may return this in place of a dict.

    Args:
        cuts: The cuts of each part, by the part's name.
        set_aside: For each set, the id of every utterance that is in no part, with the reason.
        notes: Messages to print.
        warnings: Messages to print as warnings.
        sources: For each training cut, the place of its corpus among those that `Corpus.mixture` lists.
    """

    def __init__(
        self,
        cuts: Mapping[str, Sequence["MonoCut"]],
        set_aside: Mapping[str, Sequence[tuple[str, str]]],
        notes: Sequence[str] = (),
        warnings: Sequence[str] = (),
        sources: Sequence[int] = (),
    ) -> None:
        super().__init__(cuts)
        self.set_aside = set_aside
        self.notes = notes
        self.warnings = warnings
        self.sources = sources


@dataclass(frozen=True)
class Corpus:
    """A speech corpus: where its files are, and how they become lhotse cuts. A subclass's fields are its settings.

    Attributes:
        root: The folder of a copy of the corpus on disk. If it is null, the corpus is downloaded from `url`.
        train: The part of the corpus that the model is trained on.
        dev: The part of the corpus that is used for validation.
        test: The part of the corpus that is used only for the final scores.
        url: The http or https address of the corpus's tar archive, or of the folder that holds its several archives.
        sha256: The SHA-256 checksum that the downloaded archive must have.
        content_sha256: The checksum that the unpacked files must have, for hosts that pack the archive anew for each
            download. It is the SHA-256 of their `sha256sum` listing, sorted by path.
        check_all: Whether to check every recording at the start, though the corpus is large and is in the cache.
    """

    root: str | None = None
    train: str = "train"
    dev: str = "dev"
    test: str = "test"
    url: str | None = None
    sha256: str | None = None
    content_sha256: str | None = None
    check_all: bool = field(default=False, kw_only=True)

    synthetic: ClassVar[bool] = False  # whether the speech is synthesised, which reports then point out
    version: ClassVar[int] = 1  # raise it when `prepare` gives other results for the same files
    bundled: ClassVar[Path | None] = None  # the folder of the files, if they ship with the code
    # Whether the settings hold the paths of the files. The `root` that the methods get is then a folder in the cache.
    names_its_files: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in "sha256", "content_sha256":
            value = getattr(self, name)
            if value is not None and not re.fullmatch("[0-9a-f]{64}", value):
                raise SettingError(name, value, "64 lower-case hexadecimal digits, or null")
        if self.url is not None and not re.match("https?://.", self.url):
            raise SettingError("url", self.url, "an http or https address; for files on disk, set corpus.root")

    def for_started_run(self, set_aside: Mapping[str, Mapping[str, str]]) -> Self:
        """Return the corpus as a run must see it that has started without some of its utterances.

        `set_aside` holds, for each set, the reason for each id that the run has set aside.
        """
        return self

    def mixture(self) -> list[tuple[str, float]]:
        """List the name and the weight of each corpus in the training set, if the user has weighted them."""
        return []

    def archives(self) -> list[Archive]:
        """List the archives to download, if `url` is not itself one. They are unpacked into one root."""
        return []

    def part(self, name: str) -> str:
        """Return the name of the part that serves as the set "train", "dev" or "test"."""
        return str(getattr(self, name))

    def usual_spelling(self, name: str) -> str:
        """Return the setting "train", "dev" or "test" in one spelling for all that mean the same, for cache keys."""
        return "+".join(PurePath(part).as_posix() for part in str(getattr(self, name)).split("+"))

    def normalise(self, text: str) -> str:
        """Normalise text as `prepare` normalises transcripts. It is applied to a language model's text too."""
        return text

    def normalisation(self) -> dict[str, str]:
        """Return the settings on which `normalise` depends, for the cache keys."""
        return {}

    def home(self, root: Path) -> Path:
        """Turn the folder that the user named into the `root` that the other methods get."""
        return root

    def packed(self, root: Path) -> list[Path]:
        """List the tar archives inside the corpus.

        They are unpacked into the cache, and the other methods get a `root` in which the files appear beside them.
        """
        return []

    def inputs(self, root: Path) -> Sequence[Path | str]:
        """List every file that `prepare`, `lexicon` or training reads. A change in one invalidates the cache."""
        raise NotImplementedError

    def prepare(self, root: Path) -> Mapping[str, Sequence["MonoCut"]]:
        """Return the cuts of each part of the corpus. Each cut has exactly one supervision."""
        raise NotImplementedError

    def remarks(self, root: Path, parts: Mapping[str, Sequence["MonoCut"]]) -> list[Remark]:
        """List what the user should know about the `parts` that `prepare` returned."""
        return []

    def lexicon(self, root: Path) -> Lexicon | None:
        """Return the pronunciation lexicon that comes with the corpus, if there is one."""
        return None
