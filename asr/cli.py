"""The `asr` command. Exit status: 0 done, 2 the input is wrong, 1 anything else."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from asr import __version__
from asr.errors import UserError, suggestion


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _parsers() -> dict[str, argparse.ArgumentParser]:
    def command(name: str, description: str, usage: str | None = None) -> argparse.ArgumentParser:
        return _Parser(f"asr {name}", usage, description, allow_abbrev=False)

    run = command("run", "Take a recipe through its stages.", "asr run [RECIPE] [options] [KEY=VALUE ...]")
    run.add_argument("words", nargs="*", metavar="RECIPE, KEY=VALUE", help="such as: an4/rnnt optim=lamb seed=2")
    stages = "0 download, 1 prepare, 2 features, 3 lang, 4 train, 5 decode, 6 score"
    run.add_argument("--stage", default="0", metavar="S", help=f"the first stage, by number or name: {stages}")
    run.add_argument("--stop-stage", default="6", metavar="S", help="the last stage")
    run.add_argument("--config-dir", action="append", default=[], metavar="DIR", help="a folder of your own YAML files")
    run.add_argument("--show", action="store_true", help="print the resolved settings and stop")

    score = command("score", "Print the WER of two Kaldi text files, as compute-wer does.")
    score.add_argument("ref", metavar="REF")
    score.add_argument("hyp", metavar="HYP")
    score.add_argument("--cer", action="store_true", help="count characters instead of words")
    modes = "a missing hypothesis is an error (strict, the default), counts as empty (all) or is left out (present)"
    score.add_argument("--mode", choices=["strict", "all", "present"], default="strict", help=modes)
    score.add_argument("--out", metavar="DIR", help="write the detail files and the bootstrap interval here")
    score.add_argument("--utt2spk", metavar="FILE", help="speakers for per_spk; without it each utterance is its own")
    score.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")

    doctor = command("doctor", "Show versions, devices and back ends, and check each kernel against its reference.")
    return {"run": run, "score": score, "doctor": doctor}


def _dispatch(arguments: Sequence[str]) -> int:
    parsers = _parsers()
    name = arguments[0] if arguments else "--help"
    if name == "--version":
        print(f"asr {__version__}")
        return 0
    if name in ("-h", "--help"):
        print("usage: asr COMMAND [--help] ...\n")
        print("\n".join(f"  {command:8}{parser.description}" for command, parser in parsers.items()))
        return 0
    if name not in parsers:
        raise UserError(
            f"there is no command '{name}'.{suggestion(name, parsers)} The commands are {', '.join(parsers)}."
        )
    options = parsers[name].parse_intermixed_args(arguments[1:])
    # Imported late, since torch takes seconds and --help should not.
    return int(importlib.import_module(f"asr.commands.{name}").main(options))


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        print(f"asr: error: {error}", file=sys.stderr)
        return 2
    except OSError as error:  # a full disk, a permission, the network: no fault in the code, so no traceback
        print(f"asr: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("asr: interrupted. The same command goes on from the last finished stage or checkpoint.", file=sys.stderr)
        return 1
