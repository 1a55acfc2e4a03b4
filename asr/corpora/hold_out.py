"""Taking dev and test out of the training data. The choice follows from the names alone, never from the seed."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from asr.corpora.intake import Clip
from asr.errors import UserError

_MOST_SECONDS = 5 * 3600  # of a held-out set
_LEAST_KEPT = 0.6  # share of the speakers that holding some out must leave to training
_MANY_SPEAKERS = 10
_SLACK = 1.25


def suitable_unit(train: Sequence[Clip], given: Sequence[Clip], sets: int) -> str:
    """Speakers, unless training cannot spare any. `given` is the dev or test set that the user has named."""
    speakers = {clip.speaker for clip in train if clip.speaker}
    if len(speakers) - sets < _LEAST_KEPT * len(speakers) or 2 * sum(not c.speaker for c in train) > len(train):
        return "utterances"
    # The user then measures known speakers, and each of a few is a large part of that.
    known = any(clip.speaker in speakers for clip in given)
    return "utterances" if known and len(speakers) < _MANY_SPEAKERS else "speakers"


def hold_out(clips: Sequence[Clip], names: Sequence[str], unit: str, share: float) -> dict[str, list[Clip]]:
    """A set for each of `names`, and "train" for the rest."""
    groups: dict[str, list[Clip]] = defaultdict(list)
    for clip in clips:
        groups[(unit == "speakers" and clip.speaker) or clip.id].append(clip)
    if len(groups) <= len(names):
        raise UserError(
            f"corpus.train has {len(groups)} usable {unit}, too few to hold out {' and '.join(names)}. Add data, "
            f"{'set corpus.hold_out=utterances, ' * (unit == 'speakers')}or set corpus.dev and corpus.test."
        )
    order = sorted(groups, key=lambda key: hashlib.sha256(key.encode(errors="replace")).digest())
    seconds = {key: sum(clip.duration for clip in groups[key]) for key in order}
    target, sets = min(share * sum(seconds.values()), _MOST_SECONDS), {}
    most = max(1, int((1 - _LEAST_KEPT) * len(groups) / len(names))) if unit == "speakers" else len(groups)
    for done, name in enumerate(names):
        chosen = _choose(seconds, target)[: min(most, len(seconds) - (len(names) - done))]
        sets[name] = [clip for key in chosen for clip in groups[key]]
        for key in chosen:
            del seconds[key]
    return sets | {"train": [clip for key in seconds for clip in groups[key]]}


def _choose(seconds: dict[str, float], target: float) -> list[str]:
    chosen, total = [], 0.0
    for key, size in seconds.items():
        if total >= target:
            break
        if total + size <= _SLACK * target:
            chosen.append(key)
            total += size
    return chosen or [min(seconds, key=seconds.__getitem__)]
