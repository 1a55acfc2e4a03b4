import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from asr.errors import UserError
from asr.models.encoders.conformer import ConformerEncoderSettings
from asr.models.encoders.streaming_conformer import StreamingConformerEncoderSettings
from asr.models.encoders.streaming_tdnnf import StreamingTdnnfEncoderSettings
from asr.models.encoders.tdnnf import TdnnfEncoderSettings
from asr.models.layers import MaskedBatchNorm
from asr.models.streaming import RunningMean

BINS = 9
TDNNF = dict(width=12, channels=3, bottleneck=6, dilations=(1, 2, 3), dropout=0)
CONFORMER = dict(width=12, layers=2, feed_forward=8, kernel=5, attention_reach=5, channels=3, dropout=0)
ENCODERS = {
    "tdnnf": StreamingTdnnfEncoderSettings(**TDNNF, look_ahead=2),
    "tdnnf without look-ahead": StreamingTdnnfEncoderSettings(
        **TDNNF, look_ahead=0, subsampling=2, mean_of_each_bin=False
    ),
    "tdnnf with all look-ahead": StreamingTdnnfEncoderSettings(**TDNNF, look_ahead=6, subsampling=3, input_bins=7),
    "conformer": StreamingConformerEncoderSettings(**CONFORMER),
    "conformer 2": StreamingConformerEncoderSettings(**CONFORMER, subsampling=2, input_bins=7),
    "conformer 3": StreamingConformerEncoderSettings(**CONFORMER, subsampling=3, positions="transformer_xl"),
    "conformer 8": StreamingConformerEncoderSettings(
        **CONFORMER | dict(channels=8), subsampling=8, depthwise_subsampling=True, bias=True, convolution_bias=True
    ),
}


def random_encoder(name, chunk):
    """Its weights are large enough for every module to matter, and its batch norms are no identity."""
    torch.manual_seed(0)
    encoder = ENCODERS[name].build(BINS)
    for param in encoder.parameters():
        torch.nn.init.normal_(param, std=0.4)
    for module in encoder.modules():
        if isinstance(module, MaskedBatchNorm):
            module.running_mean.normal_()
            module.running_var.uniform_(2, 9)
    encoder.chunk = chunk
    return encoder.eval().requires_grad_(False)


def in_steps(encoder, features, lengths):
    state = encoder.initial_state(len(features))
    shapes = [tensor.shape for tensor in state]
    assert not any(tensor.any() for tensor in state)
    padded = F.pad(features, (0, 0, 0, encoder.step_frames), value=7)
    outputs = []
    for start in range(0, features.shape[1], encoder.step_shift):
        real = (lengths - start).clamp(0, encoder.step_frames)
        output, state = encoder.step(padded[:, start : start + encoder.step_frames], real, state)
        assert output.shape[1] == encoder.chunk and [tensor.shape for tensor in state] == shapes
        outputs.append(output)
    return torch.cat(outputs, 1)


@pytest.mark.parametrize("name", ENCODERS)
@settings(max_examples=3)
@given(chunk=st.integers(1, 8), length=st.integers(1, 70))
@example(chunk=3, length=41)
def test_steps_give_the_output_of_the_whole_utterance(name, chunk, length):
    encoder = random_encoder(name, chunk)
    features = torch.randn(2, 70, BINS) - 5
    features[:, 20:24] = math.log(torch.finfo(torch.float32).eps)
    lengths = torch.tensor([70, length])
    whole, frames = encoder(features, lengths)
    stepped = in_steps(encoder, features, lengths)
    for row, count in enumerate(frames):
        torch.testing.assert_close(stepped[row, :count], whole[row, :count], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["conformer 2", "conformer 3"])
def test_steps_give_the_output_of_an_utterance_that_is_attended_to_in_parts(name):
    encoder = random_encoder(name, 100)
    features = torch.randn(1, 620 * encoder.subsampling, BINS)
    lengths = torch.tensor([features.shape[1]])
    stepped = in_steps(encoder, features, lengths)[:, :620]
    torch.testing.assert_close(stepped, encoder(features, lengths)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ENCODERS)
def test_a_chunk_depends_on_exactly_the_stated_look_ahead(name):
    encoder = random_encoder(name, 3)
    features = torch.randn(1, 120, BINS, requires_grad=True)
    output, _ = encoder(features, torch.tensor([120]))
    early = output[:, : 2 * encoder.chunk]
    (early * torch.randn_like(early)).sum().backward()
    assert features.grad[0].any(1).nonzero().max() + 1 == encoder.step_shift + encoder.step_frames


@pytest.mark.parametrize("name", ["tdnnf", "conformer"])
def test_neither_a_gain_nor_a_microphones_response_changes_the_output(name):
    encoder = random_encoder(name, 2)
    features = torch.randn(1, 50, BINS)
    lengths = torch.tensor([50])
    coloured = features + torch.linspace(-9, 3, BINS)
    torch.testing.assert_close(encoder(coloured, lengths), encoder(features, lengths), atol=1e-3, rtol=0)


def test_one_mean_for_all_bins_removes_a_gain_and_keeps_the_spectrums_shape():
    shape = torch.linspace(-2, 2, BINS).expand(1, 30, BINS)
    centred, _ = RunningMean(30, each_bin=False)(shape - 7, torch.ones(1, 30, 1))
    torch.testing.assert_close(centred, shape, atol=1e-4, rtol=0)


def test_the_running_mean_is_the_recursion_and_skips_digital_silence():
    features = torch.randn(1, 600, 4) - 8
    silent = {0, 1, *range(250, 300)}
    features[0, list(silent)] = math.log(torch.finfo(torch.float32).eps)
    total, weight, expected = 0, 0, torch.zeros(600, 4)
    for number, frame in enumerate(features[0].double()):
        total, weight = total * math.exp(-1 / 30), weight * math.exp(-1 / 30)
        if number not in silent:
            total, weight = total + frame, weight + 1
            expected[number] = frame - total / weight
    with torch.autocast("cpu", torch.bfloat16):
        centred, _ = RunningMean(30)(features, torch.ones(1, 600, 1))
    torch.testing.assert_close(centred[0], expected, atol=1e-4, rtol=0)


def test_the_tdnnf_trains_the_function_that_it_streams():
    encoder = random_encoder("tdnnf", 2)
    features = torch.randn(2, 40, BINS)
    lengths = torch.tensor([40, 21])
    expected, _ = encoder(features, lengths)
    for module in encoder.train().modules():
        module.frozen = True
    torch.testing.assert_close(encoder(features, lengths)[0], expected, atol=1e-4, rtol=0)


def test_the_conformer_trains_with_each_of_its_chunks():
    encoder = random_encoder("conformer", 2)
    encoder.training_chunks = (0, 2, 5)
    features = torch.randn(1, 60, BINS)
    lengths = torch.tensor([60])
    expected = {}
    for encoder.chunk in 0, 2, 3, 5:
        expected[encoder.chunk] = encoder(features, lengths)[0]
    for module in encoder.train().modules():
        module.frozen = True
    trained = [encoder(features, lengths)[0] for _ in range(12)]
    drawn = [chunk for output in trained for chunk in expected if torch.allclose(output, expected[chunk], atol=1e-4)]
    assert len(drawn) == 12 and set(drawn) == {0, 2, 5}


@pytest.mark.parametrize(
    ("offline", "name"),
    [(TdnnfEncoderSettings(**TDNNF), "tdnnf"), (ConformerEncoderSettings(**CONFORMER), "conformer")],
)
def test_the_weights_of_an_offline_encoder_fit(offline, name):
    loaded = ENCODERS[name].build(BINS).load_state_dict(offline.build(BINS).state_dict(), strict=False)
    assert loaded == ([], [])


@pytest.mark.parametrize(
    ("settings_class", "key", "value"),
    [
        (StreamingTdnnfEncoderSettings, "look_ahead", 12),
        (StreamingTdnnfEncoderSettings, "chunk", -1),
        (StreamingConformerEncoderSettings, "attention_reach", None),
        (StreamingConformerEncoderSettings, "normalise", "mean"),
        (StreamingConformerEncoderSettings, "training_chunks", ()),
        (ConformerEncoderSettings, "normalise", "running_mean"),
    ],
)
def test_a_setting_that_cannot_stream_is_named(settings_class, key, value):
    with pytest.raises(UserError, match=key):
        settings_class(**{key: value})
