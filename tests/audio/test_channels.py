import numpy as np
import own_data
import pytest
import soundfile

from asr.audio.channels import ChannelLevels
from asr.corpora import channels
from asr.errors import UserError
from asr.inference.formats import WRITERS, NamedFile
from asr.inference.sides import join_sides
from asr.inference.transcript import Transcript, Word

RATE = 8000


def speaking(*spans, gain=1.0, seed=0):
    """Five seconds of a quiet line, with a voice during these spans."""
    times = np.arange(5 * RATE) / RATE
    is_voice = sum(((start <= times) & (times < end) for start, end in spans), np.zeros(len(times)))
    return np.random.default_rng(seed).normal(0, 2e-4 + 0.1 * gain * is_voice)


LEFT, RIGHT = speaking((0.2, 1), (3.2, 4)), speaking((1.5, 2.5), (3.5, 4.5), seed=1)


def levels_of(*samples):
    return ChannelLevels(np.array_split(np.stack(samples, 1), 7), RATE, len(samples))


@pytest.mark.parametrize(
    ("samples", "sides"),
    [
        ((LEFT, RIGHT), [0, 1]),
        ((LEFT, 0.1 * RIGHT), [0, 1]),
        ((LEFT + 0.05 * RIGHT, RIGHT + 0.05 * LEFT), [0, 1]),
        ((LEFT, 0 * LEFT, RIGHT, RIGHT), [0, 2]),
        ((LEFT, LEFT), [0]),
        ((LEFT, 3 * np.roll(LEFT, 300)), [0]),  # a second microphone
        ((LEFT + 0.5 * RIGHT, RIGHT + 0.5 * LEFT), [0]),  # two people in a room
        ((LEFT, LEFT + speaking((0, 5), gain=0.15, seed=2)), [0]),  # a noisy copy
        ((LEFT, speaking((2, 2.05), seed=2)), [0]),  # a click
        ((0 * LEFT, 0 * LEFT), [0]),
    ],
)
def test_a_side_is_a_channel_with_sound_of_its_own(samples, sides):
    assert levels_of(*samples).sides(0) == sides


def test_sides_are_joined_turn_by_turn_without_their_crosstalk():
    def words(*spans):
        return [Word(text, start, end, 1.0) for text, start, end in spans]

    left = words(("hello", 0.2, 1), ("hi", 1.5, 2.5), ("how", 3.2, 3.6), ("so", 3.6, 4))
    right = words(("hello", 0.2, 1), ("hi", 1.5, 2.5), ("well", 3.5, 4.5))
    joined = join_sides({0: left, 1: right}, levels_of(LEFT + 0.05 * RIGHT, RIGHT + 0.05 * LEFT))
    assert [f"{word.channel}{word.text}" for word in joined] == ["0hello", "1hi", "0how", "0so", "1well"]
    written = {name: write(NamedFile("a", "a"), Transcript(tuple(joined), 5)) for name, write in WRITERS.items()}
    assert [line.split()[1:5:3] for line in written["ctm"].splitlines()] == [
        ["1", "hello"], ["1", "how"], ["1", "so"], ["2", "hi"], ["2", "well"],
    ]  # fmt: skip
    assert "00:00:03,200 --> 00:00:04,000\nhow so\n" in written["srt"] and written["json"].count('"channel": 1') == 2


@pytest.fixture
def call(tmp_path):
    """Gives the channel of each utterance of a Kaldi folder with these files, and the warnings about them."""
    soundfile.write(tmp_path / "call.wav", np.stack([LEFT, RIGHT], 1), RATE)

    def read(segments="a x 0 1.2\nb y 1.3 2.7\n", reco2file=None, **settings):
        (tmp_path / "wav.scp").write_text("x call.wav\n" + ("y call.wav\n" if segments else ""))
        (tmp_path / "text").write_text("".join(f"{line[0]} one\n" for line in (segments or "x").splitlines()))
        for name, content in ("segments", segments), ("reco2file_and_channel", reco2file):
            if content:
                (tmp_path / name).write_text(content)
        survey = own_data.survey(tmp_path, tmp_path / "store", **settings)
        return [clip.channel for clip in survey.sets["train"]], " ".join(survey.warnings)

    return read


@pytest.mark.parametrize("names", ["AB", "ab", "12", "01"])
def test_reco2file_and_channel_names_the_sides(call, names):
    assert call("a x 3.5 4\nb y 3.5 4\n", "x call {}\ny call {}\n".format(*names), channel=0) == ([0, 1], "")


def test_a_segments_own_channel_comes_first(call):
    assert call("a y 0 1.2 A\nb y 1.3 2.7\n", "x call A\ny call B\n") == ([0, 1], "")


def test_faults_of_reco2file_and_channel_are_named(call):
    assert "names no channel for 1 recording(s): y" in call(reco2file="x call A\n")[1]
    with pytest.raises(UserError, match=r"reco2file_and_channel:2: 'y' must be followed"):
        call(reco2file="x call A\ny call left\n")


def test_a_segment_without_a_channel_gets_the_one_it_is_spoken_on_and_the_audio_is_read_once(call, monkeypatch):
    found = call()
    assert found[0] == [0, 1] and "10 dB louder during them: b." in found[1]
    monkeypatch.delattr(channels, "ChannelLevels")
    assert call() == found


@pytest.mark.parametrize(
    ("given", "expected", "warning"),
    [
        ({"channel": 0}, [0, 0], "silent, or over 20 dB below another: b."),
        ({"reco2file": "x call B\ny call B\n"}, [1, 1], "silent, or over 20 dB below another: a."),
        ({"reco2file": "x call A\ny call B\n", "audio_rules": 1}, [0, 0], "silent, or over 20 dB below another: b."),
        ({"segments": "a x 0 1.2\nb x 3 5\n"}, [0, 0], "about as loud: b."),
        ({"segments": None}, [0], "of whom only one is heard: x."),
    ],
)
def test_a_doubtful_channel_gets_a_warning(call, given, expected, warning):
    found, warnings = call(**given)
    assert found == expected and warning in warnings
