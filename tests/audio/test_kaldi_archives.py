import os

import numpy as np
import own_data
import pytest
import soundfile
from own_data import speak

from asr.errors import UserError


@pytest.fixture
def folder(tmp_path):
    """A Kaldi folder whose archive holds a WAV file as `wav-copy` writes it, and a FLAC file as kaldiio does."""
    wav, flac = (speak(tmp_path / name, word).read_bytes() for name, word in (("a.wav", "one"), ("b.flac", "two go")))
    data = tmp_path / "data"
    data.mkdir()
    (data / "wav.1.ark").write_bytes(b"a " + wav + b"b AUDIO\2" + len(flac).to_bytes(2, "little") + flac + b"c \0BFM ")
    (data / "wav.scp").write_text(f"a wav.1.ark:2\nb {data}/wav.1.ark:{len(wav) + 4}\n")
    (data / "text").write_text("a one\nb two go\n")
    return data


def test_each_recording_is_read_at_its_offset_and_again_when_the_archive_changes(folder, tmp_path):
    def read():
        return [soundfile.read(clip.probe.path)[0] for clip in own_data.clips(folder, tmp_path / "store")]

    for found, name in zip(read(), ("a.wav", "b.flac"), strict=True):
        assert np.array_equal(found, soundfile.read(tmp_path / name)[0])
    with (folder / "wav.1.ark").open("r+b") as archive:
        archive.write(b"a " + speak(tmp_path / "a.wav", "go").read_bytes())
    assert np.array_equal(read()[0], soundfile.read(tmp_path / "a.wav")[0])


@pytest.mark.parametrize(
    ("offset", "fault"), [(3, "no recording begins at that offset"), (10**9, "cut short"), (-5, "holds features")]
)
def test_a_wrong_offset_is_named(folder, tmp_path, offset, fault):
    offset = offset if offset > 0 else (folder / "wav.1.ark").stat().st_size + offset
    (folder / "wav.scp").write_text(f"a wav.1.ark:2\nb wav.1.ark:{offset}\n")
    with pytest.raises(UserError, match=rf"'b': .*wav\.1\.ark:{offset}: .*{fault}"):
        own_data.clips(folder, tmp_path / "store")


def test_a_cut_archive_loses_only_the_recording_that_is_cut(folder, tmp_path):
    os.truncate(folder / "wav.1.ark", (folder / "wav.1.ark").stat().st_size - 100)
    found = own_data.survey(folder, tmp_path / "store", skip_bad=True)
    assert [clip.id for clip in found.sets["train"]] == ["a"] and "cut short" in found.set_aside["train"][0][1]


def test_a_file_whose_name_ends_like_an_offset_is_a_file(tmp_path):
    for name in "call 10.wav", "call 10:30.wav":
        speak(tmp_path / name)
    (tmp_path / "m.csv").write_text("path,text\ncall 10:30,one\n")
    assert own_data.clips(tmp_path / "m.csv", tmp_path / "store")[0].probe.path.endswith("10:30.wav")
