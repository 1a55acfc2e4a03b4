"""`asr average`: averages the last checkpoints of a run."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from asr.errors import UserError, check_range, some


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("exp_dir", metavar="EXP_DIR", help="the folder of a run")
    newest = "the number of the newest checkpoints to average; a run keeps train.keep_checkpoints of them"
    parser.add_argument("--last", type=int, required=True, metavar="N", help=newest)


def main(options: Namespace) -> int:
    check_range("--last", options.last, 1)

    from asr.progress import note, result
    from asr.runs import RunFolder
    from asr.runs.averaging import average_checkpoints
    from asr.runs.claim import locked
    from asr.runs.log import appending_messages

    folder = RunFolder(Path(options.exp_dir).expanduser())
    if not folder.read_info():
        raise UserError(f"{folder.path} has no run.json, so it holds no run. Give the exp_dir of `asr run`.")
    with locked(folder, cure="Wait for it to end."), appending_messages(folder):
        steps = average_checkpoints(folder, options.last)
        result(f"{folder.averaged_model} is the mean of the checkpoints of steps {some(steps, 20)}")
        note(f"decode with it by adding decode.checkpoint={folder.averaged_model.stem}")
    return 0
