"""Stage 3: the units, from the training text, and the lexicon if the CTC head learns phones."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asr.errors import UserError, some
from asr.progress import bar, note
from asr.stages import prepare
from asr.stages.cache import Entry
from asr.stages.context import Context
from asr.text.lang import Lang
from asr.text.lexicon import Lexicon
from asr.text.units import UNKNOWN, Units

VERSION = 1


def entry(context: Context) -> Entry:
    settings, contents = context.settings, prepare.contents(context)
    lexicon = contents["lexicon"] if settings.loss.ctc_units == "phones" else None
    inputs = {"version": VERSION, "units": asdict(settings.units), "train": contents["train"], "lexicon": lexicon}
    return Entry(context.cache_dir, "lang", inputs)


def load(context: Context) -> Lang:
    built = entry(context)
    built.result()
    return Lang.load(built.folder, context.settings.units.kind)


def run(context: Context) -> None:
    entry(context).fill(lambda folder: _build(context, folder))
    lang = load(context)
    note(f"{len(lang.units)} units ({lang.units.kind})" + (f", {lang.ctc_classes - 1} phones" if lang.lexicon else ""))
    dev_tokens = [token for each in prepare.utterances(context, "dev") for token in lang.units.encode(each.text)]
    if unknown := dev_tokens.count(UNKNOWN):
        note(f"{unknown} of {len(dev_tokens)} tokens of dev are not among them, and will count as errors")


def _build(context: Context, folder: Path) -> dict[str, Any]:
    with bar("lang", 2, "step") as progress:
        texts = [utterance.text for utterance in prepare.utterances(context, "train")]
        lexicon = _lexicon(context, texts) if context.settings.loss.ctc_units == "phones" else None
        progress.update()
        Lang(Units.fit(texts, context.settings.units), lexicon).save(folder)
        progress.update()
    return {}


def _lexicon(context: Context, texts: list[str]) -> Lexicon:
    path = prepare.entry(context).folder / "lexicon.txt"
    if not path.exists():
        raise UserError("loss.ctc_units=phones needs a lexicon, and this corpus has none. Use loss.ctc_units=tokens.")
    lexicon = Lexicon.read(path)
    if missing := Counter(word for text in texts for word in text.split() if word not in lexicon.pronunciations):
        words = some([f"{word} ({count}×)" for word, count in missing.most_common()], 10)
        raise UserError(f"the corpus's lexicon lacks {words}. Add the words to it, or use loss.ctc_units=tokens.")
    return lexicon
