from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close
from torch import nn

from asr.errors import UserError
from asr.models.blocks import blocks_of
from asr.models.chain import ChainHead, TdnnfChain
from asr.models.ctc import CtcHead
from asr.models.encoders import Encoder, EncoderSettings
from asr.models.encoders.lstm import LstmEncoderSettings
from asr.models.encoders.tdnnf import TdnnfEncoderSettings
from asr.models.lstm import LstmTransducer
from asr.models.transducer import TdnnfTransducer, TransducerHead, TransducerSettings, subsampling_of

TDNNF = dict(width=12, channels=2, bottleneck=4, dilations=(1, 2))
ENCODERS = {
    **{f"tdnnf {factor}": TdnnfEncoderSettings(**TDNNF, subsampling=factor, dropout=0) for factor in (2, 3, 4)},
    "lstm 1": LstmEncoderSettings(width=8, stacking=1, reduction=1, dropout=0),
    "lstm 6": LstmEncoderSettings(width=8, stacking=3, dropout=0),
}


def outputs_of(model, features, lengths):
    return getattr(model, "encode", model)(features, lengths)[:2]


@pytest.mark.parametrize("head", [TransducerHead, ChainHead])
@pytest.mark.parametrize("name", ENCODERS)
@settings(max_examples=4)
@given(lengths=st.lists(st.integers(0, 30), max_size=3), training=st.booleans())
def test_every_encoder_keeps_its_word_under_every_head(head, name, lengths, training):
    described = head(encoder=ENCODERS[name])
    model, lengths = described.build(9, 5, 5).train(training), torch.tensor([36, *lengths])
    features = torch.randn(len(lengths), 36, 9)
    outputs, frames = outputs_of(model, features, lengths)
    assert torch.equal(frames, model.output_lengths(lengths))
    assert frames[0] == outputs.shape[1] == 36 // described.subsampling == 36 // int(name[-1])
    other_padding = torch.cat([features, features], 1)
    other_padding[torch.arange(72) >= lengths[:, None]] = 100
    again, _ = outputs_of(model, other_padding, lengths)
    for row, count in enumerate(frames):
        assert_close(again[row, :count], outputs[row, :count], 1e-3)


@pytest.mark.parametrize("name", ENCODERS)
def test_the_middle_output_has_the_last_ones_shape_and_depends_on_no_padding_or_later_layer(name):
    encoder = ENCODERS[name].build(9).eval()
    features = torch.randn(2, 36, 9)
    lengths = torch.tensor([36, 19])
    output, middle, frames = encoder.forward_with_middle(features, lengths)
    torch.testing.assert_close((output, frames), encoder(features, lengths), atol=0, rtol=0)
    assert middle.shape == output.shape
    _, alone, _ = encoder.forward_with_middle(features[1:, :19], lengths[1:])
    assert_close(middle[1, : frames[1]], alone[0], 1e-4)
    middle.sum().backward()
    assert [next(block.parameters()).grad is not None for block in encoder.list_blocks()] == [True, False]


@pytest.mark.parametrize("name", ["tdnnf 4", "lstm 6"])
def test_the_chain_heads_train_every_parameter(name):
    model = ChainHead(encoder=ENCODERS[name]).build(9, 5, 5)
    outputs, _, xent = model(torch.randn(2, 36, 9), torch.tensor([36, 20]))
    (outputs * torch.randn_like(outputs) + xent * torch.randn_like(xent)).sum().backward()
    assert [name for name, param in model.named_parameters() if not param.grad.any()] == []
    assert len(model.semi_orthogonal_weights()) == (5 if name == "tdnnf 4" else 3)


def test_the_head_over_the_tdnnf_is_the_built_in_tdnnf_transducer():
    weights = []
    for described in TdnnfTransducer(**TDNNF), TransducerHead(encoder=TdnnfEncoderSettings(**TDNNF)):
        torch.manual_seed(0)
        weights.append(described.build(9, 5, 5).state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        (TdnnfTransducer(**TDNNF), "encoder.layers.0 encoder.layers.1"),
        (LstmTransducer(width=4, predictor_width=4), "encoder.lower encoder.upper predictor.stack"),
        (TdnnfChain(width=8, full_rate_layers=1, dilations=(1,)), "layers.0 layers.1 chain xent"),
        (ChainHead(encoder=ENCODERS["lstm 6"]), "encoder.lower encoder.upper chain xent"),
    ],
)
def test_a_model_lists_its_blocks(described, expected):
    model = described.build(9, 5, 5)
    assert blocks_of(model) == [model.get_submodule(name) for name in expected.split()]


class PlainModule(nn.Module):
    def __init__(self, bins, width):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(bins, width)])

    def forward(self, features, lengths):
        return self.blocks[0](features[:, ::5]), (lengths + 4) // 5


def test_a_subclass_of_transducer_settings_may_give_any_module():
    @dataclass(frozen=True)
    class Own(TransducerSettings):
        def encoder(self, bins):
            return PlainModule(bins, self.width)

    described, before = Own(24, 3), torch.get_rng_state()
    assert (described.width, described.context, subsampling_of(described, 9)) == (24, 3, 5)
    assert torch.equal(torch.get_rng_state(), before)
    model = described.build(9, 5, 0)
    assert blocks_of(model) == model.semi_orthogonal_weights() == []
    assert model.output_lengths(torch.tensor([10])) is None


def test_an_encoder_without_a_middle_output_says_so_only_when_asked_for_one():
    class Own(Encoder):
        def forward(self, features, lengths):
            return features, lengths

    described = type("OwnSettings", (EncoderSettings,), {"build": lambda self, bins: Own(bins, 1), "subsampling": 1})()
    inputs = torch.randn(1, 10, 9), torch.tensor([10])
    ctc = CtcHead(encoder=described).build(9, 5)
    transducer = TransducerHead(encoder=described).build(9, 5, 5)
    assert ctc(*inputs)[0].shape == transducer.encode(*inputs)[2].shape == (1, 10, 5)
    with pytest.raises(UserError, match=r"the encoder Own gives none. Set loss.intermediate_weight=0, or give"):
        ctc.forward_with_middle(*inputs)
    transducer.encoder = PlainModule(9, 9)
    with pytest.raises(UserError, match="the encoder PlainModule gives none"):
        transducer.encode_with_middle(*inputs)


@pytest.mark.parametrize("head", [TransducerHead, ChainHead, CtcHead])
@pytest.mark.parametrize(
    ("stated", "build", "cause"),
    [
        ({}, ENCODERS["tdnnf 2"].build, "Own.subsampling is None. Give the class a field"),
        ({"subsampling": 4}, ENCODERS["tdnnf 2"].build, "is 4, but it built an encoder whose subsampling is 2"),
        ({"subsampling": 5}, lambda bins: PlainModule(bins, 4), "returned a PlainModule. It must return a subclass"),
    ],
)
def test_an_encoder_that_breaks_the_interface_is_named(head, stated, build, cause):
    own = type("Own", (EncoderSettings,), {"build": staticmethod(build), **stated})
    with pytest.raises(UserError, match=cause):
        head(encoder=own()).build(9, 5, 0)
