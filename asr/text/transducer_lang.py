"""What turns text into a transducer's targets: its tokenizer, and optionally a lexicon for the CTC head."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from asr.errors import UserError
from asr.integrity import DamagedFile
from asr.text.lexicon import Lexicon
from asr.text.pretrained_units import PretrainedUnits
from asr.text.units import PRETRAINED, Units


@dataclass(frozen=True)
class Lang:
    """The tokenizer of a transducer, and the lexicon of its CTC head."""

    units: Units
    lexicon: Lexicon | None  # with one, the CTC head learns phones; without, the tokenizer's tokens

    # It may lack all but the first.
    FILES: ClassVar[tuple[str, ...]] = ("tokens.txt", "pieces.model", "tokenizer.json", "lexicon.txt")

    @classmethod
    def load(cls, folder: Path, kind: str, with_phones: bool) -> "Lang":
        """Read a saved lang. Raises `DamagedFile` if a file is missing, or shows signs of damage."""
        units = (PretrainedUnits if kind == PRETRAINED else Units).load(folder, kind)
        return cls(units, _read_lexicon(folder / "lexicon.txt") if with_phones else None)

    def save(self, folder: Path) -> None:
        self.units.save(folder)
        if self.lexicon:
            self.lexicon.write(folder / "lexicon.txt")

    @property
    def ctc_classes(self) -> int:
        return len(self.lexicon.phone_ids) + 1 if self.lexicon else len(self.units)

    def encode_ctc(self, text: str) -> list[int]:
        """Return the targets of the CTC head for a text."""
        return (self.lexicon or self.units).encode(text)


def _read_lexicon(path: Path) -> Lexicon:
    if not path.exists():
        raise DamagedFile(path, "is missing")
    try:
        return Lexicon.read(path)
    except UserError:  # whose advice is for a lexicon that the user has written
        raise DamagedFile(path, "is damaged: it is no lexicon") from None
