"""Running one of lhotse's recipes on a corpus that is on disk, and keeping the manifests that it makes."""

import errno
import gzip
import importlib
import inspect
import json
import logging
import os
import pkgutil
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

from lhotse import CutSet, RecordingSet, SupervisionSet

from asr.corpora.lhotse_backend import preferring_libsndfile
from asr.corpora.probe_store import short_hash
from asr.corpora.sources.folders import is_in_the_cache
from asr.corpora.sources.rows import has_audio_suffix
from asr.corpora.store_lock import store_lock
from asr.data.manifests import files_under
from asr.errors import UserError, explaining_full_disk, some, suggestion
from asr.files import atomic, check_format, explaining_read_only_cache, read_memo, write_json
from asr.integrity import file_sha256
from asr.progress import note

FORMAT = 1
WHOLE_CORPUS = "all"  # the name of the part, if the recipe gives it none
_RECORD = "done.json"
_OUTPUT_ARGUMENTS = ("output_dir", "manifest_dir")
_SHOWN_WARNINGS = 10


class Prepared(NamedTuple):
    """What a recipe has made."""

    manifests: dict[str, Path]  # for each part: its cuts, or its supervisions, which have their recordings beside them
    warnings: list[str]


def prepare(name: str, root: Path, arguments: Mapping[str, Any], store: Path) -> Prepared:
    """Return the manifests of the corpus in `root`. The recipe runs again only when a file has changed."""
    folder = store.resolve() / "lhotse" / short_hash([name, str(root), sorted(arguments.items())])
    inputs = [root, *_paths_among(arguments.values())]
    with store_lock(folder, folder.parent):
        record = read_memo(folder / _RECORD)
        check_format(folder / _RECORD, record.get("format", FORMAT), FORMAT)
        if not record or record["inputs"] != _state_of(inputs, store) or not _is_whole(folder, record["files"]):
            with explaining_read_only_cache(store.parent, f"lhotse has to prepare {root} into {folder}"):
                record = _run(name, root, arguments, folder)
                record["inputs"] = _state_of(inputs, store)  # some recipes write into the corpus's folder
                write_json(folder / _RECORD, record)
    return Prepared({part: folder / file for part, file in record["parts"].items()}, record["warnings"])


def consulted(root: Path, arguments: Mapping[str, Any]) -> list[str]:
    """List the folders and the files that a recipe may read, apart from recordings."""
    inputs = [root, *_paths_among(arguments.values())]
    files = (file for path in inputs for file in files_under(path) if not is_in_the_cache(file.removeprefix(str(path))))
    return [*map(str, inputs), *(file for file in files if not has_audio_suffix(file))]


def _paths_among(values: Iterable[Any]) -> Iterator[Path]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _paths_among(value)
        elif isinstance(value, str) and os.path.exists(value):
            yield Path(value).resolve()


def _state_of(inputs: list[Path], store: Path) -> str:
    """Return a hash of the name, size and time of every file in or among `inputs`, except those of the cache."""
    own_folders = tuple(f"{store.resolve().parent / name}{os.sep}" for name in (store.name, "digests"))
    states = []
    for path in inputs:
        for file in files_under(path) if path.is_dir() else [str(path)]:
            is_own = file.startswith(own_folders) and not f"{path}{os.sep}".startswith(own_folders)
            if is_own or is_in_the_cache(file.removeprefix(str(path))):
                continue
            with suppress(FileNotFoundError):  # a broken link
                status = os.stat(file)
                states.append((file, status.st_size, status.st_mtime_ns))
    return short_hash(states)


def _is_whole(folder: Path, digests: Mapping[str, str]) -> bool:
    return all((folder / file).is_file() and file_sha256(folder / file) == digests[file] for file in digests)


def _run(name: str, root: Path, arguments: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Run the recipe into an empty `folder`, and return the record of what it has made."""
    recipe = _find_recipe(name)
    # Some recipes write audio beside their manifests, so the folder stays where it is.
    output = folder / "output"
    keywords = _keywords(name, recipe, root, arguments, output)
    if folder.exists():
        shutil.rmtree(folder)  # or the recipe would reuse its old manifests
    output.mkdir(parents=True)
    note(f"lhotse's recipe {name} is preparing {root}")
    with (
        explaining_full_disk(folder),
        _explaining_failure(name, recipe, root, arguments),
        _kept_warnings() as logged,
        redirect_stdout(sys.stderr),
        preferring_libsndfile(),
    ):
        found = dict(_parts_in(recipe(**keywords), ()))
        parts = {part: _write(folder, number, manifests) for number, (part, manifests) in enumerate(found.items())}
    parts = parts or _parts_written_to(output, folder)
    if not parts:
        raise UserError(
            f"lhotse's recipe {name} found no recordings with transcripts in {root}. Check that corpus.root is the "
            f"folder that it expects. {_describe_arguments(recipe, arguments)}"
        )
    messages = list(dict.fromkeys(f"lhotse's recipe {name}: {each.getMessage()}" for each in logged))
    if len(messages) > _SHOWN_WARNINGS:
        messages[_SHOWN_WARNINGS:] = [f"lhotse's recipe {name} gave {len(messages) - _SHOWN_WARNINGS} more warnings"]
    files = {*parts.values(), *(path.name for path in folder.glob("*.jsonl.gz"))}
    digests = {file: file_sha256(folder / file) for file in sorted(files)}
    return {"format": FORMAT, "parts": parts, "files": digests, "warnings": messages}


def recipe_names() -> list[str]:
    """List the corpora that the installed lhotse has recipes for."""
    package = importlib.import_module("lhotse.recipes")  # which takes a while, and so is imported late
    return [module.name for module in pkgutil.iter_modules(package.__path__) if module.name != "utils"]


def _find_recipe(name: str) -> Callable[..., Any]:
    names = recipe_names()
    module_name = name.lower().replace("-", "_")  # lhotse's own command spells some with hyphens
    if module_name not in names:
        raise UserError(f"lhotse has no recipe '{name}'.{suggestion(name, names)} It has {', '.join(names)}.")
    try:
        module = importlib.import_module(f"lhotse.recipes.{module_name}")
    except ImportError as error:
        raise UserError(f"lhotse's recipe {name} needs another package ({error}). Install it.") from None
    functions = {key: value for key, value in vars(module).items() if key.startswith("prepare_")}
    recipe: Callable[..., Any] = functions.get(f"prepare_{module_name}") or next(iter(functions.values()))
    return recipe


def _root_argument(recipe: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """Return the name of the argument that takes corpus.root: `corpus_dir`, or the first that the user leaves open."""
    names = list(inspect.signature(recipe).parameters)
    return "corpus_dir" if "corpus_dir" in names else next((each for each in names if each not in arguments), names[0])


def _open_arguments(recipe: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, inspect.Parameter]:
    """Return the arguments of a recipe that are for the user to give."""
    taken = (_root_argument(recipe, arguments), *_OUTPUT_ARGUMENTS)
    return {key: each for key, each in inspect.signature(recipe).parameters.items() if key not in taken}


def _keywords(
    name: str, recipe: Callable[..., Any], root: Path, arguments: Mapping[str, Any], output: Path
) -> dict[str, Any]:
    """Check the user's arguments against the recipe's, and add the corpus's folder and that for the output."""
    parameters = inspect.signature(recipe).parameters
    open_arguments = _open_arguments(recipe, arguments)
    for key in arguments.keys() - open_arguments.keys():
        raise UserError(
            f"corpus.args.{key} cannot be given to lhotse's recipe {name}.{suggestion(key, open_arguments)} "
            f"{_describe_arguments(recipe, {})}"
        )
    keywords: dict[str, Any] = {key: output for key in _OUTPUT_ARGUMENTS if key in parameters}
    root_argument = _root_argument(recipe, arguments)
    keywords[root_argument] = [root] if root_argument.endswith("_dirs") else root
    # Otherwise some recipes write the last few folders of each path alone. Others have no default for their jobs.
    keywords |= {key: value for key, value in (("absolute_paths", True), ("num_jobs", 1)) if key in parameters}
    keywords |= arguments
    lacking = [key for key, each in open_arguments.items() if each.default is each.empty and key not in keywords]
    if lacking:
        raise UserError(f"lhotse's recipe {name} needs {some([f'corpus.args.{key}' for key in lacking])}. Add it.")
    return keywords


def _describe_arguments(recipe: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    values = {key: arguments.get(key, each.default) for key, each in _open_arguments(recipe, arguments).items()}
    listed = [key if value is inspect.Parameter.empty else f"{key}={value}" for key, value in values.items()]
    return f"Its arguments, under corpus.args, are {', '.join(listed)}." if listed else "It takes no arguments."


@contextmanager
def _explaining_failure(
    name: str, recipe: Callable[..., Any], root: Path, arguments: Mapping[str, Any]
) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(f"lhotse's recipe {name} needs another package: {error}") from None
    except Exception as error:  # the recipes check their input with assertions, or not at all
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        reason = " ".join(str(error).split())[:300]
        raise UserError(
            f"lhotse's recipe {name} failed on {root} ({type(error).__name__}: {reason}). Check that corpus.root is "
            f"the folder that it expects. {_describe_arguments(recipe, arguments)}"
        ) from None


@contextmanager
def _kept_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collect lhotse's warnings, which tell of utterances that it drops, so that every run can repeat them."""
    handler = BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.root.removeHandler(handler)


def _parts_in(result: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the manifests of each part in a recipe's result, which may be nested, as by language."""
    name = "/".join(keys) or WHOLE_CORPUS
    members = list(result.values()) if isinstance(result, dict) else result if isinstance(result, tuple) else []
    recordings = [each for each in members if isinstance(each, RecordingSet)]
    supervisions = [each for each in members if isinstance(each, SupervisionSet)]
    if isinstance(result, CutSet):
        yield "/".join(keys[:-1] if keys[-1:] == ("cuts",) else keys) or WHOLE_CORPUS, {"cuts": result}
    elif recordings and supervisions:
        own = result.get("supervisions", supervisions[-1]) if isinstance(result, dict) else supervisions[-1]
        yield name, {"recordings": recordings[0], "supervisions": own}
    elif isinstance(result, dict):
        for key, value in result.items():
            yield from _parts_in(value, (*keys, str(key)))


def _write(folder: Path, number: int, manifests: Mapping[str, Any]) -> str:
    """Write the manifests of one part, and return the name of the last."""
    for kind, manifest in manifests.items():
        path = folder / f"{number}_{kind}.jsonl.gz"
        with atomic(path) as scratch, gzip.open(scratch, "wt", compresslevel=1, encoding="ascii") as file:
            file.writelines(json.dumps(each.to_dict(), default=str) + "\n" for each in manifest)
    return path.name


def _parts_written_to(output: Path, folder: Path) -> dict[str, str]:
    """Find the parts of a recipe that returns nothing, by the names of the files that it has written."""
    files = sorted(output.rglob("*supervisions*.json*")) or sorted(output.rglob("*cuts*.json*"))
    parts = {}
    for file in files:
        stem = file.name.partition(".json")[0]
        part = stem.replace("cuts", "supervisions").partition("supervisions")[2].strip("_-") or WHOLE_CORPUS
        parts[stem if part in parts else part] = str(file.relative_to(folder))
    return parts
