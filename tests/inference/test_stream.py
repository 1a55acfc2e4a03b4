import io
import json
import shutil
import sys

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import resample_poly
from support import TINY_CONFORMER, tone_recipe
from tone_support import tone_sentences, tones

from asr import Recognizer
from asr.cli import main
from asr.compose import compose
from asr.errors import UserError
from asr.scoring import read_transcripts

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stream")]

SAID = ["ONE", "GO", "TWO"]
PAUSES = (0.15, 0.1, 0.1, 0.15)
# Two utterances, with a pause of 1.5 s between them.
TALK, STARTS = tones([*SAID, "GO", "ONE"], (0.15, 0.1, 0.1, 1.5, 0.1, 0.6))


def places(home, name):
    return [f"corpus.root={home / 'corpus'}", f"cache_dir={home / 'cache'}", f"exp_dir={home / name}"]


@pytest.fixture(scope="module")
def home(streaming_run):
    folder = streaming_run.parent
    conformer = ["encoder=conformer_streaming", *TINY_CONFORMER, "model.blank_prior=null", "train.max_steps=2"]
    assert main(["run", "an4/streaming", *places(folder, "conformer"), *conformer]) == 0
    return folder


@pytest.fixture(scope="module")
def recognizer(home):
    return Recognizer(home / "run")


def streamed(recognizer, samples, size, sample_rate=16000, **options):
    stream = recognizer.stream(sample_rate, **options)
    for start in range(0, len(samples), size):
        stream.accept(samples[start : start + size])
    return stream.finish()


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def as_raw(samples):
    return (samples * 32767).astype("<i2").tobytes()


@pytest.mark.parametrize("run", ["run", "conformer"])
def test_streamed_files_have_the_decode_stages_words(home, asr_command, run):
    files = sorted((home / "corpus/wav/test").iterdir())
    expected = home / run / "decode/test/hyp.txt"
    assert asr_command("transcribe", home / run, "--stream", *files)[:2] == (0, expected.read_text())
    assert any(read_transcripts(expected).values())


@pytest.mark.parametrize("search", ["greedy", "beam"])
def test_words_appear_while_the_audio_arrives_and_utterances_end_at_pauses(home, search):
    stream = Recognizer(home / "run", [f"decode={search}"]).stream(16000)
    ended = {}
    texts = []
    for start in range(0, len(TALK), 800):
        texts.append(stream.accept(TALK[start : start + 800]).text)
        ended |= {utterance.text: (start + 800) / 16000 for utterance in stream.take_utterances()}
    assert texts[0] == "" and "ONE" in texts and "ONE GO" in texts and texts[-1] == "GO ONE"
    assert list(ended) == ["ONE GO TWO"] and STARTS[2] + 1 < ended["ONE GO TWO"] < STARTS[3]
    assert stream.finish().text == stream.finish().text == "GO ONE"


def test_words_have_their_times_in_the_stream(recognizer):
    transcript = streamed(recognizer, TALK, 4000)
    assert transcript.text == "ONE GO TWO GO ONE" and transcript.duration == round(len(TALK) / 16000, 3)
    assert [word.start for word in transcript.words] == pytest.approx(STARTS, abs=0.04)
    assert [word.end for word in transcript.words] == pytest.approx(STARTS + 0.2, abs=0.04)


@settings(max_examples=4)
@given(size=st.integers(20, 9000), sample_rate=st.sampled_from([16000, 22050, 44100]))
def test_the_transcript_does_not_depend_on_how_the_audio_is_cut(recognizer, size, sample_rate):
    samples = resample_poly(tones(SAID, PAUSES)[0], sample_rate, 16000)
    whole = streamed(recognizer, samples, len(samples), sample_rate)
    assert whole.text == "ONE GO TWO" and streamed(recognizer, samples, size, sample_rate) == whole


def test_the_transcript_so_far_does_not_depend_on_how_the_audio_was_cut(recognizer):
    clip = tones(SAID, PAUSES)[0]
    finely, coarsely = recognizer.stream(16000), recognizer.stream(16000)
    for block in np.array_split(clip, 2):
        *_, so_far = map(finely.accept, np.array_split(block, 40))
        assert so_far.words and so_far == coarsely.accept(block)


def test_a_stream_outlives_the_inference_mode_that_it_was_made_in(home):
    with torch.inference_mode():
        stream = Recognizer(home / "run", ["decode=greedy"]).stream(16000)
    stream.accept(tones(SAID, PAUSES)[0])
    assert stream.finish().text == "ONE GO TWO"


def test_two_streams_do_not_disturb_each_other(recognizer):
    clips = [tones(words, PAUSES)[0] for words in (SAID, SAID[::-1])]
    streams = [recognizer.stream(16000) for _ in clips]
    for start in range(0, len(clips[0]), 700):
        for stream, clip in zip(streams, clips, strict=True):
            stream.accept(torch.from_numpy(clip[start : start + 700]))
    assert [stream.finish() for stream in streams] == [streamed(recognizer, clip, 10**6) for clip in clips]


def test_neither_the_level_nor_digital_silence_changes_the_words(recognizer):
    clip = tones(SAID, PAUSES)[0]
    for samples in clip / 30, np.pad(clip, 12000):
        assert streamed(recognizer, samples, 4000).text == "ONE GO TWO"


@pytest.mark.parametrize("search", ["greedy", "beam"])
def test_speech_without_a_pause_is_divided_between_words_and_loses_none(home, monkeypatch, search):
    monkeypatch.setattr("asr.search.beam._HORIZON", 25)
    monkeypatch.setattr("asr.inference.stream_utterances.LONGEST_SECONDS", 2.0)
    samples, starts = tones(SAID * 6, [0.15] * 19)
    stream = Recognizer(home / "run", [f"decode={search}"]).stream(16000)
    stream.accept(samples)
    words = stream.finish().words
    utterances = stream.take_utterances()
    assert [word.text for word in words] == SAID * 6 and sum((each.words for each in utterances), ()) == words
    assert [word.start for word in words] == pytest.approx(starts, abs=0.06)
    assert max(each.words[-1].end - each.words[0].start for each in utterances) <= (2 if search == "greedy" else 3)
    assert stream.finish().words == ()


def test_hotwords_hold_for_one_stream_or_call(home):
    recognizer = Recognizer(home / "conformer")
    clip = tones(SAID, PAUSES)[0]
    plain = streamed(recognizer, clip, 4000).text
    for word in "ONE", "TWO":
        favoured = streamed(recognizer, clip, 4000, hotwords=[word]).text
        assert favoured.count(word) > len(favoured.split()) / 2
        assert recognizer.transcribe(clip, 16000, hotwords=[word]).text == favoured
    assert streamed(recognizer, clip, 4000).text == plain


def test_wrong_input_is_refused_and_leaves_the_stream_as_it_was(recognizer):
    clip = tones(SAID, PAUSES)[0]
    stream = recognizer.stream(16000)
    stream.accept(clip[:5000])
    faults = {"not finite": np.append(clip, np.nan), "one channel": np.zeros((99, 2)), "not bytes": b"ab"}
    for message, samples in faults.items():
        with pytest.raises(UserError, match=message):
            stream.accept(samples)
    stream.accept([])
    stream.accept(clip[5000:])
    assert stream.finish() == streamed(recognizer, clip, 10**6)
    with pytest.raises(UserError, match="is finished"):
        stream.accept(clip)
    with pytest.raises(UserError, match="sample rate 0"):
        recognizer.stream(0)
    assert recognizer.stream(16000).finish().text == ""


def test_a_model_that_cannot_stream_says_so(home, asr_command, capsys):
    assert main(tone_recipe(home, "train.max_steps=1", exp="offline")) == 0
    clip = next((home / "corpus/wav/test").iterdir())
    status, _, err = asr_command("transcribe", home / "offline", clip, "--stream")
    assert status == 2 and "cannot stream: its encoder needs the whole utterance" in err
    with pytest.raises(UserError, match="chunk is only for a streaming encoder"):
        Recognizer(home / "offline", ["encoder.chunk=4"])
    for run in "run", "conformer":
        with pytest.raises(UserError, match="chunk=0 stands for whole utterances"):
            Recognizer(home / run, ["encoder.chunk=0"]).stream(16000)
    for source in "offline", "conformer":
        compose("an4/streaming", [*places(home, "tuned"), f"train.init_from={home / source}"])
        assert ("will not stream" in capsys.readouterr().err) == (source == "offline")


def test_standard_input_gives_a_line_for_each_utterance(home, asr_command, monkeypatch):
    pipe_in(monkeypatch, as_raw(TALK) + b"x")
    status, out, err = asr_command("transcribe", home / "run", "--stream", "-")
    assert (status, out) == (0, "stdin-000001 ONE GO TWO\nstdin-000002 GO ONE\n")
    assert "in the middle of a sample" in err


def test_standard_input_gives_guesses_before_each_final_result(home, asr_command, monkeypatch):
    pipe_in(monkeypatch, as_raw(np.repeat(TALK, 3)))
    options = ["--stream", "--format=json", "--partial", "--sample-rate=48000", "--pause-seconds=3"]
    *guesses, last = map(json.loads, asr_command("transcribe", home / "run", *options)[1].splitlines())
    assert last["final"] and last["text"] == "ONE GO TWO GO ONE"
    assert len(guesses) >= 5 and not any(guess["final"] for guess in guesses)


def test_an_interrupt_prints_the_words_so_far(home, asr_command, monkeypatch):
    class Interrupted(io.BytesIO):
        def read1(self, size):
            data = super().read1(size)
            if not data:
                raise KeyboardInterrupt
            return data

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Interrupted(as_raw(TALK[:24000]))))
    assert asr_command("transcribe", home / "run", "--stream", "-")[:2] == (1, "stdin-000001 ONE GO TWO\n")


@pytest.mark.parametrize(
    ("words", "data", "message"),
    [
        ("--stream -", b"RIFF....WAVE", "holds a WAV file"),
        ("--stream -", b"", "holds no audio"),
        ("-", b"", "only be read with --stream"),
        ("--stream - a.wav", b"", "together with files"),
        ("--stream - --channel 0", b"", "--channel is for files"),
        ("--stream - --partial", b"", "needs --format json"),
        ("--stream - --pause-seconds 0", b"", "--pause-seconds"),
        ("--stream a.wav --sample-rate 8000", b"", "only for standard input"),
    ],
)
def test_a_wrong_use_of_standard_input_is_named(home, asr_command, monkeypatch, words, data, message):
    pipe_in(monkeypatch, data)
    status, out, err = asr_command("transcribe", home / "run", *words.split())
    assert (status, out) == (2, "") and message in err


def test_eval_reports_the_delay_that_a_listener_sees(home, recognizer, asr_command, tmp_path):
    samples, starts = tones(SAID, (0.15, 0.1, 0.1, 0.6))
    (tmp_path / "talk").mkdir()
    soundfile.write(tmp_path / "talk/a.wav", samples, 16000, "FLOAT")
    (tmp_path / "talk/a.txt").write_text(" ".join(SAID))
    stream = recognizer.stream(16000)
    counts = [len(stream.accept(samples[start : start + 40]).words) for start in range(0, len(samples), 40)]
    delays = (np.searchsorted(counts, [1, 2, 3]) + 1) * 40 / 16000 - (starts + 0.2)
    status, out, _ = asr_command("eval", home / "run", tmp_path / "talk", "--out", tmp_path / "out")
    figures = json.loads((tmp_path / "out/results.json").read_text())["talk"]["streaming"]
    assert status == 0 and "80 + 128" in out
    assert figures["word_delay_seconds"]["mean"] == pytest.approx(delays.mean(), abs=0.025)
    assert figures["last_word_delay_seconds"]["median"] == pytest.approx(delays[-1], abs=0.025)
    assert figures["real_time_factor"] > 0


def test_eval_compares_the_chunks_of_one_conformer(home, asr_command, tmp_path):
    run = shutil.copytree(home / "conformer", tmp_path / "run")
    status, out, err = asr_command("eval", run, "test", "-m", "encoder.chunk=0,2,16")
    assert status == 0, err
    entries = [json.loads((run / f"eval/encoder.chunk={n}/results.json").read_text())["test"] for n in (0, 2, 16)]
    assert [entry.get("streaming", {}).get("chunk_seconds") for entry in entries] == [None, 0.08, 0.64]
    assert "test encoder.chunk=16" in out


def test_the_recipe_for_own_data_sizes_a_streaming_conformer(tmp_path):
    for number, (words, samples) in enumerate(tone_sentences(30)):
        soundfile.write(tmp_path / f"{number}.wav", samples, 16000)
        (tmp_path / f"{number}.txt").write_text(" ".join(words))
    paths = [f"corpus.train={tmp_path}", f"cache_dir={tmp_path / '.cache'}", f"exp_dir={tmp_path / '.run'}"]
    encoder = compose("custom/streaming", paths).encoder
    assert (encoder.chunk, encoder.width, encoder.attention_reach) == (7, 96, 16)
