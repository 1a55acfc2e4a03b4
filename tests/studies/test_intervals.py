import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from asr.studies.intervals import ALPHA, difference, error_rate, holm

TRIALS, SPEAKERS, RATE = 2000, 10, 0.2
NOISES = {"seeds": (0.01, 0), "speakers": (0, 0.02), "both": (0.01, 0.02), "both, mostly seeds": (0.02, 0.01)}


def simulate(gaps, seeds, seed_noise, speaker_noise, by_word=True):
    """Speakers differ in length, in how hard they are, and in which system suits them."""
    draw = np.random.default_rng(0)
    words = draw.integers(200, 800, (TRIALS, SPEAKERS))
    hardness, systems = draw.normal(0, 1.5 * speaker_noise, (TRIALS, 1, SPEAKERS)), []
    for gap in gaps:
        chance = RATE + gap + hardness + draw.normal(0, speaker_noise, hardness.shape)
        chance = chance + draw.normal(0, seed_noise, (TRIALS, seeds, 1))
        systems.append(draw.binomial(words[:, None], chance) if by_word else chance * words[:, None])
    return *systems, words


def coverage(estimate, truth):
    return np.mean((estimate.low <= 100 * truth) & (100 * truth <= estimate.high))


@pytest.mark.parametrize("by_word", [False, True])
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("seeds", [3, 5])
def test_intervals_cover_the_truth_and_equal_systems_are_seldom_called_different(seeds, noise, by_word):
    base, worse, same, words = simulate([0, 0.01, 0], seeds, *NOISES[noise], by_word)
    covered, alarms = coverage(difference(worse, base, words), 0.01), np.mean(difference(same, base, words).p < ALPHA)
    print(f"{seeds} seeds, {noise}: covered {covered:.1%}, called different {alarms:.1%}")
    assert 0.92 <= covered <= 0.98 and alarms <= 0.07


@pytest.mark.parametrize("seeds", [3, 5])
def test_a_single_systems_interval_covers_its_rate(seeds):
    errors, words = simulate([0], seeds, *NOISES["both"])
    assert 0.92 <= coverage(error_rate(errors, words), RATE) <= 0.98


def test_one_run_borrows_the_seed_noise_of_the_other_system():
    first, second, words = simulate([0, 0], 3, *NOISES["both"])
    assert 0.92 <= coverage(difference(first[:, :1], second, words), 0) <= 0.98


def test_six_equal_systems_seldom_give_any_finding():
    *systems, words = simulate([0] * 6, 5, *NOISES["both"])
    p = np.stack([difference(*pair, words).p for pair in itertools.combinations(systems, 2)], -1)
    assert np.mean((holm(p) < ALPHA).any(-1)) <= 0.07 < 0.25 < np.mean((p < ALPHA).any(-1))


def test_with_one_kind_of_noise_it_is_scipys_t_test():
    first, second = np.random.default_rng(0).normal(20, 3, (2, 5))
    words = np.full(5, 100)
    by_seed = difference(np.tile(first[:, None], 5), np.tile(second[:3, None], 5), words)
    by_speaker = difference(first[None], second[None], words)
    expected = stats.ttest_ind(first, second[:3], equal_var=False), stats.ttest_rel(first, second)
    for found, test in zip((by_seed, by_speaker), expected, strict=True):
        assert (found.p, found.low, found.high) == pytest.approx((test.pvalue, *test.confidence_interval()))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8), st.floats(0.001, 0.9))
def test_holm_rejects_what_the_stepwise_rule_does(p, level):
    order = sorted(range(len(p)), key=p.__getitem__)
    rejected = itertools.takewhile(lambda rank: p[order[rank]] * (len(p) - rank) < level, range(len(p)))
    assert set(np.flatnonzero(holm(np.array(p)) < level)) == {order[rank] for rank in rejected}


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 4), st.integers(2, 6))
def test_a_difference_is_antisymmetric_and_none_against_itself(seed, runs, other_runs, speakers):
    draw = np.random.default_rng(seed)
    first, second = (draw.integers(0, 3, (count, speakers)) for count in (runs, other_runs))
    words = draw.integers(1, 9, speakers)
    assert difference(first, second, words).low == pytest.approx(-difference(second, first, words).high)
    assert difference(first, first, words).p == 1
