"""Makes a transducer's lang: its tokenizer, and the corpus's lexicon if the CTC head learns phones."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from asr.errors import UserError, some
from asr.families.base import PreparedCorpus, SourceRun
from asr.families.lang_checksums import verify_checksums
from asr.families.profile import TOLERATED_TOO_FAST, Profile
from asr.integrity import DamagedFile
from asr.models.transducer import subsampling_of
from asr.progress import bar, note, warn
from asr.runs.cache import Entry
from asr.settings import ModelSettings
from asr.settings.keys import LITTLE_DATA, flatten
from asr.text.lexicon import Lexicon
from asr.text.transducer_lang import Lang
from asr.text.units import PRETRAINED, UNKNOWN, Units, UnitSettings

VERSION = 1
_USUAL_SUBSAMPLING = 4  # of a model that does not tell its own
_COARSE_SUBSAMPLING = 8
_MOST_LETTERS_FOR_PIECES = 500
_TOLERATED_UNSPELT = 0.02  # the share of the different words that a pretrained tokenizer may fail to spell
_WORD_HANDICAP = 0.1  # whole words cannot spell a new word, so they must fit this much more of the data to be chosen


def training_data(corpus: PreparedCorpus, with_phones: bool) -> dict[str, str]:
    """Return the fingerprints of the data that the lang is made from."""
    names = ("train", "lexicon") if with_phones else ("train",)
    return {name: corpus.fingerprints[name] for name in names}


def make_lang(settings: ModelSettings, corpus: PreparedCorpus, source: SourceRun | None, with_phones: bool) -> Lang:
    """Fit the tokenizer, unless it is cached or the source's is kept, and say what came of it."""
    kept = _kept_units(settings.units, corpus, source)
    entry = _entry(settings, corpus, with_phones)
    if kept is None or with_phones:
        adopt = partial(Lang.load, kind=settings.units.kind, with_phones=with_phones)
        entry.fill(partial(_build, settings.units, corpus, with_phones), adopt=adopt)
    lang = _combined(entry, settings.units, kept, with_phones)
    phones = f", {lang.ctc_classes - 1} phones" if lang.lexicon else ""
    origin = "" if kept is None else "fine-tuning with "
    note(f"{origin}{len(lang.units)} units ({lang.units.kind}){phones}")
    if lang.units.kind == PRETRAINED:
        words = {word for utterance in corpus.train for word in utterance.text.split()}
        if unspelt := sorted(word for word in words if UNKNOWN in lang.units.encode(word)):
            warn(
                f"the units cannot spell {some(unspelt)}, so training has <unk> there. Respell them, or set other units"
            )
    tokens = [token for utterance in corpus.dev for token in lang.units.encode(utterance.text)]
    if UNKNOWN in tokens:
        note(f"{tokens.count(UNKNOWN)} of {len(tokens)} tokens of dev are not among them, and will count as errors")
    return lang


def cached_lang(settings: ModelSettings, corpus: PreparedCorpus, source: SourceRun | None, with_phones: bool) -> Lang:
    """Return the lang that `make_lang` has made."""
    kept = _kept_units(settings.units, corpus, source)
    return _combined(_entry(settings, corpus, with_phones), settings.units, kept, with_phones)


def _entry(settings: ModelSettings, corpus: PreparedCorpus, with_phones: bool) -> Entry:
    inputs = {"version": VERSION, "units": asdict(settings.units), "lexicon": None}
    return Entry(settings.cache_path, "lang", inputs | training_data(corpus, with_phones))


def _combined(entry: Entry, settings: UnitSettings, kept: Units | None, with_phones: bool) -> Lang:
    """Return the cached lang, with the kept units in place of the fitted ones if there are any."""
    if kept is not None and not with_phones:
        return Lang(kept, None)
    entry.result()
    fitted = Lang.load(entry.folder, settings.kind, with_phones)
    return fitted if kept is None else Lang(kept, fitted.lexicon)


def _kept_units(settings: UnitSettings, corpus: PreparedCorpus, source: SourceRun | None) -> Units | None:
    """Return the source's units if the run asks for the same kind, and they spell all of its training text."""
    if source is None:
        return None
    theirs = source.settings.units
    if theirs.kind != settings.kind or (theirs.kind == "sentencepiece" and theirs != settings):
        return None
    units = _units_of(source)
    if source.is_own or _spells(units, {word for utterance in corpus.train for word in utterance.text.split()}):
        return units
    return None


def _units_of(source: SourceRun) -> Units:
    try:
        verify_checksums(source.folder.lang)
        return Lang.load(source.folder.lang, source.settings.units.kind, with_phones=False).units
    except DamagedFile as damage:
        if not source.is_own:
            raise
        # A fine-tuned run may have taken its units from another run, so they cannot be made again from its data.
        raise UserError(f"{damage.finding}. Restore it from a copy, or from the run of train.init_from.") from None


def _spells(units: Units, words: Iterable[str]) -> bool:
    if units.kind != PRETRAINED:
        return UNKNOWN not in units.encode(" ".join(words))
    # New units would cost the model all that its head has learnt, which a few stray characters are not worth.
    unspelt = [UNKNOWN in units.encode(word) for word in set(words)]
    return sum(unspelt) <= _TOLERATED_UNSPELT * len(unspelt)


def _build(settings: UnitSettings, corpus: PreparedCorpus, with_phones: bool, folder: Path) -> dict[str, Any]:
    with bar("lang", 2, "step") as progress:
        texts = corpus.training_texts()
        lexicon = _complete_lexicon(corpus, texts) if with_phones else None
        progress.update()
        Lang(Units.fit(texts, settings), lexicon).save(folder)
        progress.update()
    return {}


def _complete_lexicon(corpus: PreparedCorpus, texts: list[str]) -> Lexicon:
    if corpus.lexicon is None:
        raise UserError("loss.ctc_units=phones needs a lexicon, and this corpus has none. Use loss.ctc_units=tokens.")
    lexicon = Lexicon.read(corpus.lexicon)
    missing = Counter(word for text in texts for word in text.split() if word not in lexicon.pronunciations)
    if missing:
        words = some([f"{word} ({count}×)" for word, count in missing.most_common()], 10)
        raise UserError(f"the corpus's lexicon lacks {words}. Add the words to it, or use loss.ctc_units=tokens.")
    return lexicon


def choose_units(
    settings: ModelSettings, profile: Profile, normalise: Callable[[str], str], source: SourceRun | None
) -> UnitSettings:
    """Choose `units` automatically.

    A source's units are kept if they spell the text. Otherwise the choice is the shortest units that leave each token
    an output frame, starting from a vocabulary size that the amount of text can teach.
    """
    if source and _spells(_units_of(source), map(normalise, profile.words)):
        return source.settings.units
    letters = len({letter for word in profile.words for letter in word})
    fewest = letters + _pieces_beyond_letters(profile.hours)
    if profile.has_closed_vocabulary:
        return UnitSettings("word", fewest)
    if letters > _MOST_LETTERS_FOR_PIECES or (profile.is_unspaced and _has_frames_for_letters(settings, profile)):
        return UnitSettings("char", fewest)
    candidates = [UnitSettings("sentencepiece", fewest * factor) for factor in (1, 2, 4)]
    candidates += [UnitSettings("char", fewest), UnitSettings("word", fewest)]
    if flatten(settings.values).get(LITTLE_DATA):  # whose text is too short to teach longer pieces
        candidates.sort(key=lambda candidate: candidate.kind != "char")
    texts = [clip.text for clip in profile.sample]
    subsampling = subsampling_of(settings.model, settings.features.dimension) or _USUAL_SUBSAMPLING
    costs = {}
    for candidate in candidates:
        try:
            units = Units.fit(texts, candidate)
        except UserError:  # there is too little text for so many pieces
            continue
        label_counts = [len(units.encode(text)) for text in texts]
        too_fast = profile.share_too_fast(label_counts, settings.features.frame_shift, subsampling)
        if too_fast <= TOLERATED_TOO_FAST:
            return candidate
        costs[candidate] = too_fast + _WORD_HANDICAP if candidate.kind == "word" else too_fast
    return min(costs, key=costs.__getitem__)


def _has_frames_for_letters(settings: ModelSettings, profile: Profile) -> bool:
    """Return False if a model's frames are so long that the letters of a script such as Thai outrun them."""
    subsampling = getattr(settings.model, "subsampling", _USUAL_SUBSAMPLING)
    if subsampling < _COARSE_SUBSAMPLING:
        return True
    letter_counts = [len(clip.text) + 1 for clip in profile.sample]
    return profile.share_too_fast(letter_counts, settings.features.frame_shift, subsampling) <= TOLERATED_TOO_FAST


def _pieces_beyond_letters(hours: float) -> int:
    """Return the number of longer pieces that, with English letters, makes a vocabulary of about 64, 256 or 500."""
    if hours < 10:
        return 36
    return 228 if hours < 100 else 472
