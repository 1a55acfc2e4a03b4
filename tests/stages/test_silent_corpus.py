"""Digital silence in a corpus, and the cache entries that were made before it was cut out."""

import json

import numpy as np
import pytest
import soundfile
import torch
from support import tone_recipe, write_tone_corpus

from asr.compose import compose
from asr.features.store import FRAMES, write_features
from asr.stages import features, prepare
from asr.stages.context import Context


def prepared(folder, *overrides):
    _, recipe, *common = tone_recipe(folder, "device=cpu", *overrides)
    context = Context.of(compose(recipe, common))
    prepare.run(context)
    return context


def inputs(context, name="train"):
    features.run(context)
    utterances = prepare.utterances(context, name)
    return list(map(features.reader(context, name, utterances), range(len(utterances))))


def are_equal(first, second):
    return all(torch.equal(one, other) for one, other in zip(first, second, strict=True))


def test_zeros_change_no_training_input_and_only_entries_without_them_are_shared(tmp_path):
    corpus = write_tone_corpus(tmp_path / "corpus")
    for path in (corpus / "wav/train").iterdir():  # with pauses as short as the corpus's, zeros would become room tone
        samples, rate = soundfile.read(path, dtype="int16")
        soundfile.write(path, np.concatenate([np.tile(samples[:700], 2), samples, np.tile(samples[-700:], 2)]), rate)
    plain = {way: inputs(prepared(tmp_path, f"features.train_from={way}")) for way in ("cache", "audio")}
    for path in (corpus / "wav/train").iterdir():
        samples, rate = soundfile.read(path, dtype="int16")
        soundfile.write(path, np.insert(samples, [0] * 1600 + [2000] * 800 + [len(samples)] * 8000, 0), rate)
    cache = f"cache_dir={tmp_path / 'old'}"
    old = prepared(tmp_path, "features.train_from=cache", "features.digital_silence=keep_in_corpus", cache)
    assert not are_equal(inputs(old), plain["cache"])
    for way, expected in plain.items():
        new = prepared(tmp_path, f"features.train_from={way}", cache)
        assert are_equal(inputs(new), expected)
    assert [features.entry(new, name) == features.entry(old, name) for name in ("dev", "test")] == [False, True]


@pytest.mark.parametrize("is_silent", [True, False])
def test_mlperf_features_without_checksums_may_be_zeros_only_where_the_audio_is(tmp_path, is_silent):
    corpus = write_tone_corpus(tmp_path / "corpus")
    if is_silent:
        soundfile.write(corpus / "wav/test/an0-z-b.wav", np.zeros(8000), 16000)
    context = prepared(tmp_path, "features=mlperf")
    first, *others = inputs(context, "test")
    entry = features.entry(context, "test")
    write_features(entry.folder, [torch.zeros_like(first), *others])
    (entry.folder / "checksums.npy").unlink()
    sizes = {name: (entry.folder / name).stat().st_size for name in (FRAMES, "offsets.npy")}
    (entry.folder / "done.json").write_text(json.dumps({"format": 1, "inputs": {}, "sizes": sizes, "result": {}}))
    is_made_again = bool(inputs(context, "test")[0].any())
    assert is_made_again != is_silent
