"""A large corpus that is in the cache is not read again, and what docs/cache.md lists is still noticed."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from own_data import command, speak, write_folder

from asr import memo_parts
from asr.compose import compose
from asr.errors import UserError
from asr.runs.cache import fingerprint, fingerprint_in_parts
from asr.stages import features, prepare, watching
from asr.stages.context import Context


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs stage 1 of a new run on a corpus that counts as large, and of which one recording is sampled."""
    monkeypatch.setattr(watching, "LARGE", 5)
    monkeypatch.setattr(watching, "SAMPLED_RECORDINGS", 1)
    monkeypatch.setattr(memo_parts, "_MOST_IN_ONE_FILE", 5)
    monkeypatch.setattr(memo_parts, "_PARTS", 2)
    write_folder(tmp_path / "data", speakers=3, each=3, word_seconds=0.1)

    def run(*overrides):
        _, recipe, *words = command(tmp_path, "rnnt", "features.train_from=audio", *overrides)
        context = Context.of(compose(recipe, words))
        prepare.run(context)
        return context

    return run


def test_a_second_start_looks_at_the_sample_alone(start, monkeypatch):
    first = start()
    visited = set()
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: visited.add(str(path)) or stat(path, **options))
    second = start()
    assert len([path for path in visited if path.endswith(".wav")]) == 1
    assert second.settings == first.settings and prepare.entry(second).key == prepare.entry(first).key
    assert (prepare.audio_states(second, "train") == prepare.audio_states(first, "train")).all()


def test_changes_to_texts_and_folders_are_noticed(start, tmp_path):
    def add(name):
        speak(tmp_path / "data" / name).with_suffix(".txt").write_text("one")

    changes = [
        lambda: (tmp_path / "data/s1/s1-1.txt").write_text("seventeen"),
        lambda: add("s9/new.wav"),
        lambda: os.replace(speak(tmp_path / "other.wav", "go"), tmp_path / "data/s2/s2-2.wav"),
    ]
    seen = [prepare.contents(start())]
    for change in changes:
        change()
        seen.append(prepare.contents(start()))
        assert seen[-1] not in seen[:-1]


def test_a_new_version_of_the_stage_prepares_the_corpus_again(start, monkeypatch):
    before = prepare.entry(start()).key
    monkeypatch.setattr(prepare, "VERSION", prepare.VERSION + 1)
    assert prepare.entry(start()).key != before


@pytest.mark.parametrize("how", ["check_all", "reading"])
def test_a_recording_that_is_written_over_is_found_by_the_full_check_or_when_it_is_read(start, how):
    before = start()
    utterances = prepare.utterances(before, "train")
    index = next(index for index, each in enumerate(utterances) if each.id != "s0-0")
    speak(Path(utterances[index].audio), "seventeen seventeen", word_seconds=0.1)
    unaware = start()
    assert prepare.contents(unaware) == prepare.contents(before)
    if how == "reading":
        with pytest.raises(UserError, match="has changed since this run checked the corpus"):
            features.reader(unaware, "train", utterances)(index)
    assert prepare.contents(start(f"corpus.check_all={how == 'check_all'}")) != prepare.contents(before)


@given(st.dictionaries(st.text('aé"', max_size=3), st.lists(st.floats(), max_size=2)))
def test_a_fingerprint_in_parts_is_that_of_the_whole(monkeypatch, content):
    monkeypatch.setattr("asr.runs.cache._ITEMS_AT_A_TIME", 2)
    assert fingerprint_in_parts(sorted(content.items()), dict) == fingerprint(content)
    assert fingerprint_in_parts(content.items(), list) == fingerprint(list(content.items()))
