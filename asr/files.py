"""Reading users' text files, and writing our own so that a crash leaves the old file whole."""

import codecs
import errno
import io
import json
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from asr.errors import UserError, explaining_full_disk

_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"
_READ_ONLY = errno.EACCES, errno.EPERM, errno.EROFS
_NOT_A_FOLDER = errno.ENOTDIR, errno.EEXIST
_BLOCK_BYTES = 2**20
_SPARE_BYTES = 2**16  # more than is left in the last block of a file, on any usual file system


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each line of a user's file that is not blank.

    The file may be gzipped. It is UTF-8, or UTF-16 or UTF-32 with a byte-order mark.
    """
    for number, line in enumerate(each_line(path), 1):
        if line := line.strip():
            yield number, line


def all_lines(
    path: Path, max_bytes: int | None = None, cure: str = "Split it.", max_characters: int | None = None
) -> list[str]:
    """Return every line of a user's text file, blank ones too, without the line ends.

    A file that is larger than `max_bytes`, before or after decompression, is refused, and `cure` says what to do.
    """
    if max_bytes is not None and _is_larger(path, max_bytes):
        raise UserError(f"{path}: is over the limit of {max_bytes / 2**20:g} MiB for one such file. {cure}")
    return list(each_line(path, max_characters))


def _is_larger(path: Path, max_bytes: int) -> bool:
    if not os.path.isfile(path):  # a pipe can be read only once
        return False
    if os.path.getsize(path) > max_bytes:
        return True
    size = 0
    with unpacked(path) as file:
        while size <= max_bytes and (block := file.read(_BLOCK_BYTES)):
            size += len(block)
    return size > max_bytes


def each_line(path: Path, max_characters: int | None = None) -> Iterator[str]:
    """Yield every line of a user's text file, blank ones too, without holding the file in memory.

    A line that is longer than `max_characters` is refused.
    """
    count = 0
    parts: list[str] = []  # of the line that has not ended yet

    def check_length(lines: list[str]) -> None:
        if max_characters is not None and max(map(len, lines)) > max_characters:
            number = count + next(index for index, line in enumerate(lines, 1) if len(line) > max_characters)
            raise UserError(
                f"{path}:{number}: the line is over the limit of {max_characters:,} characters. "
                "Put each utterance on a line of its own."
            )

    with closing(text_blocks(path)) as blocks:
        for text in blocks:
            parts.append(text)
            if max_characters is None and "\n" not in text:
                continue
            # str.splitlines would also split at form feeds and Unicode's separators, which editors do not count.
            lines = "".join(parts).split("\n")
            check_length(lines)
            parts = [lines.pop()]
            count += len(lines)
            # Files that were joined with cat have a byte-order mark at the start of each part.
            yield from (line.lstrip(_BYTE_ORDER_MARK) for line in lines)
    yield "".join(parts).removesuffix(_DOS_END_OF_FILE).lstrip(_BYTE_ORDER_MARK)


def text_blocks(path: Path) -> Generator[str, None, None]:
    """Yield the text of a user's file piece by piece, with every line end as a newline."""
    number = 1  # of the line in which the next piece begins
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    with unpacked(path) as file:
        block = file.read(_BLOCK_BYTES)
        # Despite its home, this function is not about JSON: it names the Unicode encoding from the first four bytes.
        decoder = codecs.getincrementaldecoder(json.detect_encoding(block))()
        while block:
            following = file.read(_BLOCK_BYTES)
            try:
                text = line_ends.decode(decoder.decode(block, final=not following), final=not following)
            except UnicodeDecodeError as error:
                valid_part = error.object[: error.start].decode(error.encoding, "replace")
                number += line_ends.decode(valid_part, final=True).count("\n")
                encoding = error.encoding.upper()
                raise UserError(f"{path}:{number}: not valid {encoding}. Save the file as UTF-8.") from None
            if "\0" in text:
                number += text.partition("\0")[0].count("\n")
                raise UserError(f"{path}:{number}: holds a NUL byte, so it is not UTF-8 text. Save the file as UTF-8.")
            number += text.count("\n")
            yield text
            block = following


def first_lines(path: Path, size: int) -> list[str]:
    """Return the lines in the first `size` bytes of a user's text, without reading the rest. The last may be cut off.

    This is for a look at a header, so bytes that are no text are left for `each_line` to report.
    """
    with unpacked(path) as file:
        content = file.read(size)
    text = content.decode(json.detect_encoding(content), "replace")
    return [line.lstrip(_BYTE_ORDER_MARK) for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")]


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open a user's file that may be compressed. Any error inside the block is taken for a fault of the file."""
    try:
        stored = path.open("rb")
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    # Given no name, xopen goes by the content, so a missing or wrong `.gz` makes no difference.
    with stored, open(stored.fileno(), "rb", closefd=False) as nameless:
        try:
            with xopen(nameless, "rb", threads=0) as file:
                yield file
        except UserError:
            raise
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
