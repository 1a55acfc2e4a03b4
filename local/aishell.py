"""AISHELL-1 (OpenSLR 33): 178 hours of read Mandarin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lhotse import MonoCut

from asr.data.corpus import Archive, Corpus, Remark
from asr.data.manifests import index_audio, make_cut, read_recordings
from asr.data.utterance import SETS
from asr.errors import UserError, check_choice, some
from asr.scoring import read_transcripts
from asr.text.lexicon import Lexicon

_TRANSCRIPT = "transcript/aishell_transcript_v0.8.txt"
_LEXICON = "resource_aishell/lexicon.txt"
_PUBLISHED = {  # the address of each archive, and the MD5 that OpenSLR publishes
    "33/data_aishell.tgz": "2f494334227864a8a8fec932999db9d8",
    "33/resource_aishell.tgz": "957d480a0fcac85fc18e550756f624e5",
}


@dataclass(frozen=True)
class Aishell(Corpus):
    """AISHELL-1, whose audio may be unpacked or still in one archive for each speaker.

    Attributes:
        root: The folder data_aishell, or the folder that holds it and resource_aishell. If it is null, the corpus is
            downloaded.
        train: The part that the model is trained on: `train`, `dev` or `test`.
        dev: The part that is used for validation: `train`, `dev` or `test`.
        test: The part that is used only for the final scores: `train`, `dev` or `test`.
        url: The address of OpenSLR's resources, or of a mirror of them.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in SETS:
            check_choice(name, getattr(self, name), *SETS)

    def archives(self) -> list[Archive]:
        return [Archive(name, md5) for name, md5 in _PUBLISHED.items()]

    def home(self, root: Path) -> Path:
        return root.parent if root.name == "data_aishell" and (root.parent / _LEXICON).is_file() else root

    def packed(self, root: Path) -> list[Path]:
        wav = _data(root) / "wav"
        unpacked = {folder.name for part in SETS for folder in (wav / part).glob("*")}
        return sorted(path for path in wav.glob("[!.]*.tar.gz") if path.name.partition(".")[0] not in unpacked)

    def inputs(self, root: Path) -> list[Path]:
        lexicon = [root / _LEXICON] if (root / _LEXICON).exists() else []
        return [_data(root) / _TRANSCRIPT, *lexicon, *(path for part in self._parts() for path in _audio(root, part))]

    def prepare(self, root: Path) -> dict[str, list[MonoCut]]:
        texts = read_transcripts(_data(root) / _TRANSCRIPT)
        parts = {}
        for part in self._parts():
            paths = [path for path in _audio(root, part) if path.stem in texts]
            parts[part] = [
                make_cut(path.stem, recording, " ".join(texts[path.stem]), path.parent.name)
                for path, recording in zip(paths, read_recordings(paths), strict=True)
            ]
        return parts

    def remarks(self, root: Path, parts: Mapping[str, Sequence[MonoCut]]) -> list[Remark]:
        transcript = _data(root) / _TRANSCRIPT
        texts = read_transcripts(transcript)
        audio = {part: [path.stem for path in _audio(root, part)] for part in SETS}
        remarks = []
        untranscribed = sorted(name for part in parts for name in audio[part] if name not in texts)
        if untranscribed:
            message = f"{len(untranscribed)} recordings have no transcript and are left out ({some(untranscribed, 3)})"
            remarks.append(Remark(message, untranscribed))
        missing = sorted(texts.keys() - {name for names in audio.values() for name in names})
        if missing:
            message = f"{len(missing)} lines of {transcript.name} have no audio and are left out ({some(missing, 3)})"
            remarks.append(Remark(message, missing))
        if not (root / _LEXICON).exists():
            remarks.append(Remark(f"{root} has no {_LEXICON}, so lang.lexicon=auto takes characters for phones"))
        return remarks

    def lexicon(self, root: Path) -> Lexicon | None:
        return Lexicon.read(root / _LEXICON) if (root / _LEXICON).exists() else None

    def _parts(self) -> list[str]:
        return [part for part in SETS if part in (self.train, self.dev, self.test)]


def _data(root: Path) -> Path:
    """Return the folder data_aishell, which is `root` or lies in it."""
    for folder in root, root / "data_aishell":
        if (folder / _TRANSCRIPT).is_file():
            return folder
    raise UserError(f"corpus.root: {root} has no data_aishell/{_TRANSCRIPT}. Name the folder with data_aishell.")


def _audio(root: Path, part: str) -> list[Path]:
    return list(index_audio((_data(root) / "wav" / part).resolve()).values())
