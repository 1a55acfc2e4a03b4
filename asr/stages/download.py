"""Stage 0: fetch, check and unpack the corpus, and fetch the lexicon and language models, unless they are on disk."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from asr.corpora.fetch import fetch
from asr.corpora.probe_store import audio_store
from asr.data.corpus import Corpus
from asr.errors import UserError, explaining_full_disk
from asr.integrity import FileState, file_digest, file_sha256
from asr.progress import bar, note, warn
from asr.runs.cache import Entry
from asr.runs.cache_digests import file_states
from asr.runs.named_files import is_address, named_file
from asr.stages import quick_start
from asr.stages.archives import check_python_can_unpack, join, unpack
from asr.stages.context import Context, once

VERSION = 1
_ARCHIVE = "archive.part"


@once
def _downloads(context: Context) -> list[Entry]:
    """Return a cache entry for each archive, so that another choice of parts fetches only what is new."""
    corpus = context.settings.corpus
    if corpus.url is None:
        raise UserError("this corpus has no address to download it from. Set corpus.root to a copy on disk.")
    sources: list[dict[str, Any]] = [
        {"url": f"{corpus.url.rstrip('/')}/{archive.name}", "md5": archive.md5} for archive in corpus.archives()
    ]
    if sources and (corpus.sha256 or corpus.content_sha256):
        raise UserError("this corpus's archives have checksums of their own. Unset corpus.sha256 and content_sha256.")
    sources = sources or [{"url": corpus.url, "sha256": corpus.sha256, "content_sha256": corpus.content_sha256}]
    return [Entry(context.cache_dir, "download", {"version": VERSION, **source}, is_bulky=True) for source in sources]


def _on_disk(corpus: Corpus) -> Path | None:
    """Return the folder of a corpus that needs no download."""
    if corpus.root is None:
        return corpus.bundled
    root = Path(corpus.root).expanduser().resolve()
    if not root.is_dir():
        raise UserError(f"corpus.root: {root} is not a folder. Name the corpus's folder, or leave it out to download.")
    return root


@once
def _as_distributed(context: Context) -> Path:
    """Return the corpus's folder as it is published, before any archives inside it are unpacked."""
    corpus = context.settings.corpus
    if corpus.names_its_files:
        root = audio_store(context.cache_dir)
    elif on_disk := _on_disk(corpus):
        root = on_disk
    else:
        folders = [entry.folder / str(entry.result()["root"]) for entry in _downloads(context)]
        root = join(folders, context.cache_dir) if corpus.archives() else folders[0].resolve()
    return corpus.home(root)


@once
def _packed(context: Context) -> Mapping[str, FileState]:
    """Return the stamp and the SHA-256 of each archive inside the corpus, by its full path."""
    root = _as_distributed(context)
    archives = context.settings.corpus.packed(root)
    return file_states(context.cache_dir, root, archives) if archives else {}


@once
def _unpacking(context: Context) -> Entry | None:
    """Return the cache entry for the archives inside the corpus, if it has any."""
    packed = _packed(context)
    if not packed:
        return None
    root = _as_distributed(context)
    digests_by_name = {Path(file).relative_to(root).as_posix(): state.digest for file, state in packed.items()}
    return Entry(context.cache_dir, "download", {"version": VERSION, "packed": digests_by_name}, is_bulky=True)


@once
def corpus_root(context: Context) -> Path:
    """Return the folder that the corpus's `inputs` and `prepare` read from."""
    entry = _unpacking(context)
    if entry is None:
        return _as_distributed(context)
    return join([_as_distributed(context), entry.folder / entry.result()["root"]], context.cache_dir)


def run(context: Context) -> None:
    """Download and unpack whatever the run needs that is not yet in the cache."""
    addresses = {key: name for key, name in context.family.named_files().items() if is_address(name)}
    for key, address in addresses.items():
        note(f"{key} is {named_file(context.cache_dir, key, address)}")
    if not context.settings.corpus.names_its_files and quick_start.last_check(context):
        note("the corpus is prepared, and shows no sign of a change")
        return
    if context.settings.corpus.names_its_files:
        if not addresses:
            note("there is nothing to download")
    elif root := _on_disk(context.settings.corpus):
        note(f"using {root}")
    else:
        for download in _downloads(context):
            download.fill(partial(_download, download.inputs), keep=_ARCHIVE)
    if entry := _unpacking(context):
        sources = {file: state.stamp for file, state in _packed(context).items()}
        entry.fill(partial(_unpack_inner, _as_distributed(context), list(entry.inputs["packed"])), sources=sources)


def _unpack_inner(root: Path, names: list[str], folder: Path) -> dict[str, Any]:
    def unpack_one(name: str) -> None:
        try:
            unpack(root / name, (folder / "files" / name).parent, progress.update)
        except UserError as error:
            raise UserError(f"{(root / name).resolve()}: {error} Restore it.") from None

    check_python_can_unpack()
    size = sum((root / name).stat().st_size for name in names)
    with bar("unpack", size, "B", unit_scale=True) as progress, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(unpack_one, names))
    return {"root": "files"}


def _download(source: dict[str, Any], folder: Path) -> dict[str, Any]:
    check_python_can_unpack()
    archive = folder / _ARCHIVE
    root = folder / "files"
    url = source["url"]
    if not any(source.get(key) for key in ("md5", "sha256", "content_sha256")):
        warn(f"{url} is not checked: neither corpus.sha256 nor corpus.content_sha256 is set")
    note(f"fetching {url}")
    with explaining_full_disk(archive):
        fetch(url, archive)
    try:
        for algorithm, origin in ("md5", "the published MD5"), ("sha256", "corpus.sha256"):
            if source.get(algorithm):
                _verify(file_digest(archive, algorithm), source[algorithm], origin)
        with bar("unpack", archive.stat().st_size, "B", unit_scale=True) as progress:
            unpack(archive, root, progress.update)
        # The top folder of a corpus's only archive is the root. Several archives keep theirs, and are merged by them.
        is_only_archive = "md5" not in source
        top_level = list(root.iterdir())
        if is_only_archive and len(top_level) == 1 and top_level[0].is_dir():
            root = top_level[0]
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
    """Return the SHA-256 of a `sha256sum` listing of all files, sorted by path."""
    names = sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
    return hashlib.sha256("".join(f"{file_sha256(root / name)}  {name}\n" for name in names).encode()).hexdigest()
