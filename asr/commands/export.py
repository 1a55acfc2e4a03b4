"""`asr export`: writes a trained transducer or CTC model as ONNX files for sherpa-onnx."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("exp_dir", metavar="EXP_DIR", help="the folder of a trained run")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="the folder for the ONNX files and tokens.txt")
    weights = "decode.checkpoint=best or decode.averaged=false, for other weights"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=weights)


def main(options: Namespace) -> int:
    from asr.export.sherpa import export

    loading_code = export(Path(options.exp_dir).expanduser(), Path(options.out_dir).expanduser(), options.overrides)
    print(loading_code, end="")
    return 0
