"""Transducers: units from the training text, and the lexicon if the CTC head learns phones."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from asr.criteria.transducer import AdditiveJoint, K2TransducerLoss, TransducerLoss
from asr.data.batch import SpeechDataset
from asr.data.utterance import Utterance
from asr.errors import UserError, some
from asr.inference.decoding import decode_set
from asr.inference.transducer_words import TransducerWords
from asr.models.transducer import Transducer
from asr.progress import bar, note, warn
from asr.runs.kept import KeptLm
from asr.search.fusion import Fusion
from asr.stages import prepare
from asr.stages.cache import Entry, content_digests
from asr.stages.context import Context, once
from asr.stages.families.base import Checked, Family, Hypotheses
from asr.text.lexicon import Lexicon
from asr.text.ngrams import UNKNOWN_WORD, NgramModel
from asr.text.transducer_lang import Lang
from asr.text.units import UNKNOWN, Units

VERSION = 1
_KEPT_ARPA = "lm.arpa"


def _fusion(context: Context, path: Path, units: Units) -> Fusion:
    model, settings = NgramModel.read(path), context.settings.decode
    fusion = Fusion(model, units, settings.fusion_weight, settings.fusion_bonus)
    lost = [word for word in model.words if word not in fusion.words and word.lower() != UNKNOWN_WORD]
    if not any(word.lower() != UNKNOWN_WORD for word in fusion.words):
        raise UserError(
            f"lm.arpa: the model's units spell no word of {path}, such as {some(lost, 3)}. "
            "Give a word n-gram in the case and spelling of the transcripts."
        )
    if lost:
        warn(f"the model's units cannot spell {len(lost)} of the {len(model.words)} words of {path}: {some(lost)}")
    return fusion


_fusion_of_stage = once(_fusion)


class TransducerFamily(Family):
    @property
    def _learns_phones(self) -> bool:
        return bool(self.context.settings.loss.ctc_units == "phones")

    def _arpa(self) -> Path | None:
        """Only beam search fuses it."""
        return self.context.settings.lm.arpa_file() if self.context.settings.decode.method == "beam" else None

    def decoding_data(self, lang: Lang) -> dict[str, str]:
        path = self._arpa()
        return {"arpa": content_digests(self.context.cache_dir, path, [path])[str(path)]} if path else {}

    def keep_lm(self, lang: Lang) -> None:
        kept, path = KeptLm(self.context.folder), self._arpa()
        kept.keep(self.decoding_data(lang)["arpa"], {_KEPT_ARPA: path}) if path else kept.discard()

    def training_data(self) -> dict[str, str]:
        contents = prepare.contents(self.context)
        return {name: contents[name] for name in (("train", "lexicon") if self._learns_phones else ("train",))}

    def lang_entry(self) -> Entry:
        inputs = {"version": VERSION, "units": asdict(self.context.settings.units), "lexicon": None}
        return Entry(self.context.cache_dir, "lang", inputs | self.training_data())

    def read_lang(self, folder: Path) -> Lang:
        return Lang.load(folder, self.context.settings.units.kind)

    def make_lang(self) -> None:
        self.lang_entry().fill(self._build)
        lang = self.cached_lang()
        phones = f", {lang.ctc_classes - 1} phones" if lang.lexicon else ""
        note(f"{len(lang.units)} units ({lang.units.kind}){phones}")
        tokens = [token for each in prepare.utterances(self.context, "dev") for token in lang.units.encode(each.text)]
        if unknown := tokens.count(UNKNOWN):
            note(f"{unknown} of {len(tokens)} tokens of dev are not among them, and will count as errors")
        if (path := self._arpa()) and not self.context.folder.model.exists():
            _fusion(self.context, path, lang.units)  # a bad file is better found before training than after

    def _build(self, folder: Path) -> dict[str, Any]:
        with bar("lang", 2, "step") as progress:
            texts = [utterance.text for utterance in prepare.utterances(self.context, "train")]
            lexicon = self._lexicon(texts) if self._learns_phones else None
            progress.update()
            Lang(Units.fit(texts, self.context.settings.units), lexicon).save(folder)
            progress.update()
        return {}

    def _lexicon(self, texts: list[str]) -> Lexicon:
        path = prepare.entry(self.context).folder / "lexicon.txt"
        if not path.exists():
            raise UserError(
                "loss.ctc_units=phones needs a lexicon, and this corpus has none. Use loss.ctc_units=tokens."
            )
        lexicon = Lexicon.read(path)
        if missing := Counter(word for text in texts for word in text.split() if word not in lexicon.pronunciations):
            words = some([f"{word} ({count}×)" for word, count in missing.most_common()], 10)
            raise UserError(f"the corpus's lexicon lacks {words}. Add the words to it, or use loss.ctc_units=tokens.")
        return lexicon

    def model(self, lang: Lang) -> Transducer:
        settings = self.context.settings
        ctc_classes = lang.ctc_classes * settings.loss.has_second_head
        model: Transducer = settings.model.build(settings.features.num_mel_bins, len(lang.units), ctc_classes)
        if settings.loss.prune_range:
            model.additive_joint = AdditiveJoint(model.joint.output.in_features, len(lang.units))
        return model

    def criterion(self, lang: Lang) -> TransducerLoss:
        loss: TransducerLoss = self.context.settings.loss
        return K2TransducerLoss(**asdict(loss)) if self.context.settings.backend == "k2" else loss

    def dataset(
        self, lang: Lang, utterances: Sequence[Utterance], read: Callable[[int], Tensor], training: bool
    ) -> SpeechDataset:
        with_ctc = training and self.context.settings.loss.has_second_head
        return SpeechDataset(utterances, read, lang.units.encode, lang.encode_ctc if with_ctc else None)

    def validator(self, lang: Lang, dataset: SpeechDataset) -> Callable[[Transducer], Iterator[Checked]]:
        settings = self.context.settings
        greedy = replace(settings.decode, method="greedy")

        def validate(model: Transducer) -> Iterator[Checked]:
            for batch, enc, frames, words in decode_set(model, dataset, lang.units, greedy, self.context.device):
                losses, fits = settings.loss.transducer_losses(model, enc, frames, batch.tokens)
                yield Checked.of(dict(zip(batch.ids, words, strict=True)), losses, frames, fits)

        return validate

    def decode(self, lang: Lang, model: Transducer, dataset: SpeechDataset) -> Iterator[tuple[str, Hypotheses]]:
        settings, device = self.context.settings.decode, self.context.device
        fusion = _fusion_of_stage(self.context, path, lang.units) if (path := self._arpa()) else None
        for batch, _, _, words in decode_set(model, dataset, lang.units, settings, device, fusion):
            for name, each in zip(batch.ids, words, strict=True):
                yield name, {None: each}

    def word_finder(self, lang: Lang, model: Transducer, other_lm: bool) -> TransducerWords:
        settings, kept = self.context.settings, KeptLm(self.context.folder)
        if other_lm and settings.lm.arpa and settings.decode.method != "beam":
            raise UserError("lm.arpa needs decode=beam: greedy search has no use for a language model")
        own = not other_lm and settings.lm.arpa and settings.decode.method == "beam" and kept.key()
        path = kept.folder / _KEPT_ARPA if own else self._arpa()
        fusion = _fusion(self.context, path, lang.units) if path else None
        return TransducerWords(model, lang.units, settings.decode, fusion)
