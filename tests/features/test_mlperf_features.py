from dataclasses import replace

import numpy as np
import pytest
import torch
import torchaudio
from hypothesis import given, settings
from hypothesis import strategies as st

from asr.audio.silence import trim_silence
from asr.compose import compose
from asr.data.batch import Padded
from asr.features.augment import FreeResampling, SpecAugment
from asr.features.front_end import TrainingFrontEnd
from asr.features.mlperf_fbank import MlperfFbank
from asr.ops.resample import reference, resample

RECIPE = compose("librispeech/rnnt")
DALI_FEATURES = [[4.9939, 0.3491, -0.3219], [-0.1803, -0.371, -0.3207], [-0.3326, 0.3723, 3.5536]]
DALI_SAMPLES = [0.002, -0.4228, -0.1192]


def plain_features(clip):
    clip = clip.double()
    emphasised = clip - 0.97 * torch.cat([clip[:1], clip[:-1]])
    window = torch.tensor(np.sin(np.pi * (np.arange(320) + 0.5) / 320) ** 2)
    frames = torch.tensor(np.pad(emphasised.numpy(), 160, "reflect")).unfold(0, 320, 160)
    spectrum = np.fft.rfft((frames * window).numpy(), 512)
    filters = torchaudio.transforms.MelScale(80, 16000, n_stft=257, norm="slaney", mel_scale="slaney").fb
    logs = np.log(abs(spectrum) ** 2 @ filters.numpy())
    return (logs - logs.mean(0)) / logs.std(0)


def test_a_ragged_batch_matches_a_plain_computation():
    clips = [torch.randn(size) / 10 + 0.05 for size in (8000, 5041, 799, 800, 481)]
    audio = Padded.of(clips)
    features, frames = MlperfFbank(RECIPE.features, dither=0)(audio.values, audio.lengths)
    for clip, matrix, count in zip(clips, features, frames, strict=True):
        np.testing.assert_allclose(matrix[:count], plain_features(clip), atol=2e-3)
        assert not matrix[count:].any()


def test_a_chirp_has_the_features_that_dali_computes():
    """The values are DALI 1.53's, from the operators and arguments of MLPerf's pipeline."""
    n = np.arange(4000)
    chirp = torch.tensor(np.sin(n**2 / 2600) / 2 + (n * n % 101) / 1000).float()
    features, _ = MlperfFbank(RECIPE.features, dither=0)(chirp[None], torch.tensor([4000]))
    np.testing.assert_allclose(features[0, [0, 12, 25]][:, [0, 30, 79]], DALI_FEATURES, atol=1e-3)
    out, lengths = resample(chirp[None], torch.tensor([4000]), torch.tensor([13601 / 16000]))
    assert lengths.item() == 3401
    np.testing.assert_allclose(out[0, [1, 1000, 3400]], DALI_SAMPLES, atol=1e-3)


@pytest.mark.parametrize("dither", [0, 1e-5])
def test_silence_and_the_shortest_clips_stay_finite(dither):
    audio = Padded.of([torch.zeros(1000), *(torch.ones(size) for size in (0, 1, 2, 159, 160))])
    features, frames = MlperfFbank(RECIPE.features, dither)(audio.values, audio.lengths)
    assert frames.tolist() == [7, 0, 1, 1, 1, 2] and features.isfinite().all()
    assert features[0].square().mean() == pytest.approx(1 if dither else 0)


@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.integers(0, 300), st.sampled_from([1, 0.5]) | st.floats(0.5, 1.5)), min_size=1, max_size=3)
)
def test_resampling_matches_its_reference(device, rows):
    clips = [torch.randn(size) for size, _ in rows]
    audio, ratios = Padded.of(clips), torch.tensor([ratio for _, ratio in rows], dtype=torch.float64)
    poisoned = audio.values.masked_fill(audio.values == 0, torch.nan)
    out, lengths = resample(poisoned.to(device), audio.lengths, ratios)
    for clip, ratio, row, size in zip(clips, ratios.tolist(), out.cpu(), lengths, strict=True):
        torch.testing.assert_close(row[:size].double(), reference.resample(clip, ratio), atol=2e-5, rtol=0)
        assert not row[size:].any()


def test_a_long_tone_keeps_its_phase_at_any_speed():
    tone = torch.sin(0.3 * torch.arange(270_000, dtype=torch.float64)).float()
    out, _ = resample(tone[None], torch.tensor([len(tone)]), torch.tensor([1.1234], dtype=torch.float64))
    expected = torch.sin(0.3 * torch.arange(out.shape[1], dtype=torch.float64) / 1.1234).float()
    torch.testing.assert_close(out[0, 20:-20], expected[20:-20], atol=1e-3, rtol=0)
    audio = Padded.of([tone[:1000]] * 300)
    lengths = FreeResampling.draw(audio.lengths, 0.15, torch.Generator().manual_seed(0)).apply(audio).lengths
    assert 850 <= lengths.min() < 860 and 1140 < lengths.max() <= 1150 and len(lengths.unique()) > 150


@given(st.integers(0, 5000), st.integers(0, 3000), st.integers(0, 5000))
def test_trimming_keeps_every_window_within_60_db_of_the_loudest(before, loud, after):
    quiet = [torch.randint(-1, 2, [size]) for size in (before, after)]
    audio = torch.cat([quiet[0], torch.randint(-20000, 20000, [loud]), quiet[1]]).short()
    expected = audio
    if len(audio) > 2048:
        power = np.convolve(audio.double().square(), np.ones(2048), "valid")
        kept = np.flatnonzero(power >= 1e-6 * power.max())
        expected = audio[kept[0] : kept[-1] + 2048]
    assert torch.equal(trim_silence(audio, 60), expected)
    assert len(trim_silence(audio / 32768, 60)) == len(expected)


def test_the_masks_are_mlperfs():
    features = Padded.of([torch.randn(1090, 80)] * 400)
    one_each = replace(RECIPE.augment, frequency_masks=1, time_masks=1)
    masks = SpecAugment.draw(features.lengths, 80, one_each, torch.Generator().manual_seed(0))
    changed = masks.apply(features).values != features.values
    assert set(changed.all(1).sum(1).tolist()) == set(range(21))
    assert set(changed.all(2).sum(1).tolist()) == set(range(34))  # 0.03 × 1,090 rounds up


def test_the_front_end_follows_from_its_seed_and_takes_16_bit_audio():
    front_end = TrainingFrontEnd(RECIPE.features, RECIPE.augment)
    audio = Padded.of([torch.randint(-3000, 3000, [size]).short() for size in (16000, 9000)])
    first, again = front_end(audio, 1), front_end(Padded(audio.values / 32768, audio.lengths), 1)
    assert torch.equal(first.values, again.values) and not torch.equal(first.lengths, front_end(audio, 2).lengths)
    assert 0.1 < (first.values[0, : first.lengths[0]].abs() < 1e-5).float().mean() < 0.7
