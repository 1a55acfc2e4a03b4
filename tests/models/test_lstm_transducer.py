import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from asr.compose import compose
from asr.data.batch import Padded
from asr.errors import UserError
from asr.models.lstm import LstmStack, LstmTransducer
from asr.search import beam_search


def tiny(classes=6, **more):
    return LstmTransducer(width=8, predictor_width=8, joint_width=8, init_scale=2.0, **more).build(5, classes, 0).eval()


def as_torch(stack):
    peer = nn.LSTM(stack.cells[0].input_size, stack.width, len(stack.cells))
    peer.load_state_dict(dict(zip(peer.state_dict(), stack.parameters(), strict=True)))
    return lambda x: peer(x)[0]


def test_the_preset_has_mlperfs_parameters_part_by_part():
    settings = compose("an4/rnnt", ["model=mlperf"]).model
    with torch.device("meta"):
        model = settings.build(80, 1024, 0)
    encoder, predictor = model.encoder, model.predictor
    parts = model, encoder.lower, encoder.upper, predictor.embedding, predictor.stack, model.joint
    counts = [sum(param.numel() for param in part.parameters()) for part in parts]
    assert counts == [49_006_080, 13_582_336, 29_384_704, 523_776, 4_202_496, 525_312]
    assert [part.dropout for part in (*parts[1:3], *parts[4:])] == [0.1, 0.1, 0.3, 0.3] and not model.joint.monotonic


def test_the_forget_gates_start_open_and_everything_is_scaled():
    for cell in LstmStack(30, 100, 2, 0.0, 0.45).cells:
        assert (cell.bias_ih[100:200] == 0.45).all() and (cell.bias_hh[100:200] == 0).all()
        for values in cell.weight_ih, cell.weight_hh, cell.bias_ih[200:], cell.bias_hh[:100]:
            assert 0.04 < values.abs().max() <= 0.045


def test_each_utterance_is_encoded_as_if_alone():
    model, clips = tiny(), [torch.randn(size, 5) for size in (7, 31, 1, 0, 18, 9)]
    features = nn.utils.rnn.pad_sequence(clips, batch_first=True, padding_value=torch.nan)
    enc, frames, _ = model.encode(features, torch.tensor([len(clip) for clip in clips]))
    assert frames.tolist() == [2, 6, 1, 0, 3, 2] and enc.shape[1] == 6 and enc.isfinite().all()
    for clip, found, count in zip(clips, enc, frames, strict=True):
        if count:
            x = as_torch(model.encoder.lower)(F.pad(clip, (0, 0, 0, -len(clip) % 3)).view(-1, 15))
            x = as_torch(model.encoder.upper)(F.pad(x, (0, 0, 0, len(x) % 2)).view(-1, 16))
            torch.testing.assert_close(found[:count], model.to_joint(x))
    assert model.encode(torch.zeros(1, 0, 5), torch.tensor([0]))[1].tolist() == [0]


def test_the_predictor_starts_from_a_zero_vector_in_training_and_in_search():
    predictor, tokens = tiny().predictor, torch.tensor([[5, 1, 3]])
    inputs = F.pad(predictor.embedding.weight[[4, 0, 2]], (0, 0, 1, 0))
    expected = predictor.affine(as_torch(predictor.stack)(inputs))
    torch.testing.assert_close(predictor(predictor.contexts(tokens))[0], expected)
    states = itertools.accumulate(tokens.T, predictor.advance, initial=predictor.start(1, tokens.device))
    torch.testing.assert_close(torch.cat([predictor.output(state) for state in states]), expected)


def test_dropout_acts_only_in_training():
    stack, x = LstmStack(3, 50, 1, 0.3, 1.0), torch.randn(4, 10, 3)
    zeros = [(stack.train(mode)(x, torch.full([4], 10)) == 0).float().mean().item() for mode in (True, False)]
    assert zeros == [pytest.approx(0.3, abs=0.04), 0]


@pytest.mark.parametrize("monotonic", [True, False])
def test_a_wide_beam_finds_the_likeliest_transcript_and_its_probability(monotonic):
    model, enc = tiny(4, monotonic=monotonic), torch.randn(4, 3, 8)
    model.joint.output.bias.data[:] = torch.tensor([0.5, -4, 1, 0])
    candidates = [tokens for size in range(4 if monotonic else 6) for tokens in itertools.product([2, 3], repeat=size)]
    targets = Padded.of([torch.tensor(tokens, dtype=torch.int64) for tokens in candidates])
    pred, frames = model.predictor(model.predictor.contexts(targets.values)), torch.full([len(candidates)], 3)
    found, scores = beam_search(model, enc, torch.full([4], 3), size=128, max_symbols=5)
    for row, tokens, score in zip(enc, found, scores, strict=True):
        losses = model.joint(row.expand(len(candidates), -1, -1), pred, targets.values, frames, targets.lengths)
        assert tuple(tokens) == candidates[losses.argmin()] and score == pytest.approx(-losses.min().item(), abs=1e-4)
    assert any(found)


@pytest.mark.parametrize("override", ["model.upper_layers=0", "model.init_scale=0", "model.dropout=1"])
def test_a_setting_out_of_range_is_named(override):
    with pytest.raises(UserError, match=override):
        compose("an4/rnnt", ["model=mlperf", override])
