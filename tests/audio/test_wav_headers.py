import io
import json
import os

import numpy as np
import own_data
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from own_data import speak

from asr.audio.faults import AudioFault
from asr.audio.probe import probe_file
from asr.audio.recordings import open_file
from asr.data.manifests import read_recordings

SAMPLES = np.random.default_rng(0).integers(-(2**15), 2**15, (4000, 2), np.int16)
LIST = b"LIST\x10\0\0\0INFOISFT\4\0\0\0rec\0"
TAILS = [b"", LIST, LIST + b"cue \4\0\0\0\0\0\0\0", b"TAG" + b"title".ljust(125)]


def wav(samples=SAMPLES, subtype="PCM_16", kind="WAV"):
    soundfile.write(file := io.BytesIO(), samples, 8000, subtype, format=kind)
    return file.getvalue()


def stating(content, size):
    """The same file with another size of its samples in the header."""
    if content.startswith(b"RF64"):
        return content[:28] + size.to_bytes(8, "little") + content[36:]
    at = content.index(b"data") + 4
    return content[:at] + size.to_bytes(4, "little") + content[at + 4 :]


def probed(folder, content):
    (folder / "a.wav").write_bytes(content)
    probe = probe_file(str(folder / "a.wav"), folder / "copy")
    return probe, soundfile.read(probe.path, dtype="int16")[0]


@given(
    st.integers(0, 3900),
    st.sampled_from([("PCM_16", 4, "WAV"), ("PCM_24", 6, "WAVEX"), ("ULAW", 2, "WAV"), ("PCM_16", 4, "RF64")]),
    st.sampled_from(TAILS),
)
def test_audio_beyond_the_stated_length_is_read_without_the_metadata_behind_it(tmp_path, stated, layout, tail):
    subtype, frame_bytes, kind = layout
    whole = wav(SAMPLES, subtype, kind)
    probe, samples = probed(tmp_path, stating(whole, stated * frame_bytes) + tail)
    assert np.array_equal(samples, soundfile.read(io.BytesIO(whole), dtype="int16")[0])
    assert probe.stated_samples == stated


@pytest.mark.parametrize(
    "tail",
    [*TAILS, b"\0", bytes(9000), b"abcd\xe8\3\0\0" + b"x" * 1000, b"ID3\3" + b"x" * 1000, b"LIST\0\0\1\0" + b"x" * 999],
    ids=lambda tail: repr(tail[:4]),
)
def test_metadata_and_padding_are_not_taken_for_audio(tmp_path, tail):
    probe, samples = probed(tmp_path, wav() + tail)
    assert (probe.path, probe.stated_samples) == (str(tmp_path / "a.wav"), None) and np.array_equal(samples, SAMPLES)


def test_files_that_were_joined_with_cat_are_read_whole(tmp_path):
    _, samples = probed(tmp_path, wav(SAMPLES[:1000]) + LIST + wav(SAMPLES[1000:1500]) + wav(SAMPLES[1500:]))
    assert np.array_equal(samples, SAMPLES)


@pytest.fixture
def data(tmp_path):
    """Three files of 2 s by their content or their header, of which two are wrong."""
    for name in "long", "right", "short":
        speak(tmp_path / f"data/{name}.wav", word_seconds=2).with_suffix(".txt").write_text("one")
    os.truncate(tmp_path / "data/long.wav", 44 + 2 * (32000 - 1088))
    short = tmp_path / "data/short.wav"
    short.write_bytes(stating(short.read_bytes(), 16000))
    return tmp_path / "data"


def test_wrong_headers_are_kept_and_counted_in_the_data_report(data, tmp_path, asr_command):
    sets = f"corpus.dev={data}", f"corpus.test={data}"
    status, _, err = asr_command(*own_data.command(tmp_path, "rnnt", *sets, *own_data.TINY, "--stop-stage=lang"))
    assert status == 0, err
    report = json.loads((tmp_path / "run/data_report.json").read_text())
    assert report["sets"]["train"]["kept"] == 3
    assert report["sets"]["train"]["hours"] == pytest.approx(5.932 / 3600, abs=1e-6)
    for text in err, str(report["warnings"]), (tmp_path / "run/data_report.txt").read_text():
        assert "long.wav (by 68 ms)" in text and "short.wav (2.00 s, not 0.50 s)" in text and "right.wav" not in text


def test_the_first_rules_give_the_data_that_a_released_run_began_with(data, tmp_path):
    clips = own_data.clips(data, tmp_path / "store", audio_rules=1, skip_bad=True)
    assert [(clip.probe.path, clip.duration) for clip in clips] == [
        (f"{data}/right.wav", 2),
        (f"{data}/short.wav", 0.5),
    ]


def test_a_stored_probe_that_believed_the_header_is_not_used(data, tmp_path):
    own_data.survey(data, tmp_path / "store")
    (index,) = (tmp_path / "store").glob("*.json")
    probes = {name: fields[:-1] for name, fields in json.loads(index.read_text())["probes"].items()}
    probes[f"{data}/short.wav"][1:] = f"{data}/short.wav", 1, 16000, 8000, 0
    del probes[f"{data}/long.wav"]
    index.write_text(json.dumps(probes))
    assert [clip.duration for clip in own_data.clips(data, tmp_path / "store")] == [1.932, 2, 2]


def test_transcribing_and_a_corpus_class_name_them_too(data, monkeypatch):
    warnings = []
    for module in "asr.audio.recordings", "asr.data.manifests":
        monkeypatch.setattr(f"{module}.warn", warnings.append)
    with open_file(data / "short.wav") as recording:
        assert sum(map(len, recording.channel(None))) == 32000
    assert len(read_recordings(sorted(data.glob("*.wav")))) == 3
    assert [name in each for name, each in zip(("short", "long", "short"), warnings, strict=True)] == [True] * 3


def test_a_file_that_lacks_more_than_a_tenth_of_a_second_is_refused(data, tmp_path):
    os.truncate(data / "right.wav", 44 + 2 * (32000 - 1601))
    with pytest.raises(AudioFault, match="cut short"):
        probe_file(str(data / "right.wav"), tmp_path / "copy")
