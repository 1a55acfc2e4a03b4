import torch
from support import assert_close
from torch.nn.utils.rnn import pad_sequence
from torchaudio.functional import preemphasis
from torchaudio.transforms import MelSpectrogram

from asr.features.fbank import FeatureSettings


def test_each_clip_of_a_ragged_batch_gets_the_log_mels_of_torchaudio():
    front_end = FeatureSettings(kind="parakeet", num_mel_bins=128, low_freq=0, high_freq=0).build()
    mel_spectrogram = MelSpectrogram(
        n_fft=512, win_length=400, hop_length=160, n_mels=128, norm="slaney", mel_scale="slaney", pad_mode="constant",
        wkwargs={"periodic": False},
    )  # fmt: skip
    lengths = [4000, 3999, 1601, 320, 160, 159, 0]
    clips = [0.1 * torch.randn(length) for length in lengths]
    clips[0][1000:2000] = 0
    features, frames = front_end(pad_sequence(clips, True, 0.5), torch.tensor(lengths))
    assert frames.tolist() == [25, 24, 10, 2, 1, 0, 0]
    for clip, found, count in zip(clips[:5], features, frames, strict=False):
        expected = (mel_spectrogram(preemphasis(clip)).T + 2**-24).log()
        assert_close(found[:count], expected[:count], 1e-3)
    assert front_end(torch.zeros(1, 100), torch.tensor([100]))[0].shape == (1, 0, 128)
