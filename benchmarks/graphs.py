"""Times the lang stage on a synthetic lexicon of 130,000 words, and our graph search beside Kaldi's decoders.

Given a Kaldi text file as its argument, it uses those transcripts instead, spelled in letters.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import kaldi_decoder
import kaldifst
import numpy as np
from numpy.typing import NDArray

from asr.doctor.sizes import mandarin_like_text
from asr.graphs import hclg
from asr.graphs.chain_lang import ChainLang, LangSettings
from asr.graphs.graph_lang import ChainGraphLang
from asr.graphs.pronouncer import SILENCE, Pronouncer
from asr.scoring import read_transcripts, score
from asr.search.lattice import GraphSearch
from asr.text.kneser_ney import estimate

# AISHELL-1 has about as many words and sentences.
WORDS = 130_000
SENTENCES = 120_000
DECODED_SENTENCES = 3


def noisy_outputs(draw: np.random.Generator, lang: ChainLang, words: list[str]) -> NDArray:
    phones = [SILENCE, *(phone for word in words for phone in lang.pronouncer.variants(word)[0]), SILENCE]
    pdfs = [lang.tree[pair] + later for pair in zip([0, *phones], phones, strict=False) for later in (0, 1, 1)]
    outputs = draw.normal(0, 1.5, (len(pdfs), lang.pdfs)).astype(np.float32)
    outputs[range(len(pdfs)), pdfs] += 5
    return outputs


def race_decoders(folder: Path, sentences: list[list[str]], outputs: list[NDArray]) -> None:
    graph = hclg.DecodingGraph.load(folder)
    search = GraphSearch(graph)
    fst = kaldifst.StdConstFst.read(str(folder / "HCLG.fst"))
    faster = kaldi_decoder.FasterDecoder(fst, kaldi_decoder.FasterDecoderOptions(beam=15, max_active=7000))
    simple = kaldi_decoder.LatticeSimpleDecoder(fst, kaldi_decoder.LatticeSimpleDecoderConfig(15, 8))

    def by_kaldi(decoder: Any, matrix: NDArray) -> list[int]:
        decoder.decode(kaldi_decoder.DecodableCtc(matrix))
        return list(kaldifst.get_linear_symbol_sequence(decoder.get_best_path()[1])[2])

    decoders = {
        "ours, with a lattice": lambda matrix: search(matrix, 15.0, 7000, 8.0).best_words(),
        "FasterDecoder, no lattice": lambda matrix: by_kaldi(faster, matrix),
        "LatticeSimpleDecoder": lambda matrix: by_kaldi(simple, matrix),
    }
    refs = {str(index): words for index, words in enumerate(sentences)}
    times = []
    for name, decode in decoders.items():
        decode(outputs[0])
        start = time.process_time()
        hyps = {str(index): [graph.words[word] for word in decode(matrix)] for index, matrix in enumerate(outputs)}
        times.append(time.process_time() - start)
        print(f"  {name:27}{times[-1]:6.2f} s: {times[-1] / times[0]:5.1f}× our time, WER {score(refs, hyps).rate:.1f}")


def main(text: str | None = None) -> None:
    draw = np.random.default_rng(0)
    if text:
        sentences = list(read_transcripts(Path(text)).values())
        pronouncer = Pronouncer.of_letters(map(" ".join, sentences), splits=True)
    else:
        pronouncer, sentences = mandarin_like_text(draw, WORDS, SENTENCES)
    settings = LangSettings()
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        folder = Path(scratch)
        lang = ChainLang.fit(pronouncer, sentences, settings)
        lang.save(folder)
        hclg.build(ChainGraphLang(lang, settings), estimate(sentences, 3, pronouncer.words), folder)
        seconds = time.perf_counter() - start
        gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"lang of {len(pronouncer.words):,} words and {len(sentences):,} sentences: {seconds:.0f} s, {gib:.1f} GiB"
        )
        arcs = len(hclg.DecodingGraph.load(folder).arcs)
        print(f"{lang.pdfs:,} pdfs; {len(lang.denominator.pdf):,} arcs in the denominator and {arcs:,} in the graph")
        said = [list(draw.permutation(words)) for words in sentences[:DECODED_SENTENCES]]
        race_decoders(folder, said, [noisy_outputs(draw, lang, words) for words in said])


if __name__ == "__main__":
    main(*sys.argv[1:])
