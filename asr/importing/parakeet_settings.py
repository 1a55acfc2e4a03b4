"""Translates the configuration of a Parakeet model, as transformers writes it, into the settings of a run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from asr.errors import UserError
from asr.features.fbank import PREEMPHASIS, FeatureSettings
from asr.importing.source import CONFIG, EXAMPLE, PROCESSORS, Source
from asr.settings import ModelSettings
from asr.text.units import PRETRAINED

Values = dict[str, Any]

_ARCHITECTURES = {
    "parakeet_tdt": "ParakeetForTDT",
    "parakeet_rnnt": "ParakeetForRNNT",
    "parakeet_ctc": "ParakeetForCTC",
}

# Our key for each of theirs, with the value that transformers takes where a file has none.
_ENCODER_KEYS = {
    "hidden_size": ("width", 1024),
    "num_hidden_layers": ("layers", 24),
    "num_attention_heads": ("heads", 8),
    "intermediate_size": ("feed_forward", 4096),
    "conv_kernel_size": ("kernel", 9),
    "subsampling_factor": ("subsampling", 8),
    "subsampling_conv_channels": ("channels", 256),
    "scale_input": ("scale_input", True),
    "attention_bias": ("bias", True),
    "convolution_bias": ("convolution_bias", True),
    "dropout": ("dropout", 0.1),
    "activation_dropout": ("feed_forward_dropout", 0.1),
    "attention_dropout": ("attention_dropout", 0.1),
}
# Another value would give weights of the same shapes, and so wrong words without an error.
_FIXED_IN_ENCODER = {
    "model_type": "parakeet_encoder",
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
_MOST_LAYERS = 1000
_BATCH_SECONDS = 100.0  # the first convolution's output takes 3 MB for each second of a decoding batch


class Description(NamedTuple):
    """What the configuration says of a model.

    Attributes:
        architecture: The name of its class in transformers.
        settings: The settings of the same model here.
        classes: The number of its tokens, blank included.
        blank: The number that blank has in the source.
    """

    architecture: str
    settings: ModelSettings
    classes: int
    blank: int


def describe(source: Source) -> Description:
    """Read a model's configuration. Raises `UserError` if it is no Parakeet, or one that we would compute wrongly."""
    config = source.read_json(CONFIG)
    model_type = str(config.get("model_type"))
    if model_type not in _ARCHITECTURES:
        raise _other_architecture(source, config)
    try:
        return _describe(model_type, config, _feature_extractor(source))
    except UserError as error:
        raise UserError(f"{source} cannot be imported: {error}") from None


def _describe(model_type: str, config: Values, extractor: Values) -> Description:
    encoder = _value(config, "encoder_config", {})
    tree: Values = {"recipe": "import", "units": {"kind": PRETRAINED}, "encoder": _encoder(encoder)}
    tree["features"] = _features(extractor, _value(encoder, "num_mel_bins", 80))
    if model_type == "parakeet_ctc":
        tree["model"] = {"_target_": "asr.models.ctc.CtcHead"}
        tree["loss"] = {"_target_": "asr.criteria.ctc.CtcLoss"}
        classes = _value(config, "vocab_size", 1025)
        blank = _value(config, "pad_token_id", 1024)
    else:
        durations = _value(config, "durations", [0, 1, 2, 3, 4]) if model_type == "parakeet_tdt" else []
        tree |= _transducer(config, durations)
        classes = _value(config, "vocab_size", 8193)
        blank = _value(config, "blank_token_id", 8192)
    tree["decode"] = tree.get("decode", {}) | {"batch_seconds": _BATCH_SECONDS}
    if not 0 <= blank < classes:
        raise UserError(f"in {CONFIG}, blank has the number {blank}, which is not below vocab_size={classes}")
    return Description(_ARCHITECTURES[model_type], ModelSettings.parse(tree), classes, blank)


def _encoder(config: Values) -> Values:
    _check_fixed(config, _FIXED_IN_ENCODER)
    sizes = {ours: config.get(theirs, default) for theirs, (ours, default) in _ENCODER_KEYS.items()}
    if sizes["subsampling"] not in (4, 8):
        raise UserError(f"its subsampling_factor is {sizes['subsampling']!r}, and only 4 and 8 are supported")
    if _value(config, "num_hidden_layers", 24) > _MOST_LAYERS:
        raise UserError(f"its num_hidden_layers is over the limit of {_MOST_LAYERS}")
    return {
        "_target_": "asr.models.encoders.conformer.ConformerEncoderSettings",
        "positions": "transformer_xl",
        "attention_reach": None,
        "depthwise_subsampling": True,
        "normalise": "mean_and_variance",
        **sizes,
    }


def _transducer(config: Values, durations: list[int]) -> Values:
    _check_fixed(config, {"hidden_act": "relu"})
    width = _value(config, "decoder_hidden_size", 640)
    model = {
        "_target_": "asr.models.lstm.LstmTransducerHead",
        "predictor_width": width,
        "predictor_layers": _value(config, "num_decoder_layers", 2),
        "joint_width": width,
        "durations": durations,
    }
    return {
        "model": model,
        "loss": {"_target_": "asr.criteria.transducer.TransducerLoss", "ctc_weight": 0.0},
        "decode": {"max_symbols": _value(config, "max_symbols_per_step", 10)},
    }


def _feature_extractor(source: Source) -> Values:
    current, earlier = PROCESSORS
    if source.has(current) and "feature_extractor" in (processor := source.read_json(current)):
        return _value(processor, "feature_extractor", {})
    if source.has(earlier):
        return source.read_json(earlier)
    return {}  # a model that was saved without its processor has the features that all Parakeets have


def _features(extractor: Values, bins: int) -> Values:
    values: Values = {
        "kind": "parakeet",
        "sample_rate": _value(extractor, "sampling_rate", 16000),
        "num_mel_bins": bins,
        "low_freq": 0.0,
        "high_freq": 0.0,
        "digital_silence": "keep",
    }
    ours = FeatureSettings(**values)
    computed = {"hop_length": ours.shift_samples, "win_length": ours.frame_samples, "n_fft": ours.fft_size}
    _check_fixed(extractor, computed | {"feature_size": bins, "preemphasis": PREEMPHASIS})
    return values


def _value(config: Mapping[str, Any], key: str, default: Any) -> Any:
    """Return the value of a key, which must be of the same type as its default."""
    value = config.get(key, default)
    if type(value) is not type(default):
        raise UserError(f"its {key} is {value!r}, where a value such as {default!r} is expected")
    return value


def _check_fixed(config: Values, supported: Values) -> None:
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise UserError(f"its {key} is {config[key]!r}, and only {value!r} is supported")


def _other_architecture(source: Source, config: Values) -> UserError:
    names = config.get("architectures")
    name = names[0] if isinstance(names, list) and names else config.get("model_type")
    found = f"{source} is a {name}" if name else f"{source.folder / CONFIG} names no architecture"
    return UserError(f"{found}. `asr import` takes only {', '.join(_ARCHITECTURES.values())}, such as {EXAMPLE}.")
