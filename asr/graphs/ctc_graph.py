"""What a CTC model's decoding graph is made of: the words' spellings in tokens, and CTC's topology."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import kaldifst

from asr.errors import UserError
from asr.graphs.graph_lang import GraphLang
from asr.text.units import BLANK, UNKNOWN, WORD_START, Units

MOST_TOPOLOGY_ARCS = 20_000_000
_AFTER_TOKEN, _READY = range(2)  # the states of the topology that belong to no token

Spelling = tuple[int, ...]


@dataclass(frozen=True)
class CtcGraphLang(GraphLang):
    """Spells each word as the tokenizer does in training."""

    units: Units

    def cache_inputs(self) -> dict[str, Any]:
        return {"ctc_units": self.units.fingerprint}

    def lexicon_words(self) -> Collection[str]:
        if self.units.kind != "word":
            return ()
        return dict.fromkeys(symbol[1:] for symbol in self.units.symbols if symbol.startswith(WORD_START))

    def usable(self, words: Iterable[str]) -> list[str]:
        return [word for word in words if self._can_spell(word)]

    def _can_spell(self, word: str) -> bool:
        tokens = self.units.encode(word)
        return UNKNOWN not in tokens and self.units.decode(tokens) == [word]  # so no two words are spelt alike

    def transducers(self, words: list[str]) -> tuple[Any, Any]:
        spellings = [tuple(self.units.encode(word)) for word in words]
        backoff = len(self.units)
        word_end = backoff + 1
        lexicon = "\n".join(_lexicon_lines(spellings, backoff, word_end))
        topology = "\n".join(_topology_lines(spellings, (backoff, word_end)))
        return kaldifst.compile(lexicon), kaldifst.compile(topology)


def _lexicon_lines(spellings: list[Spelling], backoff: int, word_end: int) -> Iterator[str]:
    """Yield L, from tokens to words. The symbol `word_end` follows a spelling that is the start of another."""
    prefixes = {spelling[:size] for spelling in spellings for size in range(1, len(spelling))}
    new_states = itertools.count(1)
    yield f"0 0 {backoff} {len(spellings) + 1}"
    yield "0"  # a final state
    for word, spelling in enumerate(spellings, 1):
        labels = (*spelling, word_end) if spelling in prefixes else spelling
        states = [0, *itertools.islice(new_states, len(labels) - 1), 0]
        for position, label in enumerate(labels):
            yield f"{states[position]} {states[position + 1]} {label} {0 if position else word}"


def _topology_lines(spellings: list[Spelling], disambiguation_symbols: tuple[int, ...]) -> Iterator[str]:
    """Yield T, from a symbol in each frame to tokens. It has exactly one path for each of CTC's alignments.

    A token that the words never have twice in a row leads on to the shared state `_AFTER_TOKEN`. Any other has a state
    of its own instead, from which the same token can be reached only through a blank.
    """
    followers = _followers_of_repeatable_tokens(spellings)
    tokens = sorted({token for spelling in spellings for token in spelling})
    inside = {token: state for state, token in enumerate(tokens, _READY + 1)}
    after = {token: state for state, token in enumerate(followers, _READY + 1 + len(tokens))}

    def disambiguating(state: int) -> list[str]:
        return [f"{state} {state} 0 {symbol}" for symbol in disambiguation_symbols]

    def ending_or_beginning(state: int, next_tokens: Iterable[int]) -> str:
        return "\n".join([str(state), *(f"{state} {inside[token]} {token + 1} {token}" for token in next_tokens)])

    yield f"{_AFTER_TOKEN} {_READY} 0 0"  # OpenFst takes the state on the first line as the start
    yield from disambiguating(_AFTER_TOKEN)
    yield f"{_READY} {_READY} {BLANK + 1} 0"
    yield ending_or_beginning(_READY, tokens)
    for token in tokens:
        yield f"{inside[token]} {inside[token]} {token + 1} 0"
        yield f"{inside[token]} {after.get(token, _AFTER_TOKEN)} 0 0"
    for token, state in after.items():
        yield from disambiguating(state)
        yield f"{state} {_READY} {BLANK + 1} 0"
        yield ending_or_beginning(state, sorted(followers[token] - {token}))


def _followers_of_repeatable_tokens(spellings: list[Spelling]) -> dict[int, set[int]]:
    """Return the tokens that can come next, for each token that can follow itself within or between the words."""
    firsts = {spelling[0] for spelling in spellings}
    lasts = {spelling[-1] for spelling in spellings}
    within_words = defaultdict(set)
    for spelling in spellings:
        for token, following in itertools.pairwise(spelling):
            within_words[token].add(following)
    repeatable = (firsts & lasts) | {token for token, following in within_words.items() if token in following}
    if len(repeatable & lasts) * len(firsts) > MOST_TOPOLOGY_ARCS:
        raise UserError(
            f"{len(firsts):,} tokens begin a word and {len(repeatable & lasts):,} can end one and then be repeated, so "
            f"CTC's topology would have more than {MOST_TOPOLOGY_ARCS:,} arcs. Use decode=greedy, or train with "
            "fewer tokens, such as units=sentencepiece."
        )
    return {token: within_words[token] | (firsts if token in lasts else set()) for token in sorted(repeatable)}
