"""An epoch of shards or of weighted corpora holds what it promises, and stays within a few shards at a time."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr.data.loader import MicroBatchLoader
from asr.data.micro_batches import MicroBatchSplitter
from asr.data.mixing import Rotation, repeats_for
from asr.data.reading_order import NO_SHARD
from asr.data.shard_sampler import ShardSampler

BATCHING = st.sampled_from([(30.0, None), (30.0, 4), (30.0, 7)])


def most_open(batches, shards):
    """The largest number of shards that have been begun and are not finished, at any step."""
    steps = [set(shards[batch].tolist()) - {NO_SHARD} for batch in batches]
    return max(len(set().union(*steps[: now + 1]) & set().union(*steps[now:])) for now in range(len(steps)))


@given(st.lists(st.integers(20, 40), min_size=1, max_size=20), st.integers(0, 30), st.integers(1, 4), BATCHING)
def test_an_epoch_has_every_utterance_once_within_a_few_shards(sizes, in_files, at_once, batching):
    shards = np.repeat([NO_SHARD, *range(len(sizes))], [in_files, *sizes])
    durations = np.random.default_rng(in_files).uniform(3, 9, len(shards))
    sampler = ShardSampler(durations, shards, np.zeros_like(shards), [1.0], 1, at_once, 3, *batching)
    epochs = [sampler.batches(epoch) for epoch in range(2)]
    seconds, size = batching
    assert epochs[0] != epochs[1]
    for batches in epochs:
        assert len(batches) == len(sampler) and sampler.samples == len(shards)
        assert sorted(index for batch in batches for index in batch) == list(range(len(shards)))
        if size:
            assert len([batch for batch in batches if len(batch) != size]) <= 1
        else:
            assert all(len(batch) * durations[batch].max() <= seconds for batch in batches)
    for places, _ in sampler._windows:
        assert len(set(shards[sampler.utterances(0)[places]].tolist()) - {NO_SHARD}) <= at_once + 2


def test_whole_shards_are_finished_before_others_are_begun():
    shards = np.repeat(np.arange(24), 20)
    durations = np.random.default_rng(0).uniform(1, 9, len(shards))
    sampler = ShardSampler(durations, shards, np.zeros_like(shards), [1.0], 1, 3, 2, 30.0, 4)
    assert [most_open(sampler.batches(epoch), shards) for epoch in range(3)] == [3, 3, 3]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_the_ranks_together_take_every_utterance_once(ranks):
    shards = np.repeat(np.arange(9), 11)
    durations = np.random.default_rng(0).uniform(1, 9, len(shards))
    sampler = ShardSampler(durations, shards, np.zeros_like(shards), [1.0], 1, 2, 2, 30.0)
    splitter = MicroBatchSplitter(durations, np.ones_like(shards), max_utterances=2)
    taken = []
    for rank in range(ranks):
        loader = MicroBatchLoader(None, sampler, splitter, rank, ranks, 0, len(sampler))
        plans = (loader.plan(loader.batch_at(step + 1)) for step in range(len(sampler)))
        taken += [index for plan in plans for members in plan.micro_batches for index in members]
    assert sorted(taken) == list(range(len(shards)))


@given(st.integers(1, 30), st.integers(1, 70))
def test_utterances_take_their_turns_equally_often(count, places):
    rotation = Rotation(np.arange(count), places)
    epochs = np.stack([rotation.in_epoch(epoch) for epoch in range(count)])
    assert Counter(epochs.ravel().tolist()) == dict.fromkeys(range(count), places)
    assert set(epochs[: -(-count // places)].ravel().tolist()) == set(range(count))
    assert np.array_equal(epochs.max(0), rotation.longest())


@given(st.lists(st.integers(1, 5), min_size=2, max_size=2), st.booleans(), st.booleans(), BATCHING)
def test_the_shares_of_an_epoch_follow_the_weights(weights, first_in_shards, second_in_shards, batching):
    sources = np.repeat([0, 1], [600, 120])
    in_shards = np.where(sources, second_in_shards, first_in_shards)
    shards = np.where(in_shards, np.arange(len(sources)) // 60, NO_SHARD)
    durations = np.random.default_rng(0).uniform(2, 6, len(sources)) + 3 * sources
    repeats = repeats_for(weights, np.bincount(sources, durations))
    sampler = ShardSampler(durations, shards, sources, repeats, 1, 2, 3, *batching)
    for epoch in range(2):
        batches = sampler.batches(epoch)
        drawn = np.concatenate(batches)
        seconds = np.bincount(sources[drawn], durations[drawn])
        assert len(batches) == len(sampler) and len(drawn) == sampler.samples
        np.testing.assert_allclose(seconds, np.array(weights) / sum(weights) * durations.sum(), rtol=0.03)
        assert batching[1] or all(len(batch) * durations[batch].max() <= 30 for batch in batches)
        assert all(set(sources[third].tolist()) == {0, 1} for third in np.array_split(drawn, 3))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.floats(1, 3.5) | st.sampled_from([1.0001, 2.0001]))
def test_a_repeated_corpus_is_heard_whole_in_every_epoch_and_evenly_over_many(sizes, repeats):
    shards = np.repeat(np.arange(len(sizes)), sizes)
    durations = np.random.default_rng(0).uniform(3, 9, len(shards))
    sampler = ShardSampler(durations, shards, np.zeros_like(shards), [repeats], 1, 2, 3, 30.0)
    heard = np.array([np.bincount(np.concatenate(sampler.batches(epoch)), minlength=len(shards)) for epoch in range(6)])
    assert np.floor(repeats) <= heard.min() and heard.max() <= np.ceil(repeats)
    assert all(np.ptp(heard.sum(0)[shards == shard]) <= 1 for shard in range(len(sizes)))
