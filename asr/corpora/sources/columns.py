"""Finding which column of a table, or which key of a JSON record, has which role: audio, text, speaker and so on."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from asr.corpora.sources.rows import Row, parse_channel, parse_time
from asr.errors import UserError, some

# The usual names for each role, in order of preference, and spelt as `plain_name` gives them.
_USUAL_NAMES = {
    "audio": "audiofilepath wav path audio audiopath audiofile wavpath wavfilename wavfile filepath filename file",
    "text": "normalizedtext normalizedtranscription text sentence transcript transcription txt wrd words label",
    "speaker": "speaker speakerid spkid spk clientid speakername",
    "id": "id key uttid utteranceid utt",
    "start": "offset begintime starttime begin start startseconds startsec starts",
    "end": "endtime end stop endseconds endsec ends",
    "duration": "duration",
    "channel": "channel",
}
_ROLES_WITH_A_SETTING = ("audio", "text", "speaker", "id")


def plain_name(name: str) -> str:
    """Reduce a column's name to lower-case letters and digits, so that its spellings compare equal."""
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass(frozen=True)
class Columns:
    """The column names that the user has set. The other columns go by their usual names."""

    audio: str | None = None
    text: str | None = None
    speaker: str | None = None
    id: str | None = None

    @property
    def are_numbered(self) -> bool:
        """Whether the audio or the text is given by the number of its column."""
        return any(name and name.isdecimal() for name in (self.audio, self.text))

    def roles(self, names: Iterable[str]) -> dict[str, str]:
        """Map each role to the column that has it. Roles that none of the columns has are left out."""
        return _roles(self, tuple(names))

    def has_audio_and_text(self, names: Iterable[str]) -> bool:
        """Tell whether these columns give a text and audio. An id can stand for the name of the audio file."""
        roles = self.roles(names)
        return "text" in roles and ("audio" in roles or ("id" in roles and not self.audio))

    def check(self, where: str, names: list[str]) -> None:
        """Raise `UserError` if a column that is needed, or that the user has named, is not among `names`."""
        roles = self.roles(names)
        for role in _ROLES_WITH_A_SETTING:
            wanted = getattr(self, role)
            is_needed = role in ("audio", "text") and not self.has_audio_and_text(names)
            if role in roles or not (wanted or is_needed):
                continue
            lack = f"no {role} column with one of the usual names"
            cure = f"Set corpus.{role}_column"
            if wanted:
                lack = f"no column '{wanted}', which corpus.{role}_column names"
                cure = "Correct its value"
            shown = some([name[:40] for name in names], 30)
            raise UserError(f"{where}: there is {lack}. The columns are {shown}. {cure}.")


@lru_cache(maxsize=64)
def _roles(columns: Columns, names: tuple[str, ...]) -> dict[str, str]:
    known = {plain_name(name): name for name in reversed(names)}  # of two that are spelt alike, the first wins
    roles = {}
    for role, usual in _USUAL_NAMES.items():
        wanted = getattr(columns, role, None)
        for name in [plain_name(wanted)] if wanted else usual.split():
            if name in known:
                roles[role] = known[name]
                break
    return roles


def row_of(where: str, record: Mapping[str, Any], columns: Columns) -> Row:
    """Make a row from one line of a table, or from one record of a JSON or YAML manifest."""
    roles = columns.roles(record)
    values = {role: record[name] for role, name in roles.items()}
    in_samples = False
    nested = values.get("audio")
    if isinstance(nested, dict):  # as SpeechBrain and Hugging Face write it
        values |= {role: nested[name] for role, name in Columns().roles(nested).items()}
        in_samples = "stop" in nested
    texts = {role: _text(where, role, values.get(role)) for role in _ROLES_WITH_A_SETTING}
    audio = texts["audio"] if "audio" in roles else texts["id"]
    row = Row(where, audio or None, texts["text"], texts["id"] or None, texts["speaker"] or None)
    row.start = parse_time(where, "start", values.get("start"))
    row.end = parse_time(where, "end", values.get("end"))
    row.channel = parse_channel(where, values.get("channel"))
    if row.start is None and row.end is None:
        row.stated_seconds = _time_if_valid(values.get("duration"))
        return row
    row.start_is_blank = row.start is None and "start" in roles
    row.start = row.start or 0.0
    duration = parse_time(where, "duration", values.get("duration"))
    if row.end is None:
        row.end = row.start + duration if duration and duration > 0 else None
    elif plain_name(roles.get("end", "")) == "stop" and duration:
        # SpeechBrain gives start and stop in samples, beside a duration in seconds.
        in_samples = row.end - row.start > 1000 * duration
    row.in_samples = in_samples
    return row


def _text(where: str, role: str, value: object) -> str | None:
    if isinstance(value, dict | list | bool):
        raise UserError(f"{where}: the {role} must be text, not {str(value)[:40]}. Use another column.")
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for no value
        return None
    return str(value).strip()


def _time_if_valid(value: object) -> float | None:
    """Parse a whole file's duration. It is only compared with the real one, so one that cannot be read is ignored."""
    try:
        return parse_time("", "", value)
    except UserError:
        return None
