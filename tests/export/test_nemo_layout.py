import functools
import stat

import kaldi_native_fbank as knf
import numpy as np
import onnx
import pytest
import torch
from parakeet_support import imported_parakeet
from support import TINY

from asr.export.nemo_features import NemoFeatures
from asr.families.trained import TrainedRun
from asr.features.fbank import FeatureSettings
from asr.scoring import score
from asr.search import greedy_search

MLPERF = "model=mlperf features=mlperf model.width=8 model.predictor_width=8 model.joint_width=16"
PARAKEET_FEATURES = "features.kind=parakeet features.low_freq=0 features.high_freq=0"


def noises(sizes, rate=16000):
    """Noise whose loudness and colour change every 50 ms."""
    draw = np.random.default_rng(0)

    def burst():
        return np.convolve(draw.normal(0, draw.uniform(0.02, 0.2), rate // 20), draw.normal(0, 0.4, 6), "same")

    return [np.concatenate([burst() for _ in range(size)]).astype(np.float32) for size in sizes]


@functools.cache
def conversion_of(settings, for_ctc):
    return NemoFeatures(settings, settings.sample_rate / 2 - (0 if for_ctc else 400))


def converted(settings, clip, for_ctc=False):
    """The features that the graph makes of a clip. sherpa-onnx computes its own with the same library."""
    conversion = conversion_of(settings, for_ctc)
    options = knf.FbankOptions()
    frames, mels = options.frame_opts, options.mel_opts
    frames.samp_freq, frames.dither, frames.snip_edges, frames.remove_dc_offset = settings.sample_rate, 0, False, False
    frames.window_type, mels.high_freq = ("hann", 0) if for_ctc else ("povey", -400)
    mels.num_bins, mels.low_freq, mels.is_librosa = conversion.bins, 0, True
    bank = knf.OnlineFbank(options)
    bank.accept_waveform(settings.sample_rate, clip)
    bank.input_finished()
    theirs = torch.tensor(np.stack([bank.get_frame(frame) for frame in range(bank.num_frames_ready)]))
    return conversion(theirs.T[None], torch.tensor([len(theirs)]))


@pytest.mark.parametrize(
    ("settings", "late_samples", "tolerance"),
    [
        (FeatureSettings(), 0, 0.06),
        (FeatureSettings(8000, num_mel_bins=23), 0, 0.06),
        (FeatureSettings(22050, num_mel_bins=40, low_freq=100, high_freq=4000), 0, 0.06),
        (FeatureSettings(num_mel_bins=128, low_freq=0, high_freq=0, kind="parakeet"), 80, 0.2),
        (FeatureSettings(low_freq=0, high_freq=0, kind="mlperf"), 80, 0.2),
    ],
)
def test_the_estimated_features_are_near_the_models_own(settings, late_samples, tolerance):
    (clip,) = noises([30], settings.sample_rate)
    found, _ = converted(settings, clip)
    # Kaldi's windows lie half a shift later than the others.
    own, (frames,) = settings.build()(torch.tensor(clip[None, late_samples:]), torch.tensor([len(clip) - late_samples]))
    assert (found[0, 2 : frames - 2] - own[0, 2 : frames - 2]).abs().mean() < tolerance


@torch.no_grad()
def greedy_words(run, clips, max_symbols):
    trained = TrainedRun(run, ["device=cpu"])
    lang, model, _ = trained.load()
    transcripts = []
    for clip in clips:
        enc, frames, _ = model.encode(*converted(trained.settings.features, clip))
        (tokens,) = greedy_search(model, enc, frames, max_symbols, trained.settings.decode.blank_penalty)
        transcripts.append(lang.units.decode(tokens))
    return transcripts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "max_symbols"),
    [
        (f"{MLPERF} decode.blank_penalty=-0.5", 10),
        (" ".join([*TINY, PARAKEET_FEATURES]), 1),
        (" ".join([*TINY, "model.durations=[0,1,3]"]), 5),
    ],
)
def test_sherpa_onnx_searches_as_we_do(untrained, sherpa, overrides, max_symbols):
    clips = noises((1, 3, 6, 20, 41, 9, 14, 2, 30))
    enlarged = ("weight_ih", "weight_hh", "predictor.affine.weight")
    for _ in range(30):  # many random models say one thing or nothing, which would prove little
        run = untrained(*overrides.split(), enlarged=enlarged)
        ours = greedy_words(run, clips, max_symbols)
        if varied := len({word for words in ours for word in words}) > 2:
            break
    assert varied and sherpa(run, [clips[0][:0], *clips]) == [[], *ours]


def letters(words):
    return "".join(map("".join, words))


@pytest.mark.slow
def test_an_imported_tdt_comes_through_with_its_credit_and_weights_of_any_size(sherpa, tmp_path, monkeypatch):
    run, clips, out = imported_parakeet(tmp_path), noises((6, 20, 41, 90)), tmp_path / "l'export (é)"
    ours = greedy_words(run, clips, 5)
    monkeypatch.setattr("asr.export.tracing._MOST_BYTES_INSIDE", 20_000)
    assert len(set(letters(ours))) > 1 and sherpa(run, clips) == ours
    assert (out / "encoder.weights").stat().st_mode & stat.S_IROTH == (
        out / "encoder.onnx"
    ).stat().st_mode & stat.S_IROTH
    facts = {fact.key: fact.value for fact in onnx.load(out / "encoder.onnx").metadata_props}
    assert "tiny-parakeet" in facts["source"] and facts["source_licence"] == "cc-by-4.0"
    assert facts["source"] in (notice := (out / "NOTICE.txt").read_text()) and "Licence: cc-by-4.0" in notice

    monkeypatch.undo()
    rounded = sherpa(run, clips, options=["--int8"])
    assert score({"all": list(letters(ours))}, {"all": list(letters(rounded))}).rate < 30
    assert not (out / "encoder.weights").exists()


@pytest.mark.slow
def test_an_imported_ctc_model_comes_through(sherpa, tmp_path):
    # sherpa-onnx leaves out a last frame of less than 80 ms.
    run, clips = imported_parakeet(tmp_path, "ctc"), noises((8, 24, 40, 16))
    trained = TrainedRun(run, ["device=cpu"])
    lang, model, _ = trained.load()
    ours = []
    for clip in clips:
        logits, (frames,) = model(*converted(trained.settings.features, clip, for_ctc=True))
        tokens = logits[0, :frames].argmax(1).unique_consecutive()
        ours.append(lang.units.decode(tokens[tokens > 0].tolist()))
    assert len(set(letters(ours))) > 3 and sherpa(run, [clips[0][:0], *clips]) == [[], *ours]
