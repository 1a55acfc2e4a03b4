import itertools
import math

import numpy as np
import torch

from asr.graphs.chain_lang import ChainLang, LangSettings
from asr.graphs.pronouncer import Pronouncer
from asr.ops.lfmmi import Graph
from asr.text.lexicon import Lexicon

# Two pronunciations, homophones, a word that begins another, and two ways to say "AN ICE" or "A NICE".
WORDS = {"A": ["ah", "ey"], "AN": ["ah n"], "NICE": ["n ay s"], "ICE": ["ay s"], "I": ["ay"], "EYE": ["ay"]}
SENTENCES = ["A NICE EYE", "AN ICE", "I", "NICE ICE I", "A I", "EYE A NICE I", "AN EYE", ""]


def small_lang(words=WORDS, sentences=SENTENCES, **settings):
    lexicon = Lexicon({word: [each.split() for each in variants] for word, variants in words.items()})
    settings = LangSettings(**{"min_count": 0.7, "extra_histories": 5} | settings)
    return ChainLang.fit(Pronouncer.of_lexicon(lexicon), [each.split() for each in sentences], settings)


def random_graph(seed, states, arcs, pdfs, forbidden=0.3):
    """Dead ends, parallel arcs and states that cannot start or end a path all occur."""
    draw = np.random.default_rng(seed)
    ends = np.where(draw.random((2, states)) < forbidden, -np.inf, draw.normal(size=(2, states)))
    return Graph(*draw.integers(states, size=(2, arcs)), draw.integers(pdfs, size=arcs), draw.normal(size=arcs), *ends)


def graph_with_hubs():
    """Half of the arcs lead to three states, and half leave three others, as with a language model's back-off."""
    graph = random_graph(0, 70, 400, 7)
    source = np.where(np.arange(400) < 200, graph.source % 3, graph.source)
    target = np.where(np.arange(400) % 2 == 0, graph.target % 3 + 3, graph.target)
    return Graph(**graph.arrays() | {"source": source, "target": target})


def paths(graph, frames):
    """(states visited, pdfs, log weight without the two ends) of every sequence of arcs."""
    found = [((state,), (), 0.0) for state in range(graph.states)]
    arcs = list(zip(*(x.tolist() for x in (graph.source, graph.target, graph.pdf, graph.weight)), strict=True))
    for _ in range(frames):
        found = [
            ((*visited, target), (*pdfs, pdf), total + weight)
            for (visited, pdfs, total), (source, target, pdf, weight) in itertools.product(found, arcs)
            if source == visited[-1]
        ]
    return found


def enumerated(outputs, graph, leak=0.0):
    """The log-likelihood and posteriors of one utterance, path by path. A leak is a jump before or after any frame."""
    outputs, restart = outputs.detach().double().numpy(), leak * graph.occupancy()

    def jumps(walks):
        return walks + [(state, pdfs, p * restart[state]) for _, pdfs, p in walks for state in np.flatnonzero(restart)]

    walks = jumps([(state, (), math.exp(weight)) for state, weight in enumerate(graph.initial)])
    for frame in outputs:
        walks = jumps(
            [
                (graph.target[arc], (*pdfs, graph.pdf[arc]), p * math.exp(graph.weight[arc] + frame[graph.pdf[arc]]))
                for state, pdfs, p in walks
                for arc in np.flatnonzero(graph.source == state)
            ]
        )
    total, posteriors = 0.0, torch.zeros(outputs.shape, dtype=torch.float64)
    for state, pdfs, p in walks:
        total += (share := p * math.exp(graph.final[state]))
        posteriors[range(len(pdfs)), list(pdfs)] += share
    return (math.log(total), posteriors / total) if total else (-math.inf, posteriors)
