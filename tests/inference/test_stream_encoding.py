import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from asr.audio.live_resampling import LiveResampler
from asr.audio.resampling import resample
from asr.features.fbank import FeatureSettings
from asr.inference.stream_encoding import ChunkedEncoding
from asr.models.encoders.streaming_conformer import StreamingConformerEncoderSettings
from asr.models.encoders.streaming_tdnnf import StreamingTdnnfEncoderSettings

ENCODERS = {
    "tdnnf": StreamingTdnnfEncoderSettings(width=12, channels=3, bottleneck=6, dilations=(1, 2), look_ahead=2),
    "conformer": StreamingConformerEncoderSettings(width=12, layers=1, feed_forward=8, channels=3, chunk=3),
}


def noise(length, seed=0):
    draw = np.random.default_rng(seed)
    return (draw.normal(0, 0.1, length) * (1.1 + np.sin(np.arange(length) / 300))).astype(np.float32)


def parts(name, sample_rate=16000):
    torch.manual_seed(0)
    front_end = FeatureSettings(sample_rate, num_mel_bins=12).build()
    return front_end, ENCODERS[name].build(12).eval().requires_grad_(False)


def chunked(front_end, encoder, samples, size):
    """Return the outputs, and the number of samples that had been given when each chunk came."""
    encoding = ChunkedEncoding(front_end, encoder, torch.device("cpu"))
    outputs, given_then = [torch.zeros(0, encoder.width)], []
    for start in range(0, len(samples), size):
        for chunk in encoding.accept(samples[start : start + size]):
            outputs.append(chunk.output)
            given_then.append(start + size)
    return torch.cat(outputs + [chunk.output for chunk in encoding.finish()]), given_then


@pytest.mark.parametrize("name", ENCODERS)
@settings(max_examples=6)
@given(length=st.integers(0, 9000), size=st.integers(1, 5000), sample_rate=st.sampled_from([16000, 8000, 22050]))
@example(length=6001, size=1, sample_rate=16000)
@example(length=80, size=1, sample_rate=16000)
@example(length=3920, size=1000, sample_rate=16000)
def test_chunks_give_the_whole_utterances_output_however_the_audio_is_cut(name, length, size, sample_rate):
    front_end, encoder = parts(name, sample_rate)
    samples = noise(length)
    whole, frames = encoder(*front_end(torch.from_numpy(samples)[None], torch.tensor([length])))
    found, _ = chunked(front_end, encoder, samples, size)
    torch.testing.assert_close(found, whole[0, : frames[0]], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "chunk_ms", "look_ahead_ms"), [("tdnnf", 80, 87.5), ("conformer", 120, 7.5)])
def test_a_chunk_comes_with_its_look_ahead_and_no_later_audio_changes_it(name, chunk_ms, look_ahead_ms):
    front_end, encoder = parts(name)
    samples = noise(6000)
    _, given_then = chunked(front_end, encoder, samples, 1)
    assert given_then[:2] == [16 * (chunk_ms + look_ahead_ms), 16 * (2 * chunk_ms + look_ahead_ms)]
    changed = np.concatenate([samples[: given_then[1]], 5 * noise(6000 - given_then[1], seed=1)])
    whole, _ = encoder(*front_end(torch.from_numpy(np.stack([samples, changed])), torch.tensor([6000, 6000])))
    differs = (whole[0] - whole[1]).abs().amax(1) > 1e-6
    assert differs.nonzero().min() // encoder.chunk == 2


@pytest.mark.parametrize("sample_rate", [8000, 11025, 16000, 44100, 48000])
@settings(max_examples=4)
@given(length=st.integers(0, 1500), size=st.integers(1, 700))
@example(length=300, size=1)
def test_live_resampling_gives_torchaudios_samples_within_a_millisecond(sample_rate, length, size):
    samples = noise(length)
    resampler = LiveResampler(sample_rate, 16000)
    early = [resampler.accept(samples[start : start + size]) for start in range(0, length, size)]
    last = resampler.finish()
    expected = resample(torch.from_numpy(samples).double(), sample_rate, 16000)
    np.testing.assert_allclose(np.concatenate([*early, last]), expected, atol=1e-6)
    assert len(last) <= 16
