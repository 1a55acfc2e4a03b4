"""Stage 0: fetch, check and unpack the corpus, unless it is on disk."""

import hashlib
import http.client
import shutil
import string
import tarfile
import time
import urllib.error
import urllib.parse
import urllib.request
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from asr.data.corpus import Corpus
from asr.errors import UserError
from asr.progress import bar, note, warn
from asr.stages.cache import Entry, file_sha256
from asr.stages.context import Context

VERSION = 1
_ARCHIVE = "archive.part"
_TRIES = 3  # in a row that get no further
_PAUSE_SECONDS = 1.0


def _entry(context: Context) -> Entry:
    corpus = context.settings.corpus
    if corpus.url is None:
        raise UserError("this corpus has no address to download it from. Set corpus.root to a copy on disk.")
    inputs = {"version": VERSION, "url": corpus.url, "sha256": corpus.sha256, "content_sha256": corpus.content_sha256}
    return Entry(context.cache_dir, "download", inputs)


def _on_disk(corpus: Corpus) -> Path | None:
    if corpus.root is None:
        return corpus.bundled
    root = Path(corpus.root).expanduser().resolve()
    if not root.is_dir():
        raise UserError(f"corpus.root: {root} is not a folder. Name the corpus's folder, or leave it out to download.")
    return root


def corpus_root(context: Context) -> Path:
    if root := _on_disk(context.settings.corpus):
        return root
    entry = _entry(context)
    return (entry.folder / str(entry.result()["root"])).resolve()


def run(context: Context) -> None:
    if root := _on_disk(context.settings.corpus):
        note(f"using {root}")
    else:
        _entry(context).fill(lambda folder: _download(context.settings.corpus, folder), keep=_ARCHIVE)


def _download(corpus: Corpus, folder: Path) -> dict[str, Any]:
    archive, url = folder / _ARCHIVE, str(corpus.url)
    if not (corpus.sha256 or corpus.content_sha256):
        warn(f"{url} is not checked: neither corpus.sha256 nor corpus.content_sha256 is set")
    fetch(url, archive)
    try:
        _verify("sha256", corpus.sha256 and file_sha256(archive), corpus)
        root = unpack(archive, folder / "files")
        _verify("content_sha256", corpus.content_sha256 and content_sha256(root), corpus)
    except UserError as error:
        archive.unlink()
        raise UserError(f"{url}: {error} It was discarded. Run again, or set corpus.root to a copy on disk.") from None
    archive.unlink()
    return {"root": str(root.relative_to(folder))}


def _verify(key: str, found: str | None, corpus: Corpus) -> None:
    if found != getattr(corpus, key):
        raise UserError(f"the download has the checksum {found}, but corpus.{key} is {getattr(corpus, key)}.")


def content_sha256(root: Path) -> str:
    """The SHA-256 of a `sha256sum` listing of all files, sorted by path."""
    names = sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
    return hashlib.sha256("".join(f"{file_sha256(root / name)}  {name}\n" for name in names).encode()).hexdigest()


def fetch(url: str, path: Path) -> None:
    """Complete `path` from `url`, going on from the bytes that are there."""
    path.touch()
    failures, furthest = 0, path.stat().st_size
    while True:
        try:
            _fetch_rest(url, path)
            return
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            size = path.stat().st_size
            failures, furthest = 0 if size > furthest else failures + 1, max(size, furthest)
            wrong_address = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if wrong_address or failures >= _TRIES:
                raise (UserError if wrong_address else OSError)(
                    f"cannot download {url} ({error}). Run again to resume, or set corpus.root to a copy on disk."
                ) from None
            warn(f"the download broke off after {size} bytes ({error}); trying again")
            time.sleep(_PAUSE_SECONDS * failures)


def _fetch_rest(url: str, path: Path) -> None:
    have = path.stat().st_size
    request = urllib.request.Request(
        urllib.parse.quote(url, safe=string.punctuation), headers={"Range": f"bytes={have}-"} if have else {}
    )
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left; the checks will tell if that is so
        raise
    if response.status != http.HTTPStatus.PARTIAL_CONTENT:  # the server cannot resume
        have = 0
    total = None if response.length is None else have + response.length
    with (
        response,
        path.open("ab" if have else "wb") as file,
        bar("download", total, "B", initial=have, unit_scale=True) as progress,
    ):
        while chunk := response.read1(2**20):
            progress.update(file.write(chunk))
    if total is not None and path.stat().st_size < total:
        raise ConnectionError("the server closed the connection early")


def unpack(archive: Path, folder: Path) -> Path:
    """Unpack plain files only. Returns the archive's single top folder if it has one, else `folder`."""
    folder.mkdir()
    try:
        progress = bar("unpack", archive.stat().st_size, "B", unit_scale=True)
        with progress, archive.open("rb") as raw, tarfile.open(fileobj=raw) as tar:
            for member in tar:
                _unpack_member(tar, member, folder)
                progress.update(raw.tell() - progress.n)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UserError(f"the download is not a whole tar archive ({str(error).splitlines()[0]}).") from None
    top = list(folder.iterdir())
    return top[0] if len(top) == 1 and top[0].is_dir() else folder


def _unpack_member(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    name = PurePosixPath(member.name)
    if name.is_absolute() or ".." in name.parts or not (member.isfile() or member.isdir()):
        raise UserError(f"the archive's '{member.name}' is not a plain file inside it.")
    if source := tar.extractfile(member):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as target:
            shutil.copyfileobj(source, target)
