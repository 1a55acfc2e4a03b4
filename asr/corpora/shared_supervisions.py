"""Making one utterance of a supervision that several of lhotse's cuts hold.

`trim_to_supervisions` repeats a supervision in the cuts of those that it overlaps, and `cut_into_windows` in each
window that it reaches into. `to_mono` and `mix` keep its id for other audio, which is an utterance of its own.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from asr.corpora.sources.rows import Row, Source
from asr.corpora.sources.stored_rows import StoredRows
from asr.errors import some

_SAME_TIME_SECONDS = 0.005  # a cut's start and a supervision's are each rounded to a sample


class _Version(NamedTuple):
    """What tells one row of a supervision from another. Hashes stand in for what would take much memory."""

    text: int | None
    sound: int
    start: float
    end: float

    @classmethod
    def of(cls, row: Row) -> "_Version":
        text = None if row.text is None else hash(row.text)
        start, end = row.start or 0.0, row.end or 0.0
        if row.excerpt_of:  # a shard does not tell where in the recording its cut began
            return cls(text, hash(row.excerpt_of), 0.0, end - start)
        return cls(text, hash((row.audio, repr(row.made_from), row.channel)), start, end)

    def has_span_of(self, other: "_Version") -> bool:
        return max(abs(self.start - other.start), abs(self.end - other.end)) < _SAME_TIME_SECONDS


def without_repeats(sources: Iterable[Source]) -> list[Source]:
    """Return the sources of one set, in whose cuts each supervision is then only once."""
    shared = _SharedSupervisions()
    return [shared.merge(source) if source.has_cuts else source for source in sources]


class _SharedSupervisions:
    """Remembers the supervisions of one set, whose cuts may be in several manifests."""

    def __init__(self) -> None:
        self._versions: dict[str | None, tuple[_Version, ...]] = {}
        self._repeated: dict[str | None, None] = {}
        self._copies: list[str] = []

    def merge(self, source: Source) -> Source:
        """Return the source without repeated supervisions, and with an id of its own for each copy."""
        self._repeated.clear()
        self._copies.clear()
        rows = StoredRows(self._distinct(source.rows))
        warnings = []
        if self._repeated:
            warnings.append(
                f"{len(self._repeated)} supervisions are in several cuts of {source.path}, and each is used once: "
                f"{some(list(self._repeated), 3)}"
            )
        if self._copies:
            warnings.append(
                f"{len(self._copies)} supervisions of {source.path} repeat an earlier one with another channel or "
                f"other audio, and are utterances of their own: {some(self._copies, 3)}"
            )
        return replace(source, rows=rows, warnings=source.warnings + warnings)

    def _distinct(self, rows: Iterable[Row]) -> Iterator[Row]:
        unusable: dict[str | None, Row] = {}
        for row in rows:
            if row.fault or row.text is None:
                unusable.setdefault(row.id, row)
            elif self._admit(row):
                yield row
        # These come last, since another cut may hold the whole of a supervision that one has only a part of.
        for row in unusable.values():
            if row.id not in self._versions:
                self._versions[row.id] = (_Version.of(row),)
                yield row
            elif row.text is None and row.start is None:  # a window without speech, named like a supervision
                row.id = f"{row.id}-empty"
                yield from self._distinct([row])

    def _admit(self, row: Row) -> bool:
        """Tell whether a row is an utterance of its own, and rename it if it is a copy."""
        versions = self._versions.get(row.id, ())
        version = _Version.of(row)
        # An id that stands for two texts, or for two spans of one audio, is left for the check of the ids to refuse.
        if any(each.text is not None and each.text != version.text for each in versions):
            return True
        for each in versions:
            if each.sound != version.sound:
                continue
            if not each.has_span_of(version):
                return True
            self._repeated[row.id] = None
            return False
        self._versions[row.id] = (*versions, version)
        if versions:
            row.original = row.original or row.id
            row.id = f"{row.id}-copy{len(versions) + 1}"
            self._copies.append(row.id)
        return True
