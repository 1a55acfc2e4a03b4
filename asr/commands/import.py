"""`asr import`: turns a pretrained Parakeet model into the folder of a run."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from asr.errors import import_extra


def add_arguments(parser: ArgumentParser) -> None:
    source = "the model's name on the Hugging Face Hub, such as nvidia/parakeet-tdt-0.6b-v3, or a folder with its files"
    parser.add_argument("source", metavar="SOURCE", help=source)
    parser.add_argument("exp_dir", metavar="EXP_DIR", help="the run's folder, which must be new or empty")


def main(options: Namespace) -> int:
    for package in "huggingface_hub", "safetensors", "tokenizers":
        import_extra(package, "pretrained", "`asr import`")

    from asr.importing.run import import_model
    from asr.progress import note, result, warn

    folder = import_model(options.source, Path(options.exp_dir).expanduser())
    info = folder.read_info()
    origin = info["imported"]
    result(f"{folder.path} holds {origin['source']}, a {origin['architecture']} of {info['parameters']:,} parameters")
    if origin["licence"]:
        result(f"its licence is {origin['licence']}, which also covers what you make from it")
    else:
        warn(f"{options.source} has no README.md that states its licence. Find that out before you pass the model on.")
    path = shlex.quote(str(folder.path))
    note(
        f"use it with `asr transcribe {path} FILE` or `asr eval {path} DATA`, or fine-tune with train.init_from={path}"
    )
    return 0
