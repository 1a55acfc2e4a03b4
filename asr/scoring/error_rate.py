"""Counts and prints WER and CER as Kaldi's compute-wer does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.errors import UserError, check_choice, some
from asr.ops.edit_distance import MAX_TOKENS, edit_distance
from asr.ops.transfer import to_device
from asr.scoring.tokens import characters
from asr.scoring.transcripts import Transcripts

MODES = ("strict", "all", "present")
_BATCH_TOKENS = 2**22

Pair = tuple[Sequence[str], Sequence[str]]


@dataclass(frozen=True)
class Score:
    """The edits between references and hypotheses, for each utterance and in total."""

    pairs: dict[str, Pair]  # reference and hypothesis tokens of each scored utterance, sorted by id
    edits: NDArray  # (utterances, 3) insertions, deletions, substitutions
    missing: list[str]  # the ids that only the references have
    extra: list[str]  # the ids that only the hypotheses have

    @property
    def lengths(self) -> NDArray:
        return np.array([len(ref) for ref, _ in self.pairs.values()], dtype=np.int64)

    @property
    def errors(self) -> int:
        return int(self.edits.sum())

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def rate(self) -> float:
        """This is the error rate in percent. It is infinite if there are errors but no reference tokens."""
        if self.tokens:
            return 100 * self.errors / self.tokens
        return math.inf if self.errors else 0.0

    def summary(self) -> list[str]:
        """Return compute-wer's three lines. As in Kaldi, the label is %WER for characters too."""
        inserted, deleted, substituted = self.edits.sum(0)
        wrong = int(self.edits.any(1).sum())
        scored = len(self.pairs)
        counts = f"{self.errors} / {self.tokens}, {inserted} ins, {deleted} del, {substituted} sub"
        return [
            f"%WER {self.rate:.2f} [ {counts} ]" + (" [PARTIAL]" if self.missing else ""),
            f"%SER {100 * wrong / max(scored, 1):.2f} [ {wrong} / {scored} ]",
            f"Scored {scored} sentences, {len(self.missing)} not present in hyp.",
        ]


def score(
    refs: Transcripts, hyps: Transcripts, cer: bool = False, mode: str = "strict", device: torch.device | str = "cpu"
) -> Score:
    """Count the edits between references and hypotheses on `device`: of words, or of characters with `cer`.

    `mode` says what becomes of a reference without a hypothesis. It is an error under "strict", is scored against an
    empty hypothesis under "all", and is left out under "present".
    """
    check_choice("mode", mode, *MODES)
    missing = sorted(refs.keys() - hyps.keys())
    if missing and mode == "strict":
        raise UserError(
            f"no hypothesis for {len(missing)} of {len(refs)} utterances: {some(missing)}. "
            "Use --mode all to score them as empty, or --mode present to leave them out."
        )
    split = characters if cer else list
    pairs: dict[str, Pair] = {
        name: (split(refs[name]), split(hyps.get(name, ()))) for name in sorted(refs) if mode == "all" or name in hyps
    }
    for name, pair in pairs.items():
        if max(map(len, pair)) > MAX_TOKENS:
            raise UserError(f"the utterance '{name}' is over the limit of {MAX_TOKENS} tokens. Split it.")
    edits = _count_edits(list(pairs.values()), torch.device(device))
    return Score(pairs, edits, missing, sorted(hyps.keys() - refs.keys()))


def encode(tokens: Sequence[str], numbers: dict[str, int]) -> list[int]:
    """Turn tokens into integers. Tokens that are new to `numbers` are added to it."""
    return [numbers.setdefault(token, len(numbers)) for token in tokens]


def _count_edits(pairs: list[Pair], device: torch.device) -> NDArray:
    edits = np.zeros((len(pairs), 3), dtype=np.int64)
    numbers: dict[str, int] = {}
    for batch in _batches([max(map(len, pair)) for pair in pairs]):
        ref, ref_lengths = _pad([encode(pairs[index][0], numbers) for index in batch])
        hyp, hyp_lengths = _pad([encode(pairs[index][1], numbers) for index in batch])
        edits[batch] = edit_distance(to_device(ref, device), hyp, ref_lengths, hyp_lengths).cpu().numpy()
    return edits


def _batches(sizes: list[int]) -> Iterator[list[int]]:
    """Yield batches of indices, the longest first, so that one long recording does not pad all the others."""
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        count = _BATCH_TOKENS // max(1, sizes[order[start]])
        yield order[start : start + count]
        start += count


def _pad(rows: list[list[int]]) -> tuple[Tensor, Tensor]:
    padded = np.zeros((len(rows), max(1, *map(len, rows))), dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded), torch.tensor([len(row) for row in rows])
