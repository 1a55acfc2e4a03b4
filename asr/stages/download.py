"""Stage 0: fetch, check and unpack the corpus, unless it is on disk."""

import hashlib
import http.client
import string
import time
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from asr.corpora.probe_store import audio_store
from asr.data.corpus import Corpus
from asr.errors import UserError
from asr.progress import bar, note, warn
from asr.stages.archives import join, unpack
from asr.stages.cache import Entry, content_digests, file_digest, file_sha256
from asr.stages.context import Context, once

VERSION = 1
_ARCHIVE = "archive.part"
_TRIES = 3  # in a row that get no further
_PAUSE_SECONDS = 1.0


def _downloads(context: Context) -> list[Entry]:
    """An entry for each archive, so that another choice of parts fetches only what is new."""
    corpus = context.settings.corpus
    if corpus.url is None:
        raise UserError("this corpus has no address to download it from. Set corpus.root to a copy on disk.")
    sources: list[dict[str, Any]] = [
        {"url": f"{corpus.url.rstrip('/')}/{archive.name}", "md5": archive.md5} for archive in corpus.archives()
    ]
    if sources and (corpus.sha256 or corpus.content_sha256):
        raise UserError("this corpus's archives have checksums of their own. Unset corpus.sha256 and content_sha256.")
    sources = sources or [{"url": corpus.url, "sha256": corpus.sha256, "content_sha256": corpus.content_sha256}]
    return [Entry(context.cache_dir, "download", {"version": VERSION, **source}) for source in sources]


def _on_disk(corpus: Corpus) -> Path | None:
    if corpus.root is None:
        return corpus.bundled
    root = Path(corpus.root).expanduser().resolve()
    if not root.is_dir():
        raise UserError(f"corpus.root: {root} is not a folder. Name the corpus's folder, or leave it out to download.")
    return root


@once
def _as_distributed(context: Context) -> Path:
    corpus = context.settings.corpus
    if corpus.names_its_files:
        root = audio_store(context.cache_dir)
    elif on_disk := _on_disk(corpus):
        root = on_disk
    else:
        folders = [entry.folder / str(entry.result()["root"]) for entry in _downloads(context)]
        root = join(folders, context.cache_dir / "download") if corpus.archives() else folders[0].resolve()
    return corpus.home(root)


@once
def _unpacking(context: Context) -> Entry | None:
    """The entry for the archives inside the corpus, if it has any."""
    root = _as_distributed(context)
    if not (packed := context.settings.corpus.packed(root)):
        return None
    digests = content_digests(context.cache_dir, root, packed)
    by_place = {path.relative_to(root).as_posix(): digests[str(path)] for path in packed}
    return Entry(context.cache_dir, "download", {"version": VERSION, "packed": by_place})


@once
def corpus_root(context: Context) -> Path:
    if not (entry := _unpacking(context)):
        return _as_distributed(context)
    return join([_as_distributed(context), entry.folder / entry.result()["root"]], context.cache_dir / "download")


def run(context: Context) -> None:
    if context.settings.corpus.names_its_files:
        note("there is nothing to download")
    elif root := _on_disk(context.settings.corpus):
        note(f"using {root}")
    else:
        for download in _downloads(context):
            download.fill(partial(_download, download.inputs), keep=_ARCHIVE)
    if entry := _unpacking(context):
        entry.fill(partial(_unpack_inner, _as_distributed(context), list(entry.inputs["packed"])))


def _unpack_inner(root: Path, places: list[str], folder: Path) -> dict[str, Any]:
    def unpack_one(place: str) -> None:
        try:
            unpack(root / place, (folder / "files" / place).parent, progress.update)
        except UserError as error:
            raise UserError(f"{(root / place).resolve()}: {error} Restore it.") from None

    size = sum((root / place).stat().st_size for place in places)
    with bar("unpack", size, "B", unit_scale=True) as progress, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(unpack_one, places))
    return {"root": "files"}


def _download(source: dict[str, Any], folder: Path) -> dict[str, Any]:
    archive, root, url = folder / _ARCHIVE, folder / "files", source["url"]
    if not any(source.get(key) for key in ("md5", "sha256", "content_sha256")):
        warn(f"{url} is not checked: neither corpus.sha256 nor corpus.content_sha256 is set")
    note(f"fetching {url}")
    fetch(url, archive)
    try:
        for algorithm, origin in ("md5", "the published MD5"), ("sha256", "corpus.sha256"):
            if source.get(algorithm):
                _verify(file_digest(archive, algorithm), source[algorithm], origin)
        with bar("unpack", archive.stat().st_size, "B", unit_scale=True) as progress:
            unpack(archive, root, progress.update)
        # A lone archive's top folder is the root; those of several are what they are joined by.
        if "md5" not in source and len(top := list(root.iterdir())) == 1 and top[0].is_dir():
            root = top[0]
        if source.get("content_sha256"):
            _verify(content_sha256(root), source["content_sha256"], "corpus.content_sha256")
    except UserError as error:
        archive.unlink()
        raise UserError(f"{url}: {error} It was discarded. Run again, or set corpus.root to a copy on disk.") from None
    archive.unlink()
    return {"root": str(root.relative_to(folder))}


def _verify(found: str, expected: str, origin: str) -> None:
    if found != expected:
        raise UserError(f"the download has the checksum {found}, but {origin} is {expected}.")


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
