"""What a run's folder keeps beside its weights and its lang, so that it can transcribe without corpus or cache."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from asr.errors import UserError
from asr.files import atomic, write_json
from asr.inference.pieces import Lengths
from asr.integrity import file_sha256
from asr.runs.folder import RunFolder
from asr.runs.migrations import current_format, read_record

KEEPING_CURE = "Repeat the run's `asr run` command with --stage decode, which adds it"
_UNKNOWN_LENGTHS = Lengths(typical=4.0, longest=36.0)  # for a folder without lengths.json
_MOST_BYTES_COPIED = 2**26


def _read(kind: str, path: Path, *keys: str) -> dict[str, Any]:
    record = read_record(kind, path)
    if record and not record.keys() >= set(keys):
        raise UserError(f"{path} is damaged. Restore it, or remove it and run with --stage decode.")
    return record


def keep_lengths(folder: RunFolder, lengths: Lengths) -> None:
    """Store the lengths of the corpus's utterances, by which long recordings are cut."""
    write_json(folder.lang / "lengths.json", {"format": current_format("lengths")} | lengths._asdict())


def kept_lengths(folder: RunFolder) -> Lengths:
    """Read the lengths of the corpus's utterances, by which long recordings are cut."""
    record = _read("lengths", folder.lang / "lengths.json", "typical", "longest")
    return Lengths(record["typical"], record["longest"]) if record else _UNKNOWN_LENGTHS


class KeptLm:
    """A copy of the language model of the last decoding: a chain model's graph, or a transducer's n-gram."""

    def __init__(self, folder: RunFolder, name: str = "lm") -> None:
        self.folder = folder.lang / name
        self._record = self.folder / "source.json"

    @classmethod
    def for_rescoring(cls, folder: RunFolder) -> "KeptLm":
        """Return the copy of the n-gram that lattices are rescored with."""
        return cls(folder, "rescoring")

    def is_expected(self) -> bool:
        """Return whether a copy has been made and not discarded, even if it is no longer whole."""
        return self._record.exists()

    def holds(self, name: str) -> bool:
        """Return whether a file of this name belongs to the copy."""
        return name in _read("language model", self._record, "sizes").get("sizes", {})

    def claimed_key(self) -> str | None:
        """Return the fingerprint of the kept language model, without checking its files."""
        return _read("language model", self._record, "key").get("key")

    def key(self) -> str | None:
        """Return the fingerprint of the kept language model, or None if there is no whole copy."""
        record = _read("language model", self._record, "key", "sizes")
        for name, size in record.get("sizes", {}).items():
            path = self.folder / name
            if not path.is_file() or path.stat().st_size != size:
                return None
        # The search trusts a graph's numbers, so damage could crash it. The first release stored no checksums.
        if any(file_sha256(self.folder / name) != digest for name, digest in record.get("sha256", {}).items()):
            return None
        return record.get("key")

    def keep(self, key: str, files: Mapping[str, Path], may_link: bool = False) -> None:
        """Copy these files into the run's folder under their new names, unless `key` is already kept.

        With `may_link`, a large file gets a second name where the file system allows it, and so takes no more room.
        """
        if self.key() == key:
            return
        self._record.unlink(missing_ok=True)
        for name, source in files.items():
            with atomic(self.folder / name) as scratch:
                if may_link and source.stat().st_size > _MOST_BYTES_COPIED and os.access(source, os.W_OK):
                    with suppress(OSError):
                        scratch.hardlink_to(source)
                if not scratch.exists():
                    shutil.copyfile(source, scratch)
        sizes = {name: (self.folder / name).stat().st_size for name in files}
        digests = {name: file_sha256(self.folder / name) for name in files}
        record = {"format": current_format("language model"), "key": key, "sizes": sizes, "sha256": digests}
        write_json(self._record, record)

    def discard(self) -> None:
        """Mark the copy as unused. Its files stay: they may be the last copy, which a later call may name."""
        self._record.unlink(missing_ok=True)
