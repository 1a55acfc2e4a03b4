"""The tokenizer of a transducer or a CTC model. Its units are characters, words or pieces of words."""

import hashlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import sentencepiece

from asr.errors import UserError, check_choice, check_range
from asr.files import write_bytes
from asr.integrity import DamagedFile
from asr.text.symbols import read_symbols, write_symbols

BLANK = 0
UNKNOWN = 1
WORD_START = "▁"
PRETRAINED = "pretrained"
RESERVED = ["<blk>", "<unk>"]


@dataclass(frozen=True)
class UnitSettings:
    """The tokenizer of a transducer or a CTC model, which decides what units the model emits.

    Attributes:
        kind: The tokens are characters with "char", whole words with "word", and subwords with "sentencepiece".
            "pretrained" is the tokenizer of an imported model, which a run gets through `train.init_from`.
        pieces: The size of SentencePiece's vocabulary, including blank and <unk>. The other kinds ignore it.
        algorithm: How SentencePiece is trained, "unigram" or "bpe". The other kinds ignore it.
    """

    kind: str = "char"
    pieces: int = 500
    algorithm: str = "unigram"

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, "char", "word", "sentencepiece", PRETRAINED)
        check_choice("algorithm", self.algorithm, "unigram", "bpe")
        check_range("pieces", self.pieces, 3)


class Units:
    """A tokenizer. Blank is 0 and <unk> is 1. A symbol that starts with ▁ starts a word, as sherpa-onnx expects."""

    def __init__(self, kind: str, symbols: Sequence[str], model: bytes = b"") -> None:
        self.kind = kind
        self.symbols = list(symbols)
        self._model = model
        self._ids = {symbol: index for index, symbol in enumerate(symbols)}
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=model) if model else None

    def __len__(self) -> int:
        return len(self.symbols)

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides how a text is encoded, for cache keys."""
        return hashlib.sha256(" ".join([self.kind, *self.symbols]).encode() + self._model).hexdigest()

    @classmethod
    def fit(cls, texts: Sequence[str], settings: UnitSettings) -> "Units":
        """Make a tokenizer from the training transcripts."""
        if settings.kind == PRETRAINED:
            raise UserError(
                "units.kind=pretrained needs a train.init_from whose model was imported, and whose tokenizer spells "
                "all of the training text. Choose other units, such as units=auto or units=char."
            )
        if settings.kind != "sentencepiece":
            seen = {symbol for text in texts for symbol in _split(text, settings.kind)}
            return cls(settings.kind, RESERVED + sorted(seen))
        model = _fit_sentencepiece(texts, settings)
        return cls(settings.kind, _pieces_of(model), model)

    @classmethod
    def load(cls, folder: Path, kind: str) -> "Units":
        """Read a saved tokenizer. Raises `DamagedFile` if a file is missing, or shows signs of damage."""
        tokens = folder / "tokens.txt"
        symbols = read_symbols(tokens)
        if symbols[: len(RESERVED)] != RESERVED:
            raise DamagedFile(tokens, f"is damaged: it does not start with {' and '.join(RESERVED)}")
        if kind != "sentencepiece":
            return cls(kind, symbols)
        model, pieces = _read_sentencepiece(folder / "pieces.model")
        if pieces != symbols:
            raise DamagedFile(tokens, "does not fit pieces.model beside it, so one of them is damaged")
        return cls(kind, symbols, model)

    def save(self, folder: Path) -> None:
        write_symbols(folder / "tokens.txt", self.symbols)
        if self._model:
            write_bytes(folder / "pieces.model", self._model)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of a text."""
        if self._pieces is not None:
            return list(self._pieces.encode(" ".join(text.split())))
        return [self._ids.get(symbol, UNKNOWN) for symbol in _split(text, self.kind)]

    def decode(self, ids: Iterable[int]) -> list[str]:
        """Return the words that the token ids spell."""
        return "".join(self.symbols[index] for index in ids).replace(WORD_START, " ").split()


def _split(text: str, kind: str) -> list[str]:
    words = [WORD_START + word for word in text.split()]
    return words if kind == "word" else list("".join(words))


def _pieces_of(model: bytes) -> list[str]:
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return [processor.id_to_piece(index) for index in range(len(processor))]


def _read_sentencepiece(path: Path) -> tuple[bytes, list[str]]:
    """Return a stored SentencePiece model and its pieces."""
    try:
        model = path.read_bytes()
    except FileNotFoundError:
        raise DamagedFile(path, "is missing") from None
    if not model:
        raise DamagedFile(path, "is empty")
    try:
        return model, _pieces_of(model)
    except (RuntimeError, ValueError):
        raise DamagedFile(path, "is damaged: it is no SentencePiece model") from None


def _fit_sentencepiece(texts: Sequence[str], settings: UnitSettings) -> bytes:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(" ".join(text.split()) for text in texts),
            model_writer=model,
            model_type=settings.algorithm,
            vocab_size=settings.pieces,
            character_coverage=1.0,
            normalization_rule_name="identity",  # hypotheses must be spelt as the references are
            max_sentence_length=2**20,  # longer sentences would be skipped silently
            pad_id=BLANK, pad_piece=RESERVED[BLANK], unk_id=UNKNOWN, bos_id=-1, eos_id=-1,
            num_threads=1,  # the vocabulary depends on the number of threads
            minloglevel=2,
        )  # fmt: skip
    except (RuntimeError, ValueError) as error:
        reason = str(error).rpartition("] ")[2].partition(" Increase")[0]
        raise UserError(f"units.pieces={settings.pieces} does not suit the training text. {reason}") from None
    return model.getvalue()
