"""The chain family: hybrid models that are trained with LF-MMI from a flat start, and decoded with a graph."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import cast

from torch import Tensor

from asr.criteria.lfmmi import K2LfmmiCriterion, LfmmiCriterion, LfmmiLoss
from asr.data.batch import Batch, SpeechDataset
from asr.data.utterance import Utterance
from asr.families import chain_lang, decode_keys
from asr.families.base import PreparedCorpus, SourceRun, Spelling
from asr.families.chain_graph import CachedGraph
from asr.families.graph_family import GraphFamily
from asr.families.lang_checksums import verify_checksums, write_checksums
from asr.families.profile import TELEPHONE_SAMPLE_RATE, TOLERATED_TOO_FAST, Profile
from asr.families.transfer import Rows, SharedRows, rows_by_name
from asr.graphs.chain_lang import ChainLang
from asr.graphs.graph_lang import ChainGraphLang
from asr.graphs.hclg import DecodingGraph
from asr.graphs.letter_graph import LetterGraphLang
from asr.graphs.pronouncer import NO_PHONE
from asr.graphs.tree import UNSEEN
from asr.inference.chain_decoder import ChainDecoder
from asr.inference.chain_words import ChainWordTimer
from asr.inference.decoding import DecodedBatch
from asr.models.chain import ChainModel
from asr.progress import note
from asr.search import DecodeSettings
from asr.settings import ModelSettings

_UNUSED_KEYS = ("units", *decode_keys.all_but(decode_keys.CHAIN))


class ChainFamily(GraphFamily[ChainLang, ChainModel]):
    description = "a chain model"
    example_recipe = "custom/tdnn"
    decode_methods = ("graph",)
    head_choice = "chain"
    training_heads = ("xent",)
    least_hours = 2.0
    cure_for_little_data = "name a lexicon in lang.lexicon and more text in lm.corpus"
    export_obstacle = "it is a chain model, whose outputs are pdfs for an HMM's graph and not tokens"

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.loss = cast(LfmmiLoss, settings.loss)

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings() | dict.fromkeys(_UNUSED_KEYS, "on a chain model") | self.idle_lm_settings()
        if self.settings.backend != "k2":
            idle |= dict.fromkeys(("loss.k2_beam", "loss.k2_max_arcs"), "without backend=k2")
        if not self.loss.has_second_head:
            idle["decode.xent_share"] = "with loss.xent_weight=0, which leaves no cross-entropy head"
        if self._letter_order():
            idle["lm.order"] = "with lm.letter_order, unless that is null"
        elif self.settings.lm.letter_order:
            idle["lm.letter_order"] = "unless lang.lexicon=letters, words are not split and no language model is named"
        return idle

    def _letter_order(self) -> int | None:
        """Return the order of the graph's n-gram if that is over letters, and None if it is over words."""
        lang = self.settings.lang
        lm = self.settings.lm
        can_spell = lang.lexicon == "letters" and not lang.split_words
        return lm.letter_order if can_spell and not lm.names_a_model else None

    def training_data(self, corpus: PreparedCorpus) -> dict[str, str]:
        return chain_lang.training_data(self.settings, corpus)

    def make_lang(self, corpus: PreparedCorpus, source: SourceRun | None) -> ChainLang:
        chain_lang.make_lang(self.settings, corpus)
        lang = self.cached_lang(corpus, source)
        self.cached_graph(lang, corpus).make()
        return lang

    def cached_lang(self, corpus: PreparedCorpus, source: SourceRun | None) -> ChainLang:
        entry = chain_lang.lang_entry(self.settings, corpus)
        entry.result()
        return chain_lang.read_lang(entry.folder)

    def read_lang(self, folder: Path) -> ChainLang:
        verify_checksums(folder)
        return chain_lang.read_lang(folder)

    def write_lang(self, lang: ChainLang, folder: Path) -> None:
        chain_lang.write_lang(lang, folder)
        write_checksums(folder, ChainLang.FILES)

    def spelling(self, lang: ChainLang) -> Spelling:
        pronouncer = lang.pronouncer

        @cache
        def labels(word: str) -> tuple[int, bool]:
            variants = pronouncer.variants(word)
            return min(map(len, variants), default=1), bool(variants)

        kind = chain_lang.kind_of_phones(self.settings, pronouncer)
        return Spelling(kind, pronouncer.phones[1:], pronouncer.split, labels, self.settings.model.subsampling)

    def output_sizes(self, lang: ChainLang) -> tuple[int, int]:
        return lang.pdfs, lang.pdfs

    def criterion(self, lang: ChainLang) -> LfmmiCriterion:
        criterion_class = K2LfmmiCriterion if self.settings.backend == "k2" else LfmmiCriterion
        return criterion_class(self.loss, lang.denominator)

    def check_longest(self, lang: ChainLang, utterance_id: str, seconds: float) -> None:
        criterion = self.criterion(lang)
        if isinstance(criterion, K2LfmmiCriterion):
            feature_frames = math.ceil(seconds / self.settings.features.frame_shift) + 1
            arcs = criterion.arc_budget(utterance_id, math.ceil(feature_frames / self.settings.model.subsampling))
            note(f"k2 holds at most {arcs:,} lattice arcs at a time (loss.k2_max_arcs)")

    def dataset(
        self, lang: ChainLang, utterances: Sequence[Utterance], read: Callable[[int], Tensor], training: bool
    ) -> SpeechDataset:
        # The phone n-gram has seen every training transcript, but not every one of dev.
        numerators = lang.numerators if training else lang.numerators_with_leak(self.loss.leak)
        return SpeechDataset(utterances, read, _no_tokens, None, numerators)

    def validation_losses(
        self, lang: ChainLang, model: ChainModel, batch: Batch, decoded: DecodedBatch
    ) -> tuple[Tensor, Tensor]:
        criterion = LfmmiCriterion(self.loss, lang.denominator)
        losses, has_path, _ = criterion.mmi_losses(decoded.outputs, decoded.frames, batch.numerators)
        return losses, has_path

    def graph_lang(self, lang: ChainLang) -> ChainGraphLang:
        lang_class = LetterGraphLang if self._letter_order() else ChainGraphLang
        return lang_class(lang, self.settings.lang)

    def cached_graph(self, lang: ChainLang, corpus: PreparedCorpus) -> CachedGraph:
        return CachedGraph(self.settings, corpus, self.graph_lang(lang), self._letter_order())

    def graph_decoder(self, lang: ChainLang, graph: DecodingGraph, settings: DecodeSettings) -> ChainDecoder:
        frame_seconds = self.settings.features.frame_shift * self.settings.model.subsampling
        if not self.loss.has_second_head:
            settings = replace(settings, xent_share=0.0)
        return ChainDecoder(graph, settings, ChainWordTimer(lang, frame_seconds))

    def shared_rows(self, lang: ChainLang, source_lang: ChainLang) -> SharedRows:
        rows = _pdf_rows(lang, source_lang)
        return SharedRows({"chain.output": rows, "xent.output": rows}, f"{len(rows)} of the {lang.pdfs} pdfs")

    def learnt_words(self, lang: ChainLang) -> list[str]:
        return list(lang.pronouncer.words)

    def automatic_settings(
        self, profile: Profile, normalise: Callable[[str], str], source: SourceRun | None
    ) -> dict[str, object]:
        letter_counts = [len(clip.text.replace(" ", "")) for clip in profile.sample]
        frame_shift = self.settings.features.frame_shift
        too_fast = profile.share_too_fast(letter_counts, frame_shift, self.settings.model.subsampling)
        whole_words = profile.has_closed_vocabulary or too_fast > 4 * TOLERATED_TOO_FAST
        chosen: dict[str, object] = {
            "features.sample_rate": TELEPHONE_SAMPLE_RATE if profile.is_narrowband else 16000,
            "lang.lexicon": "words" if whole_words else "letters",
            "lang.split_words": profile.is_unspaced,
            "lang.min_count": 50.0 if profile.hours < 2 else 100.0,
            "lang.phone_order": _phone_order(profile.hours),
            "decode.choose_by": "cer" if profile.is_unspaced else "wer",
            "decode.consensus": False,
            "decode.copies": 1,
            "decode.phone_penalty": 0.0,
            "decode.xent_share": 0.0,
            "lm.letter_order": None,
        }
        if not profile.has_open_vocabulary:
            return chosen
        chosen |= {"decode.copies": 3, "decode.phone_penalty": 0.3}
        spells = self.settings.lang.lexicon in ("auto", "letters") and not (whole_words or profile.is_unspaced)
        if spells and profile.hours < self.least_hours and not self.settings.lm.names_a_model:
            # Most words come out wrong at this size, so the WER hardly tells a near miss from a far one.
            chosen |= {"lm.letter_order": 5, "decode.xent_share": 0.4, "decode.choose_by": "cer"}
            chosen["decode.consensus"] = True
        return chosen


def _no_tokens(text: str) -> list[int]:
    """A chain model's targets are the numerator graphs, so its batches hold no tokens."""
    return []


def _phone_order(hours: float) -> int:
    if hours < 2:
        return 2
    return 3 if hours < 30 else 4


def _pdf_rows(new: ChainLang, old: ChainLang) -> Rows:
    """Match each phone's pair of pdfs to the pair that the source uses for that phone in most of the same contexts."""
    old_phones = rows_by_name(new.pronouncer.phones, old.pronouncer.phones)
    graph = new.denominator
    arcs = zip(graph.source.tolist(), graph.target.tolist(), graph.pdf.tolist(), new.begun.tolist(), strict=True)
    phone_starts = [(state, target, pdf, phone) for state, target, pdf, phone in arcs if phone != NO_PHONE]
    phone_before = {target: phone for _, target, _, phone in phone_starts}
    votes: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for state, _, pdf, phone in phone_starts:
        if phone in old_phones and old.tree[NO_PHONE, old_phones[phone]] != UNSEEN:
            old_context = old_phones.get(phone_before.get(state, NO_PHONE), NO_PHONE)
            votes[pdf][int(old.tree[old_context, old_phones[phone]])] += 1
    rows = {}
    for pdf, candidates in votes.items():
        [(old_pdf, _)] = candidates.most_common(1)
        rows[pdf] = old_pdf  # the phone's first frame
        rows[pdf + 1] = old_pdf + 1  # its further frames
    return rows


FAMILY = ChainFamily
