"""Run in the main environment: save inputs with our losses and gradients, for check_adapters.py to hold k2 to."""

import sys
from pathlib import Path

import torch
from asr.local.an4 import An4
from asr.local.demo import Demo

from asr.graphs.chain_lang import ChainLang, LangSettings
from asr.graphs.pronouncer import Pronouncer
from asr.ops import joint_rnnt_loss, lfmmi

AN4 = Path(__file__).resolve().parents[3] / "shared/data/an4"


def plain(graph):
    return {name: torch.from_numpy(values) for name, values in graph.arrays().items()}


def graph_cases(name, corpus, root, settings):
    texts = [cut.supervisions[0].text for cut in corpus.prepare(root)["train"]]
    lexicon = corpus.lexicon(root)
    pronouncer = Pronouncer.of_lexicon(lexicon) if lexicon else Pronouncer.of_letters(texts)
    lang = ChainLang.fit(pronouncer, [text.split() for text in texts], settings)
    outputs = 2 * torch.randn(5, 70, lang.pdfs)
    frames = torch.tensor([50, 70, 3, 61, 20])
    # The third is too short for its transcript, and the last has a word that no phone spells.
    numerators = lang.numerators([texts[0], texts[100], max(texts, key=len), texts[200], "?"])
    sums = {
        "numerators": (numerators.graphs, lfmmi.numerator(outputs, frames, numerators)),
        "denominator": ([lang.denominator], lfmmi.denominator(outputs, frames, lang.denominator)),
        "leaky denominator": (
            [lang.denominator.with_leak(0.1)],
            lfmmi.denominator(outputs, frames, lang.denominator, 0.1),
        ),
    }
    assert sums["numerators"][1].log_likelihood.isfinite().tolist() == [True, True, False, True, False]
    return {
        f"{name} {kind}": dict(outputs=outputs, frames=frames, graphs=list(map(plain, graphs)), expected=tuple(found))
        for kind, (graphs, found) in sums.items()
    }


def transducer_case(monotonic):
    floats = [torch.randn(shape).requires_grad_() for shape in ((3, 20, 8), (3, 10, 8), (11, 8), (11,))]
    integers = torch.randint(1, 11, (3, 9)), torch.tensor([14, 20, 9]), torch.tensor([9, 4, 0])
    losses = joint_rnnt_loss(*floats, *integers, monotonic=monotonic)
    expected = losses.detach(), *torch.autograd.grad(losses.sum(), floats)
    return dict(floats=[x.detach() for x in floats], integers=integers, monotonic=monotonic, expected=expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    graphs = graph_cases("demo", Demo(), Demo.bundled, LangSettings(min_count=20))
    if AN4.exists():
        graphs |= graph_cases("AN4", An4(), AN4, LangSettings())
    else:
        print(f"{AN4} is absent, so only the demo's graphs are saved")
    transducer = {"regular": transducer_case(False), "monotonic": transducer_case(True)}
    torch.save({"graphs": graphs, "transducer": transducer}, sys.argv[1])
