import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close

from asr.compose import compose
from asr.errors import UserError
from asr.models.chain import ChainHead
from asr.models.conformer.attention import RotaryAttention, TransformerXlAttention
from asr.models.conformer.dropout import Dropout
from asr.models.encoders.conformer import ConformerEncoderSettings
from asr.models.transducer import TransducerHead

TINY = ConformerEncoderSettings(width=8, layers=2, heads=2, feed_forward=12, kernel=5, channels=3, dropout=0)
VARIANTS = st.builds(
    dataclasses.replace,
    st.just(TINY),
    positions=st.sampled_from(["rotary", "transformer_xl"]),
    attention_reach=st.sampled_from([None, 2]),
    subsampling=st.sampled_from([2, 3, 4, 8]),
    depthwise_subsampling=st.booleans(),
    normalise=st.sampled_from(["mean", "mean_and_variance", "none"]),
    input_bins=st.sampled_from([None, 5]),
    bias=st.booleans(),
    convolution_bias=st.booleans(),
)
BINS = 9


@settings(max_examples=25)
@given(described=VARIANTS, lengths=st.lists(st.integers(0, 70), max_size=3), training=st.booleans())
def test_padding_reaches_neither_the_output_nor_the_gradients(described, lengths, training):
    torch.manual_seed(0)
    encoder = described.build(BINS).double().train(training)
    lengths = torch.tensor([70, *lengths])
    features = torch.randn(len(lengths), 70, BINS).double()
    other_padding = torch.cat([features, features], 1)
    other_padding[torch.arange(140) >= lengths[:, None]] = 1e30
    results = []
    for batch in features, other_padding:
        output, middle, frames = encoder.forward_with_middle(batch, lengths)
        assert output.shape == middle.shape == (len(lengths), math.ceil(batch.shape[1] / described.subsampling), 8)
        assert output.isfinite().all()
        is_real = torch.arange(output.shape[1]) < frames[:, None]
        gradients = torch.autograd.grad(output[is_real].sin().sum(), list(encoder.parameters()))
        results.append([output[is_real], middle[is_real], *gradients])
    assert frames.tolist() == [math.ceil(length / described.subsampling) for length in lengths.tolist()]
    assert_close(*results, 1e-5)


@settings(max_examples=10)
@given(described=VARIANTS, lengths=st.lists(st.integers(0, 50), min_size=2, max_size=3))
def test_an_utterance_gives_the_same_alone_as_in_a_batch(described, lengths):
    torch.manual_seed(0)
    encoder = described.build(BINS).eval()
    features = torch.randn(len(lengths), max(lengths), BINS)
    together, frames = encoder(features, torch.tensor(lengths))
    for row, (length, count) in enumerate(zip(lengths, frames, strict=True)):
        alone, _ = encoder(features[row, None, :length], torch.tensor([length]))
        assert_close(together[row, :count], alone[0, :count], 1e-4)


def score_by_definition(layer, query, key, head, distance):
    """Return one head's score for one query and one key, as the papers define it."""
    own = slice(4 * head, 4 * head + 4)
    if isinstance(layer, RotaryAttention):
        query, key = (torch.complex(*each[own].chunk(2)) for each in (query, key))
        return (query * key.conj() * torch.exp(1j * distance * torch.tensor([1, 0.01]))).real.sum() / 2
    code = torch.tensor([wave(distance / 10**power) for power in range(4) for wave in (math.sin, math.cos)])
    products = (query + layer.content_bias) * key + (query + layer.distance_bias) * layer.distance(code)
    return products[own].sum() / 2


@pytest.mark.parametrize("kind", [RotaryAttention, TransformerXlAttention])
@pytest.mark.parametrize("reach", [None, 2])
@torch.no_grad()
def test_attention_follows_its_definition_whole_in_spans_and_in_bf16(kind, reach, monkeypatch):
    layer = kind(8, 2, reach, 0.0, True)
    for param in layer.parameters():
        param.normal_(0, 0.4)
    x = torch.randn(1, 10, 8)
    mask = (torch.arange(10) < 8).float()[None, :, None]
    queries, keys, values = layer.query(x[0]), layer.key(x[0]), layer.value(x[0]).view(10, 2, 4)
    attended = torch.zeros(8, 2, 4)
    for i in range(8):
        seen = [j for j in range(8) if reach is None or abs(i - j) <= reach]
        for head in range(2):
            scores = torch.stack([score_by_definition(layer, queries[i], keys[j], head, i - j) for j in seen])
            attended[i, head] = scores.softmax(0) @ values[seen, head]
    expected = layer.merge(attended.flatten(1))
    monkeypatch.setattr("asr.models.conformer.attention._QUERIES_AT_ONCE", 3)
    monkeypatch.setattr("asr.models.conformer.attention._FEWEST_TRAINING_QUERIES", 3)
    for training, bf16 in (True, False), (False, False), (True, True):
        with torch.autocast("cpu", enabled=bf16):
            found = layer.train(training)(x, mask, layer.positions(x))
        assert_close(found[0, :8], expected, 0.05 if bf16 else 1e-5)


@pytest.mark.parametrize("kind", [RotaryAttention, TransformerXlAttention])
@pytest.mark.parametrize("chunk", [0, 7])
def test_training_in_spans_gives_the_gradients_of_one_span(kind, chunk):
    torch.manual_seed(0)
    layer = kind(8, 2, 5, 0.0, True).double()
    x = torch.randn(2, 150, 8, dtype=torch.float64, requires_grad=True)
    mask = (torch.arange(150) < torch.tensor([[150], [70]]))[..., None].double()
    results = []
    for training in True, False:  # outside training, so few frames make one span
        output = layer.train(training)(x, mask, layer.positions(x), chunk) * mask
        results.append([output, *torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results)


def test_in_bf16_the_layer_norms_still_sum_their_gradients_in_float32():
    encoder = TINY.build(BINS)
    with torch.autocast("cpu"):
        output, _ = encoder(torch.randn(10, 256, BINS), torch.full((10,), 256))
    output.sum().backward()
    assert encoder.layers[-1].final_norm.bias.grad.tolist() == [640] * 8  # a sum in bf16 stops growing at 256


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(probability):
    dropout = Dropout(probability)
    x = torch.ones(50001, 3)
    result = dropout(x).flatten()
    assert result.unique().tolist() == pytest.approx([0, 1 / (1 - probability)], rel=1e-4)
    dropped = (result[:-3] == 0).float().view(-1, 4)  # the four of a row come from one random number
    assert_close(dropped.mean(0), torch.full((4,), probability), 0.01)
    assert_close(dropped.T.corrcoef(), torch.eye(4), 0.03)
    assert dropout.eval()(x) is x


@pytest.mark.parametrize("head", [TransducerHead, ChainHead])
def test_muon_takes_the_matrices_and_leaves_the_depthwise_kernels_and_vectors_to_adam(head):
    described = dataclasses.replace(TINY, positions="transformer_xl", depthwise_subsampling=True)
    model = head(encoder=described).build(BINS, 5, 5)
    optimizer = compose("mini_librispeech/conformer").optim.build(model.named_parameters())
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    with_muon = {
        name for name, param in model.encoder.named_parameters() if "momentum_buffer" in optimizer.state[param]
    }
    linear = {f"{name}.weight" for name, module in model.encoder.named_modules() if isinstance(module, torch.nn.Linear)}
    assert with_muon == linear | {"subsampler.stages.1.pointwise.weight"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("encoder.heads=3", "encoder.width.*a multiple of 6"),
        ("encoder.kernel=4", "encoder.kernel.*an odd number"),
        ("encoder.subsampling=6", "encoder.subsampling.*2, 3, 4 or 8"),
        ("encoder.positions=absolute", "encoder.positions.*rotary"),
        ("encoder.attention_reach=0", "encoder.attention_reach"),
    ],
)
def test_a_wrong_setting_is_named(override, message):
    with pytest.raises(UserError, match=message):
        compose("mini_librispeech/conformer", [override])
