"""The step before stage 0: settle the settings that follow from the data, or from the run to fine-tune.

A recipe marks the first kind with `auto`. Both kinds are worked out once. After training has started, the run's
folder supplies them, so that the run goes on without its source, and does not change with the rules.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from typing import Any

from asr.errors import UserError
from asr.families import SourceRun, family_of
from asr.local.custom import HELD_OUT, Custom
from asr.progress import note, warn
from asr.runs import RunFolder
from asr.runs.resuming import started_config
from asr.settings import Settings, flatten
from asr.settings.key_names import has_streaming_encoder
from asr.settings.keys import as_override, with_values
from asr.settings.overrides import lr_scale_among, parse_overrides
from asr.settings.sections import family_name, section_values
from asr.stages import listening, little_data, pretrained, sizing
from asr.stages.fine_tuning import locate_source, read_source
from asr.stages.surveying import Summary, summary_of

AUTO = "auto"
Tree = dict[str, Any]

# The keys that may be `auto`, beside the model's sizes. Their values here stand in for `auto` while the other settings
# are checked, before any data is read.
_STAND_INS = {
    "corpus.case": "lower",
    "corpus.hold_out": AUTO,
    "corpus.language": None,
    "corpus.markers": "keep",
    "corpus.reserve_test": True,
    "decode.choose_by": "wer",
    "decode.consensus": False,
    "decode.copies": 1,
    "decode.phone_penalty": 0.0,
    "decode.xent_share": 0.0,
    "encoder.input_bins": None,
    "features.sample_rate": 16000,
    "features.train_from": "cache",
    "lang.lexicon": AUTO,
    "lang.min_count": 1,
    "lang.phone_order": 2,
    "lang.split_words": False,
    "lm.letter_order": None,
    "model.input_bins": None,
    "train.batch_seconds": 1,
    "train.epochs": 1,
    "train.little_data": False,
    "train.max_seconds": 40,
    "train.validate_epochs": 1,
    "train.workers": 0,
    "units.algorithm": "unigram",
    "units.kind": "char",
    "units.pieces": 500,
}
# With a corpus other than `custom`, these keep their stand-ins. For the lexicon, that means the corpus's own.
_OPTIONAL = (
    "lang.lexicon", "decode.consensus", "decode.copies", "decode.phone_penalty", "decode.xent_share",
    "lm.letter_order", little_data.KEY,
)  # fmt: skip
_INHERITED_SECTIONS = ("model", "encoder", "features")  # the source's weights fit only these
_NOT_INHERITED = ("features.train_from", "features.digital_silence")
_DELTAS = "model.deltas"  # both kinds have the same shape, so the wrong one would spoil the weights unnoticed


def stand_ins() -> dict[str, Any]:
    """Return every key that may be `auto`, with a value that is valid for it."""
    return _STAND_INS | sizing.smallest_model_sizes()


def draft(tree: Tree) -> Settings:
    """Check the settings without reading any data. Keys that are `auto` get stand-in values."""
    values = stand_ins()
    return Settings.parse(with_values(tree, {key: values[key] for key in _marked_auto(tree)}))


def resolve(
    tree: Tree,
    overridden: Collection[str],
    folder: RunFolder,
    lr_scale: float,
    chosen_in_files: Callable[[], Collection[str]],
) -> Settings:
    """Return the checked settings, with every `auto` replaced and the model of `train.init_from` taken over.

    Args:
        tree: The settings that the recipe and the overrides give.
        overridden: The keys and groups on the command line, which win over the source's.
        folder: The run's folder, which need not exist.
        lr_scale: The command's `optim.lr_scale`. The learning rates in `tree` are already multiplied by it.
        chosen_in_files: Lists the keys and groups that the user's own files choose.
    """
    earlier = _earlier_config(tree, folder)
    source = None
    train = tree.get("train")
    init_from = train.get("init_from") if isinstance(train, dict) else None
    if init_from and isinstance(init_from, str):
        if earlier is None:
            loss = section_values("loss", tree.get("loss", {}))
            source = read_source(init_from, family_name(loss["_target_"]))
        was_to_stream = has_streaming_encoder(tree)
        tree = _inherit(tree, source.settings.values if source else earlier or {}, overridden)
        if source and was_to_stream and not has_streaming_encoder(tree):
            warn(
                f"this model will not stream: it takes the encoder of {init_from}, which needs whole utterances. "
                "For one that streams, name a streaming source in train.init_from, or none."
            )
        if pretrained.applies(tree, source, earlier):
            if source:
                return _for_pretrained(tree, source, overridden, lr_scale)
            first_scale = lr_scale_among(parse_overrides(folder.read_overrides()))
            tree = pretrained.as_started(tree, earlier or {}, overridden, lr_scale / first_scale)
    settings = draft(tree)
    family_of(settings)  # which refuses a model, a loss and a decoding method that do not belong together
    keys = _keys_to_choose(tree, settings)
    surveyed = cache(partial(_survey, settings, keys))  # which reads the corpus, and only if that is needed
    if _has_little_data(settings, keys, earlier, surveyed):
        decided = [*overridden, *chosen_in_files()]
        tree = little_data.with_better_values(with_values(tree, {little_data.KEY: True}), decided, lr_scale)
        settings = draft(tree)
        keys = _keys_to_choose(tree, settings)
    if not keys:
        return settings
    values = flatten(earlier or {})
    if values.keys() >= set(keys):
        note(f"keeping the automatic settings of {folder.path}")
    else:
        survey = surveyed()
        chosen = _choose(settings, keys, survey, source)
        if chosen.get("lm.letter_order") and "lm.order" in (*overridden, *chosen_in_files()):
            chosen["lm.letter_order"] = None  # since the user has asked for an n-gram over words
        _announce(settings, keys, survey, chosen)
        if source is None and earlier is None:
            sizing.warn_if_too_little(family_of(settings), survey.profile)
        values = chosen | values
    return Settings.parse(with_values(tree, {key: values[key] for key in keys}))


def _has_little_data(
    settings: Settings, keys: list[str], earlier: Tree | None, surveyed: Callable[[], Summary]
) -> bool:
    """Return whether the values for little data apply. A run that has started keeps the answer that it got then."""
    if settings.train.init_from and settings.train.pretrained:  # which has rules of its own
        return False
    if little_data.KEY not in keys:
        return settings.train.little_data
    if earlier is not None:
        return flatten(earlier).get(little_data.KEY) is True
    return not settings.train.init_from and little_data.suits(surveyed().profile)


def _for_pretrained(tree: Tree, source: SourceRun, overridden: Collection[str], lr_scale: float) -> Settings:
    """Return the settings of a new run that fine-tunes a large pretrained model."""
    checkable = pretrained.without_own_choices(tree, source)
    settings = draft(checkable)
    keys = _keys_to_choose(checkable, settings)
    profile = None
    if isinstance(settings.corpus, Custom):
        survey = _survey(settings, keys)
        profile = survey.profile
        chosen = _choose(settings, keys, survey, source, is_pretrained=True)
        _announce(settings, [key for key in keys if key not in pretrained.LENGTH or key in overridden], survey, chosen)
        tree = with_values(tree, {key: chosen[key] for key in keys})
    else:
        tree = with_values(tree, {key: _STAND_INS[key] for key in _marked_auto(tree) if key in _OPTIONAL})
    settings = Settings.parse(pretrained.choose(tree, source, overridden, profile, lr_scale))
    family_of(settings)  # which refuses a model, a loss and a decoding method that do not belong together
    return settings


def _keys_to_choose(tree: Tree, settings: Settings) -> list[str]:
    """Return the keys that are `auto`, which only a custom corpus allows."""
    keys = _marked_auto(tree)
    if not isinstance(settings.corpus, Custom):
        keys = [key for key in keys if key not in _OPTIONAL]
        if keys:
            raise UserError(f"{keys[0]}=auto needs corpus=custom. Give a value, or start from a recipe under custom/.")
    elif "lang.lexicon" in keys and "lang" in family_of(settings).idle_settings():
        keys.remove("lang.lexicon")  # `auto` is that key's default, so the settings that any run stores hold it
    return keys


def _earlier_config(tree: Tree, folder: RunFolder) -> Tree | None:
    """Return the settings with which training has started in the folder, unless they are of another kind of run."""
    stored = started_config(folder)
    if stored is None:
        return None
    before = flatten(stored)
    now = flatten(tree)
    return stored if all(before.get(key) == now.get(key) for key in ("loss._target_", "corpus._target_")) else None


def _marked_auto(tree: Tree) -> list[str]:
    allowed = stand_ins()
    return [key for key, value in flatten(tree).items() if key in allowed and value == AUTO]


def _inherit(tree: Tree, source: Tree, overridden: Collection[str]) -> Tree:
    """Take the source's model, encoder and features, but for the keys and the groups on the command line."""
    tree = dict(tree)
    own_keys = {*overridden, *_NOT_INHERITED}
    for section in _INHERITED_SECTIONS:
        given = tree.get(section, {})
        if section in overridden or not isinstance(given, dict):
            continue
        own = {name: value for name, value in given.items() if f"{section}.{name}" in own_keys}
        theirs = source.get(section, {})
        inherited = {name: value for name, value in theirs.items() if f"{section}.{name}" not in _NOT_INHERITED}
        tree[section] = inherited | own
    source_deltas = flatten(source).get(_DELTAS)
    if source_deltas and _DELTAS in flatten(tree) and _DELTAS not in overridden:
        tree = with_values(tree, {_DELTAS: source_deltas})
    return tree


def _corpus(settings: Settings, keys: list[str]) -> Custom:
    corpus = settings.corpus
    assert isinstance(corpus, Custom)
    return replace(corpus, reserve_test=corpus.test == HELD_OUT) if "corpus.reserve_test" in keys else corpus


def _survey(settings: Settings, keys: list[str]) -> Summary:
    return summary_of(_corpus(settings, keys), settings.values["corpus"], settings.cache_path)


def _choose(
    settings: Settings, keys: list[str], survey: Summary, source: SourceRun | None, is_pretrained: bool = False
) -> dict[str, Any]:
    """Choose a value for each of `keys`."""
    corpus = _corpus(settings, keys)
    if "corpus.case" in keys:
        source_case = _case_learnt_by(source) if source else None
        if is_pretrained and not source_case:
            source_case = "lower"  # a tokenizer with both cases spells words in capitals letter by letter
        corpus = replace(corpus, case=source_case or survey.text.case)
    if "corpus.language" in keys:
        corpus = replace(corpus, language=survey.text.language)
    if "corpus.markers" in keys and corpus.text_rules > 1:
        corpus = replace(corpus, markers=survey.text.markers)
    profile = survey.profile
    family = family_of(_without_preference_for_letters(settings) if _asks_for_pieces(keys) else settings)
    chosen = {
        "corpus.case": corpus.case,
        "corpus.hold_out": survey.hold_out,
        "corpus.language": corpus.language,
        "corpus.markers": corpus.markers,
        "corpus.reserve_test": corpus.reserve_test,
        little_data.KEY: False,  # or else it would have been settled before
        **sizing.model_sizes(settings.family, profile.hours),
        **sizing.training_settings(profile, settings.train.little_data),
        **family.automatic_settings(profile, corpus.normalise, source),
    }
    if source and is_pretrained and "units.kind" in keys and _is_of_other_language(settings, survey, source, chosen):
        chosen |= family.automatic_settings(profile, corpus.normalise, None)
    chosen["encoder.input_bins"] = chosen.get("model.input_bins")
    for key in keys:
        if key not in chosen:
            raise UserError(f"{key}=auto is not for {family.description}. Give a value.")
    return chosen


def _asks_for_pieces(keys: list[str]) -> bool:
    """Return whether the kind of units is to be chosen, though the user has said how pieces are to be made."""
    return "units.kind" in keys and not {"units.pieces", "units.algorithm"}.issubset(keys)


def _without_preference_for_letters(settings: Settings) -> Settings:
    return Settings.parse(with_values(settings.values, {little_data.KEY: False}))


def _is_of_other_language(settings: Settings, survey: Summary, source: SourceRun, chosen: dict[str, Any]) -> bool:
    """Return whether a large source can spell the text, as it can any in Latin letters, but has not learnt it."""
    if chosen["units.kind"] != source.settings.units.kind or not pretrained.is_large(source):
        return False
    _, checkpoint = locate_source(str(settings.train.init_from))
    return not listening.knows_language(source, checkpoint, survey.examples, settings.cache_path)


def _announce(settings: Settings, keys: list[str], survey: Summary, chosen: dict[str, Any]) -> None:
    idle = family_of(Settings.parse(with_values(settings.values, {key: chosen[key] for key in keys}))).idle_settings()
    listed = " ".join(as_override(key, chosen[key]) for key in keys if key not in idle)
    note(f"from {survey.profile.describe()}, these are chosen; an override replaces any of them:\n  {listed}")


def _case_learnt_by(source: SourceRun) -> str | None:
    """Return "upper" or "lower" if all words that the source has learnt are in that case."""
    family = family_of(source.settings)
    words = family.learnt_words(family.read_lang(source.folder.lang))
    text = " ".join(word for word in words if not set(word) & set("<["))  # which mark symbols such as <unk>
    if text.isupper():
        return "upper"
    return "lower" if text.islower() else None
