"""Turns the overrides of `asr eval` into the searches that it runs, and the decodings that each search gives.

A decoding is one row of the table. A chain model's search gives one for each LM weight and insertion penalty.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from asr.errors import UserError
from asr.families import Lang, hotword_list
from asr.families.trained import TRANSCRIPT_KEYS, TrainedRun
from asr.families.word_lm import lm_file
from asr.inference.decoding import Decoder, Weights
from asr.integrity import file_sha256
from asr.progress import note, warn
from asr.runs.kept import KeptLm
from asr.runs.used_checkpoint import UsedCheckpoint
from asr.settings.catalogue import Catalogue
from asr.settings.keys import is_under
from asr.settings.overrides import MOST_SWEPT_VALUES, Override, swept_values

_LM_WEIGHTS = "decode.lm_weights"
_PENALTIES = "decode.penalties"
_GRAPH_NGRAMS = "lm.graph_ngrams"
_SILENCE = "features.digital_silence"
_CHUNK = "encoder.chunk"
# These keys of `decode` leave the transcripts as they are, or are recorded by what they lead to.
_NOT_COMPARED = ("batch_seconds", "choose_by", "checkpoint", "lm_weights", "penalties")


@dataclass(frozen=True, eq=False)
class Decoding:
    """One way to decode.

    Attributes:
        overrides: The overrides that ask for it alone, sorted by key.
        weights: Its LM weight and insertion penalty, if the decoder has those.
        remark: A sentence on those of the two weights that no override gives, and on where they are from.
        settings: The run's stored settings, with the `decode` and `lm` sections of this decoding.
        identity: All that its transcripts depend on, apart from the audio.
    """

    overrides: tuple[Override, ...]
    weights: Weights | None
    remark: str
    settings: dict[str, Any]
    identity: dict[str, Any]


class Search:
    """One pass over each set. Making this object checks the settings, and loads nothing."""

    def __init__(self, exp_dir: Path, overrides: Sequence[Override]) -> None:
        self._overrides = [override for override in overrides if _changes_transcripts(override.key)]
        self._keys = {override.key for override in overrides}
        self.run = TrainedRun(exp_dir, list(map(str, overrides)))
        for name in "arpa", "rescore_arpa":
            if f"lm.{name}" in self._keys and getattr(self.run.settings.lm, name):
                lm_file(self.run.settings, name)  # which refuses a missing file before any other search has run

    @property
    def chunk(self) -> int | None:
        """The number of frames in a chunk of the encoder, if that has such a setting."""
        return getattr(self.run.settings.encoder, "chunk", None)

    @property
    def has_several_weights(self) -> bool:
        """Whether the overrides list several LM weights or penalties, and the model has a use for them."""
        settings = self.run.settings.decode
        lists = {_LM_WEIGHTS: settings.lm_weights, _PENALTIES: settings.penalties}
        idle = self.run.family.idle_settings()
        return any(len(set(values)) > 1 for key, values in lists.items() if key in self._keys and key not in idle)

    def decoder(self, lang: Lang) -> Decoder:
        """Return the decoder. It has the weights that the run's dev set chose, but for those that are overridden."""
        decoder = self.run.decoder(lang)
        if not decoder.swept_weights:
            return decoder
        [(lm_weight, penalty)] = decoder.swept_weights
        settings = self.run.settings.decode
        lm_weights = settings.lm_weights if _LM_WEIGHTS in self._keys else [lm_weight]
        penalties = settings.penalties if _PENALTIES in self._keys else [penalty]
        return decoder.sweeping(list(dict.fromkeys(lm_weights)), list(dict.fromkeys(penalties)))

    def decodings(self, decoder: Decoder, checkpoint: UsedCheckpoint) -> list[Decoding]:
        """Return the decodings that this search gives with its decoder."""
        idle = self.run.family.idle_settings()
        decode = {
            f"decode.{key}": value
            for key, value in asdict(self.run.settings.decode).items()
            if key not in _NOT_COMPARED and f"decode.{key}" not in idle
        }
        identity = decode | {"checkpoint": checkpoint.sha256[:16], "lm": self._lm_fingerprint()}
        identity["rescoring"] = self._rescoring_fingerprint()
        if identity.get("decode.hotwords"):
            hotwords = hotword_list.find(self.run.settings.decode, self.run.folder)
            identity["decode.hotwords"] = file_sha256(hotwords)[:16]
        if _GRAPH_NGRAMS in self._keys and _GRAPH_NGRAMS not in idle:
            identity[_GRAPH_NGRAMS] = self.run.settings.lm.graph_ngrams
        if _SILENCE in self._keys:
            identity[_SILENCE] = self.run.settings.features.digital_silence
        if self.chunk is not None:
            identity[_CHUNK] = self.chunk
        if not decoder.swept_weights:
            return [self._decoding(None, identity)]
        return [self._decoding(weights, identity) for weights in sorted(decoder.swept_weights)]

    def _decoding(self, weights: Weights | None, identity: dict[str, Any]) -> Decoding:
        values = self.run.settings.values
        decode = dict(values["decode"])
        overrides = {override.key: override for override in self._overrides}
        # Weights that dev chose stay out of the settings, or `asr compare` would take two seeds for two systems.
        for key, value in zip((_LM_WEIGHTS, _PENALTIES), weights or (), strict=False):
            if key in overrides:
                overrides[key] = Override(key, f"{value:g}")
                decode[key.removeprefix("decode.")] = [value]
        changed = {"decode": decode, "lm": values["lm"]}
        if _CHUNK in self._keys:
            changed["encoder"] = values["encoder"]
        return Decoding(
            overrides=tuple(overrides[key] for key in sorted(overrides)),
            weights=weights,
            remark=self._remark_on(weights) if weights else "",
            settings=self.run.folder.read_config() | changed,
            identity=identity | {"weights": weights},
        )

    def _remark_on(self, weights: Weights) -> str:
        lm_weight, penalty = weights
        named = {_LM_WEIGHTS: f"LM weight {lm_weight}", _PENALTIES: f"insertion penalty {penalty}"}
        not_given = " and ".join(text for key, text in named.items() if key not in self._keys)
        if not not_given:
            return ""
        dev = self.run.folder.decoded("dev")
        is_tuned = dev.chosen_weights() and self._lm_fingerprint() == dev.read_record().get("graph")
        if is_tuned and self.run.has_other_rescoring and self.run.settings.lm.rescore_arpa:
            return f"With the {not_given}, chosen on the run's dev set without this lm.rescore_arpa."
        return f"With the {not_given}, " + ("chosen on the run's dev set." if is_tuned else "not tuned for this graph.")

    def _lm_fingerprint(self) -> str | None:
        run = self.run
        if not run.family.uses_lm():
            return None
        if not run.has_other_lm:
            kept = KeptLm(run.folder).key() or run.folder.decoded("dev").read_record().get("graph")
            if kept:
                return kept
        return self._file_fingerprint("arpa")

    def _rescoring_fingerprint(self) -> str | None:
        if self.run.has_other_lm or self.run.has_other_rescoring:
            return self._file_fingerprint("rescore_arpa")
        return KeptLm.for_rescoring(self.run.folder).claimed_key()

    def _file_fingerprint(self, name: str) -> str | None:
        settings = self.run.settings
        return file_sha256(lm_file(settings, name))[:16] if getattr(settings.lm, name) else None


def plan_searches(exp_dir: Path, overrides: Sequence[Override], multirun: bool) -> list[Search]:
    """Return a search for each combination of the overrides' values. The last override changes fastest."""
    axes = [_alternatives(override, multirun) for override in overrides]
    if key := _key_that_needs_beam_search(exp_dir, overrides):
        note(f"the run decodes greedily, so {key} brings decode=beam with it")
        axes.append([Override("decode", "beam")])
    combinations = list(itertools.islice(itertools.product(*axes), MOST_SWEPT_VALUES + 1))
    if len(combinations) > MOST_SWEPT_VALUES:
        raise UserError(f"this sweep has over {MOST_SWEPT_VALUES} decodings. Sweep fewer values.")
    searches = [Search(exp_dir, combination) for combination in combinations]
    _warn_of_idle_overrides(searches, overrides)
    return searches


def by_checkpoint(searches: Sequence[Search]) -> list[list[Search]]:
    """Put together the searches that use the same weights and chunks, so that their model is loaded once."""
    groups = defaultdict(list)
    for search in searches:
        decode = search.run.settings.decode
        groups[decode.checkpoint, decode.averaged, search.chunk].append(search)
    return list(groups.values())


def _changes_transcripts(key: str) -> bool:
    return (is_under(key, "decode") and key != "decode.batch_seconds") or key in TRANSCRIPT_KEYS


def _alternatives(override: Override, multirun: bool) -> list[Override]:
    """Return the values that an override lists. Several weights make one list, since one search serves them all."""
    values = list(dict.fromkeys(swept_values(override, lambda group: Catalogue().groups.get(group, []))))
    if len(values) > 1 and not _changes_transcripts(override.key):
        sweepable = ", ".join(TRANSCRIPT_KEYS)
        raise UserError(f"{override} gives several values. Only these can be swept: decode, its keys, {sweepable}.")
    if len(values) > 1 and not multirun:
        raise UserError(f"{override} gives several values. For a decoding with each, add -m.")
    if override.key in (_LM_WEIGHTS, _PENALTIES) and override.text is not None:
        numbers = [str(value.text).strip("[,]") for value in values]
        return [replace(override, text=f"[{','.join(numbers)}]")]
    return values


def _key_that_needs_beam_search(exp_dir: Path, overrides: Sequence[Override]) -> str | None:
    """Return a key of beam search that is given for a run that decodes greedily, if no override names the search."""
    keys = {override.key for override in overrides if override.text is not None}
    needing = sorted(keys & {"decode.beam", "decode.hotwords"})
    if not needing or keys & {"decode", "decode.method"}:
        return None
    return needing[0] if TrainedRun(exp_dir, ["device=cpu"]).settings.decode.method == "greedy" else None


def _warn_of_idle_overrides(searches: Sequence[Search], overrides: Sequence[Override]) -> None:
    idle = [search.run.family.idle_settings() for search in searches]
    for override in overrides:
        if all(override.key in each for each in idle):
            warn(f"{override.key} has no effect {idle[0][override.key]}")
