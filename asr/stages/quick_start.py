"""Finds a large corpus's entry in the cache without reading the corpus, from what its last full check has stored."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from numpy.typing import NDArray

from asr.data.arrays import write_array
from asr.data.corpus import Corpus
from asr.errors import UserError
from asr.files import unless_read_only
from asr.integrity import file_sha256
from asr.memos import personal_folder
from asr.runs.cache import Entry, fingerprint
from asr.stages import watching
from asr.stages.context import Context, once


class Checked(NamedTuple):
    """What the last full check of a corpus has left."""

    entry: Entry  # of the prepare stage, and filled
    states: dict[str, Path]  # for each set, the array with the state of each utterance's file


@once
def corpus_of_run(context: Context) -> Corpus:
    """Return the corpus as this run sees it. A run that has started keeps setting aside what it could not read."""
    corpus = context.settings.corpus
    if context.folder.can_resume():
        with suppress(OSError, UserError):  # a damaged report is written anew, and training still checks its data
            return corpus.for_started_run(context.folder.read_set_aside())
    return corpus


@once
def _memo(context: Context) -> Path:
    corpus = context.settings.corpus
    set_aside = None if corpus_of_run(context) is corpus else fingerprint(context.folder.read_set_aside())
    return watching.memo_path(context.cache_dir, corpus, context.settings.values["corpus"], "prepare", set_aside)


@once
def last_check(context: Context) -> Checked | None:
    """Return what the last full check has left, if the corpus is large and shows no sign of a change."""
    finding = None if context.settings.corpus.check_all else watching.recall(_memo(context))
    if finding is None:
        return None
    entry = Entry(context.cache_dir, "prepare", finding["inputs"])
    states = {name: Path(path) for name, (path, _) in finding["states"].items()}
    is_whole = all(
        states[name].is_file() and file_sha256(path) == sha for name, (path, sha) in finding["states"].items()
    )
    return Checked(entry, states) if is_whole and entry.is_filled() else None


def remember(context: Context, watch: watching.Watch, entry: Entry, states: Mapping[str, NDArray]) -> None:
    """Store the outcome of a full check, in the cache or else in the user's own folder."""
    memo = _memo(context)
    for folder in memo.parent.absolute(), personal_folder():
        paths = {name: folder / f"{memo.stem}-{name}.npy" for name in states}
        with unless_read_only():
            for name, path in paths.items():
                write_array(path, states[name])
            stored = {name: [str(path), file_sha256(path)] for name, path in paths.items()}
            watching.remember(memo, watch, {"inputs": entry.inputs, "states": stored})
            return


def forgetting(context: Context) -> Callable[[], None]:
    """Return a function that has the next start check the corpus in full. A loader's worker can be given it."""
    return partial(watching.forget, _memo(context))
