"""A folder of audio, with each file's transcript beside it."""

import os
import re
from collections import defaultdict
from pathlib import Path

from asr.corpora.sources.rows import AUDIO_SUFFIXES, Row, Source, has_audio_suffix, manifest_lines
from asr.data.manifests import files_under

_TEXT_SUFFIXES = ("txt", "lab")
_NO_TRANSCRIPT = re.compile(
    r"(readme|licen[cs]e|copying).*|notice|notes|changelog|authors|credits|.*\.hyp", re.IGNORECASE
)


def pair_files(folder: Path) -> dict[str, tuple[str | None, str | None]]:
    """By the path that they share: the audio and the transcript. a.wav goes with a.txt, a.wav.txt or a.lab."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for file in files_under(folder):
        place, _, suffix = file.rpartition(".")
        if f"{os.sep}." not in file.removeprefix(str(folder)):
            found[place][suffix.lower()] = file
    for place in [place for place, files in found.items() if has_audio_suffix(place) and files.keys() & _TEXT_SUFFIXES]:
        stem, _, suffix = place.rpartition(".")
        if suffix.lower() in (files := found.get(stem, {})):
            found[place][suffix.lower()] = files.pop(suffix.lower())
        elif files.keys() & AUDIO_SUFFIXES:  # the audio was converted since
            files |= found.pop(place)
    pairs = {}
    for place, files in found.items():
        audio, text = (
            next((files[x] for x in kinds if x in files), None) for kinds in (AUDIO_SUFFIXES, _TEXT_SUFFIXES)
        )
        if audio or (text and not _NO_TRANSCRIPT.fullmatch(os.path.basename(place))):
            pairs[place] = audio, text
    return pairs


def read_folder(folder: Path, pairs: dict[str, tuple[str | None, str | None]]) -> Source:
    rows, top = [], os.path.commonpath([os.path.dirname(place) for place in pairs])
    for place, (audio, file) in pairs.items():
        text = None if file is None else " ".join(manifest_lines(Path(file)))
        speaker = place.removeprefix(top).lstrip(os.sep).rpartition(os.sep)[0].partition(os.sep)[0]
        rows.append(Row(str(file or audio), audio, text, speaker=speaker or None))
    said = defaultdict(set)
    for row in rows:
        said[row.speaker].update([" ".join(row.text.lower().split())] if row.text else [])
    if all(len(texts) <= 1 for texts in said.values()):  # a folder for each word, as keyword corpora have it
        for row in rows:
            row.speaker = None
    return Source("a folder of audio and text", folder, [Path(text) for _, text in pairs.values() if text], rows)
