"""Builds L, the transducer from phones to words, with its optional silences and its pronunciations' weights."""

import itertools
import math
from collections import Counter
from typing import Any

import kaldifst

from asr.graphs.chain_lang import LangSettings
from asr.graphs.pronouncer import SILENCE, Phones
from asr.text.lexicon_file import Weights

_START, _AFTER_SPEECH, _BEFORE_SILENCE = range(3)


def lexicon_fst(entries: list[dict[Phones, Weights]], phones: int, settings: LangSettings) -> tuple[Any, range]:
    """Build L from each word's pronunciations. Also return its disambiguation symbols.

    The symbols are numbered after the phones, and keep the graph determinisable. The first stands for the n-gram's
    back-off, and the second follows an optional silence if a word can begin with a silence too. The others tell
    homophones apart, and end a word whose pronunciation is the start of another's.

    The weights act as they do in Kaldi's make_lexicon_fst_silprob.py.
    """
    uses = Counter(each for variants in entries for each in variants)
    prefixes = {each[:size] for each in uses for size in range(1, len(each))}
    backoff_symbol = phones
    silence_symbol = phones + 1
    new_states = itertools.count(3)
    # A second state from which words start doubles the graph, so there is one only where a word's weight needs it.
    minds_silence = any(each.after_silence != each.after_speech for variants in entries for each in variants.values())
    after_silence = next(new_states) if minds_silence else _AFTER_SPEECH
    lines: list[str] = []

    def end_word(source: int, phone: int, word: int, cost: float, silence_probability: float) -> None:
        lines.append(f"{source} {_AFTER_SPEECH} {phone} {word} {cost - math.log1p(-silence_probability)}")
        lines.append(f"{source} {_BEFORE_SILENCE} {phone} {word} {cost - math.log(silence_probability)}")

    def add_word(word: int, labels: Phones, weights: Weights) -> None:
        factors = {_AFTER_SPEECH: weights.after_speech, after_silence: weights.after_silence}
        # Only the first arcs put the word out and have a cost.
        sources = {state: 0.0 - math.log(weights.probability) - math.log(factor) for state, factor in factors.items()}
        for label in labels[:-1]:
            target = next(new_states)
            lines.extend(f"{source} {target} {label} {word} {cost}" for source, cost in sources.items())
            sources = {target: 0.0}
            word = 0
        for source, cost in sources.items():
            end_word(source, labels[-1], word, cost, weights.silence_follows or settings.silence_between)

    end_word(_START, 0, 0, 0.0, settings.silence_at_edges)
    symbols_used: Counter[Phones] = Counter()
    for word, variants in enumerate(entries, 1):
        for pronunciation, weights in variants.items():
            labels = pronunciation
            if uses[pronunciation] > 1 or pronunciation in prefixes:
                symbols_used[pronunciation] += 1
                labels = (*pronunciation, silence_symbol + symbols_used[pronunciation])
            add_word(word, labels, weights)
    if any(pronunciation[0] == SILENCE for pronunciation in uses):
        before_symbol = next(new_states)
        lines.append(f"{_BEFORE_SILENCE} {before_symbol} {SILENCE} 0")
        lines.append(f"{before_symbol} {after_silence} {silence_symbol} 0")
    else:
        lines.append(f"{_BEFORE_SILENCE} {after_silence} {SILENCE} 0")
    for state in sorted({_AFTER_SPEECH, after_silence}):
        lines.append(f"{state} {state} {backoff_symbol} {len(entries) + 1}")
        lines.append(str(state))  # a final state
    last_symbol = silence_symbol + max(symbols_used.values(), default=0)
    return kaldifst.compile("\n".join(lines)), range(backoff_symbol, last_symbol + 1)
