"""Stage 6: count the WER and the CER on the run's device, and write Kaldi's detail files."""

from dataclasses import asdict
from typing import Any

from asr.progress import bar, result
from asr.runs.scored import FIRST_PASS, METRICS, describe_entry, score_decoded
from asr.stages import decode
from asr.stages.context import Context


def run(context: Context) -> None:
    decode.check_done(context)
    settings = context.settings
    folder = context.folder
    weights = folder.decoded("dev").chosen_weights()
    results: dict[str, Any] = {"synthetic": settings.corpus.synthetic, "decode": asdict(settings.decode)}
    with bar("score", len(decode.DECODED_SETS), "set") as progress:
        for name in decode.DECODED_SETS:
            results[name] = score_decoded(folder.decoded(name), folder.path, weights, context.device)
            progress.update()
    if context.family.uses_lm():
        results["lm"] = decode.lm_in_use(context)
    if weights:
        results["lm_weight"], results["penalty"] = weights
    folder.write_results(results)

    label = " (synthetic speech)" if settings.corpus.synthetic else ""
    for name in decode.DECODED_SETS:
        error_rates = [f"{metric.upper()} {describe_entry(results[name], metric)}" for metric in METRICS]
        result(f"{settings.recipe} {name}{label}: {', '.join(error_rates)}")
    if weights:
        result(f"LM weight {weights[0]} and insertion penalty {weights[1]}, {_how_chosen(context)}")
    if all(FIRST_PASS in results[name] for name in decode.DECODED_SETS):
        metric = settings.decode.choose_by
        rates = [f"{name} {describe_entry(results[name][FIRST_PASS], metric)}" for name in decode.DECODED_SETS]
        result(f"before rescoring, with the graph's own LM, the {metric.upper()} is: {', '.join(rates)}")
    has_interval = any(results[name]["wer_interval"] for name in decode.DECODED_SETS)
    intervals = "95% intervals in brackets" if has_interval else "one utterance gives no interval"
    result(f"{intervals}; details in {folder.path}")


def _how_chosen(context: Context) -> str:
    dev = context.folder.decoded("dev")
    if len(dev.swept_files()) == 1:
        return "the only pair that was tried"
    ties = dev.read_record().get("ties")
    return f"chosen on dev, in a tie with {ties} other pair(s)" if ties else "chosen on dev"
