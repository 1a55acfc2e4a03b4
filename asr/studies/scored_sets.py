"""Counts each utterance's errors again from a run's transcripts, and finds the references that runs share."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from asr.errors import UserError, some
from asr.scoring import read_transcripts, score

METRICS = ("wer", "cer")


@dataclass(eq=False)
class Reference:
    """The reference transcripts of a set. Runs with the same ids and words share one object.

    Arrays have one entry for each utterance, in the order of the sorted ids.
    """

    number: int
    words: dict[str, list[str]]
    tokens: dict[str, NDArray] = field(default_factory=dict)  # by metric
    speakers: NDArray | None = None  # numbered from 0

    def sum_by_speaker(self, counts: NDArray) -> NDArray:
        """Sum the utterances' counts for each speaker. Without speakers, each utterance counts as its own."""
        speakers = np.arange(len(self.words)) if self.speakers is None else self.speakers
        return np.bincount(speakers, counts)


@dataclass(frozen=True)
class ScoredSet:
    """One run's hypotheses for a set, and their errors in each utterance."""

    reference: Reference
    hyps: dict[str, list[str]]
    errors: dict[str, NDArray]  # by metric

    def error_rate(self, metric: str) -> float:
        return float(100 * self.errors[metric].sum() / self.reference.tokens[metric].sum())


class References:
    """Scores hypotheses, and hands out one `Reference` for each distinct set of reference transcripts."""

    def __init__(self) -> None:
        self._known: list[Reference] = []

    def score(self, ref: Path, hyp: Path, utt2spk: Path | None) -> ScoredSet:
        """Count the word and character errors in `hyp`. Raises `UserError` if it lacks an utterance of `ref`."""
        words = dict(sorted(read_transcripts(ref).items()))
        hyps = read_transcripts(hyp)
        if not any(words.values()):
            raise UserError(f"{ref} has no words. Each line must be an utterance id, a space and its words.")
        missing = sorted(words.keys() - hyps.keys())
        if missing:
            raise UserError(f"{hyp} lacks {some(missing)}. Give every utterance a line, even if only with its id.")
        reference = next((known for known in self._known if known.words == words), None)
        if reference is None:
            reference = Reference(len(self._known) + 1, words)
            self._known.append(reference)
        if utt2spk and reference.speakers is None:
            reference.speakers = _speakers(utt2spk, words)
        scores = {metric: score(words, hyps, cer=metric == "cer") for metric in METRICS}
        reference.tokens = {metric: counted.lengths for metric, counted in scores.items()}
        errors = {metric: counted.edits.sum(1) for metric, counted in scores.items()}
        return ScoredSet(reference, {name: hyps[name] for name in words}, errors)


def _speakers(path: Path, words: dict[str, list[str]]) -> NDArray | None:
    """Number each utterance's speaker. Return None if there is only one, or if each utterance has its own."""
    table = read_transcripts(path)
    missing = [name for name in words if not table.get(name)]
    if missing:
        raise UserError(f"{path} must give a speaker for each utterance, and does not for {some(missing)}")
    speakers = np.unique([" ".join(table[name]) for name in words], return_inverse=True)[1]
    with_words = {speaker for speaker, said in zip(speakers, words.values(), strict=True) if said}
    return speakers if 1 < len(with_words) < len(words) else None
