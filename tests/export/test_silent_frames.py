import numpy as np
import pytest
import torch

from asr.data.batch import Padded
from asr.export.silent_frames import frames_before_zeros, without_silent_frames
from asr.features.fbank import FeatureSettings

SHERPA_PADDING = -23.025851


def spoken(pause_seconds):
    draw = np.random.default_rng(0)
    sound = np.pad(draw.normal(0, 0.2, 8000), round(pause_seconds * 16000))
    return sound + draw.normal(0, 0.002, len(sound))


def features_of(*clips):
    audio = Padded.of([torch.from_numpy(clip).float() for clip in clips])
    features, lengths = FeatureSettings(num_mel_bins=20).build()(audio.values, audio.lengths)
    is_padding = torch.arange(features.shape[1]) >= lengths[:, None]
    return features.masked_fill(is_padding[:, :, None], SHERPA_PADDING), lengths


def test_clips_without_zeros_or_with_nothing_else_are_untouched():
    given = features_of(spoken(0.2), spoken(0), np.zeros(3000), spoken(0)[:100], spoken(0)[:10])
    torch.testing.assert_close(without_silent_frames(*given), given, atol=0, rtol=0)


@pytest.mark.parametrize(("before", "after"), [(1600, 0), (0, 80000), (4800, 1600)])
def test_zeros_at_the_ends_leave_the_frames_of_the_plain_clip(before, after):
    plain = spoken(0.2)
    given, _ = features_of(plain)
    features, lengths = without_silent_frames(*features_of(np.pad(plain, (before, after)), spoken(0.3)))
    assert lengths.tolist() == [90, 110]
    torch.testing.assert_close(features[0, 1:89], given[0, 1:89])  # the outermost windows reach beyond the clip


def test_zeros_inside_go_and_gated_ends_become_room_tone():
    gated = np.pad(np.insert(spoken(0.05), [4000] * 16000, 0), 16000)
    features, lengths = without_silent_frames(*features_of(gated, spoken(1.5)))
    levels = features[0, : lengths[0]].mean(1)
    room = features_of(spoken(0.2))[0][0, :15].mean().item()
    assert lengths[0] == pytest.approx(15 + 50 + 15, abs=2)
    assert torch.cat([levels[:8], levels[-8:]]).tolist() == pytest.approx([room] * 16, abs=0.5)


@pytest.mark.parametrize("loudness", [0.001, 0.1])
def test_the_frames_before_appended_zeros_are_mostly_the_audios_own(loudness):
    front_end, samples = FeatureSettings().build(), torch.arange(1600, 1760)
    audio = loudness * torch.randn(len(samples), 2400) * (torch.arange(2400) < samples[:, None])
    features, _ = front_end(audio, torch.full_like(samples, 2400))
    errors = frames_before_zeros(features) - front_end.output_lengths(samples)
    assert errors.abs().max() <= 1 and (errors == 0).float().mean() > 0.85  # a fixed margin gets 0.76
