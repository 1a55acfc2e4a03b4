"""Finds out whether a pretrained model knows the language of a corpus, by having it transcribe a few utterances."""

from collections.abc import Sequence
from pathlib import Path

from asr.data.batch import Padded
from asr.data.utterance import Utterance
from asr.families import SourceRun
from asr.families.trained import TrainedRun
from asr.features.front_end import read_input
from asr.features.whole_set import features_of
from asr.integrity import Stamp
from asr.memos import read_shared_memo, write_shared_memo
from asr.progress import note
from asr.runs.cache import fingerprint
from asr.scoring import score
from asr.text.normalise import Normaliser

_VERSION = 1
_MOST_ERRORS = 50  # percent of the characters. A model gets few of its own languages wrong, and most of any other


def knows_language(source: SourceRun, checkpoint: Path, sample: Sequence[Utterance], cache_dir: Path) -> bool:
    """Return whether the source gets most characters of the sample right, and print how many it gets wrong."""
    normalise = Normaliser(case="lower")
    references = {str(number): normalise(each.text).split() for number, each in enumerate(sample)}
    if not any(references.values()):
        return True
    heard = _transcripts(source, checkpoint, sample, cache_dir)
    hypotheses = {name: normalise(text).split() for name, text in zip(references, heard, strict=True)}
    rate = score(references, hypotheses, cer=True).rate
    knows = rate <= _MOST_ERRORS
    verdict = "it knows the language" if knows else "the language is new to it"
    note(f"the source has a CER of {rate:.0f}% on {len(sample)} training utterances, so {verdict}")
    return knows


def _transcripts(source: SourceRun, checkpoint: Path, sample: Sequence[Utterance], cache_dir: Path) -> list[str]:
    """Transcribe the sample, unless that was done before with the same files."""
    places = [[each.audio, each.start, each.duration, each.channel, each.text] for each in sample]
    key = fingerprint([_VERSION, str(checkpoint.resolve()), list(Stamp.of(checkpoint)), places])
    memo = cache_dir / "digests" / f"heard-{key}.json"
    if stored := read_shared_memo(memo).get("transcripts"):
        return list(stored)
    # No rank has its GPU yet, so all would load the model onto the first one, even with device=cpu.
    overrides = ["device=cpu", "decode=greedy", f"decode.checkpoint={checkpoint.resolve().stem}"]
    run = TrainedRun(source.folder.path, overrides)
    lang, model, _ = run.load()
    front_end = run.settings.features
    features = features_of(
        sample, lambda index: read_input(sample[index], front_end), front_end, run.device, "a sample"
    )
    decoded = run.decoder(lang).decode(model, Padded.of(list(features)).to(run.device))
    transcripts = [" ".join(found.words) for found in decoded.recognitions]
    write_shared_memo(memo, {"transcripts": transcripts})
    return transcripts
