"""Reading a Kaldi data folder: wav.scp and text, and optionally segments, speakers and reco2file_and_channel."""

import re
from pathlib import Path

from asr.corpora.sources.rows import Row, Source, manifest_lines, numbered, parse_channel, parse_time
from asr.errors import UserError, some

FILES = ("wav.scp", "text", "segments", "utt2spk", "spk2utt", "reco2file_and_channel")

_Table = dict[str, tuple[str, str]]  # for each id: its file and line number, and the rest of its line


def read_kaldi(folder: Path) -> Source:
    """Make a row of each segment or, without a segments file, of each recording."""
    present = [folder / name for name in FILES if (folder / name).exists()]
    if folder / "text" not in present:
        raise UserError(f"{folder} has wav.scp but no text. Add that file, with an id and a transcript on each line.")
    tables = {path.name: _read_table(path) for path in present}
    for name in "wav.scp", "text", "segments":
        if name in tables and not tables[name]:
            raise UserError(f"{folder / name} is empty. Restore it.")
    recordings = tables["wav.scp"]
    texts = tables["text"]
    channels = _channels(tables.get("reco2file_and_channel", {}))
    if "segments" in tables:
        segments = tables["segments"].items()
        rows = [_segment(name, where, rest, recordings, channels) for name, (where, rest) in segments]
    else:
        rows = [_recording(name, where, rest, channels.get(name)) for name, (where, rest) in recordings.items()]
    with_audio = tables.get("segments", recordings)
    rows += [Row(where, None, None, name) for name, (where, _) in texts.items() if name not in with_audio]
    speakers = _speakers(tables)
    for row in rows:
        row.text = texts[row.id][1] if row.id in texts else None
        row.speaker = speakers.get(str(row.id))
    speaker_file = "utt2spk" if "utt2spk" in tables else "spk2utt"
    unlabelled = [row.id for row in rows if not row.speaker]
    warnings = []
    if speaker_file in tables and unlabelled:
        warnings.append(
            f"{folder / speaker_file} names no speaker for {len(unlabelled)} utterance(s): {some(unlabelled)}"
        )
    without_channel = [name for name in recordings if name not in channels]
    if "reco2file_and_channel" in tables and without_channel:
        warnings.append(
            f"{folder / 'reco2file_and_channel'} names no channel for {len(without_channel)} recording(s): "
            f"{some(without_channel)}"
        )
    return Source("a Kaldi data folder", folder, present, rows, warnings)


def _read_table(path: Path) -> _Table:
    table: _Table = {}
    for number, line in numbered(manifest_lines(path)):
        name, *rest = line.split(maxsplit=1)
        if name in table:
            raise UserError(f"{path}:{number}: the id '{name}' is already at {table[name][0]}. Remove or rename one.")
        table[name] = f"{path}:{number}", "".join(rest)
    return table


def _speakers(tables: dict[str, _Table]) -> dict[str, str]:
    if "utt2spk" in tables:
        return {name: speaker for name, (_, speaker) in tables["utt2spk"].items()}
    return {name: speaker for speaker, (_, names) in tables.get("spk2utt", {}).items() for name in names.split()}


def _channels(table: _Table) -> dict[str, int]:
    """Return the channel of each recording, from 0. NIST's numbers count from 1, unless the file has a 0."""
    written = {}
    for name, (where, rest) in table.items():
        fields = rest.split()
        if len(fields) < 2 or not re.fullmatch("[0-9]{1,4}|[A-Za-z]", fields[-1]):
            raise UserError(f"{where}: '{name}' must be followed by the name of its call and a channel, such as A or B")
        written[name] = fields[-1].upper()
    first_number = 0 if any(each.isdigit() and not int(each) for each in written.values()) else 1
    return {
        name: int(each) - first_number if each.isdigit() else ord(each) - ord("A") for name, each in written.items()
    }


def _recording(name: str, where: str, entry: str, channel: int | None) -> Row:
    if entry.endswith("|"):
        return Row(where, entry[:-1].strip(), None, name, is_command=True, recording_channel=channel)
    quoted = len(entry) > 1 and entry[0] == entry[-1] and entry[0] in "'\""
    return Row(where, (entry[1:-1] if quoted else entry) or None, None, name, recording_channel=channel)


def _segment(name: str, where: str, rest: str, recordings: _Table, channels: dict[str, int]) -> Row:
    recording, *span = rest.split() or [""]
    if not recording or len(span) not in (0, 2, 3):
        raise UserError(f"{where}: '{name}' must be followed by a recording, a start, an end and optionally a channel")
    if recording not in recordings:
        return Row(f"{where}, whose recording '{recording}' is not in wav.scp", None, None, name)
    row = _recording(name, *recordings[recording], channels.get(recording))
    if not row.is_command:  # a message about a command points at the line of wav.scp that holds it
        row.where = where
    if span:
        row.start = parse_time(where, "start", span[0])
        row.end = parse_time(where, "end", span[1])
        row.channel = parse_channel(where, "".join(span[2:]))
    return row
