"""What a decoding graph takes from a model's lang."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import kaldifst
import numpy as np
from numpy.typing import NDArray

from asr.graphs.chain_lang import ChainLang, LangSettings
from asr.graphs.lexicon_fst import lexicon_fst
from asr.graphs.pronouncer import NO_PHONE, NOISE, Phones
from asr.graphs.tree import UNSEEN
from asr.text.lexicon_file import Weights
from asr.text.ngrams import sentence_words


class GraphLang(ABC):
    """How the outputs of a model spell words.

    Attributes:
        why_unusable: The end of a sentence on why words that are not `usable` cannot be recognised.
        no_usable_word: The message for a language model without a `usable` word.
    """

    why_unusable: ClassVar[str] = "since the model's units cannot spell them"
    no_usable_word: ClassVar[str] = "the model's units spell no word of the language model. Check their case."

    @abstractmethod
    def cache_inputs(self) -> dict[str, Any]:
        """Return all that the graph depends on here, for its key in the cache."""

    @abstractmethod
    def lexicon_words(self) -> Collection[str]:
        """Return the words that the lang lists, to which `lm.min_count` does not apply."""

    @property
    def splits_words(self) -> bool:
        """Whether `split` also cuts where there is no space. Its result may depend only on `lexicon_words`."""
        return False

    def split(self, text: str) -> list[str]:
        """Split a transcript into its words, leaving out <s> and </s>."""
        return sentence_words(text)

    @abstractmethod
    def usable(self, words: Iterable[str]) -> list[str]:
        """Return those of the words that the model can put out, in their order."""

    @abstractmethod
    def transducers(self, words: list[str]) -> tuple[Any, Any]:
        """Return L, from units to these words, and the FST from the model's outputs to units.

        Outputs and words are numbered from 1. L passes the n-gram's back-off symbol, which follows the last word, and
        the other FST puts out L's disambiguation symbols for no input.
        """


@dataclass(frozen=True)
class ChainGraphLang(GraphLang):
    """A chain model's pronunciations and tree."""

    lang: ChainLang
    settings: LangSettings

    why_unusable = "having no pronunciation in phones of the training text"
    no_usable_word = "no word of the language model has a pronunciation. Check their case, lm.arpa and lang.lexicon."

    def cache_inputs(self) -> dict[str, Any]:
        pauses = [self.settings.silence_at_edges, self.settings.silence_between]
        return {"lang": self.lang.fingerprint, "pauses": pauses}

    def lexicon_words(self) -> Collection[str]:
        return self.lang.pronouncer.words

    @property
    def splits_words(self) -> bool:
        return self.lang.pronouncer.splits

    def split(self, text: str) -> list[str]:
        return self.lang.pronouncer.split(text)

    def usable(self, words: Iterable[str]) -> list[str]:
        return list(self._pronunciations(words))

    def transducers(self, words: list[str]) -> tuple[Any, Any]:
        entries = list(self._pronunciations(words).values())
        lexicon, disambiguation_symbols = lexicon_fst(entries, len(self.lang.tree), self.settings)
        return lexicon, _context_fst(self.lang.tree, disambiguation_symbols)

    def variants(self, word: str) -> dict[Phones, Weights]:
        """Return the pronunciations of one of the graph's words, each with its weights."""
        return self.lang.pronouncer.weighted_variants(word)

    def _pronunciations(self, words: Iterable[str]) -> dict[str, dict[Phones, Weights]]:
        """Return the pronunciations that hold speech and use only phones that occurred in training, by word."""
        seen = set(np.flatnonzero(self.lang.tree[0] != UNSEEN).tolist())
        entries = {}
        for word in words:
            variants = self.variants(word).items()
            usable = {phones: weights for phones, weights in variants if max(phones) > NOISE and seen >= set(phones)}
            if usable:
                entries[word] = usable
        return entries


def _context_fst(tree: NDArray, disambiguation_symbols: range) -> Any:
    """Build HC, which maps pdfs to phones.

    Between two phones it is in the state of the left context. Within a phone it is in the state of that phone's pair
    of pdfs, which has the self-loop.
    """
    rows, context_of = np.unique(tree, axis=0, return_inverse=True)
    context_of = context_of.ravel()
    contexts = len(rows)
    start = int(context_of[NO_PHONE])
    lines = []
    phone_of = {}
    # OpenFst takes the state on the first line as the start.
    for context in [start, *(other for other in range(contexts) if other != start)]:
        for phone, pdf in enumerate(rows[context].tolist()):
            if pdf != UNSEEN:
                phone_of[pdf] = phone
                lines.append(f"{context} {contexts + pdf // 2} {pdf + 1} {phone}")
        lines += [f"{context} {context} 0 {symbol}" for symbol in disambiguation_symbols]
        lines.append(str(context))  # every context is a final state
    for pdf, phone in phone_of.items():
        inside = contexts + pdf // 2
        lines += [f"{inside} {inside} {pdf + 2} 0", f"{inside} {context_of[phone]} 0 0"]
    return kaldifst.compile("\n".join(lines))
