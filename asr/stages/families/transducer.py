"""Transducers: units from the training text, and the lexicon if the CTC head learns phones."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from asr.criteria.transducer import AdditiveJoint, K2TransducerLoss, TransducerLoss
from asr.data.batch import SpeechDataset
from asr.data.manifests import Utterance
from asr.errors import UserError, some
from asr.inference.decoding import decode_set
from asr.models.transducer import Transducer
from asr.progress import bar, note
from asr.stages import prepare
from asr.stages.cache import Entry
from asr.stages.families.base import Checked, Family, Hypotheses
from asr.text.lang import Lang
from asr.text.lexicon import Lexicon
from asr.text.units import UNKNOWN, Units

VERSION = 1


class TransducerFamily(Family):
    @property
    def _learns_phones(self) -> bool:
        return bool(self.context.settings.loss.ctc_units == "phones")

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
        for batch, _, _, words in decode_set(model, dataset, lang.units, settings, device):
            for name, each in zip(batch.ids, words, strict=True):
                yield name, {None: each}
