"""The `asr` command. Its exit status is 0 on success, 2 if the input is wrong, and 1 for any other failure."""

import argparse
import importlib
import select
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from asr import __version__
from asr.commands import COMMANDS
from asr.errors import UserError, explaining_full_disk, suggestion
from asr.processes import interruptible
from asr.progress import discard_output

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
        print("\n".join(f"  {command:13}{description}" for command, description in COMMANDS.items()))
        return 0
    if name not in COMMANDS:
        raise UserError(
            f"there is no command '{name}'.{suggestion(name, COMMANDS)} The commands are {', '.join(COMMANDS)}."
        )
    command = importlib.import_module(f"asr.commands.{name}")
    parser = _Parser(f"asr {name}", description=COMMANDS[name], allow_abbrev=False)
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
