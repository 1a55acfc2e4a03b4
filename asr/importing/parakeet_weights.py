"""Gives Parakeet's weights the names, the shapes and the order of tokens that our models have."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from asr.errors import UserError, some
from asr.importing.source import CONFIG, Source, read_tensor
from asr.progress import bar

# Each pattern of their names is replaced in turn.
_OUR_NAMES = {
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
    "^ctc_head": "ctc_output",
    "^encoder_projector": "to_joint",
    r"^decoder\.embedding": "predictor.embedding",
    r"^decoder\.lstm\.(\w+)_l(\d+)": r"predictor.stack.cells.\2.\1",
    r"^decoder\.decoder_projector": "predictor.affine",
    r"^joint\.head": "joint.output",
}
_TOKEN_LAYERS = ("ctc_output.", "predictor.embedding.", "joint.output.")
_BIASES_BY_HEAD = ("content_bias", "distance_bias")  # theirs have a row for each head
_UNUSED = "num_batches_tracked"
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def our_name(name: str) -> str:
    """Return the name that one of Parakeet's tensors has in our model."""
    for pattern, replacement in _OUR_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def convert_weights(source: Source, wanted: Mapping[str, Tensor], their_ids: list[int]) -> dict[str, Tensor]:
    """Read the source's weights in float32.

    Args:
        source: The model.
        wanted: The state of our model, of which only the names and the shapes count.
        their_ids: For each of our tokens, the number that it has in the source.
    """
    files = source.weight_files()
    their_names = {our_name(name): name for name in files if not name.endswith(_UNUSED)}
    if missing := [name for name in wanted if name not in their_names]:
        raise _misfit(source, f"they have nothing for our {some(missing, 3)}")
    if surplus := [theirs for ours, theirs in their_names.items() if ours not in wanted]:
        raise _misfit(source, f"it has no place for {some(surplus, 3)}")
    weights = {}
    for name, like in bar("import", len(wanted), "tensor", iterable=wanted.items()):
        theirs = their_names[name]
        tensor = read_tensor(files[theirs], theirs)
        if tensor.dtype not in _FLOATS:
            raise UserError(f"{files[theirs]}: {theirs} is quantised to {tensor.dtype}. Import the original model.")
        if name.endswith(_BIASES_BY_HEAD):
            tensor = tensor.flatten()
        if tensor.squeeze().shape != like.squeeze().shape:
            raise _misfit(source, f"{theirs} has the shape {list(tensor.shape)} in place of {list(like.shape)}")
        if not tensor.isfinite().all():
            raise UserError(f"{files[theirs]}: {theirs} holds values that are not finite. Restore the file.")
        tensor = tensor.float().reshape(like.shape)
        if name.startswith(_TOKEN_LAYERS):
            tensor[: len(their_ids)] = tensor[their_ids]  # the rows of a TDT's durations stay behind those of tokens
        weights[name] = tensor
    return weights


def _misfit(source: Source, fault: str) -> UserError:
    return UserError(f"the weights of {source} do not fit its {CONFIG}: {fault}. Take both from the same model.")
