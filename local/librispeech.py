"""LibriSpeech (OpenSLR 12) and Mini LibriSpeech (OpenSLR 31): English audiobooks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from lhotse import MonoCut

from asr.data.corpus import Archive, Corpus, Remark
from asr.data.manifests import audio_among, files_under, make_cut, read_recordings
from asr.data.utterance import SETS
from asr.errors import SettingError, UserError, check_range, some, suggestion
from asr.scoring import read_transcripts

HELD_OUT = "held-out"  # as corpus.dev: speakers taken out of corpus.train
_PUBLISHED = {  # OpenSLR's number, and the MD5 that it publishes
    "train-clean-100": (12, "2a93770f6d5c6c964bc36631d331a522"),
    "train-clean-360": (12, "c0e676e450a7ff2f54aeade5171606fa"),
    "train-other-500": (12, "d1a0fd59409feb2c614ce4d30c387708"),
    "dev-clean": (12, "42e2234ba48799c1f50f24a7926300a1"),
    "dev-other": (12, "c8d0bcc9cca99d4f8b62fcc847357931"),
    "test-clean": (12, "32fa31d27d2e1cad72775fee3f4849a9"),
    "test-other": (12, "fb5a50374b501bb3bac4815ee91d3135"),
    "train-clean-5": (31, "5df7d4e78065366204ca6845bb08f490"),
    "dev-clean-2": (31, "6d7ab67ac6a1d2c993d050e16d61080d"),
}
_TRANSCRIPT = ".trans.txt"


@dataclass(frozen=True)
class LibriSpeech(Corpus):
    """LibriSpeech or Mini LibriSpeech. Only the parts that the three sets name are downloaded.

    Attributes:
        root: The folder LibriSpeech, or the folder that holds it. If it is null, the corpus is downloaded.
        train: The folder under the root that the model is trained on. Join several with `+`.
        dev: The folder that is used for validation, or `held-out` to take speakers out of the training set.
        test: The folder that is used only for the final scores. Join several with `+`.
        url: The address of OpenSLR's resources, or of a mirror of them.
        dev_speakers: The number of speakers that `dev=held-out` takes out of the training set.
    """

    train: str = "train-clean-100+train-clean-360+train-other-500"
    dev: str = "dev-clean"
    test: str = "test-clean"
    dev_speakers: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("dev_speakers", self.dev_speakers, 1)
        for name in SETS:
            parts = [PurePath(part) for part in getattr(self, name).split("+")]
            if any(not part.parts or part.is_absolute() or ".." in part.parts for part in parts):
                raise SettingError(name, getattr(self, name), "a folder under corpus.root, or several joined with +")
            if len(set(parts)) < len(parts):
                raise SettingError(name, getattr(self, name), "folders that are each named once")
        if HELD_OUT in self.train.split("+"):
            raise SettingError("train", self.train, f"folders under corpus.root; only dev can be {HELD_OUT}")

    def archives(self) -> list[Archive]:
        archives = {}
        for part, name in self._parts().items():
            top = PurePath(part).parts[0]
            if top not in _PUBLISHED:
                raise UserError(
                    f"corpus.{name}: OpenSLR has no part '{top}'.{suggestion(top, _PUBLISHED)} "
                    f"Choose from {', '.join(_PUBLISHED)}, or set corpus.root to a copy on disk."
                )
            number, md5 = _PUBLISHED[top]
            archives[top] = Archive(f"{number}/{top}.tar.gz", md5)
        return list(archives.values())

    def inputs(self, root: Path) -> list[Path]:
        listings = [files_under(folder) for folder in self._folders(root).values()]
        return [Path(file) for files in listings for file in (*_transcripts(files), *audio_among(files).values())]

    def prepare(self, root: Path) -> dict[str, list[MonoCut]]:
        cuts = {part: _read_part(folder) for part, folder in self._folders(root).items()}
        sets = {
            choice: [cut for part in choice.split("+") for cut in cuts[part]]
            for choice in (self.train, self.dev, self.test)
            if all(part in cuts for part in choice.split("+"))
        }
        if self.dev == HELD_OUT:
            everything = sets[self.train]
            held_out = self._held_out({cut.supervisions[0].speaker for cut in everything})
            sets[self.train] = [cut for cut in everything if cut.supervisions[0].speaker not in held_out]
            sets[HELD_OUT] = [cut for cut in everything if cut.supervisions[0].speaker in held_out]
        return sets

    def remarks(self, root: Path, parts: Mapping[str, Sequence[MonoCut]]) -> list[Remark]:
        remarks = []
        if empty := sorted({cut.id for cuts in parts.values() for cut in cuts if not cut.supervisions[0].text}):
            remarks.append(Remark(f"{len(empty)} transcripts are empty, and are taken for silence: {some(empty)}"))
        if self.dev == HELD_OUT:
            speakers = some(sorted({cut.supervisions[0].speaker for cut in parts[HELD_OUT]}), 10)
            remarks.append(Remark(f"dev is the speakers {speakers}, held out of {self.train}; test is {self.test}"))
        return remarks

    def _held_out(self, speakers: set[str]) -> set[str]:
        """Choose the dev speakers, evenly spread over the sorted list of all speakers."""
        order = sorted(speakers)
        count = self.dev_speakers
        if count >= len(order):
            raise UserError(
                f"corpus.dev_speakers={count} leaves none of the {len(order)} speakers of {self.train} for training. "
                "Lower it, or name a folder with corpus.dev."
            )
        return {order[(2 * index + 1) * len(order) // (2 * count)] for index in range(count)}

    def _parts(self) -> dict[str, str]:
        """Map each folder that the settings name to the first set that names it."""
        parts: dict[str, str] = {}
        for name in SETS:
            if self.dev != HELD_OUT or getattr(self, name) != HELD_OUT:
                for part in getattr(self, name).split("+"):
                    parts.setdefault(part, name)
        return parts

    def _folders(self, root: Path) -> dict[str, Path]:
        """Find each part's folder. Raises `UserError`, with the folders that exist, if one is absent."""
        home = root / "LibriSpeech" if (root / "LibriSpeech").is_dir() else root
        folders = {part: home / part if (home / part).is_dir() else root / part for part in self._parts()}
        absent = {part: name for part, name in self._parts().items() if not folders[part].is_dir()}
        if absent:
            present = sorted(path.name for path in home.iterdir() if path.is_dir())
            overrides = " ".join(f"corpus.{name}=FOLDER" for name in dict.fromkeys(absent.values()))
            raise UserError(
                f"corpus.root: {home} has no {some(list(absent))}. It has: {some(present, 10) or 'no folder'}. "
                f"Add what is missing, or choose with {overrides}"
                + (f" (corpus.dev={HELD_OUT} takes speakers out of training)." if "dev" in absent.values() else ".")
            )
        return {part: folder.resolve() for part, folder in folders.items()}


def _transcripts(files: list[str]) -> list[str]:
    return [file for file in files if file.endswith(_TRANSCRIPT)]


def _read_part(folder: Path) -> list[MonoCut]:
    files = files_under(folder)
    audio = audio_among(files)
    texts: dict[str, str] = {}
    for path in map(Path, _transcripts(files)):
        chapter = str(path.parent)
        lines = {f"{chapter}/{name}": " ".join(words) for name, words in read_transcripts(path).items()}
        if missing := [stem.rpartition("/")[2] for stem in lines if stem not in audio]:
            raise UserError(f"{path}: no audio beside it for {len(missing)} line(s): {some(missing, 20)}. Restore it.")
        texts |= lines
    if untranscribed := [file for stem, file in audio.items() if stem not in texts]:
        raise UserError(
            f"no *{_TRANSCRIPT} beside {some(untranscribed)} has a line for it. Restore the line, or remove the audio."
        )
    if not texts:
        raise UserError(f"{folder} holds no *{_TRANSCRIPT}. Name a folder of LibriSpeech, such as dev-clean.")
    recordings = read_recordings(audio[stem] for stem in texts)
    return [
        make_cut(recording.id, recording, text, recording.id.partition("-")[0])
        for recording, text in zip(recordings, texts.values(), strict=True)
    ]
