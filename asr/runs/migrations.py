"""Upgrades what earlier versions of asr stored. Files are upgraded in memory, each time that they are read.

One rule holds throughout: a run keeps the settings that it started with.

- To add a key that affects training, list it in `ADDED_KEYS`, with the value that gives the earlier behaviour.
- To change the default of a key, do nothing here: config.yaml holds the value of every key.
- To change the format of a file, append a function to its entry in `UPGRADES`. That also raises its version.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asr.errors import UserError
from asr.files import read_json
from asr.search import DecodeSettings

Record = dict[str, Any]

# The keys that older runs lack, with the values that those runs behaved as having. A section with a `_target_` is
# listed under that class's name, and any other under its own name.
ADDED_KEYS: dict[str, Record] = {
    "features": {"digital_silence": "keep_in_corpus"},
    "augment": {"noise": None, "noise_share": 0.5, "noise_snr": [0.0, 20.0], "reverb": None, "reverb_share": 0.3},
    "asr.models.transducer.TdnnfTransducer": {"blank_prior": None, "durations": []},
    "asr.criteria.transducer.TransducerLoss": {
        "intermediate_weight": 0.0,
        "consistency_weight": 0.0,
        "consistency_ramp": 0.1,
        "sigma": 0.02,
    },
    "lang": {"g2p": False, "drop_stress": False},
    "train": {"tune_layers": None, "cache_frozen": False, "pretrained": None, "little_data": False},
    "lm": {"max_ngrams": None, "letter_order": None},
    "decode": {"copies": 1, "phone_penalty": 0.0, "xent_share": 0.0, "consensus": False},
    "asr.local.custom.Custom": {
        "language": None,
        "markers": "keep",
        "text_rules": 1,
        "no_speaker": [],
        "audio_rules": 1,
        "weights": [],
        "shards_at_once": 4,
    },
    "asr.optim.SgdMaxChange": {"l2": 0.0},
    "asr.models.chain.TdnnfChain": {"deltas": "differences", "constraint_period": 1},
}

# The first release did not record a run's command. These learning rates have been tuned since, so its
# `optim.lr_scale` can be told only from the value that it multiplied. They are listed by recipe and class.
FIRST_LEARNING_RATES = {("an4/tdnn", "asr.optim.Lamb"): 0.01, ("an4/tdnn", "asr.optim.SgdMaxChange"): 0.2}

# Nor did it record which files a run had chosen, so these are told by their values. This lists, for each choice, the
# first release's values that have changed since, in some recipe. None stands for a key that the file did not have.
FIRST_VALUES: dict[str, Record] = {
    "model=chain_s10": {"model.deltas": "differences", "model.constraint_period": 1},
    "optim=max_change": {"optim.max_change_per_layer": 0.75, "optim.max_change": 1.5},
    "optim=nnet3": {"optim.l2": 0.0, "optim.groups.output.l2": None},
    "optim=lamb": {"optim.lr": 0.01},
    "optim=lamb_unclipped": {"optim.lr": 0.01},
    "optim=sgd": {"optim.lr": 0.2},
    "optim=sgd_clipped": {"optim.lr": 0.2},
}

# The entries that a checkpoint of version 1 may lack. Without a precision, the trainer goes by the device.
_ADDED_TRAINING_STATE: Record = {"best_wer": math.inf, "precision": None}

# For each kind of file, the functions that turn version 1 into version 2, version 2 into version 3, and so on.
UPGRADES: dict[str, list[Callable[[Record], Record]]] = {
    "info": [],
    "results": [],
    "checkpoint": [],
    "chain lang": [lambda record: record | {"weights": {}}, lambda record: record],  # 3 may have a G2P in graphs.npz
    "lengths": [],
    "language model": [],
    "data report": [],
}


def current_format(kind: str) -> int:
    """Return the version in which files of this kind are written."""
    return len(UPGRADES[kind]) + 1


def upgrade(kind: str, record: Record, path: Path) -> Record:
    """Return the content of the file at `path` in the current format. Only a newer format is refused."""
    current = current_format(kind)
    version = record.get("format", 1)
    if type(version) is not int or not 1 <= version <= current:
        raise UserError(
            f"{path} has format version {version}, and this asr reads up to version {current}. Upgrade asr."
        )
    for step in UPGRADES[kind][version - 1 :]:
        record = step(record)
    return record | {"format": current}


def read_record(kind: str, path: Path) -> Record:
    """Read a JSON file of a run in the current format. A missing file gives an empty record."""
    if not path.exists():
        return {}
    record = read_json(path)
    if not isinstance(record, dict):
        raise UserError(f"{path} must hold a JSON object. Restore it.")
    return upgrade(kind, record, path)


def upgrade_training_state(state: Record, path: Path) -> Record:
    """Return a checkpoint that training goes on from in the current format, with every entry that the trainer reads."""
    return _ADDED_TRAINING_STATE | upgrade("checkpoint", state, path)


def upgrade_decoding(record: Record) -> Record:
    """Return the record of a decoded set with the `decode` keys that were added since, which had their defaults."""
    return record | {"decode": asdict(DecodeSettings()) | record.get("decode", {})}


def upgrade_config(tree: Record) -> Record:
    """Return the content of a config.yaml with the keys that were added after it was written."""
    tree = copy.deepcopy(tree)
    for name, section in tree.items():
        if isinstance(section, dict):
            for key, value in ADDED_KEYS.get(str(section.get("_target_", name)), {}).items():
                section.setdefault(key, value)
    return tree
