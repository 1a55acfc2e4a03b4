import itertools

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr.audio.digital_silence import Seams, cut_silence, find_silence, without_silence
from asr.audio.segments import read_audio
from asr.data.utterance import Utterance
from asr.features.fbank import FeatureSettings
from asr.features.front_end import read_input
from asr.inference.pieces import Lengths, cut

RATE = 2000
STEP = 2.0**-15


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, count).astype(np.float32)


@st.composite
def recordings(draw):
    """Stretches of sound, zeros, a constant and dither, many of about the lengths at which they begin to count."""
    kinds = {
        "sound": lambda count: noise(count, count),
        "zeros": np.zeros,
        "constant": lambda count: np.full(count, 8 * STEP),
        "dither": lambda count: np.random.default_rng(count).integers(-1, 2, count) * STEP,
    }
    lengths = st.integers(1, 300) | st.sampled_from([19, 20, 21, 99, 100, 101])
    parts = draw(st.lists(st.tuples(st.sampled_from(list(kinds)), lengths), min_size=1, max_size=12))
    return np.concatenate([kinds[kind](count) for kind, count in parts]).astype(np.float32)


def by_definition(samples):
    silent = np.zeros(len(samples), bool)
    places = range(len(samples))
    for value, run in itertools.groupby(places, samples.__getitem__):
        if len(run := list(run)) >= 0.01 * RATE and abs(value) <= 0.01:
            silent[run] = True
    for is_faint, run in itertools.groupby(places, lambda place: abs(samples[place]) <= 1.5 * STEP):
        if len(run := list(run)) >= 0.05 * RATE and is_faint:
            silent[run[0 if run[0] == 0 else 4 : None if run[-1] == places[-1] else -4]] = True
    return silent


@given(recordings(), st.integers(1, 700))
def test_silence_is_found_alike_whole_and_in_blocks_and_the_seams_lead_back(samples, size):
    silent = by_definition(samples)
    assert np.array_equal(find_silence(samples, RATE), silent)
    seams = Seams()
    blocks = (samples[start : start + size] for start in range(0, len(samples), size))
    assert np.array_equal(np.concatenate(list(cut_silence(blocks, RATE, seams))), samples[~silent])
    for place, real in list(enumerate(np.flatnonzero(~silent)))[::7]:
        assert seams.real_span(place / RATE, (place + 1) / RATE) == pytest.approx((real / RATE, (real + 1) / RATE))


@pytest.mark.parametrize(
    ("span", "real"),
    [
        ((0.6, 1.0), (0.6, 1.0)),
        ((1.0, 1.4), (6.0, 6.4)),
        ((0.6, 1.03), (0.6, 1.0)),  # the timing's error does not stretch a word over the silence
        ((0.97, 1.4), (6.0, 6.4)),
        ((0.8, 1.2), (0.8, 6.2)),  # a dropout inside a word does
        ((1.7, 2.1), (6.7, 7.14)),  # and so does the closure before its last consonant
    ],
)
def test_a_word_beside_a_silence_keeps_its_times(span, real):
    seams = Seams()
    seams.add(1.0, 5.0)
    seams.add(2.0, 0.04)
    assert seams.real_span(*span) == pytest.approx(real)


def utterance(path, samples, rate, **options):
    soundfile.write(path, samples, rate, **options)
    return Utterance("u", "", "", str(path), 0, len(samples) / rate)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(("rate", "subtype"), [(16000, "PCM_16"), (44100, "FLOAT"), (8000, "ALAW"), (8000, "PCM_U8")])
def test_zeros_anywhere_leave_the_input_of_the_front_end_as_it_is(tmp_path, rate, subtype, compact):
    sound = noise(rate // 2)
    padded = np.insert(sound, [0] * (rate // 10) + [1234] * (rate // 50) + [len(sound)] * rate, 0)
    plain = utterance(tmp_path / "a.wav", sound, rate, subtype=subtype)
    with_zeros = utterance(tmp_path / "b.wav", padded, rate, subtype=subtype)
    expected = read_audio(plain, 16000, compact)
    for each in plain, with_zeros:
        assert torch.equal(read_input(each, FeatureSettings(), compact), expected)
    kept = read_input(with_zeros, FeatureSettings(digital_silence="keep"), compact)
    assert torch.equal(kept, read_audio(with_zeros, 16000, compact))


@pytest.mark.parametrize(("name", "options"), [("a.mp3", {}), ("a.ogg", {}), ("a.ogg", {"subtype": "OPUS"})])
def test_zeros_are_found_after_lossy_coding(tmp_path, name, options):
    coded = utterance(tmp_path / name, np.pad(spoken(0.1), 16000), 16000, **options)
    assert 0.7 <= len(read_input(coded, FeatureSettings())) / 16000 < 1.0


def test_quiet_rooms_clipping_and_wholly_silent_utterances_are_left_alone():
    quiet = np.round(30 * noise(16000)).astype(np.int16)
    clipped = np.sin(np.arange(16000) / 200).clip(-0.5, 0.5)
    for samples in quiet, clipped, np.zeros(16000), np.pad([0.5], 800), np.zeros(0):
        assert np.array_equal(without_silence(samples, 16000), samples)


def test_a_long_recording_is_still_cut_where_its_silence_was():
    sentences = [noise(length, length) for length in (2600, 2200, 2900, 2400, 2700) * 8]
    seams = Seams()
    blocks = cut_silence([np.pad(each, 400) for each in sentences], RATE, seams)
    pieces = list(cut(blocks, RATE, Lengths(1.5, 4.0), seams))
    assert [len(piece.samples) for piece in pieces] == [len(each) for each in sentences]


def spoken(pause_seconds, offset=0.0):
    """A loud tone between two pauses, in a room whose noise is low in pitch."""
    tone = np.pad(0.3 * np.sin(np.arange(8000)), round(pause_seconds * 16000))
    return (tone + np.convolve(noise(len(tone)), np.full(4, 0.01), "same") + offset).astype(np.float32)


@pytest.mark.parametrize("as_integers", [False, True])
def test_an_end_that_a_gate_has_left_without_a_pause_gets_room_tone(as_integers):
    tight = spoken(0.04, offset=0.02)
    if as_integers:
        tight = np.round(tight / STEP).astype(np.int16)
    mended = without_silence(np.pad(tight, (16000, 800)), 16000)
    lead = round((0.15 - 0.04) * 16000)
    assert mended.dtype == tight.dtype and len(mended) == lead + len(tight) + 800  # no more than was cut off
    assert np.array_equal(mended[lead:-800], tight)
    tone, room = mended[:lead].astype(float), tight[:640].astype(float)
    for measure in np.mean, np.std, lambda samples: np.diff(samples).std():
        assert measure(tone) == pytest.approx(measure(room), rel=0.3)
    assert not find_silence(mended, 16000).any()


def test_an_end_with_a_pause_of_its_own_or_without_zeros_gets_no_room_tone():
    with_click = spoken(0.1)
    with_click[300:600] = noise(300)
    assert np.array_equal(without_silence(np.pad(with_click, 16000), 16000), with_click)
    assert np.array_equal(without_silence(np.insert(spoken(0.04), [3000] * 900, 0), 16000), spoken(0.04))
