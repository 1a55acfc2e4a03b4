"""The CTC family: a tokenizer fitted to the training text, the CTC loss, and greedy search or a decoding graph."""

from collections.abc import Callable, Sequence
from typing import cast

from torch import Tensor

from asr.criteria.ctc import CtcLoss, ctc_losses
from asr.data.batch import Batch, SpeechDataset
from asr.data.utterance import Utterance
from asr.errors import UserError
from asr.families import decode_keys
from asr.families.base import PreparedCorpus, SourceRun
from asr.families.graph_family import GraphFamily
from asr.families.token_family import TokenFamily
from asr.families.transfer import SharedRows, rows_by_name
from asr.graphs.ctc_graph import CtcGraphLang
from asr.graphs.hclg import DecodingGraph
from asr.inference.ctc_decoder import CtcGraphDecoder, GreedyCtcDecoder
from asr.inference.decoding import DecodedBatch, Decoder
from asr.models.ctc import CtcModel
from asr.runs import RunFolder
from asr.runs.kept import KeptLm
from asr.search import DecodeSettings
from asr.settings import ModelSettings
from asr.text.transducer_lang import Lang

_UNUSED_KEYS = ("lang", "lm.letter_order", *decode_keys.all_but(decode_keys.CTC))
_GRAPH_KEYS = ("lm", *(f"decode.{name}" for name in decode_keys.CTC_GRAPH))


class CtcFamily(TokenFamily[CtcModel], GraphFamily[Lang, CtcModel]):
    description = "a CTC model"
    example_recipe = "an4/ctc"
    decode_methods = ("greedy", "graph")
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

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings() | dict.fromkeys(_UNUSED_KEYS, "on a CTC model")
        if self.uses_lm():
            idle["decode.blank_penalty"] = (
                "beyond validation and an export, since the graph search takes decode.graph_blank_penalty"
            )
            return idle | self.idle_lm_settings()
        return idle | dict.fromkeys(_GRAPH_KEYS, "without decode=graph")

    def frames_per_label(self) -> int:
        return self.settings.model.subsampling

    def make_lang(self, corpus: PreparedCorpus, source: SourceRun | None) -> Lang:
        lang = super().make_lang(corpus, source)
        if self.uses_lm():
            self.cached_graph(lang, corpus).make()
        return lang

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

    def graph_lang(self, lang: Lang) -> CtcGraphLang:
        return CtcGraphLang(lang.units)

    def graph_decoder(self, lang: Lang, graph: DecodingGraph, settings: DecodeSettings) -> CtcGraphDecoder:
        return CtcGraphDecoder(graph, settings, lang.units)

    def _greedy_decoder(self, lang: Lang) -> GreedyCtcDecoder:
        return GreedyCtcDecoder(lang.units, self.settings.decode.blank_penalty)

    def uses_lm(self) -> bool:
        return self.settings.decode.method == "graph"

    def decoder(self, lang: Lang, corpus: PreparedCorpus) -> Decoder[CtcModel]:
        return super().decoder(lang, corpus) if self.uses_lm() else self._greedy_decoder(lang)

    def validation_decoder(self, lang: Lang, corpus: PreparedCorpus) -> GreedyCtcDecoder:
        return self._greedy_decoder(lang)

    def stored_decoder(self, lang: Lang, folder: RunFolder, other_lm: bool) -> Decoder[CtcModel]:
        if not self.uses_lm():
            if other_lm and self.settings.lm.arpa:
                raise _needs_graph("lm.arpa")
            return self._greedy_decoder(lang)
        if not other_lm and not KeptLm(folder).key() and not folder.decoded("dev").read_record().get("graph"):
            raise UserError(
                f"{folder.path} was last decoded without a graph, so it holds none. Repeat the run's `asr run` "
                "command with --stage decode decode=graph, or give decode=greedy or any lm.arpa=FILE."
            )
        return super().stored_decoder(lang, folder, other_lm)

    def with_other_rescoring(self, decoder: Decoder[CtcModel], folder: RunFolder) -> Decoder[CtcModel]:
        if self.uses_lm():
            return super().with_other_rescoring(decoder, folder)
        if self.settings.lm.rescore_arpa:
            raise _needs_graph("lm.rescore_arpa")
        return decoder

    def decoding_data(self, lang: Lang, corpus: PreparedCorpus) -> dict[str, str | None]:
        return super().decoding_data(lang, corpus) if self.uses_lm() else {}

    def keep_lm(self, lang: Lang, corpus: PreparedCorpus, folder: RunFolder) -> None:
        if self.uses_lm():
            super().keep_lm(lang, corpus, folder)
        else:  # the run's settings no longer say what an earlier graph was built from
            KeptLm(folder).discard()
            KeptLm.for_rescoring(folder).discard()

    def shared_rows(self, lang: Lang, source_lang: Lang) -> SharedRows:
        rows = rows_by_name(lang.units.symbols, source_lang.units.symbols)
        return SharedRows({"ctc_output": rows}, f"{len(rows)} of the {len(lang.units)} units")


def _needs_graph(key: str) -> UserError:
    return UserError(f"{key} needs decode=graph: greedy search has no use for a language model")


FAMILY = CtcFamily
