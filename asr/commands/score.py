"""asr score"""

from argparse import Namespace
from pathlib import Path

from asr.devices import choose_device
from asr.errors import UserError, some
from asr.files import make_folder
from asr.progress import note, warn
from asr.scoring import Score, read_transcripts, score, write_details


def main(options: Namespace) -> int:
    refs, hyps = read_transcripts(Path(options.ref)), read_transcripts(Path(options.hyp))
    if not any(refs.values()):
        raise UserError(f"{options.ref} has no words. Each line must be an utterance id, a space and its words.")
    device = choose_device(options.device)
    try:
        result = score(refs, hyps, options.cer, options.mode, device)
    except UserError as error:
        raise UserError(f"{options.hyp}: {error}") from None
    if not result.pairs:
        raise UserError(
            f"{options.hyp} has none of the ids of {options.ref}, such as {some(list(refs), 3)}. Check the files."
        )
    if result.missing:
        fate = "scored as empty" if options.mode == "all" else "left out"
        warn(f"{options.hyp} lacks {len(result.missing)} utterance(s), {fate}: {some(result.missing)}")
    if result.extra:
        warn(f"{options.hyp} has {len(result.extra)} utterance(s) without a reference, ignored: {some(result.extra)}")
    if options.out:
        speakers = _speakers(Path(options.utt2spk), result) if options.utt2spk else None
        make_folder(Path(options.out), "--out")
        note(str(write_details(Path(options.out), "cer" if options.cer else "wer", result, speakers)))
    elif options.utt2spk:
        raise UserError("--utt2spk serves the detail files only: add --out DIR")
    print("\n".join(result.summary()))
    return 0


def _speakers(path: Path, result: Score) -> dict[str, str]:
    table = read_transcripts(path)
    if bad := [name for name in result.pairs if len(table.get(name, ())) != 1]:
        raise UserError(f"{path} must give one speaker for each utterance, and does not for {some(bad)}")
    return {name: table[name][0] for name in result.pairs}
