"""The `asr` command. Its exit status is 0 on success, 2 if the input is wrong, and 1 for any other failure."""

import argparse
import importlib
import select
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from asr import __version__
from asr.errors import UserError, explaining_full_disk, suggestion
from asr.processes import interruptible
from asr.progress import discard_output

# Each is a module of asr.commands. It imports torch only inside `main`, since that takes seconds and --help should not.
_COMMANDS = {
    "run": "Take a recipe through its stages.",
    "eval": "Score a trained run on any number of sets, side by side.",
    "average": "Average the last checkpoints of a run.",
    "score": "Print the WER of two Kaldi text files, as compute-wer does.",
    "compare": "Compare runs, with intervals that cover seed and test-set noise.",
    "convergence": "Record the samples that runs need to reach a WER, or check runs against a record.",
    "transcribe": "Transcribe audio files with a trained run.",
    "export": "Write a trained transducer for sherpa-onnx.",
    "tensorboard": "Start TensorBoard, keeping every step.",
    "doctor": "Show versions, devices and back ends, and check each kernel against its reference.",
}
_HOW_TO_RESUME = " The same command goes on from the last finished stage or checkpoint."


class _Parser(argparse.ArgumentParser):
    """Reports a wrong argument like any other wrong input, instead of ending the process itself."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _dispatch(arguments: Sequence[str]) -> int:
    """Run the command that the first argument names, and return its exit status."""
    name = arguments[0] if arguments else "--help"
    if name == "--version":
        print(f"asr {__version__}")
        return 0
    if name in ("-h", "--help"):
        print("usage: asr COMMAND [--help] ...\n")
        print("\n".join(f"  {command:13}{description}" for command, description in _COMMANDS.items()))
        return 0
    if name not in _COMMANDS:
        raise UserError(
            f"there is no command '{name}'.{suggestion(name, _COMMANDS)} The commands are {', '.join(_COMMANDS)}."
        )
    command = importlib.import_module(f"asr.commands.{name}")
    parser = _Parser(f"asr {name}", description=_COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    if name == "tensorboard":
        options, options_of_tensorboard = parser.parse_known_args(arguments[1:])
        options.passed_on = options_of_tensorboard
    else:
        options = parser.parse_intermixed_args(arguments[1:])
    return int(command.main(options))


def _has_lost_its_reader() -> bool:
    """Return whether standard output is a pipe that nobody reads any more, as after `| head`."""
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `asr` with these arguments, or with those of the process, and return the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with interruptible(), explaining_full_disk():
            try:
                return _dispatch(arguments)
            finally:
                sys.stdout.flush()  # a failure at the interpreter's exit could not be handled
    except UserError as error:
        print(f"asr: error: {error}", file=sys.stderr)
        return 2
    except OSError as error:  # a full disk, a permission, the network: no fault in the code, so no traceback
        if isinstance(error, BrokenPipeError) and _has_lost_its_reader():
            discard_output(sys.stdout)
            return 128 + signal.SIGPIPE  # without a message, like any Unix tool
        print(f"asr: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resumes = _HOW_TO_RESUME if "run" in arguments[:1] else ""
        print(f"asr: interrupted.{resumes}", file=sys.stderr)
        return 1
