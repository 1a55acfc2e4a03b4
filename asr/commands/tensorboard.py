"""`asr tensorboard`: starts TensorBoard so that it keeps every step, and opens with the headline charts."""

import json
import os
import tempfile
import threading
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import quote

from asr.errors import UserError
from asr.progress import note

_DEFAULT_FOLDER = "exp"
# TensorBoard's help once gave 0 for "keep all", but with that its charts come back empty.
_KEEP_ALL = dict.fromkeys(("scalars", "images", "text"), 10**9)
_HEADLINES = "change/proposed", "change/total", "train/loss", "dev/wer"
_PINS = json.dumps([{"plugin": "scalars", "tag": tag} for tag in _HEADLINES], separators=(",", ":"))
# TensorBoard's defaults hide a spike twice over: they smooth it, and they cut it off as an outlier.
_VIEW_SETTINGS = {"scalarSmoothing": 0, "ignoreOutliers": False, "timeSeriesSettingsPaneOpened": False}
# TensorBoard takes these only from the browser's storage, where the user's own choices keep the upper hand.
_FIRST_PAGE = f"""<!doctype html>
<title>TensorBoard</title>
<script>
try {{
  const chosen = JSON.parse(localStorage._tb_global_settings ?? "{{}}");
  localStorage._tb_global_settings = JSON.stringify({{...{json.dumps(_VIEW_SETTINGS)}, ...chosen}});
  localStorage._ignoreYOutliers ??= "false";
}} finally {{
  location.replace("?pinnedCards={quote(_PINS)}" + (location.hash || "#timeseries&_smoothingWeight=0"));
}}
</script>
"""


def add_arguments(parser: ArgumentParser) -> None:
    # No argument is declared, because argparse would take the 6007 of `--port 6007` for a folder.
    parser.usage = "%(prog)s [FOLDER ...] [FLAG ...]"
    parser.formatter_class = RawDescriptionHelpFormatter
    parser.epilog = (
        f"FOLDER is the folder of a run, or one that has runs below it. The default is {_DEFAULT_FOLDER}.\n"
        "FLAG is any of TensorBoard's own, such as --port 6007. --helpfull lists them."
    )


def main(options: Namespace) -> int:
    from tensorboard import program
    from tensorboard.plugins.base_plugin import FlagsError

    folders = list(takewhile(lambda word: not word.startswith("-"), options.passed_on))
    flags = options.passed_on[len(folders) :]
    with ExitStack() as stack:
        if not any(flag.startswith(("--logdir", "--event_file", "--helpfull", "--version_tb")) for flag in flags):
            flags = [f"--logdir={stack.enter_context(_one_folder(folders or [_DEFAULT_FOLDER]))}", *flags]
        elif folders:
            raise UserError(f"name the folders either as arguments ({' '.join(folders)}) or by a flag, not both.")
        board = program.TensorBoard(server_class=_server)
        try:
            board.configure(["", *flags])
        except FlagsError as error:
            raise UserError(str(error)) from None
        board.flags.samples_per_plugin = _KEEP_ALL | board.flags.samples_per_plugin
        return _serve(board)


@contextmanager
def _one_folder(names: Sequence[str]) -> Iterator[Path]:
    """Yield a folder that has just these folders below it. For several, it is a temporary one with links to them."""
    folders = {Path(os.path.abspath(os.path.expanduser(name))) for name in names}
    for folder in sorted(folders):
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Start a run first, or name its folder: asr tensorboard EXP_DIR")
    outermost = [folder for folder in folders if folders.isdisjoint(folder.parents)]
    if len(outermost) == 1:
        yield outermost[0]
        return
    # TensorBoard's --logdir_spec splits at commas, which the names of runs have.
    common = os.path.commonpath(outermost)
    with tempfile.TemporaryDirectory(prefix="asr-tensorboard-") as links:
        for folder in outermost:
            link = Path(links) / folder.relative_to(common)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder)
        yield Path(links)


def _server(application: Any, flags: Namespace) -> Any:
    """Return TensorBoard's usual server, except that its bare address sets up the view and leads to the headlines."""
    from tensorboard import program

    def with_first_view(request: dict[str, Any], start_response: Any) -> Any:
        if request["PATH_INFO"] == f"{flags.path_prefix}/" and not request.get("QUERY_STRING"):
            start_response("200 OK", [("Content-Type", "text/html; charset=utf-8")])
            return [_FIRST_PAGE.encode()]
        return application(request, start_response)

    return program.create_port_scanning_werkzeug_server(with_first_view, flags)


def _serve(board: Any) -> int:
    """Serve until Ctrl-C or SIGTERM, which is the normal end, and return the exit status."""
    from tensorboard.program import TensorBoardServerException

    if board.flags.inspect or board.flags.version_tb:
        return int(board.main())
    try:
        address = board.launch()
    except TensorBoardServerException as error:
        raise UserError(f"{error.msg}. Choose another --port or --host.") from None
    with suppress(KeyboardInterrupt):
        note("TensorBoard keeps every step. Ctrl-C stops it. Open this address:")
        print(address, flush=True)
        threading.Event().wait()
    return 0
