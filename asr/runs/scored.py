"""Counts the errors of a decoded set, for the score stage and for `asr eval`."""

from pathlib import Path
from typing import Any

import torch

from asr.errors import UserError, some
from asr.runs.decoded import DecodedSet, Transcripts, Weights, weights_label
from asr.scoring import describe_rate, read_transcripts, score, write_details
from asr.scoring.error_rate import Score

METRICS = ("wer", "cer")
FIRST_PASS = "first_pass"  # under this key, the entry of a rescored set holds the one from before rescoring


def score_decoded(decoded: DecodedSet, home: Path, weights: Weights | None, device: torch.device) -> dict[str, Any]:
    """Write a set's detail files, and return its entry for the results.json in the folder `home`."""
    references = read_transcripts(decoded.references)
    hypotheses = read_transcripts(decoded.hypotheses)
    speakers = {key: " ".join(words) for key, words in read_transcripts(decoded.speakers).items()}
    missing = sorted(references.keys() - (hypotheses.keys() & speakers.keys()))
    if missing:
        raise UserError(
            f"hyp.txt or utt2spk in {decoded.path} lacks {some(missing)}. Remove that folder and run again."
        )
    sweep = {path: read_transcripts(path) for path in decoded.swept_files()}
    for metric in METRICS:
        for path, counted in _score_sweep(references, sweep, metric == "cer", device).items():
            decoded.write_swept_score(metric, path.stem, counted.summary())
    entry: dict[str, Any] = {
        "hyp": decoded.hypotheses.relative_to(home).as_posix(),
        "ref": decoded.references.relative_to(home).as_posix(),
        "utterances": len(references),
    }
    for metric in METRICS:
        counted = score(references, hypotheses, metric == "cer", device=device)
        summary = f"{metric}_{weights_label(weights)}" if weights else None
        interval = write_details(decoded.scoring, metric, counted, {key: speakers[key] for key in references}, summary)
        inserted, deleted, substituted = counted.edits.sum(0).tolist()
        entry[metric] = round(counted.rate, 2)
        entry[f"{metric}_interval"] = interval.stored()
        entry[f"{metric}_counts"] = {"tokens": counted.tokens, "ins": inserted, "del": deleted, "sub": substituted}
    first_pass = decoded.first_pass()
    if first_pass.is_complete():
        first_weights = first_pass.chosen_weights()
        entry[FIRST_PASS] = score_decoded(first_pass, home, first_weights, device)
        if first_weights:
            entry[FIRST_PASS] |= dict(zip(("lm_weight", "penalty"), first_weights, strict=True))
    return entry


def _score_sweep(
    references: Transcripts, sweep: dict[Path, dict[str, list[str]]], cer: bool, device: torch.device
) -> dict[Path, Score]:
    """Score each file of a sweep. Most weights give an utterance the same words, and those are aligned only once."""
    keys: dict[Path, list[str]] = {}
    distinct_references = {}
    distinct_hypotheses = {}
    names = sorted(references)
    for path, hypotheses in sweep.items():
        if missing := sorted(references.keys() - hypotheses.keys()):
            raise UserError(f"{path} lacks {some(missing)}. Remove its set's folder and run again.")
        keys[path] = [" ".join([name, *hypotheses[name]]) for name in names]
        for name, key in zip(names, keys[path], strict=True):
            distinct_references[key] = references[name]
            distinct_hypotheses[key] = hypotheses[name]
    distinct = score(distinct_references, distinct_hypotheses, cer, device=device)
    rows = {key: row for row, key in enumerate(distinct.pairs)}
    scores = {}
    for path, own_keys in keys.items():
        pairs = {name: distinct.pairs[key] for name, key in zip(names, own_keys, strict=True)}
        scores[path] = Score(pairs, distinct.edits[[rows[key] for key in own_keys]], [], [])
    return scores


def describe_entry(entry: dict[str, Any], metric: str) -> str:
    """Return a set's WER or CER with its interval, if it has one."""
    return describe_rate(entry[metric], entry[f"{metric}_interval"])


def count_errors(entry: dict[str, Any], metric: str) -> int:
    """Return a set's number of word or character errors. Unlike the rounded error rate, it shows a true tie."""
    counts = entry[f"{metric}_counts"]
    return int(counts["ins"] + counts["del"] + counts["sub"])
