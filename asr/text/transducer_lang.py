"""What turns text into a transducer's targets: its tokenizer, and optionally a lexicon for the CTC head."""

from dataclasses import dataclass
from pathlib import Path

from asr.text.lexicon import Lexicon
from asr.text.units import Units


@dataclass(frozen=True)
class Lang:
    """The tokenizer of a transducer, and the lexicon of its CTC head."""

    units: Units
    lexicon: Lexicon | None  # with one, the CTC head learns phones; without, the tokenizer's tokens

    @classmethod
    def load(cls, folder: Path, kind: str) -> "Lang":
        lexicon = folder / "lexicon.txt"
        return cls(Units.load(folder, kind), Lexicon.read(lexicon) if lexicon.exists() else None)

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
