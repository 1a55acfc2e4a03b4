import itertools

import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from hypothesis import given, settings
from hypothesis import strategies as st

from asr.audio.recordings import open_file
from asr.audio.resampling import resampled
from asr.inference.pauses import without_pauses
from asr.inference.pieces import Lengths, cut

RATE, LENGTHS = 4000, Lengths(1.5, 4.0)


def in_blocks(samples, size):
    return (samples[start : start + size] for start in range(0, len(samples), size))


@given(st.sampled_from([8000, 11025, 22050, 44100, 48000]), st.integers(1, 5000), st.integers(7, 3000))
def test_resampling_in_blocks_is_torchaudios_of_the_whole(rate, count, size):
    samples = np.random.default_rng(count).normal(0, 0.2, count).astype(np.float32)
    expected = torchaudio.functional.resample(torch.from_numpy(samples).double(), rate, 16000).numpy()
    np.testing.assert_allclose(
        np.concatenate(list(resampled(in_blocks(samples, size), rate, 16000))), expected, atol=1e-6
    )


def test_an_odd_rate_keeps_a_tone():
    tone = np.sin(2 * np.pi * 440 * np.arange(4 * 22051) / 22051).astype(np.float32)
    found = np.concatenate(list(resampled(in_blocks(tone, 9999), 22051, 16000)))
    np.testing.assert_allclose(found[20:-20], np.sin(2 * np.pi * 440 * np.arange(64000) / 16000)[20:-20], atol=2e-3)


def test_an_mp3_has_no_click_between_blocks(tmp_path):
    soundfile.write(tmp_path / "a.mp3", 0.3 * np.sin(np.arange(300_000) / 10), 16000)
    with open_file(tmp_path / "a.mp3") as recording:
        blocks = list(recording.channel(None))
    assert len(blocks) > 1
    np.testing.assert_allclose(np.concatenate(blocks), soundfile.read(tmp_path / "a.mp3")[0], atol=1e-5)


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([0.0, 1e-3]), st.integers(500, 200_000))
def test_pieces_hold_all_sound_end_in_pauses_and_do_not_depend_on_the_blocks(seed, noise, size):
    draw = np.random.default_rng(seed)
    pauses = draw.choice([0.1, 0.2, 0.6, 40], 100, p=[0.4, 0.3, 0.28, 0.02])
    seconds = np.stack([pauses, draw.uniform(0.1, 0.9, 100)], 1).ravel()
    sounding = np.repeat(np.arange(200) % 2, (seconds * RATE).astype(int)) > 0
    samples = draw.normal(0, np.where(sounding, 0.2, noise)).astype(np.float32)
    pieces = list(cut(in_blocks(samples, size), RATE, LENGTHS))
    spans = [(start, start + len(own)) for start, own in pieces]
    assert spans == [(start, start + len(own)) for start, own in cut([samples], RATE, LENGTHS)]
    assert all(np.array_equal(samples[start : start + len(own)], own) for start, own in pieces)
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(spans))
    assert sounding.sum() - sum(sounding[a:b].sum() for a, b in spans) < RATE // 100  # the last part of a frame
    assert not any(sounding[a - 1] and sounding[a] for a, _ in spans)
    assert all(b - a <= LENGTHS.longest * RATE and sounding[a:b].any() for a, b in spans)


def test_sound_without_pauses_is_cut_all_the_same_and_read_only_as_needed():
    swelling = np.random.default_rng(0).normal(0, 0.1, RATE) * np.where(np.arange(RATE) % 400 < 280, 1, 0.1)
    blocks = iter([swelling.astype(np.float32)] * 1000)
    pieces = list(itertools.islice(cut(blocks, RATE, LENGTHS), 20))
    assert all(a.start + len(a.samples) == b.start for a, b in itertools.pairwise(pieces))
    assert max(len(piece.samples) for piece in pieces) <= LENGTHS.longest * RATE and len(list(blocks)) > 880


@pytest.mark.parametrize(("seconds", "noise"), [(0, 0), (0.3, 0), (3, 0), (3, 0.01), (100, 0), (100, 0.01)])
def test_silence_and_steady_noise_give_no_piece(seconds, noise):
    samples = np.random.default_rng(0).normal(0, noise, int(16000 * seconds)).astype(np.float32)
    assert list(cut([samples], 16000, LENGTHS)) == []


@pytest.mark.parametrize(
    ("span", "trimmed"),
    [((0, 45), (10, 40)), ((8, 53), (10, 40)), ((12, 30), (12, 30)), ((29, 70), (37, 70)), ((41, 49), (41, 49))],
)
def test_a_word_loses_its_pauses_and_its_neighbours_scraps_but_keeps_a_closure(span, trimmed):
    loud = np.repeat([-1, 1, -1, 1, -1, 1], [10, 22, 5, 3, 10, 30])
    assert without_pauses(loud, *span) == trimmed
