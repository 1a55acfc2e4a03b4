"""Stage 1: read the corpus. Each set gets a lhotse manifest, and a table of utterances for the later stages."""

import gc
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from asr.data.corpus import Corpus, Parts, Remark
from asr.data.manifests import check_cut, manifest_path, utterance_of, write_manifest
from asr.data.utterance import SETS, Utterance
from asr.data.utterance_table import UtteranceTable, check_table, write_table
from asr.errors import UserError, some, suggestion
from asr.families import PreparedCorpus
from asr.files import all_lines, read_json, write_json, write_text
from asr.inference.pieces import Lengths
from asr.integrity import DamagedFile, FileState
from asr.progress import bar, note, warn
from asr.runs.cache import Entry, fingerprint
from asr.runs.cache_digests import file_states
from asr.stages.context import Context, once
from asr.stages.download import corpus_root

VERSION = 2
NO_SET = "no set"
_SET_ASIDE = "set_aside.json"
_HEADROOM = 1.25  # a recording may be this much longer than the longest utterance before it is cut
_LONGEST_PIECE_SECONDS = 120.0
_LEXICON = "lexicon.txt"
_LOCATION_KEYS = ("root", "url", "sha256", "content_sha256")


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, which would scan millions of new objects again and again and find no cycle."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@once
def _corpus(context: Context) -> Corpus:
    """Return the corpus as this run sees it. A run that has started keeps setting aside what it could not read."""
    corpus = context.settings.corpus
    if context.folder.can_resume():
        with suppress(OSError, UserError):  # a damaged report is written anew, and training still checks its data
            return corpus.for_started_run(context.folder.read_set_aside())
    return corpus


@once
@_without_garbage_collection()
def files(context: Context) -> dict[str, FileState]:
    """Return the stamp and the SHA-256 of each file of the corpus, by its full path, as this call first saw them."""
    corpus = _corpus(context)
    root = corpus_root(context)
    if corpus.names_its_files:
        place = corpus.usual_spelling("train")
    elif corpus.root is None and corpus.url:
        place = corpus.url  # the root of a downloaded corpus changes with the choice of its parts
    else:
        place = str(root)
    return file_states(context.cache_dir, place, corpus.inputs(root))


def _digests(context: Context) -> dict[str, str]:
    return {file: state.digest for file, state in files(context).items()}


@once
def entry(context: Context) -> Entry:
    """Return the cache entry of the manifests.

    The manifests hold the audio's full paths, so each place of a corpus has an entry, however its path is spelt.
    """
    corpus = context.settings.corpus
    settings = {key: value for key, value in context.settings.values["corpus"].items() if key not in _LOCATION_KEYS}
    digests = _digests(context)
    as_typed = _entry_of(context, settings, digests)
    if as_typed.folder.exists():  # entries of version 1 are under the key of the paths as they were typed
        return as_typed
    if corpus.names_its_files:
        digests = _by_real_folder(digests)
    return _entry_of(context, settings | {name: corpus.usual_spelling(name) for name in SETS}, digests)


def _entry_of(context: Context, settings: dict[str, Any], digests: dict[str, str]) -> Entry:
    version = [VERSION, context.settings.corpus.version]
    return Entry(context.cache_dir, "prepare", {"version": version, "corpus": settings, "files": fingerprint(digests)})


def _by_real_folder(digests: dict[str, str]) -> dict[str, str]:
    """Spell each file's folder without links and without "..", as the audio's folders already are."""
    real_folder = cache(os.path.realpath)
    return {
        os.path.join(real_folder(os.path.dirname(file)), os.path.basename(file)): digest
        for file, digest in digests.items()
    }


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
    return context.family.training_data(prepared_corpus(context))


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
    sources = {file: state.stamp for file, state in files(context).items()}
    prepared.fill(partial(_prepare, context), sources=sources, adopt=_check_files)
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


@_without_garbage_collection()
def _prepare(context: Context, folder: Path) -> dict[str, Any]:
    corpus = _corpus(context)
    root = corpus_root(context)
    digests = _digests(context)
    sets: dict[str, list[Utterance]] = {}
    with bar("prepare", len(SETS) + 1, "step") as progress:
        parts = corpus.prepare(root)
        for name in SETS:
            progress.update()
            part = corpus.part(name)
            if not parts.get(part):
                known = [key for key, cuts in parts.items() if cuts]
                raise UserError(
                    f"corpus.{name}={part} has no utterances.{suggestion(part, known)} These have: {some(known)}."
                )
            cuts = sorted(parts[part], key=lambda cut: cut.id)
            for cut in cuts:
                check_cut(cut)
            sets[name] = [utterance_of(cut) for cut in cuts]
            _check_set(name, sets[name], digests)
            write_manifest(manifest_path(folder, name), cuts)
            write_table(folder / name, sets[name])
        progress.update()
    lexicon = corpus.lexicon(root)
    if lexicon:
        lexicon.write(folder / _LEXICON)
    fingerprints = {name: _fingerprint(members, digests) for name, members in sets.items()}
    shared = _shared_audio(sets, digests)
    extras = parts if isinstance(parts, Parts) else Parts({}, {})
    write_json(folder / _SET_ASIDE, {"format": 1, "sets": extras.set_aside})
    remarks = [*corpus.remarks(root, parts), *map(Remark, extras.notes)]
    return {
        "contents": fingerprints | {"lexicon": fingerprint(lexicon and lexicon.content)},
        "sizes": {name: _size(members) for name, members in sets.items()},
        "remarks": [_record(remark, folder, number) for number, remark in enumerate(remarks, 1)],
        "warnings": [f"{count} utterances of {where}" for where, count in shared.items() if count] + [*extras.warnings],
        "shared_audio": shared,
    }


def _shared_audio(sets: dict[str, list[Utterance]], digests: dict[str, str]) -> dict[str, int]:
    """Count, for each pair of sets, the utterances of the second whose audio is also in the first."""
    # They are compared by content: ids repeat between sets that share nothing, and a copy of a file has another name.
    audio = {name: [(digests[each.audio], each.start, each.channel) for each in sets[name]] for name in SETS}
    shared = {}
    for first, second in combinations(SETS, 2):
        in_first = set(audio[first])
        shared[f"{second} are also in {first}"] = len([each for each in audio[second] if each in in_first])
    return shared


def _fingerprint(members: list[Utterance], digests: dict[str, str]) -> str:
    return fingerprint(
        [
            (each.id, each.text, each.speaker, digests[each.audio], each.start, each.duration, each.channel)
            for each in members
        ]
    )


def _record(remark: Remark, folder: Path, number: int) -> tuple[str, str | None]:
    """Write the ids that a remark leaves out, if any. Return its message and the name of that file."""
    if not remark.left_out:
        return remark.message, None
    listing = folder / f"left_out_{number}.txt"
    write_text(listing, "".join(f"{name}\n" for name in remark.left_out))
    return remark.message, listing.name


def _check_set(name: str, members: list[Utterance], digests: dict[str, str]) -> None:
    if not any(each.text.split() for each in members):
        raise UserError(f"every transcript of the set '{name}' is empty. Check the corpus, or set corpus.{name}.")
    unlisted = [each.audio for each in members if each.audio not in digests]
    if unlisted:
        raise UserError(f"the corpus's `inputs` must list its audio, and lacks {some(unlisted)}")
    counts = Counter(each.id for each in members)
    bad = [key for key, count in counts.items() if count > 1 or key.split() != [key]]
    if bad:
        raise UserError(f"in the set '{name}', these ids are repeated or hold white space: {some(bad)}. Rename them.")


def _size(members: list[Utterance]) -> dict[str, float]:
    speakers = {each.speaker for each in members if each.speaker != each.id}  # the id stands in for a missing label
    seconds = sum(each.duration for each in members)
    return {"utterances": len(members), "speakers": len(speakers), "seconds": seconds}
