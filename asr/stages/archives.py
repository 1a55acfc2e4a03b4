"""Unpacking tar archives, and showing several folders as one."""

import contextlib
import shutil
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from gzip import BadGzipFile
from pathlib import Path, PurePosixPath

from asr.errors import UserError
from asr.files import make_folder
from asr.stages.cache import fingerprint


def unpack(archive: Path, folder: Path, advance: Callable[[int], object]) -> None:
    """Unpack plain files only. `advance` gets the number of further bytes of the archive that are done."""
    folder.mkdir(parents=True, exist_ok=True)
    done = 0
    try:
        with archive.open("rb") as raw, tarfile.open(fileobj=raw) as tar:
            for member in tar:
                _unpack_member(tar, member, folder)
                advance(raw.tell() - done)
                done = raw.tell()
    except (tarfile.TarError, EOFError, zlib.error, BadGzipFile) as error:
        raise UserError(f"it is not a whole tar archive ({str(error).splitlines()[0]}).") from None


def _unpack_member(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    name = PurePosixPath(member.name)
    if name.is_absolute() or ".." in name.parts or not (member.isfile() or member.isdir()):
        raise UserError(f"the archive's '{member.name}' is not a plain file inside it.")
    if source := tar.extractfile(member):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as target:
            shutil.copyfileobj(source, target)


def join(folders: Sequence[Path], parent: Path) -> Path:
    """A new folder under `parent` that links to all that `folders` hold. Of files with one name, the first counts."""
    links = dict(_links([folder.resolve() for folder in folders], Path()))
    joined = parent / f"joined-{fingerprint({str(place): str(target) for place, target in links.items()})}"
    for place, target in links.items():
        make_folder((joined / place).parent, "cache_dir")
        with contextlib.suppress(FileExistsError):
            (joined / place).symlink_to(target)
    return joined.resolve()


def _links(folders: Sequence[Path], place: Path) -> Iterator[tuple[Path, Path]]:
    namesakes = defaultdict(list)
    for folder in folders:
        for path in folder.iterdir():
            namesakes[path.name].append(path)
    for name, paths in namesakes.items():
        if len(paths) > 1 and all(path.is_dir() for path in paths):
            yield from _links(paths, place / name)
        else:
            yield place / name, paths[0]
