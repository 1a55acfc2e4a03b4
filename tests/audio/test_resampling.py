import numpy as np
import pytest
import soundfile
import torch
import torchaudio

from asr.audio import resampling
from asr.audio.recordings import open_file
from asr.audio.segments import read_audio
from asr.data.utterance import Utterance


def noise(count):
    return torch.from_numpy(np.random.default_rng(0).normal(0, 0.2, count).astype(np.float32))


@pytest.mark.parametrize("sample_rate", [8000, 11025, 22050, 24000, 32000, 44100, 48000])
def test_usual_sample_rates_give_exactly_torchaudios_samples(sample_rate):
    audio = noise(5000)
    expected = torchaudio.functional.resample(audio, sample_rate, 16000)
    assert torch.equal(resampling.resample(audio, sample_rate, 16000), expected)


@pytest.mark.parametrize("sample_rate", [8000, 22050, 48000])
def test_the_filter_for_odd_sample_rates_is_torchaudios(sample_rate, monkeypatch):
    monkeypatch.setattr(resampling, "_MAX_KERNEL_ENTRIES", 0)
    audio = noise(5000).double()
    expected = torchaudio.functional.resample(audio, sample_rate, 16000)
    np.testing.assert_allclose(resampling.resample(audio, sample_rate, 16000), expected, atol=1e-6)


@pytest.mark.parametrize("sample_rate", [8000, 22051, 44100])
def test_training_and_transcription_hear_the_same_samples(tmp_path, sample_rate):
    path = tmp_path / "a.wav"
    soundfile.write(path, noise(7 * sample_rate), sample_rate)
    in_training = read_audio(Utterance("u", "", "", str(path), 0, 7), 16000)
    with open_file(path) as recording:
        blocks = list(resampling.resampled(recording.channel(None), sample_rate, 16000))
    np.testing.assert_allclose(np.concatenate(blocks), in_training, atol=3e-5)  # one step of 16-bit audio
