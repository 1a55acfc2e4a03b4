"""Works with settings as dotted keys, such as optim.lr, and knows which of them affect training."""

import copy
from collections.abc import Mapping
from typing import Any

import yaml

LR_SCALE = "optim.lr_scale"
INIT_FROM = "train.init_from"
LITTLE_DATA = "train.little_data"
NOISE = "augment.noise"
REVERB = "augment.reverb"

# These two kinds of training setting may change in a run that has started: it may grow longer, and its data may move.
LENGTH_KEYS = ("train.epochs", "train.max_steps")
CORPUS_PLACE_KEYS = ("corpus.train", "corpus.dev")
PLACE_KEYS = (*CORPUS_PLACE_KEYS, "lang.lexicon", NOISE, REVERB)

# These say where and how a run is computed, not what. The corpus's files are compared by content, wherever they lie.
_NOT_TRAINING = (
    "recipe", "device", "exp_dir", "cache_dir", "parallel", "decode", "lm", "log", "kernels",
    "train.compile", "train.activation_checkpointing", "train.deterministic",
    "train.workers", "train.validate_epochs", "train.checkpoint_steps", "train.keep_checkpoints",
    "train.validate_on",
    "train.pass_utterances", "train.pass_seconds", "train.pass_cells", "train.max_skipped_steps", "loss.k2_max_arcs",
    "corpus.root", "corpus.url", "corpus.sha256", "corpus.content_sha256", "corpus.test", "corpus.check_all",
)  # fmt: skip


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into one mapping from dotted keys to values."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def with_values(tree: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of nested sections in which the dotted keys of `values` are set."""
    changed = copy.deepcopy(dict(tree))
    for key, value in values.items():
        *sections, name = key.split(".")
        section = changed
        for each in sections:
            section = section[each]
        section[name] = value
    return changed


def is_under(key: str, name: str) -> bool:
    """Return whether `key` is `name` itself, or a key in the section `name`."""
    return key == name or key.startswith(f"{name}.")


def affects_training(key: str) -> bool:
    """Return whether a key is a training setting, which cannot change once a run has started."""
    return not any(is_under(key, name) for name in _NOT_TRAINING)


def as_override(key: str, value: object) -> str:
    """Return the text that sets this key to this value on a command line."""
    spelled = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=10**6).strip()[1:-1]
    return f"{key}={spelled if isinstance(value, str) else spelled.replace(' ', '')}"
