"""The checksums of the lang in a run's folder. A wrong token or pdf there would give wrong words and no error."""

import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from asr.files import atomic, check_format, read_memo, write_json
from asr.integrity import DamagedFile, file_sha256, starts_with_zeros
from asr.progress import warn

FORMAT = 1
_NAME = "checksums.json"


def write_checksums(folder: Path, names: Iterable[str]) -> None:
    """Store the checksums of those of the named files that the lang in `folder` has."""
    checksums = {name: file_sha256(folder / name) for name in names if (folder / name).exists()}
    write_json(folder / _NAME, {"format": FORMAT, "sha256": checksums})


def verify_checksums(folder: Path) -> None:
    """Raise `DamagedFile` if a file of the lang has changed. A lang that was stored without checksums passes."""
    for name, checksum in _stored_checksums(folder).items():
        path = folder / name
        if not path.is_file():
            raise DamagedFile(path, "is missing")
        if file_sha256(path) != checksum:
            raise DamagedFile(path, f"is damaged: it does not fit its checksum in {_NAME}")


def restore(folder: Path, damaged: Path, write_lang: Callable[[Path], None]) -> bool:
    """Write the lang with the `damaged` file anew, unless it was another lang. Return whether that was done."""
    with tempfile.TemporaryDirectory() as name:
        fresh = Path(name)
        write_lang(fresh)
        if not _was_the_same(folder, damaged, _stored_checksums(fresh)):
            return False
        for path in fresh.iterdir():
            with atomic(folder / path.name) as scratch:
                shutil.copyfile(path, scratch)
    return True


def _was_the_same(folder: Path, damaged: Path, checksums: dict[str, str]) -> bool:
    """Return whether a damaged lang had these checksums. If it has none of its own, its other files must have them."""
    if stored := _stored_checksums(folder):
        return stored == checksums
    others = [folder / name for name in checksums if folder / name != damaged]
    readable = [path for path in others if path.is_file() and path.stat().st_size and not starts_with_zeros(path)]
    return all(file_sha256(path) == checksums[path.name] for path in readable)


def _stored_checksums(folder: Path) -> dict[str, str]:
    path = folder / _NAME
    if not path.exists():
        return {}
    record = read_memo(path)
    if "format" in record:
        check_format(path, record["format"], FORMAT)
    if not isinstance(record.get("sha256"), dict):
        warn(f"{path} is damaged, so the files beside it cannot be verified. Restore it, or remove it.")
        return {}
    return dict(record["sha256"])
