"""The transducer family: a tokenizer fitted to the training text, an RNN-T or TDT loss, greedy or beam search."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import cast

from torch import Tensor

from asr.criteria.transducer import AdditiveJoint, K2TransducerLoss, TransducerLoss
from asr.data.batch import Batch, SpeechDataset
from asr.data.utterance import Utterance
from asr.errors import UserError
from asr.families import decode_keys, fused_lm, hotword_list
from asr.families.base import PreparedCorpus, SourceRun
from asr.families.profile import TELEPHONE_SAMPLE_RATE, Profile
from asr.families.token_family import TokenFamily
from asr.families.transfer import SharedRows, rows_by_name
from asr.features.fbank import FeatureSettings
from asr.inference.decoding import DecodedBatch
from asr.inference.transducer_decoder import TransducerDecoder
from asr.integrity import file_sha256
from asr.models.joint import is_monotonic
from asr.models.lstm import LstmTransducer
from asr.models.transducer import Transducer, subsampling_of
from asr.runs import RunFolder
from asr.settings import ModelSettings
from asr.text.phrases import read_phrases
from asr.text.transducer_lang import Lang
from asr.text.units import BLANK

_TOKEN_LAYERS = ("predictor.embedding", "joint.output", "additive_joint.from_encoder", "additive_joint.from_predictor")
_GRAPH_LM_KEYS = ("lm.text", "lm.min_count", "lm.graph_ngrams", "lm.rescore_arpa")
_UNUSED_KEYS = ("lang", *_GRAPH_LM_KEYS, *decode_keys.all_but(decode_keys.TRANSDUCER))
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
        if self._durations and settings.backend == "k2":
            raise UserError("model.durations needs backend=native: k2 has no TDT loss")

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings() | dict.fromkeys(_UNUSED_KEYS, "on a transducer model")
        idle |= fused_lm.idle_settings(self.settings)
        if self.settings.decode.method != "beam":
            idle |= dict.fromkeys(("decode.beam", "decode.hotwords", "decode.hotword_bonus"), "without decode=beam")
        if self._durations:
            idle["model.monotonic"] = "with model.durations, where a duration of 0 lets a frame emit several tokens"
        else:
            idle["loss.sigma"] = "without model.durations"
        if self._is_monotonic:
            needed = "model.durations includes 0" if self._durations else "model.monotonic=false"
            idle["decode.max_symbols"] = f"unless {needed}"
        return idle

    @property
    def _durations(self) -> Sequence[int]:
        return getattr(self.settings.model, "durations", ())

    @property
    def _is_monotonic(self) -> bool:
        return is_monotonic(getattr(self.settings.model, "monotonic", False), self._durations)

    @property
    def learns_phones(self) -> bool:
        return self.loss.ctc_units == "phones"

    def frames_per_label(self) -> int | None:
        return subsampling_of(self.settings.model, self.settings.features.dimension) if self._is_monotonic else None

    def make_lang(self, corpus: PreparedCorpus, source: SourceRun | None) -> Lang:
        lang = super().make_lang(corpus, source)
        self._with_hotwords(TransducerDecoder(lang.units, self.settings.decode))  # to find a bad list before training
        return lang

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
        fusion = fused_lm.fusion(self.settings, lang.units, corpus)
        return self._with_hotwords(TransducerDecoder(lang.units, self.settings.decode, fusion))

    def validation_decoder(self, lang: Lang, corpus: PreparedCorpus) -> TransducerDecoder:
        return TransducerDecoder(lang.units, replace(self.settings.decode, method="greedy", copies=1))

    def stored_decoder(self, lang: Lang, folder: RunFolder, other_lm: bool) -> TransducerDecoder:
        fusion = fused_lm.stored_fusion(self.settings, lang.units, folder, other_lm)
        return self._with_hotwords(TransducerDecoder(lang.units, self.settings.decode, fusion), folder)

    def _with_hotwords(self, decoder: TransducerDecoder, folder: RunFolder | None = None) -> TransducerDecoder:
        if not hotword_list.is_used(self.settings.decode):
            return decoder
        path = hotword_list.find(self.settings.decode, folder)
        phrases = read_phrases(path)
        if not phrases:
            raise UserError(f"decode.hotwords: {path} is empty. Write a phrase on each line, or set the key to null.")
        return decoder.with_hotwords(phrases)

    def uses_lm(self) -> bool:
        return fused_lm.is_used(self.settings)

    def decoding_data(self, lang: Lang, corpus: PreparedCorpus) -> dict[str, str | None]:
        data = fused_lm.decoding_data(self.settings, lang.units, corpus)
        if hotword_list.is_used(self.settings.decode):
            data["hotwords"] = file_sha256(hotword_list.find(self.settings.decode))
        return data

    def keep_lm(self, lang: Lang, corpus: PreparedCorpus, folder: RunFolder) -> None:
        fused_lm.keep(self.settings, lang.units, corpus, folder)
        hotword_list.keep(self.settings.decode, folder)

    def shared_rows(self, lang: Lang, source_lang: Lang) -> SharedRows:
        token_rows = rows_by_name(lang.units.symbols, source_lang.units.symbols)
        by_layer = dict.fromkeys(_TOKEN_LAYERS, token_rows)
        duration_rows = {len(lang.units) + row: len(source_lang.units) + row for row in range(len(self._durations))}
        by_layer["joint.output"] = token_rows | duration_rows
        if isinstance(self.settings.model, LstmTransducer):  # its embedding has no row for blank
            by_layer["predictor.embedding"] = {new - 1: old - 1 for new, old in token_rows.items() if new != BLANK}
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
