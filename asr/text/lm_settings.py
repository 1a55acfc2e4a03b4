"""The settings of the word language model."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from asr.errors import SettingError, check_fields, check_range
from asr.text.ngrams import MAX_NGRAMS

_SOURCES = ("arpa", "corpus", "text")
_USUAL_GRAPH_NGRAMS = 500_000
_MOST_UNPRUNED_NGRAMS = 20_000_000  # their graph would take tens of gigabytes to build


@dataclass(frozen=True)
class LmSettings:
    """The word language model that decoding uses. A trained run can be decoded again with another one.

    Attributes:
        arpa: The path or the address of an ARPA file, plain or gzipped. Without it or `corpus`, a graph's n-gram
            is estimated from the training transcripts, and a transducer uses no word n-gram.
        corpus: The path or the address of plain text, a sentence a line, plain or gzipped. The n-gram is estimated
            from it and the training transcripts.
        text: The path of a Kaldi text file from which a graph's n-gram is estimated, in place of the training
            transcripts.
        order: The order of the estimated n-gram, from 1 to 6.
        letter_order: If no other model is named, an n-gram of this order is estimated over the letters of the
            training transcripts. A transducer's beam search is fused with it. A chain model with
            `lang.lexicon=letters` uses it in place of the word n-gram, and can then spell new words.
        min_count: A word of `corpus` that the lexicon lacks enters the graph only if it occurs this often.
        graph_ngrams: The model is pruned for the graph to this many n-grams, besides its words, and lattices are then
            rescored with the whole model. With null, that of `corpus` and any of over 20 million are pruned to 500,000.
        rescore_arpa: The path or the address of an ARPA file with which lattices are rescored.
        max_ngrams: An ARPA file with more n-grams than this is refused. Reading one takes about 75 bytes an n-gram.
    """

    arpa: str | None = None
    corpus: str | None = None
    text: str | None = None
    order: int = 3
    min_count: int = 3
    graph_ngrams: int | None = None
    rescore_arpa: str | None = None
    max_ngrams: int | None = MAX_NGRAMS
    letter_order: int | None = None

    def __post_init__(self) -> None:
        check_range("order", self.order, 1, 6)
        check_range("letter_order", self.letter_order, 1, 6)
        check_fields(self, "min_count max_ngrams", 1)
        check_range("graph_ngrams", self.graph_ngrams, 0)
        given = [name for name in _SOURCES if getattr(self, name)]
        if len(given) > 1:
            raise SettingError(given[1], getattr(self, given[1]), f"null when lm.{given[0]} is set")

    @property
    def names_a_model(self) -> bool:
        """Whether a file is named, so that the training transcripts are not the only source of the n-grams."""
        return any(getattr(self, name) for name in (*_SOURCES, "rescore_arpa"))

    def pruned_size(self, ngrams: int) -> int | None:
        """Return the size to prune to for the graph, or None if a model with `ngrams` beyond its words stays whole."""
        size = self.graph_ngrams
        if size is None and (self.corpus or ngrams > _MOST_UNPRUNED_NGRAMS):
            size = _USUAL_GRAPH_NGRAMS
        return size if size is not None and size < ngrams else None

    def record(self) -> dict[str, Any]:
        """Return the keys that transcripts depend on."""
        return {key: value for key, value in asdict(self).items() if key != "max_ngrams"}


def displaced_keys(given: Collection[str]) -> list[str]:
    """Return the keys of `lm` that are cleared when the keys in `given` name another language model.

    A model that a user names replaces the whole of a recipe's or a run's, so the one for rescoring too.
    """
    if not any(name in given for name in _SOURCES):
        return []
    return [name for name in (*_SOURCES, "rescore_arpa") if name not in given]
