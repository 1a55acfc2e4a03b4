import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from search_support import WIDTH, random_head

from asr.inference.transducer_decoder import TransducerDecoder
from asr.search import DecodeSettings, beam, search
from asr.search.fusion import Fusion
from asr.text.kneser_ney import estimate
from asr.text.units import UNKNOWN, Units, UnitSettings

UNITS = Units.fit(["a ab"], UnitSettings("char"))
FUSION = Fusion(estimate([["a", "ab"], ["ab", "b", "a"]], 2), UNITS, 0.3, 1.0)
HEADS = {
    "monotonic": dict(stateless=True, monotonic=True),
    "lstm": dict(),
    "tdt": dict(durations=(0, 1, 2, 4)),
}


@pytest.fixture(autouse=True, scope="module")
def short_horizon():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(beam, "_HORIZON", 4)
        yield


def streamed(stream, chunks):
    found = []
    for chunk in chunks:
        found += stream.accept(chunk)
        so_far = found + stream.pending
        assert stream.has_tokens == bool(so_far)
        assert not so_far or stream.frames_since_token == stream.frames - 1 - so_far[-1].frame
    return found + stream.finish()


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("method", ["greedy", "beam"])
@settings(max_examples=6)
@given(st.integers(0, 999), st.lists(st.integers(0, 5), min_size=2, max_size=5), st.booleans(), st.booleans())
def test_a_stream_gives_the_whole_utterances_result_however_it_is_cut(head, method, seed, cuts, fused, limited):
    torch.manual_seed(seed)
    model, enc = random_head(len(UNITS), **HEADS[head]).double(), 2 * torch.randn(2, sum(cuts) + 3, WIDTH).double()
    decode = DecodeSettings(method, beam=3, max_symbols=2, max_tokens=4 if limited else None)
    decoder = TransducerDecoder(UNITS, decode, FUSION if fused else None)
    offline = search(model, enc, torch.tensor([sum(cuts), sum(cuts) + 3]), decode, decoder.fusion)[0]
    stream, own = decoder.stream(model), enc[0, : sum(cuts)]
    first = streamed(stream, own.split(cuts))
    assert [each.token for each in first] == [token for token in offline if token != UNKNOWN]
    assert stream.frames_since_token == 0 and not stream.has_tokens
    second = streamed(stream, [own])
    assert [(each.token, each.frame + len(own), pytest.approx(each.confidence)) for each in first] == second


@pytest.mark.parametrize("method", ["greedy", "beam"])
@pytest.mark.parametrize("durations", [(), (1, 2)])
def test_a_token_has_its_frame_and_its_share_of_the_tokens(method, durations):
    model = random_head(5, durations, stateless=True, monotonic=True)
    for param in *model.predictor.parameters(), model.joint.output.bias:
        param.zero_()
    model.joint.output.weight.copy_(torch.eye(5 + len(durations), WIDTH))
    enc = torch.zeros(6, WIDTH)
    enc[:, 0] = enc[:, 5] = 20  # blank, and a duration of 1
    enc[2, 3:5] = 30 + torch.tensor([3.0, 1.0]).log()
    stream = TransducerDecoder(UNITS, DecodeSettings(method)).stream(model)
    found = stream.accept(enc) + stream.pending
    assert found == [(3, 2, pytest.approx(0.75, abs=1e-3))] and stream.frames_since_token == 3


@pytest.mark.parametrize("head", ["monotonic", "tdt"])
def test_a_beam_holds_no_more_as_the_stream_goes_on(head):
    model = random_head(len(UNITS), **HEADS[head], spread=0.3)
    model.joint.output.bias[2] += 2  # the space, since fusion holds the word that is being spelt
    stream = TransducerDecoder(UNITS, DecodeSettings("beam", max_symbols=1, blank_penalty=2), FUSION).stream(model)
    given_out, held = 0, []
    for chunk in 2 * torch.randn(30, 5, WIDTH):
        given_out += len(stream.accept(chunk))
        contexts = [context for _, context in stream._search._contexts._entries]
        held.append(len(pickle.dumps((stream._search._open_tokens, contexts))))
        assert all(each.frame >= stream.frames - 2 * beam._HORIZON for each in stream.pending)
    assert given_out > 40 and max(held) < 2000


@pytest.mark.parametrize(("fusion", "penalty", "other_penalty"), [(FUSION, 10, -10), (None, -10, 10)])
def test_the_blank_penalty_of_fusion_applies_only_with_an_ngram(fusion, penalty, other_penalty):
    torch.manual_seed(0)
    model = random_head(len(UNITS), **HEADS["monotonic"], spread=0.3)
    enc, frames = torch.randn(1, 4, WIDTH), torch.tensor([4])
    [expected], [other] = (
        search(model, enc, frames, DecodeSettings("beam", blank_penalty=each), fusion)
        for each in (penalty, other_penalty)
    )
    assert UNITS.decode(expected) != UNITS.decode(other)
    decoder = TransducerDecoder(UNITS, DecodeSettings("beam", blank_penalty=-10, fusion_blank_penalty=20), fusion)
    [recognition] = decoder.search(model, enc, frames, None)
    assert recognition.hypotheses[None] == UNITS.decode(token for token in expected if token != UNKNOWN)
    stream = decoder.stream(model)
    assert [each.token for each in stream.accept(enc[0]) + stream.pending] == expected
