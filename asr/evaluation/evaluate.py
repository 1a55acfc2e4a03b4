"""Decodes and scores each set with each decoding. A model is loaded once, and a set's features are computed once."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torch import Tensor

from asr.data.batch import SpeechDataset
from asr.data.utterance import Utterance
from asr.evaluation.destination import Destination
from asr.evaluation.latency import STREAMING, measure_latency
from asr.evaluation.searches import Decoding, Search, by_checkpoint, plan_searches
from asr.evaluation.sets import EvaluationSet, SetReader
from asr.families.trained import LoadedModel, TrainedRun
from asr.features import FrontEndSettings
from asr.features.front_end import read_input
from asr.features.store import FeatureStore, write_features
from asr.features.whole_set import features_of
from asr.inference.decoding import Decoder
from asr.inference.stream import StreamingModel, streaming_obstacle
from asr.kernel_choice import choices_without_trial
from asr.ops import use_kernels
from asr.ops.kernels import current_choices
from asr.progress import note
from asr.runs.lattices import decode_keeping_lattices
from asr.runs.migrations import Record
from asr.runs.used_checkpoint import UsedCheckpoint
from asr.settings.keys import is_under
from asr.settings.overrides import parse_overrides


@dataclass(frozen=True)
class Row:
    """The results of one decoding: each set's entry in results.json, by the set's name."""

    decoding: Decoding
    checkpoint: UsedCheckpoint
    entries: dict[str, Record] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    """What one call has found.

    Attributes:
        sets: The sets, in the order in which they were named.
        rows: The results of each decoding.
        metric: The error rate by which the run is judged, "wer" or "cer".
        folder: The folder that holds all the results.
    """

    sets: list[EvaluationSet]
    rows: list[Row]
    metric: str
    folder: Path


def evaluate(
    exp_dir: Path, data: Sequence[str], overrides: Sequence[str], out: Path | None, multirun: bool
) -> Evaluation:
    """Score the run in `exp_dir` on each of `data`, and write the results under `out` or in the run's folder."""
    changes = parse_overrides(overrides)
    of_corpus = [change for change in changes if is_under(change.key, "corpus")]
    searches = plan_searches(exp_dir, [change for change in changes if change not in of_corpus], multirun)
    run = searches[0].run  # the searches differ only in how they decode
    reader = SetReader(run, data, of_corpus)
    groups = by_checkpoint(searches)
    for later, *_ in groups[1:]:
        later.run.find_checkpoint()  # a wrong name is refused before any work is done
    kernels = choices_without_trial(run.settings.kernels, run.device, run.folder.read_info())
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="asr-eval-") as scratch, use_kernels(**kernels):
        loaded = run.load()
        sets = reader.read(loaded.lang, Path(scratch))
        has_several_decodings = len(searches) > 1 or searches[0].has_several_weights
        destination = Destination(run.folder, out, sets, has_several_decodings)
        datasets = _Datasets(run, Path(scratch))
        for group in groups:
            if group is not groups[0]:
                loaded = group[0].run.load()
            note(f"using the checkpoint {loaded.checkpoint}")
            for search in group:
                rows += _search_sets(search, loaded, sets, datasets, destination)
    folder = destination.home if has_several_decodings else destination.folder_of(rows[0].decoding).path
    return Evaluation(sets, rows, run.settings.decode.choose_by, folder)


class _Datasets:
    """Computes each set's features when they are first needed, and keeps them in a scratch folder."""

    def __init__(self, run: TrainedRun, scratch: Path) -> None:
        self._device = run.device
        self._scratch = scratch
        self._made: dict[tuple[str, bool], SpeechDataset] = {}

    def of(self, wanted: EvaluationSet, features: FrontEndSettings) -> SpeechDataset:
        """Return a set's features. Those of two searches can differ only in whether digital silence is cut out."""
        features = _features_for(wanted, features)
        key = wanted.name, features.cuts_silence
        if key not in self._made:
            folder = self._scratch / f"features-{len(self._made)}"
            folder.mkdir()
            read = partial(_audio_at, wanted.utterances, features)
            write_features(folder, features_of(wanted.utterances, read, features, self._device, wanted.name))
            store = FeatureStore(folder, features.dimension)
            self._made[key] = SpeechDataset(wanted.utterances, store.__getitem__, _no_tokens)
        return self._made[key]


def _features_for(scored_set: EvaluationSet, features: FrontEndSettings) -> FrontEndSettings:
    return features if scored_set.is_of_corpus else features.outside_corpus()


def _audio_at(utterances: Sequence[Utterance], settings: FrontEndSettings, index: int) -> Tensor:
    return read_input(utterances[index], settings)


def _no_tokens(text: str) -> list[int]:
    """Decoding reads no targets, so a transcript need not be one that the model can spell."""
    return []


def _search_sets(
    search: Search, loaded: LoadedModel, sets: Sequence[EvaluationSet], datasets: _Datasets, destination: Destination
) -> list[Row]:
    """Run one search over every set, and write the results of each decoding that it gives."""
    run = search.run
    decoder = search.decoder(loaded.lang)
    rows = [Row(decoding, loaded.checkpoint) for decoding in search.decodings(decoder, loaded.checkpoint)]
    for row in rows:
        destination.folder_of(row.decoding)  # a folder that is taken is refused before any work is done
    batch_seconds = run.settings.decode.batch_seconds
    for each in sets:
        dataset = datasets.of(each, run.settings.features)
        found = decode_keeping_lattices(
            decoder, loaded.model, dataset, batch_seconds, run.device, each.name, destination.lattice_files
        )
        latency = _latency(run, loaded, decoder, each)
        for row in rows:
            row.entries[each.name] = destination.write(row.decoding, row.checkpoint, each, found, run.device, latency)
    return rows


def _latency(run: TrainedRun, loaded: LoadedModel, decoder: Decoder, scored_set: EvaluationSet) -> Record:
    """Return what a model that streams adds to a set's entry. Any other adds nothing."""
    features = _features_for(scored_set, run.settings.features)
    if streaming_obstacle(loaded.model, features):
        return {}
    shared = StreamingModel(loaded.model, features, run.device, current_choices())
    durations = [utterance.duration for utterance in scored_set.utterances]
    read = partial(_audio_at, scored_set.utterances, features)
    return {STREAMING: measure_latency(shared, decoder, durations, read, scored_set.name)}
