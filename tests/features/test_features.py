import kaldi_native_fbank
import lhotse
import numpy as np
import pytest
import soundfile
import torch
import torchaudio

from asr.audio.segments import read_audio
from asr.data.batch import Padded
from asr.data.utterance import Utterance
from asr.errors import UserError
from asr.features.augment import AugmentSettings, FrequencyWarp, SpecAugment, SpeedPerturbation, TimeStretch
from asr.features.fbank import Fbank, FeatureSettings


def sherpas_features(audio, rate, bins):
    """kaldi-native-fbank is the library inside sherpa-onnx, here with the options that sherpa-onnx sets."""
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither, options.frame_opts.snip_edges, options.frame_opts.samp_freq = 0, False, rate
    options.mel_opts.num_bins, options.mel_opts.high_freq = bins, -400
    fbank = kaldi_native_fbank.OnlineFbank(options)
    fbank.accept_waveform(rate, audio.tolist())
    fbank.input_finished()
    return np.array([fbank.get_frame(i) for i in range(fbank.num_frames_ready)]).reshape(-1, bins)


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(("rate", "bins"), [(16000, 80), (8000, 40), (22050, 80)])
def test_a_ragged_batch_matches_sherpa_onnxs_features(rate, bins):
    clips = [torch.randn(size) / 10 + 0.05 for size in (16000, 640, 0, 79, 130, 5041)] + [torch.zeros(800)]
    audio = Padded.of(clips)
    features, frames = Fbank(FeatureSettings(rate, bins))(audio.values, audio.lengths)
    for clip, matrix, count in zip(clips, features, frames, strict=True):
        np.testing.assert_allclose(matrix[:count], sherpas_features(clip, rate, bins), atol=5e-3)


def test_the_defaults_match_lhotses():
    audio = torch.randn(1, 12345) / 10
    features, _ = Fbank(FeatureSettings())(audio, torch.tensor([12345]))
    np.testing.assert_allclose(features[0], lhotse.Fbank().extract(audio.numpy(), 16000), atol=1e-3)


def test_speed_perturbation_is_torchaudios_for_each_utterance():
    clips = [torch.randn(size) for size in range(1000, 3000, 50)]
    audio, perturbation, speeds = Padded.of(clips), SpeedPerturbation(0.15), set()
    out = perturbation(audio, perturbation.draw(audio.lengths, generator()))
    for clip, row, size in zip(clips, out.values, out.lengths.tolist(), strict=True):
        speeds.add(percent := round(100 * len(clip) / size))
        torch.testing.assert_close(
            row[:size], torchaudio.functional.resample(clip, percent, 100)[:size], atol=1e-4, rtol=0
        )
    assert speeds == {85, 90, 95, 100, 105, 110, 115}


def test_stretching_is_linear_interpolation():
    clips = [torch.randn(size, 3) for size in (100, 100, 100, 40, 2, 1)]
    features = Padded.of(clips)
    out = TimeStretch.draw(features.lengths, 0.15, generator()).apply(features)
    assert len(set(out.lengths[:3].tolist())) > 1 and all(86 <= size <= 118 for size in out.lengths[:3])
    for clip, row, size in zip(clips, out.values, out.lengths.tolist(), strict=True):
        expected = torch.nn.functional.interpolate(clip.T[None], size, mode="linear", align_corners=True)[0].T
        torch.testing.assert_close(row[:size], expected, atol=1e-4, rtol=0)


def test_warping_scales_the_mel_axis():
    ramps = FrequencyWarp.draw(50, 0.1, generator()).apply(Padded.of([torch.arange(40.0).expand(5, 40)] * 50)).values
    slopes = ramps[:, :, 1:2]
    torch.testing.assert_close(ramps, (slopes * torch.arange(40)).clamp(max=39))
    assert 0.9 <= slopes.min() < 0.93 and 1.07 < slopes.max() <= 1.1


def test_masks_hold_the_mean_and_keep_to_their_limits():
    features = Padded.of([torch.randn(size, 40) + 5 for size in [200, 50] * 100])
    settings = AugmentSettings(
        frequency_masks=1, frequency_mask_share=0.2, time_masks=1, time_mask_share=0.1, time_mask_frames=12
    )
    masked = SpecAugment.draw(features.lengths, 40, settings, generator()).apply(features).values
    changed = masked != features.values
    spans = changed.all(2).sum(1)
    assert set(changed.all(1).sum(1).tolist()) == set(range(9))
    assert (spans[::2].max(), spans[1::2].max()) == (12, 5) and not changed[1::2, 50:].all(2).any()
    means = features.values.sum(1, keepdim=True) / features.lengths[:, None, None]
    torch.testing.assert_close(masked, torch.where(changed, means, features.values))


def test_audio_is_cut_and_resampled(tmp_path):
    tone = np.sin(2 * np.pi * 441 * np.arange(16000) / 8000) / 2
    soundfile.write(tmp_path / "a.flac", np.stack([tone, -tone], 1), 8000)
    audio = read_audio(Utterance("a", "", "s", str(tmp_path / "a.flac"), start=0.5, duration=1.0), 16000)
    expected = np.sin(2 * np.pi * 441 * (0.5 + np.arange(16000) / 16000)) / 2
    np.testing.assert_allclose(audio[50:-50], expected[50:-50], atol=2e-3)
    with pytest.raises(UserError, match=r"a\.flac.*ends after 2\.00 of 3\.00 s"):
        read_audio(Utterance("a", "", "s", str(tmp_path / "a.flac"), 0.0, 3.0), 16000)
