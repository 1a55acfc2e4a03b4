"""Gives the tokens of a pretrained model our numbers, in which blank is 0 and <unk> is 1."""

from typing import NamedTuple

from tokenizers import Tokenizer

from asr.errors import UserError
from asr.importing.source import CONFIG, TOKENIZER, Source
from asr.text.pretrained_units import PretrainedUnits
from asr.text.units import RESERVED, UNKNOWN, WORD_START

_SPARE_TOKENS = 2  # a tokenizer may add tokens for padding and for blank that the model has no rows for


class Vocabulary(NamedTuple):
    """A model's units, and for each of them the number that it has in the source."""

    units: PretrainedUnits
    their_ids: list[int]


def read_vocabulary(source: Source, classes: int, blank: int) -> Vocabulary:
    """Read the tokenizer of a model that has `classes` tokens, of which `blank` need not be in the tokenizer."""
    path = source.folder / TOKENIZER
    description = source.read_text(TOKENIZER).encode()
    try:
        tokenizer = Tokenizer.from_buffer(description)
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{path} is no tokenizer ({error}). Restore it.") from None
    unknown = tokenizer.token_to_id(RESERVED[UNKNOWN])
    if unknown is None or unknown == blank or unknown >= classes:
        raise UserError(f"{path} has no token {RESERVED[UNKNOWN]} of its own, as Parakeet's tokenizers have")
    others = [index for index in range(classes) if index not in (blank, unknown)]
    symbols = [tokenizer.id_to_token(index) or "" for index in others]
    if "" in symbols or tokenizer.get_vocab_size() > classes + _SPARE_TOKENS:
        raise UserError(
            f"{path} has {tokenizer.get_vocab_size()} tokens, and the vocab_size in {CONFIG} is {classes}. "
            "Take both files from the same model."
        )
    if not any(symbol.startswith(WORD_START) for symbol in symbols) or len(" ".join(symbols).split()) != len(symbols):
        raise UserError(f"{path} does not mark the start of a word by {WORD_START} alone, as Parakeet's tokenizers do")
    return Vocabulary(PretrainedUnits([*RESERVED, *symbols], description), [blank, unknown, *others])
