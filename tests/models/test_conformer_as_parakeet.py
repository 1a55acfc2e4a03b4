"""Our Conformer, with the weights of a random Parakeet encoder, against that encoder in transformers."""

import re

import pytest
import torch
from support import assert_close

from asr.models.encoders.conformer import ConformerEncoderSettings

pytestmark = pytest.mark.slow

BINS = 16
OUR_NAMES = {
    r"subsampling\.layers\.0": "subsampler.stages.0.convolution",
    r"subsampling\.layers\.2": "subsampler.stages.1.convolution",
    r"subsampling\.layers\.3": "subsampler.stages.1.pointwise",
    r"subsampling\.layers\.5": "subsampler.stages.2.convolution",
    r"subsampling\.layers\.6": "subsampler.stages.2.pointwise",
    r"subsampling\.linear": "subsampler.affine",
    "norm_feed_forward1": "first_feed_forward_norm",
    "norm_feed_forward2": "last_feed_forward_norm",
    "norm_self_att": "attention_norm",
    "norm_conv": "convolution_norm",
    "norm_out": "final_norm",
    "feed_forward1": "first_feed_forward",
    "feed_forward2": "last_feed_forward",
    "linear1": "expand",
    "linear2": "contract",
    "self_attn": "attention",
    "relative_k_proj": "distance",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "merge",
    "bias_u": "content_bias",
    "bias_v": "distance_bias",
    r"conv\.pointwise_conv1": "convolution.gated",
    r"conv\.depthwise_conv": "convolution.depthwise",
    r"conv\.pointwise_conv2": "convolution.pointwise",
    r"conv\.norm\.(?=running)": "convolution.norm.",
    r"conv\.norm\.weight": "convolution.norm_scale",
    r"conv\.norm\.bias": "convolution.norm_bias",
}


def load_into(ours, theirs):
    shapes = {name: value.shape for name, value in ours.state_dict().items()}
    weights = {}
    for name, value in theirs.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            for pattern, replacement in OUR_NAMES.items():
                name = re.sub(pattern, replacement, name)
            weights[name] = value.reshape(shapes[name])
    ours.load_state_dict(weights)


def standardised(clip):
    """Return the features as Parakeet's feature extractor leaves them."""
    return (clip - clip.mean(0)) / (clip.std(0) + 1e-5)


@pytest.mark.parametrize(("bias", "convolution_bias", "scale_input"), [(True, True, True), (False, False, False)])
@torch.no_grad()
def test_the_output_is_that_of_transformers_on_a_ragged_batch(bias, convolution_bias, scale_input):
    transformers = pytest.importorskip("transformers")
    config = transformers.ParakeetEncoderConfig(
        hidden_size=24, num_hidden_layers=2, num_attention_heads=3, intermediate_size=40, conv_kernel_size=9,
        subsampling_factor=8, subsampling_conv_channels=6, num_mel_bins=BINS,
        attention_bias=bias, convolution_bias=convolution_bias, scale_input=scale_input,
    )  # fmt: skip
    theirs = transformers.ParakeetEncoder(config).eval()
    for name, value in theirs.state_dict().items():
        if value.is_floating_point():  # so that no bias is 0 and no scale is 1
            value.add_(torch.rand_like(value) if name.endswith("running_var") else 0.2 * torch.randn_like(value))
    described = ConformerEncoderSettings(
        width=24, layers=2, heads=3, feed_forward=40, kernel=9, positions="transformer_xl", attention_reach=None,
        subsampling=8, channels=6, depthwise_subsampling=True, normalise="mean_and_variance",
        bias=bias, convolution_bias=convolution_bias, scale_input=scale_input,
    )  # fmt: skip
    ours = described.build(BINS).eval()
    load_into(ours, theirs)

    for lengths in [203, 202, 97, 64, 9, 2], [4301, 650]:  # the longest is attended to in two spans
        clips = [3 * torch.randn(length, BINS) - 6 for length in lengths]
        is_real = torch.arange(lengths[0]) < torch.tensor(lengths)[:, None]
        expected = theirs(torch.nn.utils.rnn.pad_sequence(list(map(standardised, clips)), True), is_real.long())
        found, frames = ours(torch.nn.utils.rnn.pad_sequence(clips, True, -23), torch.tensor(lengths))
        assert frames.tolist() == expected.attention_mask.sum(1).tolist()
        for row, count in enumerate(frames):
            assert_close(found[row, :count], expected.last_hidden_state[row, :count], 1e-4)
