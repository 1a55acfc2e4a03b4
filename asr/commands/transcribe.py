"""`asr transcribe`: prints the words of audio files and of folders of them, or writes them to a folder."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from asr.commands.words import paths_and_overrides
from asr.errors import UserError, check_range, some
from asr.files import make_folder, write_text
from asr.inference import formats
from asr.inference.endpoints import PAUSE_SECONDS, check_pause
from asr.inference.formats import NamedFile
from asr.progress import bar, note, warn

_STANDARD_INPUT = "-"


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "asr transcribe EXP_DIR FILE|FOLDER|- ... [options] [KEY=VALUE ...]"
    parser.add_argument("exp_dir", metavar="EXP_DIR", help="the folder of a trained run")
    parser.add_argument("words", nargs="*", metavar="FILE, FOLDER, KEY=VALUE", help="such as: a.wav calls/ decode=beam")
    parser.add_argument("--format", choices=list(formats.WRITERS), default="text", help="the format of the results")
    parser.add_argument("--out", metavar="DIR", help="write a file for each recording here, instead of printing")
    parser.add_argument("--channel", type=int, metavar="N", help="listen only to this channel, counted from 0")
    parser.add_argument(
        "--piece-seconds", type=float, metavar="S", help="cut long recordings into pieces of at most S seconds"
    )
    parser.add_argument("--stream", action="store_true", help="decode chunk by chunk, with a streaming model")
    live = parser.add_argument_group("with --stream and - in place of files, for raw 16-bit audio on standard input")
    live.add_argument("--sample-rate", type=int, metavar="HZ", help="the audio's sample rate; by default the model's")
    pause = f"an utterance ends after S seconds without a token; by default {PAUSE_SECONDS:g}"
    live.add_argument("--pause-seconds", type=float, metavar="S", help=pause)
    live.add_argument("--partial", action="store_true", help="with --format json, also print each new guess")


def main(options: Namespace) -> int:
    paths, overrides = paths_and_overrides(options.words)
    if options.stream:
        _refuse(options, ["--piece-seconds"], "has no use with --stream, which cuts no pieces")
    if _STANDARD_INPUT in paths or (options.stream and not paths):
        return _transcribe_live(paths, overrides, options)
    if not paths:
        raise UserError("name the audio files or folders after the run's folder: asr transcribe EXP_DIR FILE ...")
    _refuse(options, ["--sample-rate", "--pause-seconds", "--partial"], "is only for standard input, named as -")
    check_range("--piece-seconds", options.piece_seconds, 2, 600)
    files = [file for path in paths for file in _audio_files(Path(path).expanduser())]
    _check_names(files, options)
    if options.format == "ctm":
        files.sort(key=lambda file: file.ctm_id)  # sclite wants that order

    from asr.audio.recordings import BadAudio
    from asr.recognizer import Recognizer

    recognizer = Recognizer(options.exp_dir, overrides, piece_seconds=options.piece_seconds)
    note(f"using the checkpoint {recognizer.checkpoint}")
    if options.out:
        make_folder(Path(options.out), "--out")
    faults = []
    with bar("transcribe", len(files), "file", delay=2, unit_scale=True) as progress:
        for done, file in enumerate(files):

            def advance(share: float, done: int = done) -> None:
                progress.update(done + share - progress.n)

            try:
                transcript = recognizer.transcribe(
                    file.path, channel=options.channel, progress=advance, stream=options.stream
                )
            except BadAudio as error:
                faults.append(f"\n  {error}")
                continue
            channels = sorted({word.channel for word in transcript.words if word.channel is not None})
            if channels:
                note(f"{file.path} has speakers on the channels {some(channels)}. All are given; --channel picks one.")
            lines = formats.WRITERS[options.format](file, transcript)
            if options.out:
                write_text(_output(file, options), lines)
            else:
                progress.clear()
                print(lines, end="", flush=True)
    if faults:
        raise UserError(
            f"{len(faults)} of {len(files)} file(s) could not be transcribed. Restore them, or convert them to WAV or "
            "FLAC:" + "".join(faults)
        )
    return 0


def _transcribe_live(paths: list[str], overrides: list[str], options: Namespace) -> int:
    if not options.stream:
        raise UserError("standard input, named as -, can only be read with --stream. Add that, or name a file.")
    if len(paths) > 1:
        raise UserError("standard input, named as -, cannot be transcribed together with files.")
    _refuse(options, ["--out", "--channel"], "is for files. Standard input has one channel, and its words are printed")
    if options.format == "srt":
        raise UserError("--format srt is for files. Standard input can give text, json or ctm.")
    if options.partial and options.format != "json":
        raise UserError("--partial needs --format json, which tells a guess from a final result.")
    check_pause("--pause-seconds", options.pause_seconds)
    if sys.stdin is None or sys.stdin.isatty():
        raise UserError("name an audio file, or pipe in raw audio: arecord -t raw -f S16_LE -r 16000 | asr ...")

    from asr.inference.live import LivePrinter, raw_samples
    from asr.recognizer import Recognizer

    recognizer = Recognizer(options.exp_dir, overrides)
    sample_rate = recognizer.sample_rate if options.sample_rate is None else options.sample_rate
    stream = recognizer.stream(sample_rate, pause_seconds=options.pause_seconds or PAUSE_SECONDS)
    note(f"using the checkpoint {recognizer.checkpoint}")
    note(f"reading one channel of 16-bit little-endian samples at {sample_rate} Hz from standard input")
    LivePrinter(options.format, options.partial).follow(stream, raw_samples(cast(BufferedIOBase, sys.stdin.buffer)))
    return 0


def _refuse(options: Namespace, flags: list[str], reason: str) -> None:
    for flag in flags:
        value = getattr(options, flag.removeprefix("--").replace("-", "_"))
        if value is not None and value is not False:
            raise UserError(f"{flag} {reason}.")


def _audio_files(path: Path) -> list[NamedFile]:
    """Return a file itself, or the audio files at any depth of a folder, named as `asr eval` names them."""
    if not os.path.isdir(path):
        return [NamedFile.by_stem(path)]

    from asr.corpora.naming import recording_ids
    from asr.corpora.probe_store import Audio
    from asr.corpora.sources.rows import AUDIO_SUFFIXES, Row, has_audio_suffix
    from asr.data.manifests import files_under

    visible = [file for file in files_under(path) if f"{os.sep}." not in file.removeprefix(str(path))]
    files = list(filter(has_audio_suffix, visible))
    if not files:
        raise UserError(f"{path} holds no audio: no file's name ends in any of {', '.join(AUDIO_SUFFIXES)}.")
    others = len(visible) - len(files)
    note(f"{path} holds {len(files)} audio file(s)" + (f", and {others} other file(s)" if others else ""))
    names = recording_ids([Row(file, file, None) for file in files], list(map(Audio, files)))
    return list(map(NamedFile, map(Path, files), names))


def _output(file: NamedFile, options: Namespace) -> Path:
    # The suffix is not .txt alone, since such a file beside a recording is its reference transcript.
    return Path(options.out, f"{file.name}.{'hyp.txt' if options.format == 'text' else options.format}")


def _check_names(files: list[NamedFile], options: Namespace) -> None:
    """Refuse, or warn of, files whose names would mix up their results."""
    if options.format == "srt" and len(files) > 1 and not options.out:
        raise UserError("an SRT file holds one recording. Add --out DIR to write one for each.")
    named = defaultdict(list)
    for file in files:
        named[file.ctm_id if options.format == "ctm" else file.id].append(file.path)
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
