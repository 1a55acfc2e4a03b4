"""The CTC family: a tokenizer fitted to the training text, the CTC loss, and greedy search or a decoding graph."""

from collections.abc import Callable, Sequence
from typing import cast

from torch import Tensor

from asr.criteria.ctc import CtcLoss, ctc_losses
from asr.data.batch import Batch, SpeechDataset
from asr.data.utterance import Utterance
from asr.errors import UserError
from asr.families.base import PreparedCorpus
from asr.families.token_family import TokenFamily
from asr.families.transfer import SharedRows, rows_by_name
from asr.inference.ctc_decoder import GreedyCtcDecoder
from asr.inference.decoding import DecodedBatch, Decoder
from asr.models.ctc import CtcModel
from asr.runs import RunFolder
from asr.settings import ModelSettings
from asr.text.transducer_lang import Lang


class CtcFamily(TokenFamily[CtcModel]):
    description = "a CTC model"
    example_recipe = "an4/ctc"
    decode_methods = ("greedy",)
    head_choice = "ctc"
    export_obstacle = None

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.loss = cast(CtcLoss, settings.loss)
        if settings.backend == "k2":
            raise UserError(
                "backend=k2 computes only the transducer and LF-MMI losses, and a CTC model has neither. "
                "Leave it out. For torch's own CTC loss, set kernels.ctc=torch."
            )

    def frames_per_label(self) -> int:
        return self.settings.model.subsampling

    def output_sizes(self, lang: Lang) -> tuple[int, int]:
        return len(lang.units), 0

    def criterion(self, lang: Lang) -> CtcLoss:
        return self.loss

    def dataset(
        self, lang: Lang, utterances: Sequence[Utterance], read: Callable[[int], Tensor], training: bool
    ) -> SpeechDataset:
        return SpeechDataset(utterances, read, lang.units.encode)

    def validation_losses(
        self, lang: Lang, model: CtcModel, batch: Batch, decoded: DecodedBatch
    ) -> tuple[Tensor, Tensor]:
        return ctc_losses(decoded.outputs, decoded.frames, batch.tokens)

    def decoder(self, lang: Lang, corpus: PreparedCorpus) -> Decoder[CtcModel]:
        return GreedyCtcDecoder(lang.units, self.settings.decode.blank_penalty)

    def stored_decoder(self, lang: Lang, folder: RunFolder, other_lm: bool) -> Decoder[CtcModel]:
        return GreedyCtcDecoder(lang.units, self.settings.decode.blank_penalty)

    def shared_rows(self, lang: Lang, source_lang: Lang) -> SharedRows:
        rows = rows_by_name(lang.units.symbols, source_lang.units.symbols)
        return SharedRows({"ctc_output": rows}, f"{len(rows)} of the {len(lang.units)} units")


FAMILY = CtcFamily
