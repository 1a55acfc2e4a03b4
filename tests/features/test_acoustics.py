"""Noise and reverberation, against torchaudio and SciPy."""

import numpy as np
import pytest
import torch
from scipy.signal import convolve
from torchaudio.functional import add_noise

from asr.audio.recordings import BadAudio, of_array
from asr.data.batch import Padded
from asr.errors import SettingError
from asr.features.acoustics import AddedNoise, Reverberation
from asr.features.augment import AugmentSettings
from asr.features.fbank import FeatureSettings
from asr.features.front_end import Sounds, TrainingFrontEnd
from asr.features.sound_bank import SoundBank, impulse_response, noise_clips, write_bank

RATE = 1000


def hiss(count, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, count).astype(np.float32)


def room(count, seed=0):
    return np.append(1, hiss(count - 1, seed) * np.exp(-np.arange(count - 1) / 50)).astype(np.float32)


def bank(folder, clips):
    write_bank(folder, clips)
    return SoundBank(folder)


def speech(seed):
    """Utterances of random lengths and levels, whose padding is not silent."""
    draw = np.random.default_rng(seed)
    audio = Padded.of([torch.from_numpy(hiss(length, length) * draw.random()) for length in draw.integers(1, 900, 8)])
    is_padding = torch.arange(audio.values.shape[1]) >= audio.lengths[:, None]
    return Padded(audio.values.masked_fill(is_padding, 0.5), audio.lengths)


@pytest.mark.parametrize("seed", range(4))
def test_noise_is_mixed_as_torchaudio_mixes_it(tmp_path, seed):
    audio = speech(seed)
    noise = bank(tmp_path, [hiss(300, 1), hiss(3, 2), hiss(200, 3)])
    drawn = AddedNoise.draw(audio.lengths, noise, 0.7, (-5, 15), torch.Generator().manual_seed(seed))
    mixed = drawn.apply(audio).values
    rows = drawn.rows.tolist()
    for row, length in enumerate(audio.lengths.tolist()):
        expected = audio.values[row, :length]
        if row in rows:
            snr = -20 * drawn.levels[rows.index(row), 0].log10()
            assert -5 <= snr <= 15
            expected = add_noise(expected, drawn.noise[rows.index(row), :length].float(), snr)
        torch.testing.assert_close(mixed[row, :length], expected)


@pytest.mark.parametrize("seed", range(4))
def test_reverberation_is_a_convolution_that_keeps_length_and_power(tmp_path, seed):
    audio = speech(seed)
    responses = bank(tmp_path, [room(1), room(120), room(2000)])
    drawn = Reverberation.draw(8, responses, 1.0, torch.Generator().manual_seed(seed))
    wet = drawn.apply(audio).values.numpy()
    for row, length in enumerate(audio.lengths.tolist()):
        dry = audio.values[row, :length].numpy()
        expected = convolve(dry, drawn.responses[row].double().numpy(), method="direct")[:length]
        assert wet[row, :length] == pytest.approx(expected * np.linalg.norm(dry) / np.linalg.norm(expected), abs=1e-5)


def test_silent_speech_stays_silent_and_silent_noise_adds_nothing(tmp_path):
    audio = Padded.of([torch.zeros(50), torch.from_numpy(hiss(50))])
    generator = torch.Generator().manual_seed(0)
    nothing = bank(tmp_path / "a", [np.zeros(9)])
    assert torch.equal(AddedNoise.draw(audio.lengths, nothing, 1, (0, 0), generator).apply(audio).values, audio.values)
    wet = Reverberation.draw(2, bank(tmp_path / "b", [room(9)]), 1, generator).apply(audio)
    assert not wet.values[0].any()


def test_the_share_and_the_range_are_those_of_the_settings(tmp_path):
    generator = torch.Generator().manual_seed(0)
    drawn = AddedNoise.draw(torch.full((600,), 5), bank(tmp_path, [hiss(99)]), 0.25, (3, 13), generator)
    assert len(drawn.rows) == pytest.approx(150, abs=30)
    assert np.percentile(-20 * drawn.levels.log10(), [0, 50, 100]) == pytest.approx([3, 8, 13], abs=1)


def test_any_stretch_is_a_part_of_the_endless_loop(tmp_path):
    clips = [np.arange(5.0), np.arange(5.0, 6), np.arange(6.0, 13)]
    loop = bank(tmp_path, clips)
    for start in range(13):
        for length in 1, 5, 13, 14, 40:
            assert loop.stretch(start, length).tolist() == [place % 13 for place in range(start, start + length)]


def test_noise_loses_its_zeros_its_offset_and_its_level():
    sound = hiss(25 * RATE) + 0.2
    clips = list(noise_clips(of_array(np.insert(sound, [0] * 500 + [7000] * 3000, 0), RATE), RATE))
    assert [len(clip) for clip in clips] == [10 * RATE, 10 * RATE, 5 * RATE]
    assert clips[0] == pytest.approx(
        (sound[: 10 * RATE] - sound[: 10 * RATE].mean()) / sound[: 10 * RATE].std(), abs=1e-5
    )
    for nothing in np.zeros(RATE), np.full(RATE, 0.5), np.zeros(0), np.ones(1):
        assert list(noise_clips(of_array(nothing, RATE), RATE)) == []


def test_an_impulse_response_loses_its_delay_and_a_steady_sound_is_none():
    (response,) = impulse_response(of_array(np.pad(-0.3 * room(5000), (700, 0)), RATE), RATE)
    assert response == pytest.approx(np.append(0, -room(5000))[: 2 * RATE], abs=1e-6)
    for samples in RATE // 2, 5 * RATE:
        with pytest.raises(BadAudio, match="does not die away"):
            list(impulse_response(of_array(hiss(samples), RATE), RATE))


@pytest.mark.parametrize("train_from", ["cache", "audio"])
def test_noise_is_the_only_change_to_a_recipe(tmp_path, train_from):
    features = FeatureSettings(num_mel_bins=20, train_from=train_from)
    others = {"speed": 0.15, "frequency_warp": 0.1, "time_masks": 2}
    sounds = Sounds(bank(tmp_path / "a", [hiss(5000)]), bank(tmp_path / "b", [room(1)]))
    audio = Padded.of([torch.from_numpy(hiss(length, length)) for length in (4000, 3100, 2500)])
    inputs = audio if train_from == "audio" else Padded(*features.build()(audio.values, audio.lengths))
    expected = TrainingFrontEnd(features, AugmentSettings(**others))(inputs, seed=3)

    def difference(snr):
        augment = AugmentSettings(**others, noise="a", noise_share=1, noise_snr=(snr, snr), reverb="b", reverb_share=1)
        noisy = TrainingFrontEnd(features, augment, sounds=sounds)(audio, seed=3)
        assert torch.equal(noisy.lengths, expected.lengths)
        return (noisy.values - expected.values)[:, : min(noisy.lengths) - 2].abs().mean()

    assert difference(100) < 0.01 and difference(0) > 0.5


@pytest.mark.parametrize(
    "wrong", [{"noise_snr": (20, 0)}, {"noise_snr": (0, np.nan)}, {"reverb_share": 2}, {"noise": ""}]
)
def test_wrong_settings_are_named(wrong):
    with pytest.raises(SettingError, match=next(iter(wrong))):
        AugmentSettings(**wrong)
