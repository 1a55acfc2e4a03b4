"""Puts an export's files into the user's folder: all of them or none, and only in place of an earlier export's."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx

from asr.errors import UserError
from asr.export.runtime import Float32Graph
from asr.export.tracing import WRITTEN_BY, weights_file
from asr.files import make_folder
from asr.processes import deferred_stop

TOKENS = "tokens.txt"
FURTHER_FILES = "further_files"  # the metadata key that lists the files which not every export has


@contextmanager
def staged_in(out_dir: Path, graphs: Sequence[str], further_files: Sequence[str]) -> Iterator[Path]:
    """Yield a scratch folder, whose files replace an earlier export in `out_dir` once the block has succeeded.

    After a failure or a stop signal, all is as it was before: even the folders that were made are gone.

    Args:
        out_dir: The user's folder.
        graphs: The name of each graph before its suffix.
        further_files: What the block writes beside the float32 graphs, their weights and the tokens.
    """
    graph_files = [Path(f"{graph}{Float32Graph.suffix}") for graph in graphs]
    usual_files = [*map(str, graph_files), TOKENS, *(weights_file(file).name for file in graph_files)]
    earlier_files = _earlier_export(out_dir, usual_files)
    for file in (*usual_files, *further_files):
        if file not in earlier_files and (out_dir / file).exists():
            raise UserError(
                f"{out_dir} holds {file}, which `asr export` did not write for a model of this kind. "
                "Name another folder."
            )
    new_folders = [folder for folder in (out_dir, *out_dir.parents) if not folder.exists()]
    try:
        make_folder(out_dir, "OUT_DIR")
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out_dir) as name:
            scratch = Path(name)
            yield scratch
            with deferred_stop():  # a stop in between would mix the files of two exports
                written = [path.name for path in scratch.iterdir()]
                for file in written:
                    (scratch / file).replace(out_dir / file)
                for file in earlier_files.difference(written):
                    (out_dir / file).unlink()
    finally:
        for folder in new_folders:
            with suppress(OSError):  # which keeps a folder that is not empty
                folder.rmdir()


def _earlier_export(out_dir: Path, usual_files: list[str]) -> set[str]:
    """Return the files that an earlier export with these usual files has left. The first of them is a graph."""
    try:
        graph = onnx.load(out_dir / usual_files[0], load_external_data=False)
    except Exception:  # missing, or no ONNX file
        return set()
    facts = {fact.key: fact.value for fact in graph.metadata_props}
    if not facts.get("comment", "").startswith(WRITTEN_BY):
        return set()
    listed = {*usual_files, *facts.get(FURTHER_FILES, "").split()}
    return listed & {path.name for path in out_dir.iterdir()}
