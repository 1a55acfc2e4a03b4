"""Reads one part of a trained run's corpus, for `asr eval`. The cache may be filled, but the run is only read."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from asr.data.corpus import Parts
from asr.data.manifests import order_of_cuts, utterance_of
from asr.data.utterance import SETS, Utterance
from asr.errors import UserError, some, suggestion
from asr.runs import RunFolder
from asr.settings import Settings
from asr.stages import download, prepare
from asr.stages.context import Context
from asr.stages.same_data import check_same_corpus


def read_part(
    folder: RunFolder, part: str, corpus_changes: Mapping[str, Any], cache_dir: str
) -> tuple[Sequence[Utterance], Sequence[Sequence[str]]]:
    """Return a part's utterances, in their stored order, and the id and reason of each one that is set aside.

    `part` is "train", "dev" or "test", or any value that `corpus.test` takes for this corpus.
    """
    tree: dict[str, Any] = folder.read_config() | {"cache_dir": cache_dir}
    corpus = (tree.get("corpus") or {}) | dict(corpus_changes)
    own_sets = [part] if part in SETS else [name for name in SETS if corpus.get(name) == part]
    if own_sets:
        return _own_set(_context(folder, tree | {"corpus": corpus}), own_sets[-1])
    # Naming the part three times spares reading, or downloading, the training set.
    only_this_part = corpus | dict.fromkeys(SETS, part)
    return _other_part(_context(folder, tree | {"corpus": only_this_part}))


def _context(folder: RunFolder, tree: dict[str, Any]) -> Context:
    settings = Settings.parse(tree)
    return Context(settings, folder, settings.cache_path, torch.device("cpu"))


def _own_set(context: Context, name: str) -> tuple[Sequence[Utterance], Sequence[Sequence[str]]]:
    if not prepare.entry(context).is_filled():
        prepare.run(context)
    check_same_corpus(context)  # a set that is held out of other training data may hold what the model has learnt
    return prepare.utterances(context, name), prepare.set_aside(context).get(name, [])


def _other_part(context: Context) -> tuple[Sequence[Utterance], Sequence[Sequence[str]]]:
    corpus = context.settings.corpus
    part = corpus.part("test")
    if corpus.root is not None or corpus.archives():  # a corpus of one archive has no further part to download
        download.run(context)
    parts = corpus.prepare(download.corpus_root(context))
    if not parts.get(part):
        known = [name for name, cuts in parts.items() if cuts]
        raise UserError(f"its parts are {some(known)}.{suggestion(part, known)}")
    cuts = list(parts[part])
    order = order_of_cuts(cuts).indices
    set_aside = parts.set_aside.get("test", []) if isinstance(parts, Parts) else []
    return [utterance_of(cuts[index]) for index in order], set_aside
