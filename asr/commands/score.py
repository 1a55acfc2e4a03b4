"""`asr score` prints the WER, CER or mixed error rate of a file of hypotheses, as Kaldi's compute-wer does."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING
from unicodedata import is_normalized

from asr.errors import UserError, some
from asr.files import make_folder
from asr.progress import note, warn
from asr.text.tags import TAG, cut_at_tags, is_tag

if TYPE_CHECKING:
    import torch

    from asr.scoring import Score

# A CPU core fills this many cells of the edit-distance tables in about a second. A GPU cannot make up for its start-up
# below that, since it first needs a context, and Triton must compile the kernel.
_FEWEST_CELLS_FOR_A_GPU = 300_000_000

Texts = dict[str, list[str]]  # the words or tokens of each utterance


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help="the references: on each line an utterance id, then its words")
    parser.add_argument("hyp", metavar="HYP", help="the hypotheses, in the same format")
    parser.add_argument("--cer", action="store_true", help="count characters instead of words")
    mixed = "count characters in scripts without spaces, such as Chinese, and words in the others"
    parser.add_argument("--mixed", action="store_true", help=mixed)
    ignore = "drop these words, tags or characters from both files first"
    parser.add_argument("--ignore", metavar="TOKEN,...", action="append", default=[], help=ignore)
    rare = "also print B-WER on these words and U-WER on all others: one list, or a line for each utterance"
    parser.add_argument("--rare-words", metavar="FILE", help=rare)
    modes = "a missing hypothesis is an error (strict, the default), counts as empty (all) or is left out (present)"
    parser.add_argument("--mode", choices=["strict", "all", "present"], default="strict", help=modes)
    parser.add_argument("--out", metavar="DIR", help="write the detail files and the bootstrap interval here")
    parser.add_argument("--utt2spk", metavar="FILE", help="speakers for per_spk; without it each utterance is its own")
    parser.add_argument(
        "--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto uses a GPU only for very large inputs"
    )


def main(options: Namespace) -> int:
    from asr.ops import use_kernels
    from asr.scoring import read_transcripts, score, write_details

    if options.rare_words and (options.cer or options.mixed):
        raise UserError("--rare-words counts whole words. Leave out --cer and --mixed.")
    refs = read_transcripts(Path(options.ref))
    hyps = read_transcripts(Path(options.hyp))
    if not any(refs.values()):
        raise UserError(f"{options.ref} has no words. Each line must be an utterance id, a space and its words.")
    metric = "mer" if options.mixed else "cer" if options.cer else "wer"
    ref_tokens, hyp_tokens = _tokens(refs, hyps, metric, _ignored_tokens(options.ignore))
    if not any(ref_tokens.values()):
        raise UserError(f"--ignore leaves no word of {options.ref}, so there is no error rate. Ignore fewer tokens.")
    device = _choose_device(options.device, ref_tokens, hyp_tokens)
    try:
        with use_kernels(edit_distance="auto"):  # stock torch takes over, with a warning, where Triton cannot run
            result = score(ref_tokens, hyp_tokens, mode=options.mode, device=device)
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
    _warn_of_lookalikes(refs, hyps)
    rare_lines = _rare_word_lines(Path(options.rare_words), result) if options.rare_words else []
    if options.out:
        speakers = _speakers(Path(options.utt2spk), result) if options.utt2spk else None
        make_folder(Path(options.out), "--out")
        note(str(write_details(Path(options.out), metric, result, speakers)))
    elif options.utt2spk:
        raise UserError("--utt2spk serves the detail files only: add --out DIR")
    print("\n".join(result.summary() + rare_lines))
    return 0


def _rare_word_lines(path: Path, result: "Score") -> list[str]:
    from asr.scoring.rare_words import read_rare_words, split_errors

    rare, other = split_errors(result.pairs, read_rare_words(path, result.pairs))
    if not rare.words:
        warn(f"no reference has a rare word of {path}, so B-WER can count only insertions")
    return [rare.line("B-WER"), other.line("U-WER")]


def _ignored_tokens(lists: list[str]) -> set[str]:
    """Split the values of --ignore at their commas. A comma inside a tag, or one that stands alone, is kept."""
    tokens = set()
    for listed in lists:
        if listed == ",":
            tokens.add(listed)
        tokens.update(match[0] for match in re.finditer(rf"(?:{TAG.pattern}|[^, \t])+", listed))
    return tokens


def _tokens(refs: Texts, hyps: Texts, metric: str, ignored: set[str]) -> tuple[Texts, Texts]:
    """Return the tokens that `metric` counts in each file. An ignored token that neither file has gets a warning."""
    from asr.scoring.tokens import Splitter, characters, mixed_tokens, tokens_without

    splitters: dict[str, Splitter] = {"wer": list, "cer": characters, "mer": mixed_tokens}
    split = splitters[metric]
    if ignored:
        words = list({word for file in (refs, hyps) for words in file.values() for word in words})
        tags = [part for word in words for part in cut_at_tags(word) if is_tag(part)]
        absent = sorted(ignored.difference(words, tags, split(words)))
        if absent:
            warn(f"--ignore names {some(absent)}, which neither file has as a token. Case counts.")
    ref_tokens = {name: tokens_without(words, split, ignored) for name, words in refs.items()}
    hyp_tokens = {name: tokens_without(words, split, ignored) for name, words in hyps.items()}
    return ref_tokens, hyp_tokens


def _choose_device(name: str, refs: Texts, hyps: Texts) -> "torch.device":
    """Return the device that --device names. "auto" is the CPU unless the input is large enough to repay a GPU."""
    from asr.devices import choose_device

    if name == "auto":
        cells = sum(len(refs[key]) * len(hyps[key]) for key in refs.keys() & hyps.keys())
        if cells < _FEWEST_CELLS_FOR_A_GPU:
            return choose_device("cpu")
    return choose_device(name)


def _warn_of_lookalikes(*files: Texts) -> None:
    """Warn of differences that cannot be seen. Tokens are compared exactly, as in Kaldi, so they count as errors."""
    refs, hyps = ("\0".join(word for words in file.values() for word in words) for file in files)
    if {is_normalized("NFC", text) for text in (refs, hyps) if not text.isascii()} == {True, False}:
        warn("only one of the files has accents as separate code points; they count as errors. Convert both to NFC.")
    space = re.search(r"\s", refs + hyps)
    if space:
        warn(f"U+{ord(space[0]):04X} looks like a space but does not separate tokens. Replace it if it should.")


def _speakers(path: Path, result: "Score") -> dict[str, str]:
    from asr.scoring import read_transcripts

    table = read_transcripts(path)
    bad = [name for name in result.pairs if len(table.get(name, ())) != 1]
    if bad:
        raise UserError(f"{path} must give one speaker for each utterance, and does not for {some(bad)}")
    return {name: table[name][0] for name in result.pairs}
