"""A tiny Parakeet with random weights, in the files that transformers writes, and the run that it is imported as."""

import json

import pytest
import torch

from asr.cli import main

WIDTH = 16
BINS = 32
HEAD_WIDTH = 12
DURATIONS = [0, 1, 2, 3, 4]
ARCHITECTURES = {"tdt": "ParakeetForTDT", "rnnt": "ParakeetForRNNT", "ctc": "ParakeetForCTC"}

_MERGES = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "o"), ("n", "e"), ("▁o", "ne"), ("▁", "s"), ("▁", "T")]
_SPECIAL = ["<unk>", "<|nospeech|>", "<pad>"]
TOKENS = [*_SPECIAL, *map("".join, _MERGES), *"▁abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ'.,?", "<blank>"]


def make_parakeet(folder, kind="tdt", seed=0, layers=2, bias=False, blank_bias=1.5):
    """Write a model of the kind "tdt", "rnnt" or "ctc" into `folder`, and return that. It needs no transformers."""
    safetensors = pytest.importorskip("safetensors.torch")
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(_config(kind, layers, bias)))
    extractor = {"feature_extractor_type": "ParakeetFeatureExtractor", "feature_size": BINS, "sampling_rate": 16000}
    (folder / "processor_config.json").write_text(json.dumps({"feature_extractor": extractor}))
    (folder / "README.md").write_text("---\nlicense: cc-by-4.0\n---\n# A tiny model\n")
    _tokenizer().save(str(folder / "tokenizer.json"))
    weights = _weights(kind, seed, layers, bias, blank_bias)
    safetensors.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def imported_parakeet(folder, kind="tdt", **options):
    """Make a model in `folder`/tiny-parakeet, import it as `folder`/imported, and return that run's path."""
    source = make_parakeet(folder / "tiny-parakeet", kind, **options)
    assert main(["import", str(source), str(folder / "imported")]) == 0
    return folder / "imported"


def _config(kind, layers, bias):
    encoder = dict(
        model_type="parakeet_encoder", hidden_size=WIDTH, num_hidden_layers=layers, num_attention_heads=2,
        intermediate_size=24, subsampling_conv_channels=4, num_mel_bins=BINS,
        attention_bias=bias, convolution_bias=bias, scale_input=bias,
    )  # fmt: skip
    config = dict(
        architectures=[ARCHITECTURES[kind]],
        model_type=f"parakeet_{kind}",
        encoder_config=encoder,
        vocab_size=len(TOKENS),
    )
    blank = len(TOKENS) - 1
    if kind == "ctc":
        return config | dict(pad_token_id=blank)
    config |= dict(blank_token_id=blank, decoder_hidden_size=HEAD_WIDTH, num_decoder_layers=2, max_symbols_per_step=10)
    return config | dict(durations=DURATIONS) if kind == "tdt" else config


def _tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {token: index for index, token in enumerate(TOKENS[:-1])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, _MERGES, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(["<unk>", "<pad>", "<blank>"])
    return tokenizer


def _weights(kind, seed, layers, bias, blank_bias):
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in (_encoder_shapes(layers, bias) | _head_shapes(kind)).items():
        noise = torch.randn(shape, generator=generator)
        if name.endswith("running_var") or (len(shape) == 1 and name.endswith("weight")):
            weights[name] = 1 + 0.2 * noise.abs()
        else:
            weights[name] = 0.1 * noise if len(shape) == 1 else noise / noise[0].numel() ** 0.5
    for layer in range(layers):
        weights[f"encoder.layers.{layer}.conv.norm.num_batches_tracked"] = torch.tensor(7)
    # Like a trained model, it emits blank in many frames, no special token, and seldom stays in a frame.
    output_bias = weights["ctc_head.bias" if kind == "ctc" else "joint.head.bias"]
    output_bias[: len(_SPECIAL)] -= 10
    output_bias[len(TOKENS) - 1] += blank_bias
    if kind == "tdt":
        output_bias[len(TOKENS)] -= 0.5
    return weights


def _layer(name, shape, bias=True):
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def _encoder_shapes(layers, bias):
    block = {"self_attn.bias_u": (2, WIDTH // 2), "self_attn.bias_v": (2, WIDTH // 2)}
    block |= {"conv.norm.running_mean": (WIDTH,), "conv.norm.running_var": (WIDTH,)}
    for name in "norm_feed_forward1", "norm_feed_forward2", "norm_self_att", "norm_conv", "norm_out", "conv.norm":
        block |= _layer(name, (WIDTH,))
    for name in "feed_forward1", "feed_forward2":
        block |= _layer(f"{name}.linear1", (24, WIDTH), bias) | _layer(f"{name}.linear2", (WIDTH, 24), bias)
    for name in "q", "k", "v", "o", "relative_k":
        block |= _layer(f"self_attn.{name}_proj", (WIDTH, WIDTH), bias and name != "relative_k")
    block |= _layer("conv.pointwise_conv1", (2 * WIDTH, WIDTH, 1), bias)
    block |= _layer("conv.depthwise_conv", (WIDTH, 1, 9), bias)
    block |= _layer("conv.pointwise_conv2", (WIDTH, WIDTH, 1), bias)
    shapes = {f"encoder.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    for index in 0, 2, 3, 5, 6:
        shapes |= _layer(f"encoder.subsampling.layers.{index}", (4, 4, 1, 1) if index in (3, 6) else (4, 1, 3, 3))
    return shapes | _layer("encoder.subsampling.linear", (WIDTH, 4 * BINS // 8))


def _head_shapes(kind):
    if kind == "ctc":
        return _layer("ctc_head", (len(TOKENS), WIDTH, 1))
    shapes = _layer("encoder_projector", (HEAD_WIDTH, WIDTH))
    shapes |= _layer("decoder.embedding", (len(TOKENS), HEAD_WIDTH), bias=False)
    for suffix in "ih_l0", "hh_l0", "ih_l1", "hh_l1":
        shapes[f"decoder.lstm.weight_{suffix}"] = (4 * HEAD_WIDTH, HEAD_WIDTH)
        shapes[f"decoder.lstm.bias_{suffix}"] = (4 * HEAD_WIDTH,)
    shapes |= _layer("decoder.decoder_projector", (HEAD_WIDTH, HEAD_WIDTH))
    return shapes | _layer("joint.head", (len(TOKENS) + len(DURATIONS) * (kind == "tdt"), HEAD_WIDTH))
