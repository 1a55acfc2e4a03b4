"""Taking dev and test sets out of the training data. The choice depends on the ids, never on the seed."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from asr.corpora.clips import Clip
from asr.errors import UserError

_MAX_SECONDS = 5 * 3600  # the largest target for the duration of a held-out set
_MIN_FRACTION_KEPT = 0.6  # at least this fraction of the speakers stays in training
_MANY_SPEAKERS = 10
_MAX_OVERSHOOT = 1.25  # a set may be this many times as long as its target


def suitable_unit(train: Sequence[Clip], given: Sequence[Clip], sets: int) -> str:
    """Decide whether `sets` held-out sets should consist of whole "speakers" or of single "utterances".

    `given` is the dev or test data that the user has named.
    """
    speakers = {clip.speaker for clip in train if clip.speaker}
    unlabelled = [clip for clip in train if not clip.speaker]
    too_few_speakers = len(speakers) - sets < _MIN_FRACTION_KEPT * len(speakers)
    if too_few_speakers or len(unlabelled) > len(train) / 2:
        return "utterances"
    # A user who tests on a few known speakers would lose much by keeping one of them out of training.
    tests_known_speakers = any(clip.speaker in speakers for clip in given)
    return "utterances" if tests_known_speakers and len(speakers) < _MANY_SPEAKERS else "speakers"


class TooFewToHoldOut(UserError):
    """The training data cannot be split. The message lacks the cure, which depends on the settings."""


def hold_out(
    clips: Sequence[Clip], names: Sequence[str], unit: str, fraction: float, originals: Mapping[str, str]
) -> dict[str, list[Clip]]:
    """Split the clips into a set for each of `names`, each with about `fraction` of the audio, and "train".

    `originals` maps the id of each perturbed copy to that of its original. The two always stay in one set.
    """
    groups: dict[str, list[Clip]] = defaultdict(list)
    for clip in clips:
        utterance = originals.get(clip.id, clip.id)
        groups[clip.speaker if unit == "speakers" and clip.speaker else utterance].append(clip)
    if len(groups) <= len(names):
        raise TooFewToHoldOut(
            f"corpus.train has {len(groups)} usable {unit}, too few to hold out {' and '.join(names)}"
        )
    order = sorted(groups, key=lambda key: hashlib.sha256(key.encode(errors="replace")).digest())
    remaining_seconds = {key: sum(clip.duration for clip in groups[key]) for key in order}
    target_seconds = min(fraction * sum(remaining_seconds.values()), _MAX_SECONDS)
    max_groups = len(groups)
    if unit == "speakers":
        max_groups = max(1, int((1 - _MIN_FRACTION_KEPT) * len(groups) / len(names)))
    sets = {}
    for index, name in enumerate(names):
        groups_to_leave = len(names) - index  # one for each later set, and one for training
        limit = min(max_groups, len(remaining_seconds) - groups_to_leave)
        chosen = _choose(remaining_seconds, target_seconds)[:limit]
        sets[name] = [clip for key in chosen for clip in groups[key]]
        for key in chosen:
            del remaining_seconds[key]
    sets["train"] = [clip for key in remaining_seconds for clip in groups[key]]
    return sets


def _choose(seconds: dict[str, float], target_seconds: float) -> list[str]:
    """Take groups in order until they reach the target, skipping those that are too long. Take at least one."""
    chosen = []
    total = 0.0
    for key, duration in seconds.items():
        if total >= target_seconds:
            break
        if total + duration <= _MAX_OVERSHOOT * target_seconds:
            chosen.append(key)
            total += duration
    return chosen or [min(seconds, key=seconds.__getitem__)]
