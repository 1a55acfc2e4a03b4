import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lfmmi_support import SENTENCES

from asr.data.batch import Padded
from asr.errors import UserError
from asr.graphs import hclg
from asr.graphs.chain_lang import ChainLang, LangSettings
from asr.graphs.letter_graph import LetterGraphLang, is_over_letters, join_letters
from asr.graphs.pronouncer import SILENCE, Pronouncer
from asr.inference.chain_decoder import ChainDecoder, pdf_priors
from asr.inference.chain_words import ChainWordTimer, join_timed_letters
from asr.inference.copies import perturbed_copies
from asr.inference.transcript import Word
from asr.models.chain import TdnnfChain
from asr.search import DecodeSettings
from asr.text.kneser_ney import estimate

TEXTS = [*SENTENCES, "AN [noise] ICE"]


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A lang of letters, and a function that makes a decoder for its letter graph."""
    settings = LangSettings(min_count=0.7, phone_order=2)
    lang = ChainLang.fit(Pronouncer.of_letters(TEXTS), [text.split() for text in TEXTS], settings)
    graph_lang = LetterGraphLang(lang, settings)
    folder = tmp_path_factory.mktemp("letters")
    hclg.build(graph_lang, estimate(map(graph_lang.split, TEXTS), 4, graph_lang.lexicon_words()), folder)
    graph = hclg.DecodingGraph.load(folder)

    def decoder(**keys):
        settings = DecodeSettings("graph", lm_weights=(10,), penalties=(0.0,), graph_beam=60.0, **keys)
        return ChainDecoder(graph, settings, ChainWordTimer(lang, 0.03))

    return lang, graph_lang, decoder


def outputs_of(lang, text, height=40.0):
    """Outputs that say each letter for two frames, with a pause around each word."""
    phones = [SILENCE]
    for word in text.split():
        phones += [*lang.pronouncer.variants(word)[0], SILENCE]
    pdfs = [lang.tree[pair] + later for pair in itertools.pairwise((0, *phones)) for later in (0, 1)]
    return height * torch.eye(lang.pdfs)[pdfs]


def recognise(decoder, outputs, loudness=None):
    [found] = decoder.search(None, outputs[None], torch.tensor([len(outputs)]), loudness)
    return found


@given(st.lists(st.text("ANICE", min_size=1, max_size=5) | st.just("[noise]"), min_size=1, max_size=3))
def test_a_letter_graph_spells_words_that_it_has_never_seen(letters, words):
    lang, graph_lang, decoder = letters
    text = " ".join(words)
    assert join_letters(graph_lang.split(text)) == words
    found = recognise(decoder(), outputs_of(lang, text)).words
    assert "".join(found) == "".join(words)
    # A word may end where nobody pauses, but it must end where somebody does.
    assert set(itertools.accumulate(found)) >= set(itertools.accumulate(words))


def test_a_spelled_word_is_timed_from_its_first_letter_to_its_last(letters):
    lang, _, decoder = letters
    found = recognise(decoder(), outputs_of(lang, "NICE AN"), [np.zeros(100)])
    assert [word.text for word in found.timed_words] == found.words == ["NICE", "AN"]
    times = [(word.start, word.end) for word in found.timed_words]
    assert np.allclose(times, [(0.06, 0.30), (0.36, 0.48)])
    marked = [Word("A<+>", 0, 1, 0.9), Word("N<+>", 1, 2, 0.4), Word("E", 2, 3, 0.8), Word("I<+>", 4, 5, 0.7)]
    assert join_timed_letters(marked) == [Word("ANE", 0, 3, 0.4), Word("I", 4, 5, 0.7)]


def test_a_word_that_ends_like_the_letter_graphs_mark_is_refused_only_there(letters):
    texts = [*TEXTS, "AN <+> ICE"]
    settings = LangSettings(min_count=0.7, phone_order=2)
    lang = ChainLang.fit(Pronouncer.of_letters(texts), [text.split() for text in texts], settings)
    with pytest.raises(UserError, match=r"the word <\+>.*lm.letter_order=null"):
        LetterGraphLang(lang, settings).lexicon_words()
    _, _, decoder = letters
    assert is_over_letters(decoder().graph.words)
    assert not is_over_letters(["AN", "<+>", "ICE"])


@pytest.mark.parametrize("seed", range(3))
def test_the_consensus_is_the_same_with_times_as_without(letters, seed):
    lang, _, decoder = letters
    clear = outputs_of(lang, "NICE AN CANE", height=2.0)
    outputs = clear + torch.randn(clear.shape, generator=torch.Generator().manual_seed(seed))
    timed = recognise(decoder(consensus=True), outputs, [np.zeros(200)])
    assert [word.text for word in timed.timed_words] == timed.words == recognise(decoder(consensus=True), outputs).words
    edges = [edge for word in timed.timed_words for edge in (word.start, word.end)]
    assert edges and edges == sorted(edges)


def test_the_phone_penalty_charges_each_letter_and_no_pause(letters):
    lang, _, decoder = letters
    outputs = outputs_of(lang, "CANE IN")
    costs = []
    for penalty in 0.0, 0.75:
        lattice = recognise(decoder(phone_penalty=penalty, lattice_beam=0.0), outputs).lattice
        costs.append(lattice.links["acoustic"].sum())
    assert costs[1] - costs[0] == pytest.approx(6 * 0.75, abs=1e-3)


def test_priors_are_the_shares_of_the_pdfs_on_random_walks_through_the_denominator(letters):
    lang, _, _ = letters
    graph = lang.denominator
    draw = np.random.default_rng(0)
    weights = np.exp(graph.weight) * (graph.source == np.arange(graph.states)[:, None])
    states = np.zeros(4000, int)
    counts = np.zeros(lang.pdfs)
    for _ in range(100):
        states = states[weights[states].sum(1) > 0]  # a letter that only ends sentences leads nowhere
        arcs = (weights[states].cumsum(1) > draw.random((len(states), 1))).argmax(1)
        counts += np.bincount(graph.pdf[arcs], minlength=lang.pdfs) / len(arcs)
        states = graph.target[arcs]
    assert pdf_priors(lang) == pytest.approx(counts / 100, abs=0.005)


def test_copies_are_shifted_and_warped_in_opposite_directions():
    frame, mel_bin = torch.meshgrid(torch.arange(4.0), torch.arange(5.0), indexing="ij")
    late, same, early = perturbed_copies(Padded((100 * frame + mel_bin)[None], torch.tensor([3])), 3, 0.25)
    assert torch.equal(same.values[0], 100 * frame + mel_bin)
    assert late.values[0, :3, 2].tolist() == [1.5, 1.5, 101.5]
    assert early.values[0, :3, 2].tolist() == [102.5, 202.5, 202.5]  # the padding is not read


@torch.no_grad()
def test_averaged_and_mixed_outputs_do_not_depend_on_the_batch(letters):
    lang, _, decoder = letters
    torch.manual_seed(0)
    sizes = TdnnfChain(width=16, bottleneck=4, head_bottleneck=8, channels=2, full_rate_layers=0, dilations=(1,))
    model = sizes.build(10, lang.pdfs, lang.pdfs).eval()
    batch = Padded(torch.randn(2, 30, 10), torch.tensor([30, 19]))
    alone = Padded(batch.values[1:, :19], torch.tensor([19]))
    outputs, frames = decoder(copies=3, xent_share=0.25).run_network(model, batch)
    expected = 0
    for copy in perturbed_copies(alone, 3, 0.06):
        chain, _, xent = model.forward_with_xent(copy.values, copy.lengths)
        likelihoods = xent.softmax(2).double() / torch.from_numpy(pdf_priors(lang).clip(min=1e-6))
        expected += (0.75 * chain + 0.25 * likelihoods.log()) / 3
    assert frames.tolist() == [10, 7]
    assert torch.allclose(outputs[1, :7].double(), expected[0], atol=1e-5)
