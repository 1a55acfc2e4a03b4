"""The user's own data, in whichever format it is kept. docs/own-data.md has the rules."""

import copy
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import ClassVar, Self

from asr.audio.faults import AudioFault
from asr.audio.probe import Probe
from asr.corpora import checks, hold_out
from asr.corpora.checks import CheckedSet
from asr.corpora.clips import Clip, CutsOfClips
from asr.corpora.extracting import extract_embedded
from asr.corpora.first_rules import AUDIO_RULES, locate_by_first_rules
from asr.corpora.locating import Found, LocatedSet
from asr.corpora.probe_store import Audio, short_hash
from asr.corpora.rendering import render_cuts
from asr.corpora.shared_supervisions import without_repeats
from asr.corpora.sources import read_source
from asr.corpora.sources.columns import Columns
from asr.corpora.sources.paths import find_paths
from asr.corpora.sources.rows import Source
from asr.data.corpus import Corpus, Inputs, Parts
from asr.data.shard_sampler import SHARDS_AT_ONCE
from asr.data.utterance import SETS
from asr.errors import SettingError, UserError, check_choice, check_fields, check_range
from asr.files import unless_read_only, write_text
from asr.text.normalise import TEXT_RULES, Normaliser
from asr.text.survey import TextSurvey, survey_text

HELD_OUT = "held-out"
_SHOWN_FAULTS = 100


@dataclass
class Survey:
    """The corpus after it has been read and checked, before it is turned into cuts.

    Attributes:
        sets: The usable utterances of train, dev and test.
        set_aside: For each set that the user named, the id of every utterance that is not used, with the reason.
        notes: Messages to print.
        warnings: Messages to print as warnings.
        hold_out: Whether "speakers" or "utterances" are held out.
        text: The normalisation settings that suit the training text.
        inputs: The files that were read.
    """

    sets: dict[str, list[Clip]] = field(default_factory=dict)
    set_aside: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    hold_out: str = "speakers"
    text: TextSurvey = field(default_factory=TextSurvey)
    inputs: Inputs = field(default_factory=lambda: Inputs((), ()))


@dataclass(frozen=True)
class Custom(Corpus):
    """Your own data: folders of audio and text, Kaldi data folders, lhotse or JSON manifests, or tables.

    Attributes:
        root: A folder that relative paths start from, both those in these settings and those in the manifests.
        train: The manifest or folder of the training data. Join several with `+`.
        dev: The manifest or folder of the validation data, or `held-out` to take it out of the training data.
        test: The manifest or folder of the test data, or `held-out` to take it out of the training data.
        url: This must stay null, because your own data is never downloaded.
        sha256: This has no effect, because your own data is never downloaded.
        content_sha256: This has no effect, because your own data is never downloaded.
        audio_column: The column or JSON key that holds the audio's path. If it is null, the usual names are tried.
        text_column: The column or JSON key that holds the transcript. If it is null, the usual names are tried.
        speaker_column: The column or JSON key that holds the speaker. If it is null, the usual names are tried.
        id_column: The column or JSON key that holds the utterance's id. If it is null, the usual names are tried.
        no_speaker: The labels that mean that the speaker is unknown, in any case.
        channel: The channel to use, counting from 0, where a file has several and the manifest names none. If it is
            null, the first is used, unless another is over 10 dB louder in the file or during the segment.
        audio_rules: The version of the rules by which audio is read. Runs of the first release have 1, which believes
            a WAV file's header, takes one channel for all segments of a file, and knows no archives.
        allow_commands: Whether to run the shell commands that a Kaldi or lhotse manifest gives in place of paths.
        skip_bad: Whether to set aside utterances that cannot be used, such as those whose audio is missing or
            damaged. Otherwise they stop the run.
        keep_empty: Whether to keep utterances whose transcript is empty, as examples of silence.
        max_seconds: An utterance that lasts longer than this cannot be used.
        max_characters: An utterance whose transcript is longer than this cannot be used.
        hold_out: Whether held-out sets consist of whole `speakers` or of single `utterances`. `auto` takes speakers
            if there are enough of them.
        hold_out_share: The fraction of the training audio that each held-out set gets, up to five hours.
        reserve_test: Whether a held-out test set is kept out of training, even while `test` names other data. `auto`
            is true if `test` is `held-out` when training starts.
        unicode_form: The Unicode normal form that text is converted to: `NFKC`, `NFC`, or `keep` for none.
        case: The case that text is converted to: `lower`, `upper`, or `keep` for none. `auto` is `upper` if the
            training text has no lower-case letters, and `lower` otherwise.
        punctuation: Whether to `remove` punctuation from the text or to `keep` it.
        language: The code of the language whose case rules apply, such as `tr`. If it is null, Unicode's default rules
            do. `auto` is `tr` or `az` if the training text has their letters, and null otherwise.
        markers: Whether to `remove` or `keep` those markers of TED-LIUM and GigaSpeech that other corpora use as tags,
            such as `<unk>`. `auto` removes them if the training text has other markers of those two corpora.
        text_rules: The version of the rules by which text is normalised. A run keeps the one that it began with.
        weights: For each corpus that `train` joins with `+`, its share of an epoch's audio, as in `[3,1]`. If the list
            is empty, an epoch holds each utterance once.
        shards_at_once: The number of Shar shards whose utterances are shuffled together, before training goes on to
            the next ones.
    """

    train: str = ""
    dev: str = HELD_OUT
    test: str = HELD_OUT
    audio_column: str | None = None
    text_column: str | None = None
    speaker_column: str | None = None
    id_column: str | None = None
    no_speaker: tuple[str, ...] = ("N/A", "NaN", "None", "unknown")
    channel: int | None = None
    audio_rules: int = AUDIO_RULES
    allow_commands: bool = False
    skip_bad: bool = False
    keep_empty: bool = False
    max_seconds: float = 300.0
    max_characters: int = 10_000
    hold_out: str = "auto"
    hold_out_share: float = 0.1
    reserve_test: bool = True
    unicode_form: str = "NFKC"
    case: str = "lower"
    punctuation: str = "remove"
    language: str | None = None
    markers: str = "keep"
    text_rules: int = TEXT_RULES
    weights: tuple[float, ...] = ()
    shards_at_once: int = SHARDS_AT_ONCE

    names_its_files: ClassVar[bool] = True
    # This is no setting: `for_started_run` gives it a value.
    _set_aside_before: Mapping[str, Mapping[str, str]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.url is not None:
            raise SettingError("url", self.url, "null: give your data's path in corpus.train")
        if self.train in ("", HELD_OUT):
            raise UserError("train has no value: add corpus.train=PATH, a manifest or a folder")
        if self.test == HELD_OUT and not self.reserve_test:
            raise UserError("test has no value, and with corpus.reserve_test=false none is held out. Add corpus.test.")
        check_fields(self, "max_seconds max_characters", 0, above=True)
        check_range("channel", self.channel, 0)
        check_range("audio_rules", self.audio_rules, 1, AUDIO_RULES)
        check_range("shards_at_once", self.shards_at_once, 1)
        for weight in self.weights:
            check_range("weights", weight, 0, above=True)
        check_range("hold_out_share", self.hold_out_share, 0, 0.3, above=True)
        check_choice("hold_out", self.hold_out, "auto", "speakers", "utterances")
        _ = self._normaliser  # building it checks its settings

    @cached_property
    def _normaliser(self) -> Normaliser:
        return Normaliser(self.unicode_form, self.case, self.punctuation, self.language, self.markers, self.text_rules)

    def for_started_run(self, set_aside: Mapping[str, Mapping[str, str]]) -> Self:
        """Return a corpus that goes on skipping the audio that the run could not read, though a newer decoder can."""
        if not self.skip_bad:
            return self
        corpus = copy.copy(self)
        object.__setattr__(corpus, "_set_aside_before", set_aside)
        return corpus

    def normalise(self, text: str) -> str:
        return self._normaliser(text)

    def normalisation(self) -> dict[str, str]:
        return self._normaliser.settings()

    def part(self, name: str) -> str:
        return name

    def usual_spelling(self, name: str) -> str:
        return "+".join(map(os.path.realpath, self._paths(name))) or HELD_OUT

    def home(self, root: Path) -> Path:
        if self.root and not Path(self.root).expanduser().is_dir():
            raise UserError(f"corpus.root: {self.root} is not a folder. Name the one that audio paths start from.")
        for name in SETS:
            self._paths(name)  # refuses a path that does not exist before any work is done
        self.mixture()  # likewise, for weights that do not fit
        return root

    def mixture(self) -> list[tuple[str, float]]:
        if not self.weights:
            return []
        names = self._training_corpora()
        if len(names) != len(self.weights):
            raise UserError(
                f"corpus.weights has {len(self.weights)} weight(s), but corpus.train joins {len(names)} manifest(s) or "
                "folder(s) with +. Give one weight for each."
            )
        return list(zip(names, self.weights, strict=True))

    def _training_corpora(self) -> list[str]:
        return self.train.split("+") if len(self._paths("train")) > 1 else [self.train]

    def inputs(self, root: Path) -> Inputs:
        return self._inputs(self._locate(root).values())

    def _inputs(self, sets: Iterable[LocatedSet]) -> Inputs:
        files: dict[str, None] = {}
        consulted: list[str] = []
        for located in sets:
            consulted += located.linked_folders
            for source in located.sources:
                files |= dict.fromkeys(str(file.absolute()) for file in source.files)
                consulted += [str(source.path.absolute()), *source.drawn_on]
            for audio, probe in located.found():
                if isinstance(probe, Probe):
                    files[probe.path] = None
                if audio and not (isinstance(probe, Probe) and probe.path == audio.name):
                    consulted += audio.files()
        return Inputs(files, consulted)

    def prepare(self, root: Path) -> Parts:
        survey = self.survey(root)
        cuts = {name: CutsOfClips(clips) for name, clips in survey.sets.items()}
        sources = [clip.source for clip in survey.sets["train"]] if self.weights else []
        return Parts(cuts, survey.set_aside, survey.notes, survey.warnings, sources)

    def row_settings(self, normalise: Callable[[str], str]) -> checks.RowSettings:
        """Return the settings that decide what becomes of a row whose text `normalise` is applied to."""
        limits = self.max_seconds, self.max_characters
        return checks.RowSettings(normalise, self.channel, self.keep_empty, *limits, self.no_speaker)

    def survey(self, store: Path) -> Survey:
        """Read and check all sets. `store` is the folder in the cache for the audio's probes and decoded copies."""
        located_sets = self._locate(store)
        survey = Survey(inputs=self._inputs(located_sets.values()))
        survey.text = survey_text(row.text or "" for source in located_sets["train"].sources for row in source.rows)
        checked_sets: dict[str, CheckedSet] = {}
        for name in list(located_sets):
            kinds = dict.fromkeys(source.kind for source in located_sets[name].sources)
            survey.notes.append(f"corpus.{name} is {' and '.join(kinds)}")
            survey.warnings += located_sets[name].warnings
            checked_sets[name] = checks.check_rows(located_sets.pop(name), self.row_settings(self.normalise))
        self._refuse_faults(checked_sets, store)
        for name, checked in checked_sets.items():
            survey.sets[name] = checked.clips
            survey.set_aside[name] = sorted(checked.set_aside + checked.faults)
            survey.warnings += [f"in corpus.{name}, {warning}" for warning in checked.warnings]
            if not checked.clips:
                first, reason = survey.set_aside[name][0]
                raise UserError(f"corpus.{name}={getattr(self, name)} has no usable utterance. '{first}': {reason}")
        self._hold_out(survey, checked_sets["train"].originals)
        return survey

    def _locate(self, store: Path) -> dict[str, LocatedSet]:
        """Find and probe the audio of each set that the user has named."""
        sets = self._located_sets(store)
        unreadable: set[Audio] = set()
        for name, located in sets.items():
            unreadable |= located.unreadable_before(self._set_aside_before.get(name, {}))
        # Such a file is skipped in every set. It is then none of the `inputs`, so the cache keeps this reading of the
        # corpus apart from that of a new run.
        if unreadable:
            for located in sets.values():
                located.revise(partial(_keep_unreadable, unreadable))
        return sets

    def _paths(self, name: str) -> list[Path]:
        """Return the manifests and folders that the user has named for a set."""
        written = getattr(self, name)
        if written == HELD_OUT:
            return []
        bases = [Path(), *([Path(self.root).expanduser()] if self.root else [])]
        found = find_paths(written, bases)
        if not found:
            raise UserError(f"corpus.{name}: {written} does not exist. Name a manifest or a folder.")
        return found

    def _located_sets(self, store: Path) -> dict[str, LocatedSet]:
        paths = {name: self._paths(name) for name in SETS}
        return {name: self.read_set(each, store) for name, each in paths.items() if each}

    def read_set(self, paths: Sequence[Path], store: Path) -> LocatedSet:
        """Read the manifests and folders of one set, and find their audio."""
        columns = Columns(self.audio_column, self.text_column, self.speaker_column, self.id_column)
        sources = [read_source(path, columns, store) for path in paths]
        locate = partial(self._with_audio, store)
        return locate_by_first_rules(sources, locate) if self.audio_rules == 1 else locate(sources)

    def _with_audio(self, store: Path, sources: Sequence[Source]) -> LocatedSet:
        """Find the audio of one set. Audio that its manifests embed or describe is written into `store`."""
        if not self.allow_commands:
            for source in sources:
                checks.refuse_commands(source)
        sources = without_repeats(sources)
        sources = [render_cuts(extract_embedded(source, store), self.root, store) for source in sources]
        return LocatedSet(sources, self.root, store)

    def _refuse_faults(self, checked_sets: dict[str, CheckedSet], store: Path) -> None:
        """Raise one `UserError` that lists all unusable utterances, unless `skip_bad` is set."""
        faults = chain.from_iterable(checked.faults for checked in checked_sets.values())
        lines = list(dict.fromkeys(f"'{name}': {fault}" for name, fault in faults))
        if self.skip_bad or not lines:
            return
        shown = lines[:_SHOWN_FAULTS]
        if len(lines) > len(shown):
            listing = store / f"unusable_{short_hash(lines)}.txt"
            rest = f"and {len(lines) - len(shown)} more"
            with unless_read_only():
                write_text(listing, "\n".join(lines) + "\n")
                rest += f"; {listing} lists them all"
            shown.append(rest)
        raise UserError(
            f"{len(lines)} utterance(s) cannot be used. Fix them, or set corpus.skip_bad=true to skip and count them. "
            "Relative audio paths start from corpus.root, the manifest's folder or the working folder."
            + "".join(f"\n  {line}" for line in shown)
        )

    def _hold_out(self, survey: Survey, originals: Mapping[str, str]) -> None:
        """Move the held-out sets out of the survey's training set."""
        names = []
        if self.reserve_test:
            names.append("test")
        if self.dev == HELD_OUT:
            names.append("dev")
        train = survey.sets["train"]
        given = [*survey.sets.get("dev", []), *survey.sets.get("test", [])]
        survey.hold_out = self.hold_out
        if self.hold_out == "auto":
            survey.hold_out = hold_out.suitable_unit(train, given, len(names))
        if not names:
            return
        try:
            sets = hold_out.hold_out(train, names, survey.hold_out, self.hold_out_share, originals)
        except hold_out.TooFewToHoldOut as error:
            raise UserError(f"{error}. Add data, or set {self._instead_of_holding_out(survey.hold_out)}.") from None
        if self.reserve_test and self.test != HELD_OUT:
            reason = "is kept out of training by corpus.reserve_test=true, though corpus.test names another set"
            survey.set_aside["train"] += [(clip.id, reason) for clip in sets.pop("test")]
        survey.sets |= sets
        held = " and ".join(name for name in ("dev", "test") if name in sets)
        if held:
            survey.notes.append(f"{survey.hold_out} are held out of corpus.train for {held}")
        if held and survey.hold_out == "utterances":
            survey.warnings.append(
                f"the speakers of {held} may also be in training, so expect higher error rates on new speakers"
            )

    def _instead_of_holding_out(self, unit: str) -> str:
        """Name the settings, of those that are not yet set, with which less is held out."""
        keys = [f"corpus.{name}" for name in ("dev", "test") if getattr(self, name) == HELD_OUT]
        if self.reserve_test and self.test != HELD_OUT:
            keys.append("corpus.reserve_test=false")
        other_unit = "corpus.hold_out=utterances, or " if unit == "speakers" else ""
        return other_unit + " and ".join(keys)


def _keep_unreadable(unreadable: Collection[Audio], found: Found) -> Found:
    """Give a recording a fault if it can be read now, but was `unreadable` when the run started."""
    if found.audio in unreadable and isinstance(found.probe, Probe):
        return Found(found.audio, AudioFault("could not be read when this run started, so it stays set aside"))
    return found
