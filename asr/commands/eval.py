"""`asr eval`: scores a trained run on any number of sets, with one way of decoding or several."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from asr.commands.words import paths_and_overrides
from asr.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "asr eval EXP_DIR DATA ... [--out DIR] [-m] [KEY=VALUE ...]"
    parser.add_argument("exp_dir", metavar="EXP_DIR", help="the folder of a trained run")
    words = "a manifest, a folder or a part of the run's corpus; such as: calls.csv dev test-other decode=beam"
    parser.add_argument("words", nargs="*", metavar="DATA, KEY=VALUE", help=words)
    parser.add_argument("--out", metavar="DIR", help="write the results here, and not under EXP_DIR/eval")
    several = "decode with each combination of values, such as: decode.beam=2,4,8"
    parser.add_argument("-m", "--multirun", action="store_true", help=several)


def main(options: Namespace) -> int:
    data, overrides = paths_and_overrides(options.words)
    if not data:
        raise UserError(
            "name the sets after the run's folder: asr eval EXP_DIR DATA ... The run's own are dev and test."
        )

    from asr.evaluation.evaluate import evaluate
    from asr.evaluation.table import for_terminal
    from asr.stages.launch import flushing_subnormals

    out = Path(options.out).expanduser() if options.out else None
    with flushing_subnormals():
        evaluation = evaluate(Path(options.exp_dir).expanduser(), data, overrides, out, options.multirun)
    print(for_terminal(evaluation))
    return 0
