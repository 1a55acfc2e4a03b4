"""`asr export`: writes a trained transducer or CTC model as ONNX files for sherpa-onnx."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("exp_dir", metavar="EXP_DIR", help="the folder of a trained run")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="the folder for the ONNX files and tokens.txt")
    parser.add_argument("--int8", action="store_true", help="also write the graphs in 8 bits, a quarter of the size")
    weights = "decode.checkpoint=best or decode.averaged=false for other weights, encoder.chunk for another latency"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=weights)


def main(options: Namespace) -> int:
    from asr.export.sherpa import export

    exp_dir = Path(options.exp_dir).expanduser()
    out_dir = Path(options.out_dir).expanduser()
    loading_code = export(exp_dir, out_dir, options.overrides, options.int8)
    print(loading_code, end="")
    return 0
