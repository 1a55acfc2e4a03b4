"""Stage 3: what the model's family makes of the training text."""

from typing import Any

from asr.progress import note
from asr.stages import data_report, fine_tuning
from asr.stages.context import Context
from asr.stages.families import family_of
from asr.text.transducer_lang import Lang


def _needs_fitting(context: Context) -> bool:
    return fine_tuning.kept_units(context) is None or context.settings.loss.ctc_units == "phones"


def load(context: Context) -> Any:
    fitted = family_of(context).cached_lang() if _needs_fitting(context) else None
    units = fine_tuning.kept_units(context)
    return fitted if units is None else Lang(units, fitted and fitted.lexicon)


def run(context: Context) -> None:
    if _needs_fitting(context):
        family_of(context).make_lang()
    if (units := fine_tuning.kept_units(context)) is not None:
        note(f"fine-tuning with {len(units)} units ({units.kind})")
    data_report.write(context, load(context))
