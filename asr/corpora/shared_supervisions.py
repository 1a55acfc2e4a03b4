"""Making one utterance of a supervision that several of lhotse's cuts hold.

`trim_to_supervisions` repeats a supervision in the cuts of those that it overlaps, and `cut_into_windows` in each
window that it reaches into. `to_mono` and `mix` keep its id for other audio, which is an utterance of its own.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from asr.corpora.sources.rows import Row, Source
from asr.errors import some

_SAME_TIME_SECONDS = 0.005  # a cut's start and a supervision's are each rounded to a sample


class SharedSupervisions:
    """Remembers the supervisions of one set, whose cuts may be in several manifests."""

    def __init__(self) -> None:
        self._versions: dict[str | None, list[Row]] = {}
        self._repeated: dict[str | None, None] = {}
        self._copies: list[str] = []

    def merge(self, source: Source) -> Source:
        """Return the source without repeated supervisions, and with an id of its own for each copy."""
        self._repeated.clear()
        self._copies.clear()
        rows = list(self._distinct(source.rows))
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
                self._versions[row.id] = [row]
                yield row
            elif row.text is None and row.start is None:  # a window without speech, named like a supervision
                row.id = f"{row.id}-empty"
                yield from self._distinct([row])

    def _admit(self, row: Row) -> bool:
        """Tell whether a row is an utterance of its own, and rename it if it is a copy."""
        versions = self._versions.setdefault(row.id, [])
        # An id that stands for two texts, or for two spans of one audio, is left for the check of the ids to refuse.
        if any(each.text is not None and each.text != row.text for each in versions):
            return True
        for each in versions:
            if (each.audio, each.made_from, each.channel) != (row.audio, row.made_from, row.channel):
                continue
            if not _have_same_span(each, row):
                return True
            self._repeated[row.id] = None
            return False
        versions.append(row)
        if len(versions) > 1:
            row.original = row.original or row.id
            row.id = f"{row.id}-copy{len(versions)}"
            self._copies.append(row.id)
        return True


def _have_same_span(one: Row, other: Row) -> bool:
    times = (one.start, other.start), (one.end, other.end)
    return all(abs((first or 0.0) - (second or 0.0)) < _SAME_TIME_SECONDS for first, second in times)
