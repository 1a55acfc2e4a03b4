"""`asr transcribe`: prints the words of audio files, or writes them to a folder."""

import os
import re
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from asr.errors import UserError, check_range, some
from asr.files import make_folder, write_text
from asr.inference import formats
from asr.progress import bar, warn


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "asr transcribe EXP_DIR FILE ... [options] [KEY=VALUE ...]"
    parser.add_argument("exp_dir", metavar="EXP_DIR", help="the folder of a trained run")
    parser.add_argument("words", nargs="*", metavar="FILE, KEY=VALUE", help="such as: a.wav b.mp3 decode=beam")
    parser.add_argument("--format", choices=list(formats.WRITERS), default="text", help="the format of the results")
    parser.add_argument("--out", metavar="DIR", help="write a file for each recording here, instead of printing")
    parser.add_argument("--channel", type=int, metavar="N", help="the channel to listen to, counted from 0")
    parser.add_argument(
        "--piece-seconds", type=float, metavar="S", help="cut long recordings into pieces of at most S seconds"
    )


def main(options: Namespace) -> int:
    overrides = [word for word in options.words if _is_override(word)]
    files = [Path(word).expanduser() for word in options.words if word not in overrides]
    if not files:
        raise UserError("name the audio files after the run's folder: asr transcribe EXP_DIR FILE ...")
    check_range("--piece-seconds", options.piece_seconds, 2, 600)
    _check_names(files, options)
    if options.format == "ctm":
        files.sort(key=formats.ctm_name)  # sclite wants that order

    from asr.audio.recordings import BadAudio
    from asr.recognizer import Recognizer

    recognizer = Recognizer(options.exp_dir, overrides, piece_seconds=options.piece_seconds)
    if options.out:
        make_folder(Path(options.out), "--out")
    faults = []
    with bar("transcribe", len(files), "file", delay=2, unit_scale=True) as progress:
        for done, path in enumerate(files):

            def advance(share: float, done: int = done) -> None:
                progress.update(done + share - progress.n)

            try:
                transcript = recognizer.transcribe(path, channel=options.channel, progress=advance)
            except BadAudio as error:
                faults.append(f"\n  {error}")
                continue
            lines = formats.WRITERS[options.format](path, transcript)
            if options.out:
                write_text(_output(path, options), lines)
            else:
                progress.clear()
                print(lines, end="", flush=True)
    if faults:
        raise UserError(
            f"{len(faults)} of {len(files)} file(s) could not be transcribed. Restore them, or convert them to WAV or "
            "FLAC:" + "".join(faults)
        )
    return 0


def _is_override(word: str) -> bool:
    """Return whether a word looks like KEY=VALUE or ~KEY, and is not the name of a file."""
    return bool(re.match(r"~[a-z]|\+*[\w.]+=", word)) and not os.path.exists(os.path.expanduser(word))


def _output(path: Path, options: Namespace) -> Path:
    # The suffix is not .txt alone, since such a file beside a recording is its reference transcript.
    return Path(options.out, f"{path.stem}.{'hyp.txt' if options.format == 'text' else options.format}")


def _check_names(files: list[Path], options: Namespace) -> None:
    """Refuse, or warn of, files whose names would mix up their results."""
    if options.format == "srt" and len(files) > 1 and not options.out:
        raise UserError("an SRT file holds one recording. Add --out DIR to write one for each.")
    name: Callable[[Path], str] = formats.ctm_name if options.format == "ctm" else formats.stem
    named = defaultdict(list)
    for path in files:
        named[name(path)].append(path)
    clashes = [" and ".join(map(str, paths)) for paths in named.values() if len(paths) > 1]
    if clashes:
        fault = f"these files have the same stem: {some(clashes, 3)}"
        if options.out or options.format == "ctm":
            raise UserError(f"{fault}. Their results would be mixed up: rename them, or print --format json.")
        if options.format == "text":
            warn(f"{fault}. The lines keep the order of the files; --format json also gives their paths.")
    spaced = [each for each in named if " " in each]
    if options.format == "text" and spaced:
        warn(f"`asr score` and Kaldi would end these stems at their first space: {some(spaced, 3)}")
