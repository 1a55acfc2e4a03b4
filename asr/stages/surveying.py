"""Reads a custom corpus for the automatic settings. The figures of a large one are kept until it changes."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

from asr.corpora.clips import Clip
from asr.corpora.probe_store import audio_store
from asr.data.utterance import Utterance
from asr.families.profile import Profile, Sampled
from asr.local.custom import Custom
from asr.processes import without_garbage_collection
from asr.stages import prepare, watching
from asr.text.survey import TextSurvey

_FORMAT = 2  # of the memo
_EXAMPLE_SECONDS = 30


class Summary(NamedTuple):
    """All that the automatic settings are chosen from."""

    hold_out: str
    text: TextSurvey
    profile: Profile
    examples: list[Utterance]  # a few short training utterances, for a pretrained model to be tried on


@without_garbage_collection()
def summary_of(corpus: Custom, values: dict[str, Any], cache_dir: Path) -> Summary:
    """Sum up a corpus, whose section of the settings holds `values`."""
    store = corpus.home(audio_store(cache_dir))
    memo = watching.memo_path(cache_dir, corpus, values, "summary", _FORMAT, prepare.VERSION, corpus.reserve_test)
    stored = None if corpus.check_all else watching.recall(memo)
    if stored:
        durations, narrow_seconds, words, sample = stored["profile"]
        profile = Profile(durations, narrow_seconds, Counter(words), [Sampled(*each) for each in sample])
        examples = [Utterance(*each) for each in stored["examples"]]
        return Summary(stored["hold_out"], TextSurvey(*stored["text"]), profile, examples)
    began_ns = time.time_ns()
    survey = corpus.survey(store)
    profile = Profile.of(survey.sets["train"])
    examples = _examples(survey.sets["train"])
    if sum(map(len, survey.sets.values())) > watching.LARGE:
        watch = watching.watch_over(survey.inputs, survey.inputs.consulted, cache_dir, began_ns)
        figures = [profile.durations, profile.narrow_seconds, profile.words, profile.sample]
        if watch:
            finding = {"hold_out": survey.hold_out, "text": survey.text, "profile": figures}
            watching.remember(memo, watch, finding | {"examples": [astuple(each) for each in examples]})
    return Summary(survey.hold_out, survey.text, profile, examples)


def _examples(clips: Sequence[Clip]) -> list[Utterance]:
    """Return evenly spaced utterances that together last about `_EXAMPLE_SECONDS`."""
    median = statistics.median(clip.duration for clip in clips)
    usual = [clip for clip in clips if clip.duration <= 2 * median]
    count = math.ceil(_EXAMPLE_SECONDS / median)
    return [clip.utterance() for clip in usual[:: math.ceil(len(usual) / count)]]
