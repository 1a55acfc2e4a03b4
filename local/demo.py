"""The demo corpus: synthetic spoken commands, made by synthesise_demo.py."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from lhotse import MonoCut

from asr.data.corpus import Corpus
from asr.data.manifests import index_audio, make_cut, read_recordings
from asr.errors import UserError
from asr.files import read_lines

_COLUMNS = ["id", "set", "voice", "start", "duration", "text"]


@dataclass(frozen=True)
class Demo(Corpus):
    """The synthetic corpus that ships with asr, for trying it out without a download.

    Attributes:
        root: The folder of another corpus in the demo's layout. If it is null, the one that ships with asr is used.
    """

    synthetic = True
    bundled = Path(__file__).with_name("demo_data")

    def inputs(self, root: Path) -> list[Path]:
        if not (root / "utterances.tsv").is_file():
            raise UserError(
                f"corpus.root: {root} has no utterances.tsv. Leave corpus.root out, or name another recipe."
            )
        return [root / "utterances.tsv", *index_audio(root).values()]

    def prepare(self, root: Path) -> dict[str, list[MonoCut]]:
        recordings = {recording.id: recording for recording in read_recordings(index_audio(root).values())}
        table = root / "utterances.tsv"
        parts = defaultdict(list)
        for number, line in read_lines(table):
            cells = line.split("\t")
            if cells == _COLUMNS:
                continue
            try:
                name, part, voice, start, duration, text = cells
                parts[part].append(make_cut(name, recordings[voice], text, voice, float(start), float(duration)))
            except (ValueError, KeyError):
                raise UserError(
                    f"{table}:{number}: expected {', '.join(_COLUMNS)} between tabs, and an audio file for the voice"
                ) from None
        return dict(parts)
