"""Gives data one name in all runs of a study, so that a corpus that has moved does not tell their seeds apart."""

import os
from collections.abc import Iterable
from typing import Any

from asr.settings.keys import PLACE_KEYS
from asr.studies.runs import Run


def unify_places(runs: Iterable[Run]) -> None:
    """Replace each path to data by the one that the first run with the same data has for it."""
    first_paths: dict[tuple[str, str], str] = {}
    for run in runs:
        fingerprints = _fingerprints(run)
        for key in (*PLACE_KEYS, "corpus.test"):
            path = run.settings.get(key)
            if isinstance(path, str):
                # Where a run has not recorded the content, only other spellings of its path are known to be the same.
                data = str(fingerprints.get(key) or os.path.normpath(path))
                run.settings[key] = first_paths.setdefault((key, data), path)


def _fingerprints(run: Run) -> dict[str, Any]:
    """Return what the run has recorded of its data's content, by the key that holds the path."""
    training = run.info.get("training_data")
    if not isinstance(training, dict):
        return {}
    return {
        "corpus.train": training.get("train"),
        "corpus.dev": run.info.get("dev_data"),
        "lang.lexicon": training.get("lexicon"),
        **run.info.get("sound_data", {}),
    }
