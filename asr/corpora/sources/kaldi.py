"""Reading a Kaldi data folder: wav.scp and text, and optionally segments, speakers and reco2file_and_channel."""

from collections.abc import Iterator
from pathlib import Path
from string import ascii_uppercase

from asr.corpora.sources.rows import (
    Row,
    Source,
    channel_of,
    first_channel_number,
    manifest_lines,
    numbered,
    parse_channel,
    parse_time,
)
from asr.errors import UserError, some

FILES = ("wav.scp", "text", "segments", "utt2spk", "spk2utt", "reco2file_and_channel")

_Table = dict[str, tuple[int, str]]  # for each id: the number and the rest of its line


def read_kaldi(folder: Path) -> Source:
    """Make a row of each segment or, without a segments file, of each recording."""
    present = [folder / name for name in FILES if (folder / name).exists()]
    if folder / "text" not in present:
        raise UserError(f"{folder} has wav.scp but no text. Add that file, with an id and a transcript on each line.")
    for path in folder / "wav.scp", folder / "text", folder / "segments":
        if path in present and next(_entries(path), None) is None:
            raise UserError(f"{path} is empty. Restore it.")
    warnings: list[str] = []
    return Source("a Kaldi data folder", folder, present, _rows(folder, warnings), warnings)


def _rows(folder: Path, warnings: list[str]) -> Iterator[Row]:
    """Yield the rows, and then add to `warnings`."""
    recordings = _read_table(folder / "wav.scp")
    channel_file = folder / "reco2file_and_channel"
    channels = _channels(channel_file) if channel_file.exists() else {}
    speaker_file = next(filter(Path.exists, [folder / "utt2spk", folder / "spk2utt"]), None)
    speakers = _speakers(speaker_file) if speaker_file else {}
    unlabelled = []
    for row in _with_texts(_rows_of_audio(folder, recordings, channels), folder / "text"):
        row.speaker = speakers.get(str(row.id))
        if speaker_file and not row.speaker:
            unlabelled.append(row.id)
        yield row
    if unlabelled:
        warnings.append(f"{speaker_file} names no speaker for {len(unlabelled)} utterance(s): {some(unlabelled)}")
    without_channel = [name for name in recordings if name not in channels]
    if channel_file.exists() and without_channel:
        warnings.append(
            f"{channel_file} names no channel for {len(without_channel)} recording(s): {some(without_channel)}"
        )


def _rows_of_audio(folder: Path, recordings: _Table, channels: dict[str, int]) -> Iterator[Row]:
    listing = str(folder / "wav.scp")
    segments = folder / "segments"
    if not segments.exists():
        for name, (number, entry) in recordings.items():
            yield _recording(name, f"{listing}:{number}", entry, channels.get(name))
        return
    for number, name, rest in _entries(segments):
        yield _segment(name, f"{segments}:{number}", rest, listing, recordings, channels)


def _with_texts(rows: Iterator[Row], path: Path) -> Iterator[Row]:
    """Give the rows their transcripts, and add a row for each transcript that is left over."""
    texts = _read_table(path)
    for row in rows:
        _, row.text = texts.pop(str(row.id), (0, None))
        yield row
    yield from (Row(f"{path}:{number}", None, text, name) for name, (number, text) in texts.items())


def _entries(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the number, the id and the rest of each line, refusing an id that is repeated."""
    numbers: dict[str, int] = {}
    for number, line in numbered(manifest_lines(path)):
        name, *rest = line.split(maxsplit=1)
        first = numbers.setdefault(name, number)
        if first != number:
            raise UserError(f"{path}:{number}: the id '{name}' is already at {path}:{first}. Remove or rename one.")
        yield number, name, "".join(rest)


def _read_table(path: Path) -> _Table:
    return {name: (number, rest) for number, name, rest in _entries(path)}


def _speakers(path: Path) -> dict[str, str]:
    if path.name == "spk2utt":
        return {name: speaker for _, speaker, names in _entries(path) for name in names.split()}
    known: dict[str, str] = {}  # so that each speaker's name is in memory once
    return {name: known.setdefault(speaker, speaker) for _, name, speaker in _entries(path)}


def _channels(path: Path) -> dict[str, int]:
    """Return the channel of each recording, from 0."""
    table = {name: (number, rest.split()) for number, name, rest in _entries(path)}
    first_number = first_channel_number(fields[-1] for _, fields in table.values() if fields)
    channels = {}
    for name, (number, fields) in table.items():
        channel = channel_of(fields[-1], first_number, ascii_uppercase) if len(fields) > 1 else None
        if channel is None:
            raise UserError(
                f"{path}:{number}: '{name}' must be followed by the name of its call and a channel, such as A or B"
            )
        channels[name] = channel
    return channels


def _recording(name: str, where: str, entry: str, channel: int | None) -> Row:
    if entry.endswith("|"):
        return Row(where, entry[:-1].strip(), None, name, is_command=True, recording_channel=channel)
    quoted = len(entry) > 1 and entry[0] == entry[-1] and entry[0] in "'\""
    return Row(where, (entry[1:-1] if quoted else entry) or None, None, name, recording_channel=channel)


def _segment(name: str, where: str, rest: str, listing: str, recordings: _Table, channels: dict[str, int]) -> Row:
    recording, *span = rest.split() or [""]
    if not recording or len(span) not in (0, 2, 3):
        raise UserError(f"{where}: '{name}' must be followed by a recording, a start, an end and optionally a channel")
    if recording not in recordings:
        return Row(f"{where}, whose recording '{recording}' is not in wav.scp", None, None, name)
    number, entry = recordings[recording]
    row = _recording(name, f"{listing}:{number}", entry, channels.get(recording))
    if not row.is_command:  # a message about a command points at the line of wav.scp that holds it
        row.where = where
    if span:
        row.start = parse_time(where, "start", span[0])
        row.end = parse_time(where, "end", span[1])
        row.channel = parse_channel(where, "".join(span[2:]))
    return row
