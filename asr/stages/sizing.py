"""Rules of thumb that size a model and its training by the amount of data. docs/own-data.md lists them."""

import math
from functools import cache
from typing import Any

from asr.families.base import Family
from asr.families.profile import Profile
from asr.progress import warn
from asr.settings.catalogue import Catalogue
from asr.settings.sections import section_values

_FEWEST_STEPS = 1500
_BATCH_SECONDS_OF_LITTLE_DATA = 40
_MOST_HOURS_TO_CACHE = 30
_USUAL_MAX_SECONDS = 40


@cache
def _size_tables() -> dict[str, Any]:
    return Catalogue().read("sizes")


def model_sizes(family: str, hours: float) -> dict[str, Any]:
    """Return the `model` and `encoder` keys that conf/sizes.yaml gives for this family and data, by dotted key."""
    tables = _size_tables()
    sizes = _sizes_in("encoder", tables["encoder"], hours)
    if family in tables:
        sizes |= _sizes_in("model", tables[family], hours)
    return sizes


def _sizes_in(section: str, table: dict[str, Any], hours: float) -> dict[str, Any]:
    name = table["from_hours"][max(least for least in table["from_hours"] if least <= hours)]
    values = section_values(section, Catalogue().read(f"{section}/{name}"))
    return {f"{section}.{key}": values[key] for key in table["keys"]}


@cache
def smallest_model_sizes() -> dict[str, Any]:
    """Return a valid value for each key that any table sizes."""
    families = [name for name in _size_tables() if name != "encoder"]
    return {key: value for family in families for key, value in model_sizes(family, 0).items()}


def training_settings(profile: Profile, has_little_data: bool = False) -> dict[str, Any]:
    """Return the automatic settings that are the same for every family, by dotted key."""
    batch_seconds = _batch_seconds(profile)
    if has_little_data:
        three_utterances = round(3 * profile.seconds / len(profile.durations))
        batch_seconds = min(batch_seconds, max(three_utterances, _BATCH_SECONDS_OF_LITTLE_DATA))
    epochs = _epochs(profile, batch_seconds)
    return {
        "features.train_from": "cache" if profile.hours < _MOST_HOURS_TO_CACHE else "audio",
        "train.epochs": epochs,
        "train.batch_seconds": batch_seconds,
        "train.validate_epochs": max(1, epochs // 10),
        "train.workers": None,  # the trainer then goes by the device
        "train.max_seconds": _max_seconds(profile),
    }


def warn_if_too_little(family: Family, profile: Profile) -> None:
    """Warn that a model of this family will be poor if it is trained from scratch on this data."""
    if profile.has_open_vocabulary and profile.hours < family.least_hours:
        warn(
            f"{profile.describe()} are too little to train {family.description} from scratch, which takes about "
            f"{family.least_hours:g} hours or more where new words keep coming. Expect most words to be wrong. "
            "It is better to fine-tune a pretrained model: `asr import nvidia/parakeet-tdt-0.6b-v3 exp/parakeet`, and "
            f"then custom/rnnt with train.init_from=exp/parakeet. Or {family.cure_for_little_data}."
        )


def _batch_seconds(profile: Profile) -> int:
    """Return max(8 utterances, 10 s, 30 × √hours s), but at most a tenth of the corpus and at most 1000 s."""
    mean_seconds = profile.seconds / len(profile.durations)
    wanted = max(8 * mean_seconds, 10, 30 * math.sqrt(profile.hours))
    return max(1, round(min(wanted, profile.seconds / 10, 1000)))


def _epochs(profile: Profile, batch_seconds: int) -> int:
    """Return 45 / √hours, kept between 20 and 60. A tiny corpus gets up to 150, so that it has enough steps."""
    by_hours = min(max(45 / math.sqrt(profile.hours), 20), 60)
    for_enough_steps = min(_FEWEST_STEPS * batch_seconds / profile.seconds, 150)
    return round(max(by_hours, for_enough_steps))


def _max_seconds(profile: Profile) -> int:
    """Return a limit that leaves out long utterances only where that loses at most a tenth of the audio."""
    long = [seconds for seconds in profile.durations if seconds > _USUAL_MAX_SECONDS]
    return _USUAL_MAX_SECONDS if sum(long) <= 0.1 * profile.seconds else math.ceil(max(long))
