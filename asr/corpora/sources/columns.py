"""From a record's named fields, of a table or of JSON, to a row."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from asr.corpora.sources.rows import Row, parse_channel, parse_time
from asr.errors import UserError, some

# In order of preference, and spelt as `plain` gives them.
_USUAL = {
    "audio": "audiofilepath wav path audio audiopath audiofile wavpath wavfilename wavfile filepath filename file",
    "text": "normalizedtext normalizedtranscription text sentence transcript transcription txt wrd words label",
    "speaker": "speaker speakerid spkid spk clientid speakername",
    "id": "id key uttid utteranceid utt",
    "start": "offset begintime starttime begin start startseconds startsec starts",
    "end": "endtime end stop endseconds endsec ends",
    "duration": "duration",
    "channel": "channel",
}
_SETTABLE = ("audio", "text", "speaker", "id")


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass(frozen=True)
class Columns:
    """The names that the user has set. The other columns go by their usual names."""

    audio: str | None = None
    text: str | None = None
    speaker: str | None = None
    id: str | None = None

    def among(self, names: Iterable[str]) -> dict[str, str]:
        """For each role, the one of `names` that has it."""
        return _roles(self, tuple(names))

    def suffice(self, names: Iterable[str]) -> bool:
        roles = self.among(names)
        return "text" in roles and ("audio" in roles or ("id" in roles and not self.audio))

    def check(self, where: str, names: list[str]) -> None:
        roles = self.among(names)
        for role in _SETTABLE:
            wanted = getattr(self, role)
            if role not in roles and (wanted or (role in ("audio", "text") and not self.suffice(names))):
                lack = f"no column '{wanted}'" if wanted else f"no {role} column by a usual name"
                shown = some([name[:40] for name in names], 30)
                raise UserError(f"{where}: there is {lack}, only {shown}. Name one in corpus.{role}_column.")


@lru_cache(maxsize=64)
def _roles(columns: Columns, names: tuple[str, ...]) -> dict[str, str]:
    known, roles = {plain(name): name for name in reversed(names)}, {}
    for role, usual in _USUAL.items():
        wanted = getattr(columns, role, None)
        for name in [plain(wanted)] if wanted else usual.split():
            if name in known:
                roles[role] = known[name]
                break
    return roles


def row_of(where: str, record: Mapping[str, Any], columns: Columns) -> Row:
    roles = columns.among(record)
    values = {role: record[name] for role, name in roles.items()}
    in_samples = False
    if isinstance(inner := values.get("audio"), dict):  # as SpeechBrain and Hugging Face write it
        values |= {role: inner[name] for role, name in Columns().among(inner).items()}
        in_samples = "stop" in inner
    audio, text, speaker, name = (_text(where, role, values.get(role)) for role in _SETTABLE)
    row = Row(where, (audio if "audio" in roles else name) or None, text, name or None, speaker or None)
    row.start, row.end = (parse_time(where, role, values.get(role)) for role in ("start", "end"))
    row.channel = parse_channel(where, values.get("channel"))
    if row.start is None and row.end is None:
        row.stated_seconds = _loose_time(values.get("duration"))
        return row
    row.start, duration = row.start or 0.0, parse_time(where, "duration", values.get("duration"))
    if row.end is None:
        row.end = row.start + duration if duration and duration > 0 else None
    elif plain(roles.get("end", "")) == "stop" and duration:
        in_samples = row.end - row.start > 1000 * duration  # SpeechBrain's start and stop, beside seconds
    row.in_samples = in_samples
    return row


def _text(where: str, role: str, value: object) -> str | None:
    if isinstance(value, dict | list | bool):
        raise UserError(f"{where}: the {role} must be text, not {str(value)[:40]}. See corpus.{role}_column.")
    return None if value is None or value != value else str(value).strip()  # pandas writes NaN for no value


def _loose_time(value: object) -> float | None:
    """Nothing depends on a whole file's duration, so it may be anything."""
    try:
        return parse_time("", "", value)
    except UserError:
        return None
