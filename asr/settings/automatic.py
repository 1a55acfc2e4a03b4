"""Settings that are not known until the data, or the run to fine-tune, has been looked at.

They are worked out once. From its first checkpoint on, a run's folder supplies them, so a run goes on without the run
that it started from, and does not change with the rules.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from asr.corpora.probe_store import audio_store
from asr.data import sizing
from asr.errors import UserError
from asr.graphs.chain_lang import ChainLang
from asr.local.custom import HELD_OUT, Custom
from asr.progress import note
from asr.settings import Settings, flatten
from asr.text.units import UNKNOWN, Units
from asr.training.checkpoints import has_begun

AUTO = "auto"
_Tree = dict[str, Any]

# What stands in for `auto` while the other settings are checked, before any data is read.
_STAND_INS = {"corpus.case": "lower", "corpus.hold_out": AUTO, "corpus.reserve_test": True} | sizing.STAND_INS
_ALSO_A_VALUE = ("lang.lexicon",)  # for other corpora, `auto` means their own lexicon
_NOT_INHERITED = ("features.train_from",)


def resolve(tree: _Tree, overridden: Collection[str], folder_of: Callable[[Settings], str]) -> Settings:
    """`overridden` are the keys and groups on the command line, which win over all of this."""
    tree = copy.deepcopy(tree)
    draft = _draft(tree)
    folder = Path(folder_of(draft)).expanduser()
    if getattr(draft.model, "blank_prior", None) and "model.blank_prior" not in overridden and _began_evenly(folder):
        note(f"keeping model.blank_prior=null, with which {folder} began")
        tree["model"]["blank_prior"] = None
        draft = _draft(tree)
    if not draft.train.init_from and not _open_keys(tree, draft):
        return draft
    earlier = _earlier_run(folder, draft)
    if draft.train.init_from:
        _inherit(tree, earlier or read_source_run(draft), overridden)
        draft = _draft(tree)
    keys = _open_keys(tree, draft)
    if keys and not isinstance(draft.corpus, Custom):
        raise UserError(f"{keys[0]}=auto needs corpus=custom. Give a value, or start from a recipe under custom/.")
    known = flatten(earlier.values) if earlier else {}
    if keys and all(key in known for key in keys):
        note(f"keeping the automatic settings of {folder}")
    elif keys:
        known = _choose(draft, keys) | known
    return Settings.parse(_with(tree, {key: known[key] for key in keys}))


def read_source_run(settings: Settings) -> Settings:
    """The settings of the run in `train.init_from`."""
    folder = Path(str(settings.train.init_from)).expanduser()
    if not (folder / "config.yaml").is_file():
        raise UserError(f"train.init_from: {folder} has no config.yaml. Name the exp_dir of a trained run.")
    if not (folder / "checkpoints/final.pt").is_file():
        raise UserError(f"train.init_from: {folder} has no checkpoints/final.pt. Finish its training first.")
    try:
        source = _read_run(folder)
    except (OSError, yaml.YAMLError, UserError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"train.init_from: {folder / 'config.yaml'} cannot be read ({reason}). Restore it.") from None
    if source.family != settings.family:
        recipe = "custom/tdnn" if source.family == "chain" else "custom/rnnt"
        raise UserError(
            f"train.init_from: {folder} is a {source.family} model, and this run a {settings.family} model. "
            f"Fine-tune it with a recipe such as {recipe}."
        )
    return source


def _read_run(folder: Path) -> Settings:
    return Settings.parse(yaml.safe_load((folder / "config.yaml").read_bytes()))


def _began_evenly(folder: Path) -> bool:
    """Whether training began there without a prior. It acts only at the start, so it is no reason to refuse the run."""
    try:
        return (folder / "lang").exists() and _read_run(folder).values["model"].get("blank_prior") is None
    except (OSError, yaml.YAMLError, UserError):
        return False


def _earlier_run(folder: Path, draft: Settings) -> Settings | None:
    if not has_begun(folder / "checkpoints"):
        return None
    try:
        earlier = _read_run(folder)
    except (OSError, yaml.YAMLError, UserError):
        return None  # the folder says what is wrong with it when it is claimed
    return earlier if earlier.family == draft.family and type(earlier.corpus) is type(draft.corpus) else None


def _with(tree: _Tree, values: _Tree) -> _Tree:
    tree = copy.deepcopy(tree)
    for key, value in values.items():
        section, name = key.split(".")
        tree[section][name] = value
    return tree


def _marked(tree: _Tree) -> list[str]:
    return [key for key, value in flatten(tree).items() if key in _STAND_INS and value == AUTO]


def _draft(tree: _Tree) -> Settings:
    return Settings.parse(_with(tree, {key: _STAND_INS[key] for key in _marked(tree) if key not in _ALSO_A_VALUE}))


def _open_keys(tree: _Tree, draft: Settings) -> list[str]:
    return [key for key in _marked(tree) if key not in _ALSO_A_VALUE or isinstance(draft.corpus, Custom)]


def _inherit(tree: _Tree, source: Settings, overridden: Collection[str]) -> None:
    """The weights fit only the source's model and features."""
    for section in "model", "features":
        if section not in overridden:
            own = {*overridden, *_NOT_INHERITED}
            kept = {name: value for name, value in tree[section].items() if f"{section}.{name}" in own}
            tree[section] = source.values[section] | kept


def _choose(draft: Settings, keys: list[str]) -> _Tree:
    corpus = draft.corpus
    assert isinstance(corpus, Custom)
    if "corpus.reserve_test" in keys:
        corpus = replace(corpus, reserve_test=corpus.test == HELD_OUT)
    survey = corpus.survey(corpus.home(audio_store(Path(draft.cache_dir))))
    source = read_source_run(draft) if draft.train.init_from else None
    if "corpus.case" in keys:
        corpus = replace(corpus, case=(source and _case_of(draft)) or ("upper" if survey.in_capitals else "lower"))
    profile = sizing.Profile(survey.sets["train"])
    chosen = {
        "corpus.case": corpus.case,
        "corpus.hold_out": survey.hold_out,
        "corpus.reserve_test": corpus.reserve_test,
    }
    chosen |= sizing.choose(profile, draft.family, draft.features)
    if source and source.family != "chain":
        chosen |= _source_units(draft, source, " ".join(map(corpus.normalise, profile.words)))
    if foreign := [key for key in keys if key not in chosen]:
        raise UserError(f"{foreign[0]}=auto is not for a {draft.family} model. Give a value.")
    kind = chosen["units.kind"] if "units.kind" in keys else draft.units.kind
    idle = () if kind == "sentencepiece" else ("units.pieces", "units.algorithm")
    listed = " ".join(f"{key}={_as_override(chosen[key])}" for key in keys if key not in idle)
    note(f"from {profile.describe()}, these are chosen; an override replaces any of them:\n  {listed}")
    return chosen


def _as_override(value: object) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=10**6).strip()[1:-1].replace(" ", "")


def _source_lang(draft: Settings) -> Path:
    return Path(str(draft.train.init_from)).expanduser() / "lang"


def _case_of(draft: Settings) -> str | None:
    """Of the words that the source has learnt."""
    if draft.family == "chain":
        words = list(ChainLang.load(_source_lang(draft)).pronouncer.words)
    else:
        words = Units.load(_source_lang(draft), "char").symbols
    text = " ".join(word for word in words if not set(word) & set("<["))
    return "upper" if text.isupper() else "lower" if text.islower() else None


def _source_units(draft: Settings, source: Settings, text: str) -> _Tree:
    if UNKNOWN in Units.load(_source_lang(draft), source.units.kind).encode(text):
        return {}
    return {f"units.{name}": value for name, value in source.values["units"].items()}
