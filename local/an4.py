"""AN4 (Carnegie Mellon University): 42 minutes of spelled names, numbers and dates."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from lhotse import MonoCut

from asr.data.corpus import Corpus
from asr.data.manifests import index_audio, make_cut, read_recordings
from asr.errors import UserError, check_range, some
from asr.files import read_lines
from asr.text.lexicon import Lexicon

_LINE = re.compile(r"(?P<text>[^()]*)\((?P<id>[^\s()]+-(?P<speaker>[^\s()]+)-[^\s()]+)\)")
# The dictionary lists these pronunciations second. They are put first, because in AN4 "A" is always the letter, and
# hardly anyone says "ONE" with an initial H.
_USUAL = {"A": ["EY"], "ONE": ["W", "AH", "N"]}


@dataclass(frozen=True)
class An4(Corpus):
    """AN4, with a dev set of speakers that are held out of its training set.

    Attributes:
        dev_every: AN4 has no dev set, so one training speaker in this many is held out for it.
    """

    dev_every: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("dev_every", self.dev_every, 2)

    def inputs(self, root: Path) -> list[Path]:
        home = _home(root)
        return [*(path for path in (home / "etc").iterdir() if path.is_file()), *index_audio(home / "wav").values()]

    def prepare(self, root: Path) -> dict[str, list[MonoCut]]:
        home = _home(root)
        audio = index_audio(home / "wav")
        train = _read_part(home, "train", audio)
        test = _read_part(home, "test", audio)
        speakers = sorted({cut.supervisions[0].speaker for cut in train})
        held_out = speakers[(self.dev_every - 1) // 2 :: self.dev_every] or speakers[-1:]
        return {
            "train": [cut for cut in train if cut.supervisions[0].speaker not in held_out],
            "dev": [cut for cut in train if cut.supervisions[0].speaker in held_out],
            "test": test,
        }

    def lexicon(self, root: Path) -> Lexicon:
        lexicon = Lexicon.read(_home(root) / "etc/an4.dic")
        for word, usual in _USUAL.items():
            lexicon.pronunciations.get(word, []).sort(key=usual.__eq__, reverse=True)
        return lexicon


def _home(root: Path) -> Path:
    """Return the folder that holds etc and wav, which is `root` or lies in it."""
    for folder in root, root / "an4":
        if (folder / "etc/an4_train.transcription").is_file():
            return folder
    raise UserError(f"corpus.root: {root} has no etc/an4_train.transcription. Name the folder with AN4's etc and wav.")


def _read_part(home: Path, part: str, audio: dict[str, Path]) -> list[MonoCut]:
    path = home / f"etc/an4_{part}.transcription"
    rows: dict[str, tuple[str, str]] = {}
    for number, line in read_lines(path):
        match = _LINE.fullmatch(line)
        if not match:
            raise UserError(f"{path}:{number}: expected words and then an id, as in 'YES (an251-fash-b)'")
        if match["id"] in rows:
            raise UserError(f"{path}:{number}: the id '{match['id']}' is there twice. Remove one of the lines.")
        words = [word for word in match["text"].split() if word not in ("<s>", "</s>", "<sil>")]
        rows[match["id"]] = " ".join(words), match["speaker"]
    recordings = read_recordings(_locate(path, list(rows), audio))
    return [make_cut(recording.id, recording, *rows[recording.id]) for recording in recordings]


def _locate(transcripts: Path, names: list[str], audio: dict[str, Path]) -> list[Path]:
    """Find each utterance's audio: the file that the .fileids list names, or else the only one with its stem."""
    candidates = defaultdict(list)
    for path in audio.values():
        candidates[path.stem].append(path)
    listing = transcripts.with_suffix(".fileids")
    if listing.exists():
        listed = {PureWindowsPath(line).name: PureWindowsPath(line).as_posix() for _, line in read_lines(listing)}
        if untranscribed := sorted(listed.keys() - set(names)):
            raise UserError(f"{transcripts} has no line for {some(untranscribed)}. Add them, or edit {listing.name}.")
        candidates.update({name: [audio[stem]] for name, stem in listed.items() if stem in audio})
    if missing := [name for name in names if not candidates[name]]:
        raise UserError(f"{transcripts}: no audio for {len(missing)} line(s): {some(missing, 20)}. Restore it.")
    for name in names:
        if len(candidates[name]) > 1:
            raise UserError(
                f"{some(candidates[name])} have the same name. Remove all but one, or list that one in {listing.name}."
            )
    return [candidates[name][0] for name in names]
