"""Finds and reads the sets that `asr eval` is given: a user's own files, or parts of the run's corpus."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from asr.corpora import checks
from asr.corpora.sources.paths import find_paths, split_part
from asr.data.reading_order import reading_order
from asr.data.utterance import SETS, Utterance
from asr.errors import UserError, suggestion
from asr.evaluation.normalising import NORMALISING_KEYS, normaliser_of, scoring_rule_of
from asr.families import Lang
from asr.families.trained import TrainedRun
from asr.local.custom import Custom
from asr.progress import note, warn
from asr.runs.evaluated import RESERVED_NAME
from asr.settings.overrides import Override
from asr.settings.sections import build_section, section_values
from asr.stages.corpus_parts import read_part
from asr.text.scoring_rule import ScoringRule

_CUSTOM = "asr.local.custom.Custom"
_LHOTSE = "asr.local.lhotse_corpus.LhotseCorpus"
_OWN_SETS = {f"corpus.{name}": name for name in SETS}
_COLUMN_KEYS = ("audio_column", "text_column", "speaker_column", "id_column")
# Files are read with these settings of a custom run. Its `root` belongs to its own files, and `allow_commands` is for
# the one who evaluates to give, since the run may be someone else's.
_INHERITED_KEYS = (*_COLUMN_KEYS, "channel", "skip_bad", "keep_empty", "max_seconds", "max_characters")
_FILE_KEYS = ("root", "allow_commands", "no_speaker", *_INHERITED_KEYS, *NORMALISING_KEYS)
_PART_KEYS = ("root", "url", "allow_commands")
_SHOWN_FAULTS = 20


@dataclass(frozen=True)
class EvaluationSet:
    """The utterances that one DATA argument names.

    Attributes:
        name: The name under which its results appear.
        source: Where it was read from, and how. Results of two sources never replace each other.
        utterances: The utterances with their normalised transcripts, in the order in which they are read.
        set_aside: The id of each utterance that is not scored, with the reason.
        is_of_corpus: Whether it is a part of the run's own corpus.
        scoring_rule: What is done to its references and the hypotheses before they are scored.
    """

    name: str
    source: dict[str, Any]
    utterances: Sequence[Utterance]
    set_aside: Sequence[Sequence[str]] = field(default_factory=list)
    is_of_corpus: bool = False
    scoring_rule: ScoringRule = field(default_factory=ScoringRule)


class SetReader:
    """Reads sets for a run. Making this object checks the names and the keys, and reads no set.

    Args:
        run: The run that is evaluated.
        data: The DATA arguments.
        overrides: The overrides of keys in the `corpus` section.
    """

    def __init__(self, run: TrainedRun, data: Sequence[str], overrides: Sequence[Override]) -> None:
        self._run = run
        self._stored = run.folder.read_config().get("corpus") or {}
        self._is_custom = self._stored.get("_target_") == _CUSTOM
        self._given = _given_values(overrides)
        self._paths = {word: self._find(word) for word in data}
        _check_names({word: _name(word, paths) for word, paths in self._paths.items()})
        if not any(self._paths.values()):
            for key in sorted(self._given.keys() - set(_PART_KEYS)):
                warn(f"corpus.{key} has no effect on a part of the run's own corpus")

    def read(self, lang: Lang, store: Path) -> list[EvaluationSet]:
        """Read every set. `store` is a scratch folder, for decoded copies of audio."""
        sets = []
        for word, paths in self._paths.items():
            found = self._read_files(word, paths, lang, store) if paths else self._read_part(word)
            if not any(utterance.text for utterance in found.utterances):
                raise UserError(f"every transcript of {word} is empty, so it has no error rate. Check its text.")
            minutes = sum(utterance.duration for utterance in found.utterances) / 60
            note(f"{found.name}: {len(found.utterances)} utterances, {minutes:.1f} min")
            if found.set_aside:
                first, reason = found.set_aside[0]
                warn(f"{len(found.set_aside)} utterance(s) of {word} are set aside, such as '{first}': {reason}")
            sets.append(found)
        for rule in dict.fromkeys(str(each.scoring_rule) for each in sets if each.scoring_rule.normalise):
            note(rule)
        return sets

    def _find(self, word: str) -> list[Path]:
        """Return the manifests and folders that a word names, or none if it must be a part of the run's corpus."""
        if word in _OWN_SETS and not self._run.folder.is_imported():
            return []
        bases = [Path()]
        if self._root and word not in SETS:
            bases.append(Path(self._root).expanduser())
        paths = [Path(os.path.abspath(path)) for path in find_paths(word, bases)]
        if paths:
            if word in SETS:
                note(f"{word} is taken as the path ./{word}. For the run's own set, write corpus.{word}")
            return paths
        if self._run.folder.is_imported():
            raise UserError(f"{word} does not exist, and an imported model has no corpus. Name a manifest or a folder.")
        if word not in SETS and (self._is_custom or not word or word.startswith((os.sep, ".", "~"))):
            raise UserError(
                f"{word} does not exist.{suggestion(word, SETS)} Name a manifest or a folder, or the run's own dev "
                "or test."
            )
        return []

    @property
    def _root(self) -> str | None:
        """The folder in which a custom run would also look for its `corpus.test`."""
        return self._given.get("root", self._stored.get("root")) if self._is_custom else None

    def _read_part(self, word: str) -> EvaluationSet:
        part = _OWN_SETS.get(word, word)
        changes = {key: value for key, value in self._given.items() if key in _PART_KEYS}
        if "allow_commands" in self._stored:
            changes.setdefault("allow_commands", False)
        else:
            changes.pop("allow_commands", None)
        try:
            utterances, set_aside = read_part(self._run.folder, part, changes, self._run.settings.cache_dir)
        except UserError as error:
            if part not in SETS:
                raise UserError(f"{word} is no file or folder, nor a part of the run's corpus: {error}") from None
            raise UserError(
                f"the run's {part} set cannot be read: {error} Relative paths start from the folder in which the run "
                "was started. If the corpus or the cache has moved, give corpus.root=DIR or cache_dir=DIR, or give "
                "the new paths to `asr run` once."
            ) from None
        source = {
            "data": f"the corpus's {self._stored.get(part, part) if part in SETS else part}",
            "synthetic": bool(self._run.folder.read_info().get("synthetic")),
        }
        rule = scoring_rule_of(self._run, {})
        return EvaluationSet(_name(word, []), source, utterances, set_aside, is_of_corpus=True, scoring_rule=rule)

    def _read_files(self, word: str, paths: list[Path], lang: Lang, store: Path) -> EvaluationSet:
        lends_keys = self._stored.get("_target_") in (_CUSTOM, _LHOTSE)
        values = {key: value for key, value in self._stored.items() if key in _INHERITED_KEYS and lends_keys}
        if self._root and all(path.is_relative_to(os.path.abspath(os.path.expanduser(self._root))) for path in paths):
            values["root"] = self._root
        values |= {key: value for key, value in self._given.items() if key in _FILE_KEYS}
        checked_values = section_values("corpus", values | {"_target_": _CUSTOM, "train": str(paths[0])})
        reading: Custom = build_section("corpus", checked_values)
        normalising = {key: checked_values[key] for key in NORMALISING_KEYS if key in self._given}
        rule = scoring_rule_of(self._run, normalising)
        checked = _check_files(paths, reading, rule.normalise or normaliser_of(self._run, lang, normalising), store)
        if checked.faults and not reading.skip_bad:
            raise _unusable(word, checked.faults)
        if not checked.clips:
            first, reason = (checked.faults + checked.set_aside)[0]
            raise UserError(f"{word} has no usable utterance. '{first}': {reason}")
        order = reading_order([clip.id for clip in checked.clips], [clip.probe.path for clip in checked.clips])
        utterances = [checked.clips[index].utterance() for index in order.indices]
        source = {
            "data": "+".join(str(path.resolve()) for path in paths),
            "normalisation": rule.settings or normalising,
            **{f"corpus.{key}": checked_values[key] for key in _INHERITED_KEYS if key != "skip_bad"},
        }
        set_aside = sorted(checked.set_aside + checked.faults)
        return EvaluationSet(_name(word, paths), source, utterances, set_aside, scoring_rule=rule)


def _given_values(overrides: Sequence[Override]) -> dict[str, Any]:
    """Return the value of each overridden key of `corpus`. A key that is removed gets a custom corpus's default."""
    known = [f"corpus.{key}" for key in dict.fromkeys((*_FILE_KEYS, *_PART_KEYS))]
    defaults = {each.name: each.default for each in fields(Custom)}
    given = {}
    for override in overrides:
        if override.key not in known:
            raise UserError(
                f"{override.key} cannot be set in `asr eval`.{suggestion(override.key, known)} Name each set without a "
                f"key. The keys on how sets are read are {', '.join(known)}."
            )
        key = override.key.removeprefix("corpus.")
        given[key] = defaults[key] if override.text is None else override.value()
    return given


def _name(word: str, paths: Sequence[Path]) -> str:
    """Return the last path component without its suffix, and without a .gz after that. A :PART is kept."""
    if not paths:
        paths = list(map(Path, _OWN_SETS.get(word, word).split("+")))
    names = []
    for path, part in map(split_part, paths):
        stem = Path(path.name.removesuffix(".gz")).stem
        names.append(f"{stem}-{part.replace('/', '-')}" if part else stem)
    return "+".join(names).encode(errors="backslashreplace").decode()


def _check_names(names: dict[str, str]) -> None:
    words_by_name = defaultdict(list)
    for word, name in names.items():
        words_by_name[name].append(word)
    for name, words in words_by_name.items():
        if name in ("", os.curdir, os.pardir, RESERVED_NAME):
            raise UserError(f"{words[0]} would be called '{name}', which no set can be. Rename it.")
        if len(words) > 1:
            raise UserError(
                f"{' and '.join(words)} would share the name '{name}'. Rename one, or give it through a link of "
                "another name, or evaluate it in a call of its own."
            )


def _check_files(
    paths: Sequence[Path], reading: Custom, normalise: Callable[[str], str], store: Path
) -> checks.CheckedSet:
    """Read manifests and folders as one set, and check each of their rows against its audio."""
    located = reading.read_set(paths, store)
    checked = checks.check_rows(located, reading.row_settings(normalise))
    for warning in located.warnings + checked.warnings:
        warn(warning)
    return checked


def _unusable(word: str, faults: Sequence[tuple[str, str]]) -> UserError:
    lines = [f"'{name}': {fault}" for name, fault in faults[:_SHOWN_FAULTS]]
    if len(faults) > len(lines):
        lines.append(f"and {len(faults) - len(lines)} more")
    return UserError(
        f"{len(faults)} utterance(s) of {word} cannot be used. Fix them, or set corpus.skip_bad=true to skip and count "
        "them. Relative audio paths start from corpus.root, the manifest's folder or the working folder."
        + "".join(f"\n  {line}" for line in lines)
    )
