"""Collects what is odd about a set's utterances, though they are usable, and words the warnings."""

from asr.corpora.clips import Clip
from asr.corpora.sources.rows import Row
from asr.errors import some

_MISMATCH_SECONDS = 0.5  # a stated duration that is further from the real one gets a warning


class Findings:
    """Is shown each usable row of a set once, and keeps only what a warning may need."""

    def __init__(self) -> None:
        self._lacking: dict[str | None, str] = {}
        self._longer: dict[str | None, str] = {}
        self._mismatched: list[str] = []
        self._blank_starts: list[str] = []
        self._texts: dict[int, dict[str, str]] = {}  # by channel and path, of rows that take a whole file
        self._shared: dict[tuple[str, int], None] = {}

    def add(self, row: Row, clip: Clip) -> None:
        probe = clip.probe
        if probe.stated_samples is not None:
            stated = probe.stated_samples / probe.sample_rate
            real = probe.samples / probe.sample_rate
            if real < stated:
                self._lacking[row.audio] = f"{row.audio} (by {1000 * (stated - real):.0f} ms)"
            else:
                self._longer[row.audio] = f"{row.audio} ({real:.2f} s, not {stated:.2f} s)"
        if row.stated_seconds and abs(row.stated_seconds - clip.duration) > _MISMATCH_SECONDS:
            self._mismatched.append(clip.id)
        if row.start is None:
            first_text = self._texts.setdefault(clip.channel, {}).setdefault(probe.path, clip.text)
            if first_text != clip.text:
                self._shared[probe.path, clip.channel] = None
        if row.start_is_blank:
            self._blank_starts.append(clip.id)

    def warnings(self) -> list[str]:
        def counted(names: list[str], what: str) -> list[str]:
            return [f"{len(names)} {what}: {some(names)}"] if names else []

        shared = (
            f"rows with different transcripts each take all of {some([path for path, _ in self._shared], 3)}. If they "
            "are segments of it, give their times in seconds, in columns named start and end."
        )
        return [
            *counted([*self._lacking.values()], "file(s) are slightly shorter than their headers state, and are kept"),
            *counted([*self._longer.values()], "file(s) hold more audio than their headers state, and are read whole"),
            *counted(self._mismatched, "files are not as long as their stated duration, and are used whole"),
            *([shared] if self._shared else []),
            *counted(self._blank_starts, "segments have an end but an empty start, and are taken to start at 0 s"),
        ]
