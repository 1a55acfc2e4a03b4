"""Imported models, from the audio to the words, against the same checkpoints in transformers."""

import pytest
import torch
from parakeet_support import ARCHITECTURES, BINS, TOKENS, imported_parakeet
from torch.nn.utils.rnn import pad_sequence

from asr.data.batch import Padded
from asr.families.trained import TrainedRun

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]


def varied_clips(count):
    """Return noise whose loudness and colour change every tenth of a second, in clips of many lengths."""
    generator = torch.Generator().manual_seed(1)
    clips = []
    for length in torch.randint(1600, 24000, (count,), generator=generator).tolist():
        pitches = (2 * torch.rand(15, generator=generator)).repeat_interleave(1600)[:length]
        gains = torch.rand(15, generator=generator).repeat_interleave(1600)[:length] ** 2
        clips.append(gains * (0.5 * pitches.cumsum(0).sin() + 0.1 * torch.randn(length, generator=generator)))
    return clips


def their_words(theirs, inputs, kind):
    blank = len(TOKENS) - 1
    if kind == "ctc":
        tokens = theirs.generate(**inputs)[0].unique_consecutive()
    else:
        options = dict(decoder_start_token_id=blank, suppress_tokens=durations_of(theirs), max_new_tokens=1000)
        tokens = theirs.generate(**inputs, **options).sequences[0]
    return "".join(TOKENS[token] for token in tokens if token != blank).replace("▁", " ").split()


def durations_of(theirs):
    return list(range(len(TOKENS), theirs.joint.head.out_features)) or None


@pytest.mark.parametrize(("kind", "bias", "blank_bias"), [("tdt", False, 0.5), ("rnnt", True, 1.5), ("ctc", True, 0.5)])
@torch.no_grad()
def test_the_encoder_and_the_words_are_those_of_transformers_in_any_batch(tmp_path, kind, bias, blank_bias):
    transformers = pytest.importorskip("transformers")
    run = TrainedRun(imported_parakeet(tmp_path, kind, bias=bias, blank_bias=blank_bias), ["device=cpu"])
    lang, ours, _ = run.load()
    architecture = getattr(transformers, ARCHITECTURES[kind])
    theirs, report = architecture.from_pretrained(tmp_path / "tiny-parakeet", output_loading_info=True)
    assert not any(report.values())
    extractor = transformers.ParakeetFeatureExtractor(feature_size=BINS)
    clips = varied_clips(12)
    inputs = [extractor(clip.numpy(), sampling_rate=16000, return_tensors="pt") for clip in clips]
    expected_frames = [theirs.encoder(**each) for each in inputs]
    expected_words = [their_words(theirs, each, kind) for each in inputs]
    assert len(set(map(tuple, expected_words))) > 8

    front_end = run.settings.features.build()
    decoder = run.decoder(lang)
    for size in 1, 5, 12:
        words = []
        for start in range(0, len(clips), size):
            batch = clips[start : start + size]
            features = Padded(*front_end(pad_sequence(batch, True, 0.3), torch.tensor(list(map(len, batch)))))
            encoded = ours.encoder(features.values, features.lengths)
            for found, count, expected in zip(*encoded, expected_frames[start:], strict=False):
                assert count == expected.attention_mask.sum()
                assert (found[:count] - expected.last_hidden_state[0, :count]).abs().max() < 1e-3
            words += [each.words for each in decoder.search(ours, *decoder.run_network(ours, features), None)]
        assert words == expected_words
