"""Our Conformer, with the weights of a random Parakeet encoder, against that encoder in transformers."""

import pytest
import torch
from support import assert_close

from asr.importing.parakeet_weights import our_name
from asr.models.encoders.conformer import ConformerEncoderSettings

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]

BINS = 16


def load_into(ours, theirs):
    shapes = {name: value.shape for name, value in ours.state_dict().items()}
    weights = {}
    for name, value in theirs.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            weights[our_name(name)] = value.reshape(shapes[our_name(name)])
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
