"""The tokenizer of an imported model, in the format of Hugging Face's `tokenizers`."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from asr.errors import import_extra
from asr.files import write_bytes
from asr.integrity import DamagedFile
from asr.text.symbols import read_symbols
from asr.text.units import PRETRAINED, UNKNOWN, Units

_FILE = "tokenizer.json"


class PretrainedUnits(Units):
    """A tokenizer that splits text as its source does, but has our numbers: blank is 0 and <unk> is 1.

    Only encoding needs the package `tokenizers`, so a model can transcribe without it.

    Args:
        symbols: The tokens, in the order of our numbers.
        description: The content of the source's tokenizer.json.
    """

    def __init__(self, symbols: Sequence[str], description: bytes) -> None:
        super().__init__(PRETRAINED, symbols)
        self._description = description

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(super().fingerprint.encode() + self._description).hexdigest()

    @classmethod
    def load(cls, folder: Path, kind: str = PRETRAINED) -> "PretrainedUnits":
        symbols = read_symbols(folder / "tokens.txt")
        try:
            return cls(symbols, (folder / _FILE).read_bytes())
        except FileNotFoundError:
            raise DamagedFile(folder / _FILE, "is missing") from None

    def save(self, folder: Path) -> None:
        super().save(folder)
        write_bytes(folder / _FILE, self._description)

    def encode(self, text: str) -> list[int]:
        encoding = self._tokenizer.encode(" ".join(text.split()), add_special_tokens=False)
        # Their blank has another name here, so text that spells it out gets <unk>, and never blank.
        pieces = map(self._tokenizer.id_to_token, encoding.ids)
        return [self._ids.get(piece) or UNKNOWN for piece in pieces]

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizers = import_extra("tokenizers", "pretrained", "the tokenizer of an imported model")
        model = tokenizers.Tokenizer.from_buffer(self._description).model
        description = json.loads(self._description)
        # Text is cut at every added token, and Parakeet lists its digits as such. "in 1990s" would become "in1990 s".
        added = description.get("added_tokens", [])
        description["added_tokens"] = [
            token for token in added if token["special"] or model.token_to_id(token["content"]) is None
        ]
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
