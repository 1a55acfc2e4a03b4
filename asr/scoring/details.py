"""Writes the files of Kaldi's scoring_kaldi folder: best_wer, per_utt, per_spk, ops and wer_bootci."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from asr.files import write_text
from asr.scoring.alignment import align
from asr.scoring.bootstrap import Interval, bootstrap_interval
from asr.scoring.error_rate import Score

Alignments = Mapping[str, list[tuple[str, str, str]]]

_KINDS = {"C": "correct", "D": "deletion", "I": "insertion", "S": "substitution"}


def write_details(
    folder: Path, metric: str, score: Score, speakers: Mapping[str, str] | None = None, summary: str | None = None
) -> Interval:
    """Write the detail files for `metric`, which is "wer", "cer" or "mer", and return the bootstrap interval.

    Without `speakers`, each utterance is its own speaker. `summary` names the file for compute-wer's three lines; by
    default it is named after the metric.
    """
    alignments = {name: align(*pair) for name, pair in score.pairs.items()}
    interval = bootstrap_interval(score)
    files = {
        summary or metric: score.summary(),
        f"{metric}_details/per_utt": _per_utterance(alignments),
        f"{metric}_details/per_spk": _per_speaker(alignments, speakers or {name: name for name in alignments}),
        f"{metric}_details/ops": _operations(alignments),
        f"{metric}_details/{metric}_bootci": [str(interval)],
        f"best_{metric}": [f"{score.summary()[0]} {folder / (summary or metric)}"],
    }
    for name, lines in files.items():
        write_text(folder / name, "".join(f"{line}\n" for line in lines))
    return interval


def _centred(text: str, width: int) -> str:
    return (text + " " * ((width - len(text)) // 2)).rjust(width)


def _per_utterance(alignments: Alignments) -> Iterator[str]:
    for name, columns in alignments.items():
        for row, label in enumerate(("ref", "hyp", "op")):
            yield f"{name} {label:5}" + "  ".join(_centred(column[row], max(map(len, column))) for column in columns)
        counts = Counter(op for _, _, op in columns)
        yield f"{name} #csid " + " ".join(str(counts[op]) for op in "CSID")


def _per_speaker(alignments: Alignments, speakers: Mapping[str, str]) -> Iterator[str]:
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    for name, columns in alignments.items():
        tally = tallies[speakers[name]]
        tally.update(op for _, _, op in columns)
        tally["sentences"] += 1
        if any(op != "C" for _, _, op in columns):
            tally["wrong"] += 1

    def row(speaker: str, kind: str, *cells: object) -> str:
        return f"{speaker:15} {kind:3} " + " ".join(f"{cell:>10}" for cell in cells)

    yield row("SPEAKER", "id", "#SENT", "#WORD", "Corr", "Sub", "Ins", "Del", "Err", "S.Err")
    for speaker, tally in [*sorted(tallies.items()), ("SUM", sum(tallies.values(), Counter[str]()))]:
        sentences = tally["sentences"]
        words = tally["C"] + tally["S"] + tally["D"]
        counts = [*(tally[op] for op in "CSID"), tally["S"] + tally["I"] + tally["D"]]
        yield row(speaker, "raw", sentences, words, *counts, tally["wrong"])
        if words:
            percentages = [*(100 * count / words for count in counts), 100 * tally["wrong"] / sentences]
            yield row(speaker, "sys", sentences, words, *(f"{value:.2f}" for value in percentages))


def _operations(alignments: Alignments) -> Iterator[str]:
    counts = Counter(column for columns in alignments.values() for column in columns)
    width = min(16, max((len(token) for column in counts for token in column), default=0))
    digits = len(str(max(counts.values(), default=0)))
    for (ref, hyp, op), count in sorted(counts.items(), key=lambda item: (item[0][2], -item[1], item[0])):
        yield f"{_KINDS[op]:14}{ref:>{width}}    {hyp:>{width}}    {count:>{digits}}"
