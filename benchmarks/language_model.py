"""Times the way from plain text to a decoding graph, and compares the 4-gram's perplexity with KenLM's.

The text must be in the case and spelling of the lexicon. The graph's tree is fitted to the text's first sentences.
"""

import argparse
import itertools
import re
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from asr.files import read_lines
from asr.graphs import hclg
from asr.graphs.chain_lang import ChainLang, LangSettings
from asr.graphs.graph_lang import ChainGraphLang
from asr.graphs.pronouncer import Pronouncer
from asr.text.arpa import read_arpa
from asr.text.kneser_ney import estimate
from asr.text.lexicon import Lexicon
from asr.text.ngrams import UNKNOWN_WORD
from asr.text.pruning import prune

ORDER = 4
SENTENCES_FOR_THE_TREE = 3000


def sentences_of(path: Path) -> Iterator[list[str]]:
    return (line.split() for _, line in read_lines(path))


@contextmanager
def timed(step: str) -> Iterator[None]:
    start = time.process_time()
    yield
    gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{step:28}{time.process_time() - start:6.0f} CPU s, {gib:.1f} GiB at the peak so far")


def kenlm_perplexity(programs: Path, text: Path, held_out: Path, arpa: Path) -> float:
    """Estimate the same model with KenLM into `arpa`, and return the perplexity that KenLM itself finds."""
    plain = arpa.with_name("text")
    with plain.open("w", encoding="utf-8") as file:
        file.writelines(" ".join(words) + "\n" for words in sentences_of(text))
    options = ["-o", str(ORDER), "-S", "1500M", "-T", str(arpa.parent), "--text", str(plain), "--arpa", str(arpa)]
    subprocess.run([programs / "lmplz", *options], check=True, capture_output=True)
    lines = "".join(" ".join(words) + "\n" for words in sentences_of(held_out))
    query = [str(programs / "query"), "-v", "summary", str(arpa)]
    summary = subprocess.run(query, input=lines, check=True, capture_output=True, encoding="utf-8").stdout
    return float(re.findall(r"Perplexity including OOVs:\s*(\S+)", summary)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a sentence a line, plain or gzipped")
    parser.add_argument("lexicon", type=Path)
    parser.add_argument("held_out", type=Path, help="the sentences on which perplexity is measured")
    parser.add_argument("--graph-ngrams", type=int, default=500_000)
    parser.add_argument("--kenlm", type=Path, metavar="DIR", help="the folder with KenLM's lmplz and query")
    options = parser.parse_args()

    with timed("read and estimate"):
        whole = estimate(sentences_of(options.text), ORDER, [UNKNOWN_WORD])
    with timed("prune"):
        pruned = prune(whole, options.graph_ngrams)
    for name, model in ("whole", whole), ("pruned", pruned):
        print(
            f"{name}: {sum(model.sizes):,} n-grams, perplexity {model.perplexity(sentences_of(options.held_out)):.3f}"
        )

    settings = LangSettings()
    first_sentences = list(itertools.islice(sentences_of(options.text), SENTENCES_FOR_THE_TREE))
    lang = ChainLang.fit(Pronouncer.of_lexicon(Lexicon.read(options.lexicon)), first_sentences, settings)
    with tempfile.TemporaryDirectory() as scratch:
        with timed("build the graph"):
            hclg.build(ChainGraphLang(lang, settings), pruned, Path(scratch))
        print(f"graph: {len(hclg.DecodingGraph.load(Path(scratch)).arcs):,} arcs")
        if options.kenlm:
            arpa = Path(scratch, "kenlm.arpa")
            print(f"KenLM: perplexity {kenlm_perplexity(options.kenlm, options.text, options.held_out, arpa):.3f}")
            with timed("read KenLM's ARPA file"):
                read_arpa(arpa)


if __name__ == "__main__":
    main()
