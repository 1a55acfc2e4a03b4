"""A corpus's transcript files."""

from pathlib import Path

from asr.errors import UserError
from asr.files import read_lines


def read_transcripts(path: Path) -> dict[str, str]:
    """The text of each id, from lines of an id and its words."""
    texts: dict[str, str] = {}
    for number, line in read_lines(path):
        name, *words = line.split()
        if name in texts:
            raise UserError(f"{path}:{number}: the id '{name}' is there twice. Remove one of the lines.")
        texts[name] = " ".join(words)
    return texts
