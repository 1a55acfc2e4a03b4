import math
from collections import defaultdict
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from search_support import WIDTH, random_head

from asr.criteria.transducer import TransducerLoss
from asr.data.batch import Padded
from asr.errors import SettingError
from asr.models.transducer import TdnnfTransducer
from asr.search import beam_search, greedy_search, tdt_step
from asr.search.fusion import Fusion
from asr.search.token_times import align_tokens
from asr.text.kneser_ney import estimate
from asr.text.units import Units, UnitSettings

DURATIONS = st.sampled_from([(0, 1, 2, 3, 4), (1, 2), (0, 1, 3)])


def predict(model, tokens):
    return model.predictor(model.predictor.contexts(torch.tensor([tokens], dtype=torch.int64)))[0]


def plain_loop(model, enc, max_symbols):
    tokens, frame, in_frame = [], 0, 0
    while frame < len(enc):
        logits = model.joint.logits(enc[frame], predict(model, tokens)[-1])
        token = int(logits[: model.joint.classes].argmax())
        duration = model.joint.durations[logits[model.joint.classes :].argmax()]
        if token:
            tokens.append(token)
        in_frame += 1
        if duration or not token or in_frame == max_symbols:
            frame, in_frame = frame + max(1, duration), 0
    return tokens


def every_path(model, enc, tokens):
    """Return the probability of each beginning of the tokens, and each whole path's with its tokens' frames."""
    logits = model.joint.logits(enc[:, None], predict(model, tokens))
    of_token = logits[..., : model.joint.classes].softmax(2).tolist()
    of_duration = logits[..., model.joint.classes :].softmax(2).tolist()
    beginnings, whole = defaultdict(float, {0: 1.0}), []

    def walk(frame, places, chance):
        count = len(places)
        if frame >= len(enc):
            whole.extend([(chance, places)] * (count == len(tokens)))
            return
        for duration, share in zip(model.joint.durations, of_duration[frame][count], strict=True):
            if duration:
                walk(frame + duration, places, chance * share * of_token[frame][count][0])
            if count < len(tokens):
                longer = chance * share * of_token[frame][count][tokens[count]]
                beginnings[count + 1] += longer
                walk(frame + duration, (*places, frame), longer)

    walk(0, (), 1.0)
    return beginnings, whole


@given(st.integers(0, 999), DURATIONS, st.lists(st.integers(0, 12), min_size=1, max_size=3), st.integers(1, 3))
def test_greedy_search_is_a_plain_loop(seed, durations, frames, max_symbols):
    torch.manual_seed(seed)
    model = random_head(5, durations, stateless=True).double()
    enc = 2 * torch.randn(len(frames), max(frames), WIDTH).double()
    expected = [plain_loop(model, row[:count], max_symbols) for row, count in zip(enc, frames, strict=True)]
    assert greedy_search(model, enc, torch.tensor(frames), max_symbols) == expected


@pytest.mark.slow
@pytest.mark.parametrize("durations", [(0, 1, 2, 3, 4), ()])
def test_greedy_search_is_that_of_transformers(durations):
    transformers = pytest.importorskip("transformers")
    encoder = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, num_mel_bins=8)
    encoder |= dict(subsampling_conv_channels=4)
    sizes = dict(vocab_size=6, blank_token_id=5, decoder_hidden_size=WIDTH, encoder_config=encoder)
    if durations:
        theirs = transformers.ParakeetForTDT(transformers.ParakeetTDTConfig(durations=durations, **sizes)).eval()
    else:
        theirs = transformers.ParakeetForRNNT(transformers.ParakeetRNNTConfig(**sizes)).eval()
    ours = random_head(6, durations)
    blank_last = [1, 2, 3, 4, 5, 0]
    theirs.decoder.embedding.weight.data = ours.predictor.embedding.weight[blank_last]
    theirs.decoder.decoder_projector = ours.predictor.affine
    for layer, cell in enumerate(ours.predictor.stack.cells):
        for name, weight in cell.named_parameters():
            getattr(theirs.decoder.lstm, f"{name}_l{layer}").data.copy_(weight)
    for name, weight in ours.joint.output.named_parameters():
        getattr(theirs.joint.head, name).data = weight[[*blank_last, *range(6, len(weight))]]
    enc = 3 * torch.randn(6, 1, 20, WIDTH)
    max_symbols = 40 if durations else theirs.max_symbols_per_step  # their TDT has no limit for a frame
    seen = set()
    for row in enc:
        theirs.encoder_projector.forward = lambda _, row=row: row
        options = dict(decoder_start_token_id=5, suppress_tokens=list(range(6, 6 + len(durations))) or None)
        sequence = theirs.generate(torch.zeros(1, 160, 8), max_new_tokens=40, **options).sequences[0].tolist()
        [found] = greedy_search(ours, row, torch.tensor([20]), max_symbols, max_tokens=40)
        expected = [token + 1 for token in sequence if token != 5]
        assert (found[: len(expected)] if len(sequence) > 40 else found) == expected
        seen.update(found)
    assert len(seen) > 2


def every_transcript(model, enc, max_symbols):
    """Return the probability of each transcript without <unk>, summed over its paths."""
    totals = defaultdict(float)

    @cache
    def chances(frame, tokens):
        logits = model.joint.logits(enc[frame], predict(model, tokens)[-1])
        return logits[: model.joint.classes].softmax(0).tolist(), logits[model.joint.classes :].softmax(0).tolist()

    def walk(frame, tokens, in_frame, chance):
        if frame >= len(enc):
            totals[tokens] += chance
            return
        of_token, of_duration = chances(frame, tokens)
        for duration, share in zip(model.joint.durations, of_duration, strict=True):
            if duration:
                walk(frame + duration, tokens, 0, chance * share * of_token[0])
            step = duration or int(in_frame + 1 == max_symbols)
            for token in range(2, len(of_token)):
                walk(frame + step, (*tokens, token), 0 if step else in_frame + 1, chance * share * of_token[token])

    walk(0, (), 0, 1.0)
    return totals


@pytest.mark.parametrize(("durations", "stateless"), [((0, 1, 2), False), ((1, 3), True), ((0, 1, 3), True)])
@pytest.mark.parametrize("weight", [0, 0.5])
def test_a_wide_beam_finds_what_summing_every_path_does(monkeypatch, durations, stateless, weight):
    monkeypatch.setattr(tdt_step, "_LEAST_SHARE", -math.inf)
    units, lm = Units.fit(["a b"], UnitSettings("word")), estimate([["a", "b", "b"], ["b", "a"]], 2)
    model, frames = random_head(4, durations, stateless), [2, 1, 0, 2] if 0 in durations else [4, 3, 0, 4]
    enc = 2 * torch.randn(4, max(frames), WIDTH)
    found, scores = beam_search(model, enc, torch.tensor(frames), 40, 2, 0.0, Fusion(lm, units, weight, 4 * weight))

    def fused(tokens):
        words = ["<s>", *units.decode(tokens), "</s>"]
        log10 = sum(lm.log10(words[:place], words[place]) for place in range(1, len(words)))
        return weight * (math.log(10) * log10 + 4 * len(tokens))

    for row, count, tokens, score in zip(enc, frames, found, scores, strict=True):
        totals = {each: math.log(p) + fused(each) for each, p in every_transcript(model, row[:count], 2).items()}
        assert tuple(tokens) == max(totals, key=totals.get) and score == pytest.approx(max(totals.values()), abs=1e-4)


@given(st.integers(0, 999), DURATIONS, st.lists(st.integers(2, 4), min_size=1, max_size=3), st.integers(3, 4))
def test_token_frames_and_chances_are_those_of_listing_every_path(seed, durations, tokens, frames):
    torch.manual_seed(seed)
    model, enc = random_head(5, durations, stateless=True).double(), torch.randn(frames, WIDTH).double()
    beginnings, whole = every_path(model, enc, tokens)
    places, chances = align_tokens(model, enc, tokens)
    assert max(chance for chance, each in whole if each == tuple(places)) == pytest.approx(max(whole)[0], 1e-6, 0)
    assert chances.tolist() == pytest.approx([beginnings[u + 1] / beginnings[u] for u in range(len(tokens))])


@pytest.mark.parametrize(("durations", "expected"), [((0, 1, 2), [True, True, False]), ((1, 2), [True, False, False])])
def test_the_criterion_leaves_out_transcripts_that_have_no_path(durations, expected):
    model, enc = random_head(5, durations), torch.randn(3, 3, WIDTH)
    tokens = Padded.of([torch.tensor(each) for each in ([2, 3], [2, 3, 4], [2])])
    losses, fits = TransducerLoss().transducer_losses(model, enc, torch.tensor([3, 3, 0]), tokens)
    assert fits.tolist() == (losses > 0).tolist() == expected and losses.isfinite().all()


def test_sigma_is_charged_for_each_step():
    model, enc, tokens = random_head(5, (1,)), torch.randn(1, 4, WIDTH), Padded.of([torch.tensor([2, 3])])
    plain, charged = (
        TransducerLoss(sigma=sigma).transducer_losses(model, enc, torch.tensor([4]), tokens)[0] for sigma in (0, 0.5)
    )
    assert math.isclose(charged - plain, 4 * 0.5, abs_tol=1e-4)


@pytest.mark.parametrize("durations", [(0,), (0, 2, 4), (2, 1), (1, 1), (-1, 1), (1, 65)])
def test_durations_that_leave_some_length_without_a_path_are_refused(durations):
    with pytest.raises(SettingError, match="rising numbers from 0 to 64 that include 1"):
        TdnnfTransducer(durations=durations)
