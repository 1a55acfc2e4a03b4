"""Finds where each recording lies in a tar shard, and what it holds. A shard is read through only once for that."""

import io
import os
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import soundfile

from asr.audio.members import Member, checksum_of
from asr.audio.probe import Probe, loudest_if_first_is_quiet
from asr.audio.sndfile import SequentialFile, explain, read_blocks
from asr.corpora.probe_store import short_hash
from asr.errors import UserError
from asr.integrity import Stamp
from asr.memos import read_shared_memo, write_shared_memo
from asr.processes import map_slow

FORMAT = 1  # of the memo, in whose name it stands
MAX_MEMBER_BYTES = 2**28  # a member is read whole for each of its utterances
_NOT_AUDIO = ("json", "nometa")
_NO_AUDIO = "nodata"
_TRUSTED_SUBTYPES = ("PCM", "ULAW", "ALAW", "OPUS", "VORBIS")  # decoding these would reveal no damage, but in FLAC
_SHARDS_AT_A_TIME = 256


class Entry(NamedTuple):
    """One recording in a shard. The memo stores these fields in this order."""

    cut: str  # the id of its cut
    offset: int
    size: int
    checksum: str = ""
    fault: str | None = None
    holds: Sequence[int] = ()  # its channels, sample rate, samples and main channel, if libsndfile can read it

    def member(self, shard: str) -> Member:
        return Member(shard, self.offset, self.size, self.checksum)

    def probe(self, shard: str) -> Probe | None:
        """Describe the recording, if it can be read in place."""
        return Probe(self.member(shard).address, *self.holds) if self.holds else None


def indexes(shards: Sequence[str], store: Path | None) -> Iterator[list[Entry]]:
    """Yield the entries of each shard. Those that `store` does not know yet are read on all cores."""
    for first in range(0, len(shards), _SHARDS_AT_A_TIME):
        group = shards[first : first + _SHARDS_AT_A_TIME]
        known = {shard: _stored(shard, store) for shard in group}
        new = [shard for shard in group if known[shard] is None]
        # libsndfile's MP3 decoder reports flaws on standard error, without a file's name.
        found = dict(zip(new, map_slow("indexing shards", partial(_index, store), new, is_noisy=True), strict=True))
        yield from (known[shard] or found.get(shard, []) for shard in group)


def _memo(shard: str, store: Path) -> Path:
    return store / "shards" / f"{short_hash([FORMAT, shard])}.json"


def _stored(shard: str, store: Path | None) -> list[Entry] | None:
    stored = read_shared_memo(_memo(shard, store)) if store else {}
    if not stored or not os.path.exists(shard) or stored.get("stamp") != list(Stamp.of(shard)):
        return None
    return [Entry(*fields) for fields in stored["entries"]]


def _index(store: Path | None, shard: str) -> list[Entry]:
    try:
        stamp = Stamp.of(shard)
        with open(shard, "rb") as file:
            entries = list(_entries(file, stamp.size))
    except tarfile.TarError as error:
        raise UserError(
            f"{shard} is cut short, damaged or no plain tar file ({error}). Restore it, or unpack it if it is gzipped."
        ) from None
    except OSError as error:
        raise UserError(f"{shard} cannot be read ({error.strerror}). Restore it.") from None
    if store:
        write_shared_memo(_memo(shard, store), {"stamp": stamp, "entries": entries})
    return entries


def _entries(file: IO[bytes], shard_bytes: int) -> Iterator[Entry]:
    with tarfile.open(fileobj=file, mode="r:") as tar:
        for header in tar:
            cut, _, suffix = header.name.removeprefix("./").rpartition(".")
            if not header.isfile() or suffix in _NOT_AUDIO or os.path.basename(header.name).startswith("._"):
                continue
            entry = Entry(cut, header.offset_data, header.size)
            if entry.offset + entry.size > shard_bytes:
                raise tarfile.ReadError(f"it ends inside {header.name}")
            if suffix == _NO_AUDIO or not entry.size:
                yield entry._replace(fault="is empty")
            elif entry.size > MAX_MEMBER_BYTES:
                limit = f"{MAX_MEMBER_BYTES // 2**20} MiB"
                yield entry._replace(fault=f"is over the limit of {limit}: trim the cuts before you write shards")
            else:
                file.seek(entry.offset)
                yield _described(entry, file.read(entry.size))
        # tarfile takes a damaged header for the end of the archive.
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"there is neither a header nor the mark of its end at byte {tar.offset}")


def _described(entry: Entry, content: bytes) -> Entry:
    entry = entry._replace(checksum=checksum_of(content))
    try:
        audio = SequentialFile(io.BytesIO(content))
    except soundfile.LibsndfileError:
        return entry
    with audio:
        if audio.channels == 1 and audio.format != "FLAC" and audio.subtype.startswith(_TRUSTED_SUBTYPES):
            return entry._replace(holds=(1, audio.samplerate, audio.frames, 0))
        samples = 0
        energy = np.zeros(audio.channels)
        try:
            for block in read_blocks(audio, "float32"):
                samples += len(block)
                energy += block.var(0) * len(block)
        except soundfile.LibsndfileError as error:
            return entry._replace(fault=f"is damaged ({explain(error)})")
        if not np.isfinite(energy).all():
            return entry._replace(fault="holds samples that are not finite")
        return entry._replace(holds=(audio.channels, audio.samplerate, samples, loudest_if_first_is_quiet(energy)))
