"""Counts the errors of a decoded set, for the score stage and for `asr eval`."""

from pathlib import Path
from typing import Any

import torch

from asr.errors import UserError, some
from asr.runs.decoded import DecodedSet, Weights, weights_label
from asr.scoring import describe_rate, read_transcripts, score, write_details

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
    for path in decoded.swept_files():
        swept = read_transcripts(path)
        for metric in METRICS:
            lines = score(references, swept, metric == "cer", device=device).summary()
            decoded.write_swept_score(metric, path.stem, lines)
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


def describe_entry(entry: dict[str, Any], metric: str) -> str:
    """Return a set's WER or CER with its interval, if it has one."""
    return describe_rate(entry[metric], entry[f"{metric}_interval"])


def count_errors(entry: dict[str, Any], metric: str) -> int:
    """Return a set's number of word or character errors. Unlike the rounded error rate, it shows a true tie."""
    counts = entry[f"{metric}_counts"]
    return int(counts["ins"] + counts["del"] + counts["sub"])
