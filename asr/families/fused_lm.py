"""Finds the n-gram, over words or letters, that a beam search is fused with, and keeps it in the run's folder."""

from pathlib import Path

from asr.errors import UserError, some
from asr.families import word_lm
from asr.families.base import PreparedCorpus
from asr.families.word_lm import CachedLm, lm_file
from asr.integrity import file_sha256
from asr.progress import warn
from asr.runs import RunFolder
from asr.runs.cache import content_digest
from asr.runs.kept import KEEPING_CURE, KeptLm
from asr.runs.named_files import is_address
from asr.search.fusion import Fusion
from asr.search.letter_fusion import LetterFusion, estimate_letter_model
from asr.search.scorers import Scorer
from asr.settings import ModelSettings
from asr.text.ngrams import UNKNOWN_WORD, NgramModel
from asr.text.units import Units

_KEPT_ARPA = "lm.arpa"
_KEPT_LETTERS = "letters.ngrams"


def is_used(settings: ModelSettings) -> bool:
    """Return whether the settings ask for fusion."""
    lm = settings.lm
    return bool(lm.arpa or lm.corpus or lm.letter_order) and settings.decode.method == "beam"


def _is_over_letters(settings: ModelSettings) -> bool:
    """Return whether fusion is with an n-gram over letters. A word model that the user names takes its place."""
    return is_used(settings) and not (settings.lm.arpa or settings.lm.corpus)


def idle_settings(settings: ModelSettings) -> dict[str, str]:
    """Return the keys of fusion that have no effect on this run, each with the end of a sentence on why."""
    idle: dict[str, str] = {}
    if settings.decode.method != "beam":
        idle |= dict.fromkeys(("lm.arpa", "lm.corpus", "lm.letter_order"), "without decode=beam")
    elif settings.lm.arpa or settings.lm.corpus:
        idle["lm.letter_order"] = "with lm.arpa or lm.corpus"
    if not settings.lm.corpus:
        idle["lm.order"] = "without lm.corpus"
    if not is_used(settings):
        reason = "without decode=beam and an n-gram, such as that of lm.arpa or lm.corpus"
        idle |= dict.fromkeys(("decode.fusion_weight", "decode.fusion_bonus", "decode.fusion_blank_penalty"), reason)
    if _is_over_letters(settings):
        idle["decode.fusion_bonus"] = "with lm.letter_order, which takes decode.letter_bonus"
    else:
        idle["decode.letter_bonus"] = "unless beam search is fused with the n-gram of lm.letter_order"
    return idle


def fusion(settings: ModelSettings, units: Units, corpus: PreparedCorpus) -> Scorer | None:
    """Return the fusion of the decode stage, if there is any."""
    if not is_used(settings):
        return None
    if _is_over_letters(settings):
        return _of_letters(settings, units, _letter_model(settings, units, corpus).load())
    if settings.lm.arpa:
        return _of_arpa(settings, units, lm_file(settings, "arpa"))
    cached = word_lm.of_corpus(settings, corpus)
    cached.report()
    return _checked(settings, units, cached.load(), cached.name)


def stored_fusion(settings: ModelSettings, units: Units, folder: RunFolder, other_lm: bool) -> Scorer | None:
    """Return the fusion of transcription, with the n-gram that the folder keeps unless `other_lm` names another."""
    lm = settings.lm
    if other_lm and lm.arpa and not is_used(settings):
        raise UserError("lm.arpa needs decode=beam: greedy search has no use for a language model")
    if not is_used(settings):
        return None
    if _is_over_letters(settings):
        return _of_letters(settings, units, _kept_letter_model(KeptLm(folder)))
    if other_lm:
        return _of_arpa(settings, units, lm_file(settings, "arpa"))
    kept = KeptLm(folder)
    key = kept.key()
    if lm.corpus:
        if not key or not kept.holds(word_lm.MODEL_FILE):
            raise UserError(
                f"{kept.folder} holds no whole copy of the n-gram of lm.corpus. {KEEPING_CURE} if it has "
                "decode=beam, or give lm.arpa=FILE, or lm.arpa=null."
            )
        return _checked(settings, units, word_lm.load_kept(kept), str(lm.corpus))
    copy = kept.folder / _KEPT_ARPA
    if _keeps_whole_arpa(kept):
        return _of_arpa(settings, units, copy)
    fault = f"{folder.path} holds no whole copy of its language model in {copy}"
    if not is_address(lm.arpa) and not Path(str(lm.arpa)).expanduser().is_file():
        raise UserError(f"{fault}, and {lm.arpa} is gone. Give lm.arpa=FILE, or lm.arpa=null.")
    warn(f"{fault}, so {lm.arpa} is used. {KEEPING_CURE}.")
    return _of_arpa(settings, units, lm_file(settings, "arpa"))


def decoding_data(settings: ModelSettings, units: Units, corpus: PreparedCorpus) -> dict[str, str | None]:
    """Return the fingerprint of the n-gram, if one is used."""
    if not is_used(settings):
        return {}
    if _is_over_letters(settings):
        return {"letters": _letter_model(settings, units, corpus).entry.key}
    if settings.lm.corpus:
        return {"ngrams": word_lm.of_corpus(settings, corpus).entry.key}
    return {"arpa": content_digest(settings.cache_path, lm_file(settings, "arpa"))}


def keep(settings: ModelSettings, units: Units, corpus: PreparedCorpus, folder: RunFolder) -> None:
    """Copy the n-gram into the run's folder, for `stored_fusion`."""
    kept = KeptLm(folder)
    if not is_used(settings):
        kept.discard()
    elif _is_over_letters(settings):
        letters = _letter_model(settings, units, corpus)
        kept.keep(letters.entry.key, {_KEPT_LETTERS: letters.file()})
    elif settings.lm.corpus:
        word_lm.keep(word_lm.of_corpus(settings, corpus), kept)
    else:
        if not _keeps_whole_arpa(kept):
            kept.discard()
        arpa = lm_file(settings, "arpa")
        kept.keep(content_digest(settings.cache_path, arpa), {_KEPT_ARPA: arpa})


def _letter_model(settings: ModelSettings, units: Units, corpus: PreparedCorpus) -> CachedLm:
    order = settings.lm.letter_order
    assert order is not None
    inputs = {"letters": corpus.fingerprints["train"], "units": units.fingerprint, "order": order}
    return word_lm.computed(
        settings, inputs, "the transcripts", lambda: estimate_letter_model(corpus.training_texts(), units, order)
    )


def _kept_letter_model(kept: KeptLm) -> NgramModel:
    if not kept.key() or not kept.holds(_KEPT_LETTERS):
        raise UserError(
            f"{kept.folder} holds no whole copy of the n-gram of lm.letter_order. {KEEPING_CURE} if it has "
            "decode=beam, or give lm.arpa=null."
        )
    return NgramModel.load(kept.folder / _KEPT_LETTERS)


def _of_letters(settings: ModelSettings, units: Units, model: NgramModel) -> LetterFusion:
    return LetterFusion(model, units, settings.decode.fusion_weight, settings.decode.letter_bonus)


def _keeps_whole_arpa(kept: KeptLm) -> bool:
    """The first release stored no checksum but the key, which is that of the file."""
    key = kept.key()
    return bool(key and kept.holds(_KEPT_ARPA) and key == file_sha256(kept.folder / _KEPT_ARPA))


def _of_arpa(settings: ModelSettings, units: Units, path: Path) -> Fusion:
    return _checked(settings, units, word_lm.load_arpa(settings, path), str(path))


def _checked(settings: ModelSettings, units: Units, model: NgramModel, name: str) -> Fusion:
    """Return the fusion with this n-gram, and report the words of it that the units cannot spell."""
    is_estimated = bool(settings.lm.corpus)
    fusion = Fusion(model, units, settings.decode.fusion_weight, settings.decode.fusion_bonus, is_estimated)
    lost = [word for word in model.words if word not in fusion.words and word.lower() != UNKNOWN_WORD]
    if all(word.lower() == UNKNOWN_WORD for word in fusion.words):
        raise UserError(
            f"lm.{'corpus' if is_estimated else 'arpa'}: the model's units spell no word of {name}, such as "
            f"{some(lost, 3)}. Give a word n-gram in the case and spelling of the transcripts."
        )
    if lost:
        warn(f"the model's units cannot spell {len(lost)} of the {len(model.words)} words of {name}: {some(lost)}")
    return fusion
