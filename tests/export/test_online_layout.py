import numpy as np
import onnx
import pytest
from support import TINY_CONFORMER
from tone_support import tone_sentences

from asr import Recognizer
from asr.models.encoders.streaming_tdnnf import StreamingTdnnfEncoder

TINY_TDNNF = [
    "encoder=tdnnf_streaming",
    "encoder.width=16",
    "encoder.bottleneck=8",
    "encoder.dilations=[1,2]",
    "encoder.look_ahead=2",
]


def share_of_equal(transcripts, others):
    return np.mean([words == other for words, other in zip(transcripts, others, strict=True)])


def facts_of(graph):
    return {fact.key: fact.value for fact in onnx.load(graph).metadata_props}


@pytest.mark.slow
@pytest.mark.xdist_group("stream")
def test_sherpa_onnx_streams_a_trained_model_and_gives_our_transcripts(streaming_run, sherpa):
    said, clips = zip(*list(tone_sentences(200))[100:], strict=True)  # the model has heard the first hundred
    recognizer = Recognizer(streaming_run, ["decode=greedy"])
    ours = [recognizer.transcribe(clip, 16000, stream=True).text.split() for clip in clips]
    assert share_of_equal(ours, said) > 0.5
    assert share_of_equal(sherpa(streaming_run, clips), ours) >= 0.98


@pytest.mark.slow
def test_a_conformer_is_exported_for_any_chunk_or_for_whole_utterances(untrained, asr_command, tmp_path):
    enlarged = tuple(f"{layer}.weight" for layer in ("convolution", "pointwise", "merge", "query", "key"))
    run = untrained("encoder=conformer_streaming", *TINY_CONFORMER, enlarged=enlarged)
    status, code, err = asr_command("export", run, tmp_path / "out", "encoder.chunk=5", "--int8")
    assert status == 0 and "OnlineRecognizer" in code, err
    assert facts_of(tmp_path / "out/encoder.int8.onnx")["decode_chunk_len"] == "20"
    status, code, err = asr_command("export", run, tmp_path / "out", "encoder.chunk=0")
    assert status == 0 and "OfflineRecognizer" in code, err


def test_a_step_that_forgets_its_past_is_not_exported(untrained, asr_command, tmp_path, monkeypatch):
    run, step = untrained(*TINY_TDNNF), StreamingTdnnfEncoder.step

    def forgetful(self, features, lengths, state):
        return step(self, features, lengths, [*state[:-1], 0 * state[-1]])

    monkeypatch.setattr(StreamingTdnnfEncoder, "step", forgetful)
    status, _, err = asr_command("export", run, tmp_path / "out")
    assert status == 2 and "differs from torch" in err and not (tmp_path / "out").exists()


def test_a_head_that_sherpa_onnx_cannot_stream_is_exported_whole_with_a_warning(untrained, asr_command, tmp_path):
    run = untrained(*TINY_TDNNF, "model.monotonic=false")
    status, code, err = asr_command("export", run, tmp_path / "out")
    assert status == 0 and "OfflineRecognizer" in code and "takes whole utterances" in err
