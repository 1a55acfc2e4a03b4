"""Reading a folder of audio, with each file's transcript beside it."""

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
# The default cache_dir is `data`, where many users also keep their recordings.
_IN_THE_CACHE = re.compile(
    r"/(download|prepare|features|lang|graph)/(joined-)?[0-9a-f]{16}/|/audio/unusable_[0-9a-f]{20}\.txt$"
    r"|/audio/(made|lhotse)/[0-9a-f]{20}"
)


def is_in_the_cache(inner_path: str) -> bool:
    """Tell whether a path inside a user's folder leads into a cache that asr keeps there."""
    return _IN_THE_CACHE.search(inner_path) is not None


def pair_files(folder: Path) -> dict[str, tuple[str | None, str | None]]:
    """Pair the audio files under a folder with their transcripts: a.wav goes with a.txt, a.wav.txt or a.lab.

    Each key is the path that the two share. A file without a partner is paired with None.
    """
    pairs = {}
    for stem, files in _files_by_stem_and_suffix(folder).items():
        audio = _preferred(files, AUDIO_SUFFIXES)
        transcript = _preferred(files, _TEXT_SUFFIXES)
        if audio or (transcript and not _NO_TRANSCRIPT.fullmatch(os.path.basename(stem))):
            pairs[stem] = audio, transcript
    return pairs


def _files_by_stem_and_suffix(folder: Path) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for file in files_under(folder):
        stem, _, suffix = file.rpartition(".")
        inner_path = file.removeprefix(str(folder))
        is_hidden = f"{os.sep}." in inner_path
        if not is_hidden and not is_in_the_cache(inner_path):
            found[stem][suffix.lower()] = file
    # So far a.wav.txt is filed under "a.wav", and a.wav under "a".
    audio_names = [stem for stem, files in found.items() if has_audio_suffix(stem) and files.keys() & _TEXT_SUFFIXES]
    for audio_name in audio_names:
        stem, _, suffix = audio_name.rpartition(".")
        files = found.get(stem, {})
        if suffix.lower() in files:
            found[audio_name][suffix.lower()] = files.pop(suffix.lower())
        elif files.keys() & AUDIO_SUFFIXES:  # the audio has since been converted to another format
            files |= found.pop(audio_name)
    return found


def _preferred(files_by_suffix: dict[str, str], suffixes: tuple[str, ...]) -> str | None:
    return next((files_by_suffix[suffix] for suffix in suffixes if suffix in files_by_suffix), None)


def read_folder(folder: Path, pairs: dict[str, tuple[str | None, str | None]]) -> Source:
    """Make a row of each pair that `pair_files` found. The subfolder that a file is in names its speaker."""
    common_folder = os.path.commonpath([os.path.dirname(stem) for stem in pairs])
    rows = []
    for stem, (audio, transcript) in pairs.items():
        text = None if transcript is None else " ".join(manifest_lines(Path(transcript)))
        subfolders = os.path.dirname(stem).removeprefix(common_folder).lstrip(os.sep)
        speaker = subfolders.partition(os.sep)[0]
        rows.append(Row(str(transcript or audio), audio, text, speaker=speaker or None))
    if _has_one_text_per_subfolder(rows):  # keyword corpora have a folder for each word, which is no speaker
        for row in rows:
            row.speaker = None
    transcripts = [Path(transcript) for _, transcript in pairs.values() if transcript]
    return Source("a folder of audio and text", folder, transcripts, rows)


def _has_one_text_per_subfolder(rows: list[Row]) -> bool:
    texts_by_subfolder = defaultdict(set)
    for row in rows:
        if row.text:
            texts_by_subfolder[row.speaker].add(" ".join(row.text.lower().split()))
    return all(len(texts) == 1 for texts in texts_by_subfolder.values())
