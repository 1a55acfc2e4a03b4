"""Stage 1: read the corpus. Each set gets a lhotse manifest, and a table of utterances for the later stages."""

import os
import time
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lhotse import MonoCut
from numpy.typing import NDArray

from asr.audio.members import file_of
from asr.data.arrays import map_array, write_array
from asr.data.corpus import Inputs, Parts, Remark
from asr.data.file_states import FileStates
from asr.data.manifests import manifest_path, order_of_cuts, utterance_of, write_manifest
from asr.data.reading_order import NO_SHARD
from asr.data.utterance import SETS
from asr.data.utterance_table import UtteranceTable, check_table, write_table
from asr.errors import UserError, some, suggestion
from asr.families import PreparedCorpus
from asr.files import all_lines, read_json, write_json, write_text
from asr.inference.pieces import Lengths
from asr.integrity import DamagedFile, file_sha256
from asr.processes import without_garbage_collection
from asr.progress import bar, note, warn
from asr.runs.cache import Entry, fingerprint, fingerprint_in_parts
from asr.runs.cache_digests import file_states
from asr.stages import quick_start, set_contents, watching
from asr.stages.context import Context, once
from asr.stages.download import corpus_root

VERSION = 2
NO_SET = "no set"
_SET_ASIDE = "set_aside.json"
_HEADROOM = 1.25  # a recording may be this much longer than the longest utterance before it is cut
_LONGEST_PIECE_SECONDS = 120.0
_LEXICON = "lexicon.txt"
_LAYOUT = "train_layout.npy"  # only a training set that has shards or weights has it
_LOCATION_KEYS = ("root", "url", "sha256", "content_sha256")


class _FullCheck(NamedTuple):
    files: FileStates  # by their full paths, as this call first saw them
    consulted: list[str]
    began_ns: int


@once
@without_garbage_collection()
def _full_check(context: Context) -> _FullCheck:
    """Read the corpus's lists, and find the stamp and the SHA-256 of each of its files."""
    corpus = quick_start.corpus_of_run(context)
    root = corpus_root(context)
    if corpus.names_its_files:
        place = corpus.usual_spelling("train")
    elif corpus.root is None and corpus.url:
        place = corpus.url  # the root of a downloaded corpus changes with the choice of its parts
    else:
        place = str(root)
    began_ns = time.time_ns()
    inputs = corpus.inputs(root)
    if isinstance(inputs, Inputs):
        consulted = inputs.consulted
    else:
        consulted = [str(root), os.path.abspath(os.path.expanduser(corpus.root or root))]  # which may be a link
    return _FullCheck(file_states(context.cache_dir, place, inputs), consulted, began_ns)


def _last_check(context: Context) -> quick_start.Checked | None:
    """Return what the last full check has left, unless that was made by another version of this stage."""
    checked = quick_start.last_check(context)
    return checked if checked and checked.entry.inputs["version"][0] == VERSION else None


@once
def entry(context: Context) -> Entry:
    """Return the cache entry of the manifests.

    The manifests hold the audio's full paths, so each place of a corpus has an entry, however its path is spelt.
    """
    if checked := _last_check(context):
        return checked.entry
    corpus = context.settings.corpus
    reading = watching.reading_settings(context.settings.values["corpus"])
    settings = {key: value for key, value in reading.items() if key not in _LOCATION_KEYS}
    files = _full_check(context).files
    prepared = _entry_of(context, settings, files, {})
    if not prepared.folder.exists():  # entries of version 1 are under the key of the paths as they were typed
        respelt = _by_real_folder(files) if corpus.names_its_files else {}
        prepared = _entry_of(context, settings | {name: corpus.usual_spelling(name) for name in SETS}, files, respelt)
    if prepared.is_filled():
        _remember_check(context, prepared)
    return prepared


def _entry_of(context: Context, settings: dict[str, Any], files: FileStates, respelt: Mapping[str, str]) -> Entry:
    """Return the entry for these settings and files. `respelt` gives some of the files another name."""
    by_name = {respelt.get(file, file): file for file in files}
    digests = fingerprint_in_parts(((name, files.digest(by_name[name])) for name in sorted(by_name)), dict)
    version = [VERSION, context.settings.corpus.version]
    return Entry(context.cache_dir, "prepare", {"version": version, "corpus": settings, "files": digests})


def _by_real_folder(files: FileStates) -> dict[str, str]:
    """Spell each file's folder without links and without "..", as the audio's folders already are."""
    real_folder = cache(os.path.realpath)
    real_paths = (os.path.join(real_folder(folder), name) for folder, name in map(os.path.split, files))
    return {file: real_path for file, real_path in zip(files, real_paths, strict=True) if real_path != file}


def _remember_check(context: Context, prepared: Entry) -> None:
    """Spare the next start the full check, if the corpus is large."""
    if sum(size["utterances"] for size in prepared.result()["sizes"].values()) <= watching.LARGE:
        return
    files, consulted, began_ns = _full_check(context)
    watch = watching.watch_over(files, consulted, context.cache_dir, began_ns)
    if watch:
        states = {name: _states_of(UtteranceTable(prepared.folder / name), files) for name in SETS}
        quick_start.remember(context, watch, prepared, states)


def audio_states(context: Context, name: str) -> NDArray:
    """Return the state that the file of each utterance of a set had when the corpus was last checked in full."""
    if checked := _last_check(context):
        return map_array(checked.states[name])
    return _states_of(utterances(context, name), _full_check(context).files)


def _states_of(table: UtteranceTable, files: FileStates) -> NDArray:
    return files.array_for(map(file_of, table.column("audio")))


def layout(context: Context) -> tuple[NDArray, NDArray] | None:
    """Return the shard and the corpus of each training utterance, or None if there are neither shards nor weights."""
    prepared = entry(context)
    if "layout" not in prepared.result():
        return None
    shards, sources = map_array(prepared.folder / _LAYOUT)
    return shards, sources


def contents(context: Context) -> dict[str, str]:
    """Return a fingerprint of each set and of the lexicon, which stays the same when the corpus moves."""
    return dict(entry(context).result()["contents"])


def utterances(context: Context, name: str) -> UtteranceTable:
    """Return the utterances of train, dev or test."""
    prepared = entry(context)
    prepared.result()  # which says so if this stage has not run
    return UtteranceTable(prepared.folder / name)


@once
def prepared_corpus(context: Context) -> PreparedCorpus:
    """Return what a model's family is told of the corpus."""
    corpus = context.settings.corpus
    lexicon = entry(context).folder / _LEXICON
    return PreparedCorpus(
        train=utterances(context, "train"),
        dev=utterances(context, "dev"),
        fingerprints=contents(context),
        lexicon=lexicon if lexicon.exists() else None,
        normalise=corpus.normalise,
        normalisation=corpus.normalisation(),
    )


def training_data(context: Context) -> dict[str, str]:
    """Return the fingerprints of the data that the model's weights depend on."""
    data = context.family.training_data(prepared_corpus(context))
    result = entry(context).result()
    return data | {"layout": result["layout"]} if "layout" in result else data  # which decides the batches


def lengths(context: Context) -> Lengths:
    """Return the typical and the longest length of the corpus's utterances, by which long recordings are cut."""
    train, dev, test = (utterances(context, name).durations for name in SETS)
    train = train.clip(max=context.settings.train.max_seconds)
    longest = min(_HEADROOM * float(max(train.max(), dev.max(), test.max())), _LONGEST_PIECE_SECONDS)
    typical = min(float(np.median(train)), longest)
    return Lengths(round(typical, 3), round(longest, 3))


def set_aside(context: Context) -> dict[str, list[list[str]]]:
    """Return, for each set, the id and the reason of each utterance that the corpus names and its manifest lacks."""
    prepared = entry(context)
    listed = _listed(prepared)
    for message, listing in prepared.result().get("remarks", []):
        names = (prepared.folder / listing).read_text(encoding="utf-8").splitlines() if listing else []
        listed.setdefault(NO_SET, []).extend([name, f"is among these: {message}"] for name in names)
    return listed


def _listed(prepared: Entry) -> dict[str, list[list[str]]]:
    path = prepared.folder / _SET_ASIDE
    return dict(read_json(path)["sets"]) if path.exists() else {}


def run(context: Context) -> None:
    prepared = entry(context)
    if _last_check(context):
        note(f"reusing {prepared.folder} after a quick check; corpus.check_all=true checks every recording")
    else:
        was_filled = prepared.is_filled()
        prepared.fill(partial(_prepare, context), sources=_full_check(context).files.stamps(), adopt=_check_files)
        if not was_filled:
            _remember_check(context, prepared)
    label = " of synthetic speech" if context.settings.corpus.synthetic else ""
    for name, size in prepared.result()["sizes"].items():
        minutes = size["seconds"] / 60
        speakers = f"{size['speakers']} speakers, " if size["speakers"] else ""
        note(f"{name}: {size['utterances']} utterances, {speakers}{minutes:.1f} min{label}")
    for message, listing in prepared.result().get("remarks", []):
        if listing:
            warn(f"{message}: see {prepared.folder / listing}")
        else:
            note(message)
    count = sum(map(len, _listed(prepared).values()))
    if count:
        warn(f"{count} utterances are set aside: {prepared.folder / _SET_ASIDE} gives each one's reason")
    for message in prepared.result()["warnings"]:
        warn(message)


def _check_files(folder: Path) -> None:
    """Raise `DamagedFile` if an entry that has no checksums shows signs of damage."""
    for name in SETS:
        check_table(folder / name)
    for path in filter(Path.is_file, folder.iterdir()):
        try:
            all_lines(path)  # which verifies gzip's checksum, and refuses zeros
        except UserError:
            raise DamagedFile(path, "is damaged") from None


@without_garbage_collection()
def _prepare(context: Context, folder: Path) -> dict[str, Any]:
    corpus = quick_start.corpus_of_run(context)
    root = corpus_root(context)
    files = _full_check(context).files
    sets: dict[str, UtteranceTable] = {}
    result: dict[str, Any] = {}
    with bar("prepare", len(SETS) + 1, "step") as progress:
        parts = corpus.prepare(root)
        extras = parts if isinstance(parts, Parts) else Parts({}, {})
        for name in SETS:
            progress.update()
            cuts = _cuts_of(name, corpus.part(name), parts)
            order, shards = order_of_cuts(cuts, f"in the set '{name}', ")
            write_manifest(manifest_path(folder, name), (cuts[index] for index in order))
            write_table(folder / name, (utterance_of(cuts[index]) for index in order))
            sets[name] = UtteranceTable(folder / name)
            set_contents.check(name, sets[name], files)
            if name == "train" and (extras.sources or (shards != NO_SHARD).any()):
                sources = np.array(extras.sources)[order] if extras.sources else np.zeros_like(shards)
                write_array(folder / _LAYOUT, np.stack([shards, sources]).astype("<i4"))
                result["layout"] = file_sha256(folder / _LAYOUT)[:16]
        progress.update()
    lexicon = corpus.lexicon(root)
    if lexicon:
        lexicon.write(folder / _LEXICON)
    fingerprints = {name: set_contents.fingerprint(members, files) for name, members in sets.items()}
    shared = set_contents.shared_audio(sets, files)
    write_json(folder / _SET_ASIDE, {"format": 1, "sets": extras.set_aside})
    remarks = [*corpus.remarks(root, parts), *map(Remark, extras.notes)]
    return result | {
        "contents": fingerprints | {"lexicon": fingerprint(lexicon and lexicon.content)},
        "sizes": {name: set_contents.size(members) for name, members in sets.items()},
        "remarks": [_record(remark, folder, number) for number, remark in enumerate(remarks, 1)],
        "warnings": [f"{count} utterances of {where}" for where, count in shared.items() if count] + [*extras.warnings],
        "shared_audio": shared,
    }


def _cuts_of(name: str, part: str, parts: Mapping[str, Sequence[MonoCut]]) -> Sequence[MonoCut]:
    if not parts.get(part):
        known = [key for key, cuts in parts.items() if cuts]
        raise UserError(f"corpus.{name}={part} has no utterances.{suggestion(part, known)} These have: {some(known)}.")
    cuts = parts[part]
    return cuts if isinstance(cuts, Sequence) else list(cuts)  # a user's corpus may return a CutSet


def _record(remark: Remark, folder: Path, number: int) -> tuple[str, str | None]:
    """Write the ids that a remark leaves out, if any. Return its message and the name of that file."""
    if not remark.left_out:
        return remark.message, None
    listing = folder / f"left_out_{number}.txt"
    write_text(listing, "".join(f"{name}\n" for name in remark.left_out))
    return remark.message, listing.name
