"""The transducer family: a tokenizer fitted to the training text, the RNN-T loss, and greedy or beam search."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from torch import Tensor

from asr.criteria.transducer import AdditiveJoint, K2TransducerLoss, TransducerLoss
from asr.data.batch import Batch, SpeechDataset
from asr.data.utterance import Utterance
from asr.errors import UserError, some
from asr.families.base import PreparedCorpus, SourceRun
from asr.families.profile import TELEPHONE_SAMPLE_RATE, Profile
from asr.families.token_family import TokenFamily
from asr.families.transfer import SharedRows, rows_by_name
from asr.features.fbank import FeatureSettings
from asr.inference.decoding import DecodedBatch
from asr.inference.transducer_decoder import TransducerDecoder
from asr.integrity import file_sha256
from asr.models.transducer import Transducer, subsampling_of
from asr.progress import warn
from asr.runs import RunFolder
from asr.runs.cache import content_digest
from asr.runs.kept import KeptLm
from asr.search.fusion import Fusion
from asr.settings import ModelSettings
from asr.text.ngrams import UNKNOWN_WORD, NgramModel
from asr.text.transducer_lang import Lang
from asr.text.units import BLANK, Units

_KEPT_ARPA = "lm.arpa"
_TOKEN_LAYERS = ("predictor.embedding", "joint.output", "additive_joint.from_encoder", "additive_joint.from_predictor")
_UNUSED_KEYS = (
    "lang", "lm.text", "lm.order",
    "decode.graph_beam", "decode.max_active", "decode.lattice_beam", "decode.lm_weights", "decode.penalties",
)  # fmt: skip
_TELEPHONE_TOP_HZ = TELEPHONE_SAMPLE_RATE / 2 - 300  # above this, upsampled telephone audio holds only residue


class TransducerFamily(TokenFamily[Transducer]):
    description = "a transducer"
    example_recipe = "custom/rnnt"
    decode_methods = ("greedy", "beam")
    head_choice = "transducer"
    training_heads = ("ctc_output", "additive_joint")
    export_obstacle = None

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.loss = cast(TransducerLoss, settings.loss)
        if self.loss.prune_range and settings.backend != "k2":
            raise UserError("loss.prune_range needs backend=k2: the native loss is exact, and prunes nothing")

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings() | dict.fromkeys(_UNUSED_KEYS, "on a transducer model")
        if self.settings.decode.method != "beam":
            idle |= dict.fromkeys(("decode.beam", "lm.arpa"), "without decode=beam")
        if not self.uses_lm():
            idle |= dict.fromkeys(("decode.fusion_weight", "decode.fusion_bonus"), "without decode=beam and lm.arpa")
        if self._is_monotonic:
            idle["decode.max_symbols"] = "unless model.monotonic=false"
        return idle

    @property
    def _is_monotonic(self) -> bool:
        return getattr(self.settings.model, "monotonic", False)

    @property
    def learns_phones(self) -> bool:
        return self.loss.ctc_units == "phones"

    def frames_per_label(self) -> int | None:
        return subsampling_of(self.settings.model, self.settings.features.dimension) if self._is_monotonic else None

    def output_sizes(self, lang: Lang) -> tuple[int, int]:
        return len(lang.units), lang.ctc_classes

    def build_model(self, classes: int, second_head_classes: int) -> Transducer:
        model = super().build_model(classes, second_head_classes)
        if self.loss.prune_range:
            model.additive_joint = AdditiveJoint(model.joint.output.in_features, classes)
        return model

    def criterion(self, lang: Lang) -> TransducerLoss:
        return K2TransducerLoss(**asdict(self.loss)) if self.settings.backend == "k2" else self.loss

    def dataset(
        self, lang: Lang, utterances: Sequence[Utterance], read: Callable[[int], Tensor], training: bool
    ) -> SpeechDataset:
        encode_ctc = lang.encode_ctc if training and self.loss.has_second_head else None
        return SpeechDataset(utterances, read, lang.units.encode, encode_ctc)

    def validation_losses(
        self, lang: Lang, model: Transducer, batch: Batch, decoded: DecodedBatch
    ) -> tuple[Tensor, Tensor]:
        return self.loss.transducer_losses(model, decoded.outputs, decoded.frames, batch.tokens)

    def decoder(self, lang: Lang, corpus: PreparedCorpus) -> TransducerDecoder:
        return self._decoder_with(lang.units, self._arpa())

    def validation_decoder(self, lang: Lang, corpus: PreparedCorpus) -> TransducerDecoder:
        return TransducerDecoder(lang.units, replace(self.settings.decode, method="greedy"))

    def stored_decoder(self, lang: Lang, folder: RunFolder, other_lm: bool) -> TransducerDecoder:
        if other_lm and self.settings.lm.arpa and not self.uses_lm():
            raise UserError("lm.arpa needs decode=beam: greedy search has no use for a language model")
        kept = KeptLm(folder)
        if self.uses_lm() and not other_lm:
            copy = kept.folder / _KEPT_ARPA
            key = kept.key()
            if key and key == file_sha256(copy):
                return self._decoder_with(lang.units, copy)
            fault = f"{folder.path} holds no whole copy of its language model in {copy}"
            cure = "Repeat the run's `asr run` command with --stage decode, which adds it"
            if not Path(str(self.settings.lm.arpa)).expanduser().is_file():
                raise UserError(f"{fault}, and {self.settings.lm.arpa} is gone. Give lm.arpa=FILE, or lm.arpa=null.")
            warn(f"{fault}, so {self.settings.lm.arpa} is used. {cure}.")
        return self._decoder_with(lang.units, self._arpa())

    def _decoder_with(self, units: Units, arpa: Path | None) -> TransducerDecoder:
        settings = self.settings.decode
        if arpa is None:
            return TransducerDecoder(units, settings)
        model = NgramModel.read(arpa, self.settings.lm.max_ngrams)
        fusion = Fusion(model, units, settings.fusion_weight, settings.fusion_bonus)
        lost = [word for word in model.words if word not in fusion.words and word.lower() != UNKNOWN_WORD]
        if all(word.lower() == UNKNOWN_WORD for word in fusion.words):
            raise UserError(
                f"lm.arpa: the model's units spell no word of {arpa}, such as {some(lost, 3)}. "
                "Give a word n-gram in the case and spelling of the transcripts."
            )
        if lost:
            warn(f"the model's units cannot spell {len(lost)} of the {len(model.words)} words of {arpa}: {some(lost)}")
        return TransducerDecoder(units, settings, fusion)

    def uses_lm(self) -> bool:
        return bool(self.settings.lm.arpa) and self.settings.decode.method == "beam"

    def _arpa(self) -> Path | None:
        return self.settings.lm.arpa_file() if self.uses_lm() else None

    def decoding_data(self, lang: Lang, corpus: PreparedCorpus) -> dict[str, str]:
        arpa = self._arpa()
        return {"arpa": content_digest(self.settings.cache_path, arpa)} if arpa else {}

    def keep_lm(self, lang: Lang, corpus: PreparedCorpus, folder: RunFolder) -> None:
        arpa = self._arpa()
        kept = KeptLm(folder)
        key = kept.key()
        if not arpa or (key and key != file_sha256(kept.folder / _KEPT_ARPA)):
            kept.discard()
        if arpa:
            kept.keep(content_digest(self.settings.cache_path, arpa), {_KEPT_ARPA: arpa})

    def shared_rows(self, lang: Lang, source_lang: Lang) -> SharedRows:
        token_rows = rows_by_name(lang.units.symbols, source_lang.units.symbols)
        by_layer = dict.fromkeys(_TOKEN_LAYERS, token_rows)
        by_layer["ctc_output"] = rows_by_name(_ctc_symbols(lang), _ctc_symbols(source_lang))
        return SharedRows(by_layer, f"{len(token_rows)} of the {len(lang.units)} units")

    def automatic_settings(
        self, profile: Profile, normalise: Callable[[str], str], source: SourceRun | None
    ) -> dict[str, object]:
        chosen = super().automatic_settings(profile, normalise, source)
        features = self.settings.features
        chosen["model.input_bins"] = None
        if profile.is_narrowband and isinstance(features, FeatureSettings):
            chosen["model.input_bins"] = _mel_bins_below(features, _TELEPHONE_TOP_HZ)
        return chosen


def _ctc_symbols(lang: Lang) -> list[str]:
    """Return the CTC head's symbols. Phones stand between slashes, so that none is taken for a letter."""
    if not lang.lexicon:
        return lang.units.symbols
    return [lang.units.symbols[BLANK], *(f"/{phone}/" for phone in lang.lexicon.phone_ids)]


def _mel_bins_below(features: FeatureSettings, frequency: float) -> int:
    first_fft_bin_above = round(frequency / features.sample_rate * features.fft_size)
    return int((features.mel_filters()[:, first_fft_bin_above:].sum(1) == 0).sum())


FAMILY = TransducerFamily
