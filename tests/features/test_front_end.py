from dataclasses import dataclass

import pytest
import torch

from asr.data.batch import Padded
from asr.errors import UserError
from asr.features import FrontEnd, FrontEndSettings, augment, fbank, mlperf_fbank
from asr.features.augment import AugmentSettings
from asr.features.fbank import FeatureSettings
from asr.features.front_end import TrainingFrontEnd
from asr.ops import resample
from asr.ops.transfer import tensors_in

EVERYTHING = dict(speed=0.15, frequency_warp=0.1, frequency_masks=2, time_masks=2)
CASES = {
    "cached": (FeatureSettings(num_mel_bins=20), AugmentSettings(**EVERYTHING)),
    "seven speeds": (FeatureSettings(num_mel_bins=20, train_from="audio"), AugmentSettings(**EVERYTHING)),
    "mlperf": (
        FeatureSettings(num_mel_bins=20, train_from="audio", kind="mlperf"),
        AugmentSettings(**EVERYTHING, any_speed=True, round_time_masks=True),
    ),
}


def inputs_for(features):
    generator = torch.Generator().manual_seed(0)
    if features.train_from == "audio":
        return Padded.of([torch.randn(size, generator=generator) / 10 for size in (9000, 4001, 7333)])
    return Padded.of([torch.randn(size, 20, generator=generator) for size in (57, 25, 46)])


@pytest.mark.parametrize("case", CASES)
def test_the_draws_hold_the_lengths_and_all_that_goes_to_the_device(case, monkeypatch):
    front_end, inputs, sent = TrainingFrontEnd(*CASES[case]), inputs_for(CASES[case][0]), []
    for module in augment, fbank, mlperf_fbank, resample:
        monkeypatch.setattr(module, "to_device", lambda tensor, _: sent.append(tensor) or tensor)
    draws = front_end.draw(inputs.lengths, 7)
    assert not sent
    features = front_end(inputs, 7, draws)
    assert len(sent) >= 5 and torch.equal(features.lengths, draws.lengths)
    for tensor in sent:
        assert any(held.dtype == tensor.dtype and torch.equal(held, tensor) for held in tensors_in(draws))
    assert torch.equal(features.values, front_end(inputs, 7).values)


@pytest.mark.parametrize("case", ["seven speeds", "mlperf"])
def test_the_rounded_up_shapes_of_a_gpu_change_nothing(case, monkeypatch):
    front_end, inputs = TrainingFrontEnd(*CASES[case]), inputs_for(CASES[case][0])
    exact = front_end(inputs, 3)
    for module in augment, fbank, mlperf_fbank:
        monkeypatch.setattr(module, "padded_length", lambda length, _: length + 13)
    torch.testing.assert_close(front_end(inputs, 3).values, exact.values, atol=1e-3, rtol=0)


def test_without_randomness_the_seed_does_not_matter():
    features = CASES["mlperf"][0]
    inputs, plain = inputs_for(features), TrainingFrontEnd.without_randomness(features)
    dithered = TrainingFrontEnd(features, AugmentSettings())
    assert torch.equal(plain(inputs, 1).values, plain(inputs, 2).values)
    assert not torch.equal(dithered(inputs, 1).values, dithered(inputs, 2).values)


class Chunks(FrontEnd):
    def output_lengths(self, samples):
        return samples // 320

    def forward(self, audio, samples, seed=0):
        self.convolution_precision = torch.backends.cudnn.conv.fp32_precision
        return audio.unfold(1, 320, 320), self.output_lengths(samples)


@dataclass(frozen=True)
class ChunkSettings(FrontEndSettings):
    frame_shift: float = 0.02
    dimension: int = 320

    def build(self):
        return Chunks()


def test_an_own_front_end_is_augmented_and_runs_without_tf32():
    settings = ChunkSettings(train_from="audio")
    front_end, audio = TrainingFrontEnd(settings, AugmentSettings(frequency_masks=2)), inputs_for(settings)
    features = front_end(audio, 1)
    assert front_end.frame_shift == 0.02 and features.lengths.tolist() == [28, 12, 22]
    assert 0 < (features.values != audio.values.unfold(1, 320, 320)).float().mean() <= 0.3
    assert torch.backends.cudnn.conv.fp32_precision == "tf32" != front_end.fbank.convolution_precision


def test_a_front_end_must_state_its_frame_shift():
    @dataclass(frozen=True)
    class Unstated(FrontEndSettings):
        dimension: int = 320

        def build(self):
            return Chunks()

    with pytest.raises(UserError, match="frame_shift is missing: give Unstated a field"):
        Unstated()


def test_the_cache_knows_the_filter_bank_as_the_release_did_and_other_front_ends_by_class():
    released = dict(sample_rate=16000, num_mel_bins=80, low_freq=20.0, high_freq=-400.0, kind="kaldi", trim_db=None)
    assert FeatureSettings(train_from="audio").cache_identity() == released

    class Changed(FeatureSettings):
        pass

    assert Changed().cache_identity() != released
