"""Reading tables that have no header, such as LJSpeech's metadata.csv and FLEURS's train.tsv."""

import re
from dataclasses import replace
from pathlib import Path

from asr.corpora.sources.cells import DELIMITERS, Record, has_content, rows_of, split_line, split_records, usual_width
from asr.corpora.sources.columns import Columns
from asr.corpora.sources.locate import Locator
from asr.corpora.sources.rows import Source, has_audio_suffix
from asr.errors import UserError

# The sentence's id, the file, the raw text, the normalised text, its letters, the number of samples and the gender.
_FLEURS_WIDTH = 7


def read_list(path: Path, lines: list[str], top: list[tuple[int, str]], columns: Columns) -> Source:
    """Read a table that has no header. `top` holds its first lines that are not blank, with their numbers."""
    delimiter = _delimiter_of_fleurs(top)
    is_fleurs = delimiter is not None
    if is_fleurs:
        columns = replace(columns, audio=columns.audio or "2", text=columns.text or "4")
    delimiter = delimiter or _usual_delimiter(top)
    table = [(number, split_line(line, delimiter)) for number, line in top]
    first = _first_row(path, table, columns)
    starts_with_audio = any(has_audio_suffix(cells[0]) for _, cells in table)
    is_list = columns.are_numbered or delimiter == "|" or path.name.startswith("metadata.") or starts_with_audio
    if first is None or not is_list or all(len(cells) < 2 for _, cells in table):
        raise _no_header(path, table, columns)
    source = (_read_fleurs if is_fleurs else _without_header)(path, lines, first, delimiter, columns)
    warnings = [
        f"{path}:{number} is taken for a title, not an utterance: {line[:60]}" for number, line in top if number < first
    ]
    return replace(source, warnings=warnings)


def _usual_delimiter(top: list[tuple[int, str]]) -> str:
    # Commas and semicolons also occur in text, so the rarer separators go first.
    lines_split_by = {each: len([line for _, line in top if len(split_line(line, each)) > 1]) for each in DELIMITERS}
    return next((each for each in DELIMITERS if lines_split_by[each] > max(lines_split_by.values()) / 2), ",")


def _no_header(path: Path, table: list[Record], columns: Columns) -> UserError:
    """Explain why a file is not understood, in terms of the columns that the user has set."""
    named = {"audio": columns.audio, "text": columns.text}
    settings = " and ".join(f"corpus.{role}_column={name}" for role, name in named.items() if name)
    unset = " and ".join(f"corpus.{role}_column" for role, name in named.items() if not name)
    if not settings:
        return UserError(
            f"{path}: no header names an audio and a text column, such as 'path,text', and it is no Kaldi, lhotse or "
            f"JSON manifest. Add a header, or give the columns' names or numbers in {unset}."
        )
    first_line = " | ".join(table[0][1])[:100] if table else ""
    cure = f"Check the spelling, or set {unset} too." if unset else "Check the spelling, and the file's separator."
    return UserError(f"{path}: no audio and text are found with {settings}. Its first cells are: {first_line}. {cure}")


def _delimiter_of_fleurs(top: list[tuple[int, str]]) -> str | None:
    """Return the separator with which most lines have the shape of FLEURS's, if there is one."""
    for delimiter in DELIMITERS:
        table = [split_line(line, delimiter) for _, line in top]
        if len(list(filter(_is_row_of_fleurs, table))) >= max(1, len(table) / 2):
            return delimiter
    return None


def _is_row_of_fleurs(cells: list[str]) -> bool:
    has_width = len(cells) >= _FLEURS_WIDTH and not any(cells[_FLEURS_WIDTH:])
    return has_width and has_audio_suffix(cells[1]) and cells[6].upper() in ("FEMALE", "MALE", "OTHER")


def _read_fleurs(path: Path, lines: list[str], first: int, delimiter: str, columns: Columns) -> Source:
    """Read one part of FLEURS. The audio of train.tsv is in audio/train, or in train."""
    records = []
    for number, line in enumerate(lines[first - 1 :], first):
        # Each line is split alone, since FLEURS's quotation marks are part of its sentences.
        cells = split_line(line, delimiter)
        if not has_content(cells):
            continue
        if len(cells) < _FLEURS_WIDTH or not has_audio_suffix(cells[1]):
            raise UserError(f"{path}:{number}: this is not a row of FLEURS, which has 7 cells. Correct or remove it.")
        records.append((number, cells))
    names = [str(index + 1) for index in range(_FLEURS_WIDTH)]
    columns.check(f"{path}:{first}", names)
    part = path.name.partition(".")[0]
    audio_folder = next(filter(Path.is_dir, [path.parent / "audio" / part, path.parent / part]), None)
    return Source("a table of FLEURS", path, [path], rows_of(path, names, records, columns), audio_folder=audio_folder)


def _first_row(path: Path, table: list[Record], columns: Columns) -> int | None:
    """Return the number of the first line that names audio, or has the shape of the lines that do."""
    locator = Locator(path.parent, None)
    width = usual_width(table[len(table) // 2 :])
    position = int(columns.audio) if columns.audio and columns.audio.isdecimal() else 1
    audio_cells = ["".join(cells[position - 1 : position]) for _, cells in table]
    most_have_suffixes = len(list(filter(has_audio_suffix, audio_cells))) > len(table) / 2
    for (number, cells), audio in zip(table, audio_cells, strict=True):
        if any(map(has_audio_suffix, audio.split())) or (audio and locator.find(audio)):
            return number
        if len(cells) > 1 and not columns.are_numbered and columns.roles(cells).keys() & {"audio", "text"}:
            columns.check(f"{path}:{number}", cells)
        if not most_have_suffixes and len(cells) == width and any(cells[1:]):
            return number
    return None


def _without_header(path: Path, lines: list[str], first: int, delimiter: str, columns: Columns) -> Source:
    """Read a list whose columns are named 1, 2 and so on. By default, the first is the audio, the second the text."""
    records = list(split_records(lines, first - 1, delimiter))
    names = [str(index + 1) for index in range(max(2, usual_width(records)))]
    kind = "a list of audio and text"
    with_third_cell = [cells for _, cells in records if any(cells[2:])]
    if not columns.text and columns.are_numbered and columns.audio != "1":
        raise UserError(f"{path}: there is no header to say which column is the transcript. Set corpus.text_column.")
    if not columns.text and len(names) > 2 and with_third_cell:
        # LJSpeech's third column is its second with the numbers written out.
        alike = [cells for cells in with_third_cell if _share_most_words(cells[1], cells[2])]
        has_more_columns = len(names) > 3 and any(any(cells[3:]) for _, cells in records)
        if has_more_columns or len(alike) < len(with_third_cell) / 2:
            raise UserError(
                f"{path}: there is no header to say which column is the transcript. Add one, such as "
                f"'{delimiter.join(['path', 'text', 'speaker'])}', or give its number, as in corpus.text_column=2."
            )
        records = [(number, _with_normalised_text_second(cells)) for number, cells in records]
        names = names[:3]
        kind += ", with the normalised text in column 3"
    columns = replace(columns, audio=columns.audio or "1", text=columns.text or "2")
    columns.check(f"{path}:{first}", names)
    return Source(kind, path, [path], rows_of(path, names, records, columns))


def _with_normalised_text_second(cells: list[str]) -> list[str]:
    audio, text, normalised = [*cells, "", ""][:3]
    return [audio, normalised or text, "", *cells[3:]]


def _share_most_words(one: str, other: str) -> bool:
    words = [set(re.findall(r"\w+", text.lower())) for text in (one, other)]
    return len(words[0] & words[1]) >= len(words[0] | words[1]) / 2
