"""Brings the transcripts of a new set into the form of the text that a run was trained on."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from asr.data.corpus import Corpus
from asr.errors import UserError
from asr.families import Lang
from asr.families.trained import TrainedRun
from asr.progress import warn
from asr.settings.sections import build_section, section_values
from asr.text.markers import without_markers
from asr.text.normalise import Normaliser
from asr.text.scoring_rule import ScoringRule

NORMALISING_KEYS = tuple(each.name for each in fields(Normaliser))


def normaliser_of(run: TrainedRun, lang: Lang, given: Mapping[str, Any]) -> Callable[[str], str]:
    """Return the function that normalises a transcript for this run. `given` overrides keys of `Normaliser`."""
    stored = run.folder.read_config().get("corpus") or {}
    corpus = _corpus(stored | {key: value for key, value in given.items() if key in stored})
    if corpus and type(corpus).normalise is not Corpus.normalise and given.keys() <= stored.keys():
        return corpus.normalise
    # A published corpus comes normalised, by rules that only its text shows.
    learnt = [word for word in run.family.learnt_words(lang) if not set(word) & set("<[")]  # not <unk> or [noise]
    text = " ".join(learnt)
    normalise = Normaliser(**{"case": _case_of(text), **given})
    if given:
        return normalise
    alphabet = {" ", *text}

    def fit_to_the_model(transcript: str) -> str:
        # A transcript in the model's own characters may be from the same source, with such words as GOIN'.
        spaced = " ".join(without_markers(transcript, has_markers=False).split())
        return spaced if alphabet.issuperset(spaced) else normalise(spaced)

    return fit_to_the_model


def scoring_rule_of(run: TrainedRun, given: Mapping[str, Any]) -> ScoringRule:
    """Return what is done to both the references and the hypotheses. `given` overrides keys of `Normaliser`."""
    normaliser = Normaliser(**given)
    rule = run.family.scoring_rule(normaliser, normaliser.settings())
    stored = run.folder.read_config().get("corpus")
    if rule.normalise and stored and given.keys() <= stored.keys() and (corpus := _corpus(stored | dict(given))):
        return run.family.scoring_rule(corpus.normalise, corpus.normalisation())
    return rule


def _corpus(values: dict[str, object]) -> Corpus | None:
    try:
        corpus: Corpus = build_section("corpus", section_values("corpus", values))
    except UserError as error:
        warn(f"transcripts are only fitted to the model's case, without the rules of the run's corpus, since {error}")
        return None
    return corpus


def _case_of(text: str) -> str:
    if text.isupper():
        return "upper"
    return "lower" if text.islower() else "keep"
