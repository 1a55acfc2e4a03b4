import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr.data.sampler import BucketSampler, evaluation_batches
from asr.errors import UserError
from asr.text.lexicon import Lexicon
from asr.text.units import UNKNOWN, Units, UnitSettings

DURATIONS = [random.Random(index).uniform(1, 15) for index in range(1000)]
TEXTS = ["the cat  sat", "the ﬁne café", "a cat and the hat", "中 文"] * 3


@given(
    st.lists(st.floats(0, 30), min_size=1, max_size=80),
    st.integers(1, 12),
    st.none() | st.integers(1, 9),
    st.integers(0, 5),
)
def test_an_epoch_has_each_utterance_once_within_the_limit(durations, buckets, size, epoch):
    sampler = BucketSampler(durations, 0, buckets, 20.0, size)
    batches = sampler.batches(epoch)
    assert len(batches) == len(sampler)
    for listed in batches, evaluation_batches(durations, 20.0):
        assert sorted(index for batch in listed for index in batch) == list(range(len(durations)))
    if size:
        assert sorted(map(len, batches))[1:] == [size] * (len(batches) - 1)
    else:
        assert all(len(batch) == 1 or len(batch) * max(durations[i] for i in batch) <= 20.001 for batch in batches)


def test_batches_follow_from_seed_and_epoch_alone():
    def batches(seed, epoch):
        return BucketSampler(DURATIONS, seed, 10, 100.0).batches(epoch)

    used = BucketSampler(DURATIONS, 0, 10, 100.0)
    used.batches(7)
    assert used.batches(1) == batches(0, 1)
    for other in batches(1, 0), batches(0, 2), batches(1, 1):
        assert not set(map(frozenset, other)) & set(map(frozenset, batches(0, 1)))


def test_whole_batches_make_no_extra_bucket():
    assert len(BucketSampler(range(278_535), 0, 6, 100.0, 1024)._buckets) == 6


def test_buckets_keep_padding_low():
    batches = BucketSampler(DURATIONS, 0, 10, 100.0).batches(0)
    assert sum(len(batch) * max(DURATIONS[i] for i in batch) for batch in batches) < 1.1 * sum(DURATIONS)


@pytest.mark.parametrize(
    "settings",
    [
        UnitSettings("char"),
        UnitSettings("word"),
        UnitSettings("sentencepiece", 19),
        UnitSettings("sentencepiece", 24, "bpe"),
    ],
)
def test_units_round_trip_through_their_files(tmp_path, settings):
    Units.fit(TEXTS, settings).save(tmp_path)
    units = Units.load(tmp_path, settings.kind)
    assert (tmp_path / "tokens.txt").read_text().startswith("<blk> 0\n<unk> 1\n")
    for text in [*TEXTS, ""]:
        assert units.decode(units.encode(text)) == text.split() and min(units.encode(text), default=2) > UNKNOWN
    assert UNKNOWN in units.encode("zoo")


@pytest.mark.parametrize("pieces", [5, 500])
def test_a_number_of_pieces_that_the_text_cannot_give(pieces):
    with pytest.raises(UserError, match=f"units.pieces={pieces} does not suit"):
        Units.fit(TEXTS, UnitSettings("sentencepiece", pieces))


def test_lexicon(tmp_path):
    (tmp_path / "dic").write_text("A\tAH\nA(2)  EY\nBE B IY\n")
    assert Lexicon.read(tmp_path / "dic").encode("BE A") == [2, 4, 1]
    (tmp_path / "dic").write_text("A AH\n\nBE\n")
    with pytest.raises(UserError, match="dic:3: 'BE' has no phones"):
        Lexicon.read(tmp_path / "dic")
