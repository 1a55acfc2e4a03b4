"""Unpacking tar archives, and showing several folders as one."""

import contextlib
import platform
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from gzip import BadGzipFile
from pathlib import Path

from asr.errors import UserError, explaining_full_disk
from asr.files import explaining_read_only_cache
from asr.runs.cache import fingerprint


def check_python_can_unpack() -> None:
    """Refuse a Python whose `tarfile` lacks the filter that keeps an archive's files inside their folder."""
    if not hasattr(tarfile, "data_filter"):
        raise UserError(
            f"unpacking a corpus safely needs Python 3.11.4 or later, and this is {platform.python_version()}. "
            "Upgrade Python, or unpack the corpus yourself and set corpus.root to its folder."
        )


def unpack(archive: Path, folder: Path, advance: Callable[[int], object]) -> None:
    """Unpack a tar archive of plain files into `folder`. `advance` is told how many more of its bytes are done."""
    folder.mkdir(parents=True, exist_ok=True)
    done = 0
    try:
        with archive.open("rb") as file, tarfile.open(fileobj=file) as tar:
            for member in tar:
                with explaining_full_disk(folder / member.name):
                    tar.extract(member, folder, set_attrs=False, filter=_plain_files_only)
                advance(file.tell() - done)
                done = file.tell()
    except tarfile.FilterError as error:
        raise UserError(f"the archive's '{error.tarinfo.name}' is not a plain file inside it.") from None
    except (tarfile.TarError, EOFError, zlib.error, BadGzipFile) as error:
        raise UserError(f"it is not a whole tar archive ({str(error).splitlines()[0]}).") from None


def _plain_files_only(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo:
    # The data filter allows links, and before Python 3.11.13 a chain of them could lead out of the folder.
    if not (member.isfile() or member.isdir()):
        raise tarfile.SpecialFileError(member)
    member = tarfile.data_filter(member, folder)
    # tarfile would fail if another thread, unpacking another archive, made the same folder at the same moment.
    Path(folder, member.name).parent.mkdir(parents=True, exist_ok=True)
    return member


def join(folders: Sequence[Path], cache_dir: Path) -> Path:
    """Make a folder in the cache with links to everything in `folders`, and return it.

    Subfolders of the same name are merged. Of files with the same name, the one in the earliest folder is linked.
    """
    links = dict(_links([folder.resolve() for folder in folders], Path()))
    key = fingerprint({str(link): str(target) for link, target in links.items()})
    joined = cache_dir / "download" / f"joined-{key}"
    with explaining_read_only_cache(cache_dir, f"{joined} has yet to be made"):
        for link, target in links.items():
            (joined / link).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (joined / link).symlink_to(target)
    return joined.resolve()


def _links(folders: Sequence[Path], prefix: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the relative path and the target of each link that is needed to merge `folders`."""
    paths_by_name = defaultdict(list)
    for folder in folders:
        for path in folder.iterdir():
            paths_by_name[path.name].append(path)
    for name, paths in paths_by_name.items():
        if len(paths) > 1 and all(path.is_dir() for path in paths):
            yield from _links(paths, prefix / name)
        else:
            yield prefix / name, paths[0]
