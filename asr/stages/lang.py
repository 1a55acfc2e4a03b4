"""Stage 3: what the model's family makes of the training text."""

from typing import Any

from asr.stages.context import Context
from asr.stages.families import family_of


def load(context: Context) -> Any:
    return family_of(context).cached_lang()


def run(context: Context) -> None:
    family_of(context).make_lang()
