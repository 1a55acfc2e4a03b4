"""How the first release read audio, which is corpus.audio_rules=1. A run goes on with the rules that it began with."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from asr.audio.faults import AudioFault
from asr.audio.probe import Probe
from asr.corpora.locating import Found, LocatedSet
from asr.corpora.sources.rows import Row, Source
from asr.corpora.sources.stored_rows import StoredRows

AUDIO_RULES = 2  # the newest value of corpus.audio_rules


def locate_by_first_rules(sources: Sequence[Source], locate: Callable[[Sequence[Source]], LocatedSet]) -> LocatedSet:
    """Call `locate` on the rows as the first release read them, and leave each the audio that it found."""
    located = locate([replace(source, rows=StoredRows(map(_row, source.rows))) for source in sources])
    located.revise(_audio)
    return located


def _row(row: Row) -> Row:
    """Keep all segments of a file on one channel, unless they name their own."""
    return replace(row.by_first_rules or row, recording_channel=None, stays_on_channel=True)


def _audio(found: Found) -> Found:
    """Find no audio in an archive, and no more than a header states."""
    audio, probe = found
    if audio and audio.offset is not None:
        return Found()
    if not audio or audio.is_command or not isinstance(probe, Probe) or probe.stated_samples is None:
        return found
    if not 0 < probe.stated_samples < probe.samples:
        return Found(audio, AudioFault("its header has a wrong length, and corpus.audio_rules=1"))
    return Found(audio, probe._replace(path=audio.name, samples=probe.stated_samples, stated_samples=None))
