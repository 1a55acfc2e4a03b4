"""Reading users' text files, and writing our own so that a crash leaves the old file whole."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from xopen import xopen

from asr.errors import UserError, explaining_full_disk

_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"
_READ_ONLY = errno.EACCES, errno.EPERM, errno.EROFS
_NOT_A_FOLDER = errno.ENOTDIR, errno.EEXIST
_SPARE_BYTES = 2**16  # more than is left in the last block of a file, on any usual file system


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each line of a user's file that is not blank.

    The file may be gzipped. It is UTF-8, or UTF-16 or UTF-32 with a byte-order mark.
    """
    for number, line in enumerate(all_lines(path), 1):
        if line := line.strip():
            yield number, line


def all_lines(path: Path, max_bytes: int | None = None, cure: str = "Split it.") -> list[str]:
    """Return every line of a user's text file, blank ones too, without the line ends.

    A file that is larger than `max_bytes`, before or after decompression, is refused, and `cure` says what to do.
    """
    content = _read_decompressed(path, max_bytes, cure)
    try:
        # Despite its home, this function is not about JSON: it names the Unicode encoding from the first four bytes.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        valid_part = error.object[: error.start].decode(error.encoding, "replace")
        number = len(_split_lines(valid_part))
        raise UserError(f"{path}:{number}: not valid {error.encoding.upper()}. Save the file as UTF-8.") from None
    if "\0" in text:
        number = len(_split_lines(text.partition("\0")[0]))
        raise UserError(f"{path}:{number}: holds a NUL byte, so it is not UTF-8 text. Save the file as UTF-8.")
    # Files that were joined with cat have a byte-order mark at the start of each part.
    return [line.lstrip(_BYTE_ORDER_MARK) for line in _split_lines(text.removesuffix(_DOS_END_OF_FILE))]


def _split_lines(text: str) -> list[str]:
    # str.splitlines would also split at form feeds and Unicode's separators, which editors do not count as lines.
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def first_lines(path: Path, size: int) -> list[str]:
    """Return the lines in the first `size` bytes of a user's text, without reading the rest. The last may be cut off.

    This is for a look at a header, so bytes that are no text are left for `all_lines` to report.
    """
    content = _unpack(path, size)
    text = content.decode(json.detect_encoding(content), "replace")
    return [line.lstrip(_BYTE_ORDER_MARK) for line in _split_lines(text)]


def _read_decompressed(path: Path, max_bytes: int | None, cure: str) -> bytes:
    if max_bytes is None:
        return _unpack(path, -1)
    if not (os.path.isfile(path) and os.path.getsize(path) > max_bytes):
        content = _unpack(path, max_bytes + 1)
        if len(content) <= max_bytes:
            return content
    raise UserError(f"{path}: is over the limit of {max_bytes / 2**20:g} MiB for one such file. {cure}")


def _unpack(path: Path, size: int) -> bytes:
    """Return the first `size` bytes of a file that may be compressed, or all of them if `size` is -1."""
    try:
        stored = path.open("rb")
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    # Given no name, xopen goes by the content, so a missing or wrong `.gz` makes no difference.
    with stored, open(stored.fileno(), "rb", closefd=False) as nameless:
        try:
            with xopen(nameless, "rb", threads=0) as file:
                return file.read(size)
        except Exception as error:  # each of the decompressors that xopen may choose has its own class of error
            raise UserError(f"{path}: cannot be unpacked ({error}). Restore the file.") from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once the block has succeeded.

    If the disk fills, the error names `path`.
    """
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    with explaining_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            with unless_read_only():
                scratch.unlink(missing_ok=True)


def check_room(path: Path) -> None:
    """Raise the `OSError` of a full disk if the file cannot grow.

    This gives the cause when a library or a program has failed to write the file, and does not tell why.
    """
    with path.open("ab") as file:
        size = file.tell()
        file.write(bytes(_SPARE_BYTES))
        file.truncate(size)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    """Write a binary file in one step."""
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file in one step, so that readers see either the old file or the new one."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write_json(path: Path, value: Any) -> None:
    """Write an indented JSON file in one step."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a JSON file that asr wrote. Raises `UserError` if it is damaged."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or remove its folder and run again.") from None


def read_memo(path: Path) -> dict[str, Any]:
    """Read a JSON object that only saves work. If the file is missing or damaged, the object is empty."""
    with suppress(OSError, UserError):
        content = read_json(path)
        if isinstance(content, dict):
            return content
    return {}


def check_format(path: Path, found: object, supported: int) -> None:
    """Refuse a stored file whose format version is newer than `supported`, or is not a version at all.

    Versions count from 1. An older version passes, and the caller migrates it.
    """
    if not isinstance(found, int | float) or isinstance(found, bool) or found < 1 or found % 1:
        raise UserError(
            f"{path} has no readable format version (found {found!r}), so it is damaged or was not written by asr. "
            "Restore it."
        )
    if found > supported:
        raise UserError(
            f"{path} has format version {found}, and this asr reads versions up to {supported}. Upgrade asr."
        )


def make_folder(path: Path, setting: str) -> None:
    """Make a folder and its parents. If that fails, the error names the `setting` that chose the path."""
    try:
        with explaining_full_disk(path):
            path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno is None:  # a full disk, which has been explained
            raise
        raise UserError(f"{setting}: cannot make the folder {path} ({error.strerror}). Choose another.") from None


@contextmanager
def unless_read_only() -> Iterator[None]:
    """Leave the block at the first write that is not allowed. This is for writes that only save work later."""
    try:
        yield
    except OSError as error:
        if error.errno not in _READ_ONLY + _NOT_A_FOLDER:
            raise


@contextmanager
def explaining_read_only_cache(cache_dir: Path, need: str) -> Iterator[None]:
    """Turn a refusal to write under `cache_dir` into a `UserError`. `need` says why something must be written."""
    try:
        yield
    except OSError as error:
        refused = Path(os.fsdecode(error.filename2 or error.filename or cache_dir)).resolve()
        root = cache_dir.resolve()
        is_of_cache = refused.is_relative_to(root) or root.is_relative_to(refused)
        if is_of_cache and error.errno in _READ_ONLY:
            raise UserError(
                f"{need}, but cache_dir={cache_dir} is read-only ({error.strerror}). Set another cache_dir, or have "
                "someone who may write there run this command with --stop-stage 3."
            ) from None
        if is_of_cache and error.errno in (*_NOT_A_FOLDER, errno.ENAMETOOLONG, errno.ELOOP):
            raise UserError(
                f"cache_dir: cannot make the folder {refused} ({error.strerror}). Choose another."
            ) from None
        raise
