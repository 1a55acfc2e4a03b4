"""Part of stage 3: read the sets of `train.validate_on`, and cache their features."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from asr.config.quiet import without_messages
from asr.corpora.sources.paths import split_part
from asr.data.utterance import SETS
from asr.errors import UserError
from asr.local.custom import Custom
from asr.progress import note, warn
from asr.runs import RunFolder
from asr.settings import Settings
from asr.stages import features, prepare
from asr.stages.context import Context, once

SET = "dev"  # each further set is read as the dev set of a corpus of its own
_KEY = "train.validate_on"


def run(context: Context) -> None:
    """Check each set, say what it holds, and fill the cache."""
    for name, own in contexts(context).items():
        try:
            with without_messages():  # they would speak of a corpus whose three sets are the same
                prepare.run(own)
                features.fill(own, SET)
        except UserError as error:
            cause = str(error).replace("corpus.train", _KEY)
            raise UserError(f"{_KEY}: the set '{name}' cannot be used. {cause}") from None
        durations = prepare.utterances(own, SET).durations
        note(f"{_KEY}: {name} has {len(durations)} utterances, {durations.sum() / 60:.1f} min")
        if set_aside := prepare.set_aside(own).get(SET):
            first, reason = set_aside[0]
            warn(f"{len(set_aside)} utterance(s) of {name} are set aside, such as '{first}': {reason}")


@once
def contexts(context: Context) -> dict[str, Context]:
    """Return, by the name of each further set, a context whose corpus is that set alone."""
    paths: dict[str, str] = {}
    for path in context.settings.train.validate_on:
        name = _name(path)
        if name in paths:
            raise UserError(
                f"{_KEY}: {paths[name]} and {path} would share the name '{name}'. Rename one, or give it through a "
                "link of another name."
            )
        paths[name] = path
    return {name: _context_of(context, path) for name, path in paths.items()}


def _name(path: str) -> str:
    """Return the last component of the path without its suffixes, with any :PART after it."""
    whole, part = split_part(Path(path).absolute())
    stem = Path(whole.name.removesuffix(".gz")).stem
    return f"{stem}-{part.replace('/', '-')}" if part else stem


def _context_of(context: Context, path: str) -> Context:
    corpus = _reading_settings(context) | dict.fromkeys(SETS, path) | {"reserve_test": False, "weights": []}
    settings = Settings.parse(context.settings.values | {"corpus": corpus})
    # No such folder exists, so nothing that the run has recorded of its own corpus applies to this one.
    return replace(context, settings=settings, folder=RunFolder(context.folder.path / "no run"))


def _reading_settings(context: Context) -> dict[str, Any]:
    """Return the `corpus` section with which a further set is read, so that its text has the form of the run's."""
    if isinstance(context.settings.corpus, Custom):
        return dict(context.settings.values["corpus"])
    is_upper = " ".join(prepare.utterances(context, "dev").column("text")).isupper()
    return {"_target_": "asr.local.custom.Custom", "case": "upper" if is_upper else "lower"}
