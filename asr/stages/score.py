"""Stage 6: count the WER and the CER on the run's device, and write Kaldi's detail files."""

from dataclasses import asdict
from typing import Any

from asr.errors import UserError, some
from asr.progress import bar
from asr.runs.decoded import Weights, weights_label
from asr.scoring import read_transcripts, score, write_details
from asr.stages import decode
from asr.stages.context import Context

_METRICS = ("wer", "cer")


def run(context: Context) -> None:
    decode.check_done(context)
    settings = context.settings
    weights = context.folder.decoded("dev").chosen_weights()
    results: dict[str, Any] = {"synthetic": settings.corpus.synthetic, "decode": asdict(settings.decode)}
    with bar("score", len(decode.DECODED_SETS), "set") as progress:
        for name in decode.DECODED_SETS:
            results[name] = _score(context, name, weights)
            progress.update()
    if context.family.uses_lm():
        results["lm"] = decode.lm_in_use(context)
    if weights:
        results["lm_weight"], results["penalty"] = weights
    context.folder.write_results(results)

    label = " (synthetic speech)" if settings.corpus.synthetic else ""
    for name in decode.DECODED_SETS:
        print(f"{settings.recipe} {name}{label}: {', '.join(_describe(results[name], each) for each in _METRICS)}")
    if weights:
        print(f"LM weight {weights[0]} and insertion penalty {weights[1]}, chosen on dev")
    print(f"95% intervals in brackets; details in {context.folder.path}")


def _describe(result: dict[str, Any], metric: str) -> str:
    interval = result[f"{metric}_interval"]
    return f"{metric.upper()} {result[metric]:.2f}% [{interval['low']:.2f}, {interval['high']:.2f}]"


def _score(context: Context, name: str, weights: Weights | None) -> dict[str, Any]:
    """Write a set's detail files, and return its entry in results.json."""
    decoded = context.folder.decoded(name)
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
        for metric in _METRICS:
            lines = score(references, swept, metric == "cer", device=context.device).summary()
            decoded.write_swept_score(metric, path.stem, lines)
    result: dict[str, Any] = {
        "hyp": decoded.hypotheses.relative_to(context.folder.path).as_posix(),
        "ref": decoded.references.relative_to(context.folder.path).as_posix(),
        "utterances": len(references),
    }
    for metric in _METRICS:
        counted = score(references, hypotheses, metric == "cer", device=context.device)
        summary = f"{metric}_{weights_label(weights)}" if weights else None
        interval = write_details(decoded.scoring, metric, counted, {key: speakers[key] for key in references}, summary)
        inserted, deleted, substituted = counted.edits.sum(0).tolist()
        result[metric] = round(counted.rate, 2)
        result[f"{metric}_interval"] = {"low": round(interval.low, 2), "high": round(interval.high, 2)}
        result[f"{metric}_counts"] = {"tokens": counted.tokens, "ins": inserted, "del": deleted, "sub": substituted}
    return result
