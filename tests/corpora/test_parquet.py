"""Parquet files, as Hugging Face publishes them, give the audio and the text that went into them."""

from pathlib import Path

import numpy as np
import own_data
import pyarrow
import pytest
import soundfile
from own_data import speak
from pyarrow import parquet

from asr.errors import UserError

TEXTS = {"a.wav": "one two", "b.flac": "go", "c.ogg": "two go one"}


@pytest.fixture
def files(tmp_path):
    return [speak(tmp_path / "clips" / name, text) for name, text in TEXTS.items()]


@pytest.fixture
def read(tmp_path):
    return lambda path, **settings: own_data.clips(path, tmp_path / "store", **settings)


def write(path, /, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.table(columns), path, row_group_size=2)
    return path


def embedded(files):
    return [{"bytes": file.read_bytes(), "path": file.name} for file in files]


def test_embedded_audio_is_extracted_once_and_repaired(tmp_path, files, read):
    table = write(
        tmp_path / "data.parquet",
        path=[f"/home/maker/{name}" for name in TEXTS],
        audio=embedded(files),
        sentence=list(TEXTS.values()),
        speaker_id=[5, 5, None],
        words=[text.split() for text in TEXTS.values()],
        channel=["Cooking with Ada"] * 3,
    )
    clips = read(table)
    assert [(clip.id, clip.text, clip.speaker) for clip in clips] == [
        ("a", "one two", "5"),
        ("b", "go", "5"),
        ("c", "two go one", None),
    ]
    copies = [Path(clip.probe.path) for clip in clips]
    times = [copy.stat().st_mtime_ns for copy in copies]
    copies[0].write_bytes(bytes(copies[0].stat().st_size))
    copies[1].unlink()
    assert read(table) == clips and copies[2].stat().st_mtime_ns == times[2]
    assert [copy.read_bytes() for copy in copies] == [file.read_bytes() for file in files]
    write(table, audio=embedded(files[::-1]), text=list(TEXTS.values())[::-1])
    assert [Path(clip.probe.path).read_bytes() for clip in read(table)] == [file.read_bytes() for file in files]


def test_every_way_to_hold_audio(tmp_path, files, read):
    samples = [soundfile.read(file, dtype="float32")[0] for file in files]
    ways = {
        "bytes": [file.read_bytes() for file in files],
        "paths": [file.name for file in files],
        "some embedded": [{"bytes": None, "path": "a.wav"}, *embedded(files[1:])],
        "numbers": [{"array": each.tolist(), "sampling_rate": 16000} for each in samples],
        "paths that lead out": [{"bytes": file.read_bytes(), "path": "../../x.wav"} for file in files],
    }
    for way, audio in ways.items():
        clips = read(write(tmp_path / f"{way}.parquet", audio=audio, text=list(TEXTS.values())))
        assert [clip.text for clip in clips] == list(TEXTS.values()), way
        for clip, expected in zip(clips, samples, strict=True):
            assert np.array_equal(soundfile.read(clip.probe.path, dtype="float32")[0], expected), way
    assert not list(tmp_path.rglob("x.wav"))


def test_times_are_a_segment_only_if_they_lie_in_the_audio(tmp_path, files, read):
    times = dict(begin_time=[120.5, 0.1, 0.3], end_time=[121.1, 0.4, 0.6])
    clips = read(write(tmp_path / "m.parquet", audio=embedded(files), text=["x"] * 3, **times))
    assert [(clip.start, clip.duration) for clip in clips] == [(0, 0.6), (0, 0.3), (0.3, 0.3)]


def test_ids_that_repeat_give_way_to_the_names_of_the_audio(tmp_path, files):
    table = write(tmp_path / "m.parquet", id=[1, 1, 2], audio=embedded(files), transcription=["x"] * 3)
    found = own_data.survey(table, tmp_path / "store")
    assert [clip.id for clip in found.sets["train"]] == ["a", "b", "c"] and "not unique" in found.warnings[0]
    with pytest.raises(UserError, match="row 2: the id '1' is already at"):
        own_data.survey(table, tmp_path / "store", id_column="id")


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00002", "data/train-00001-of-00002", "data/test-00000-of-00001"),
        ("pl/train/0000", "pl/train/0001", "pl/test/0000"),
    ],
)
def test_the_shards_of_a_part(tmp_path, files, read, names):
    for name, file in zip(names, files, strict=True):
        write(tmp_path / f"hub/{name}.parquet", audio=[file.read_bytes()], text=[TEXTS[file.name]])
    (tmp_path / "hub/dataset_infos.json").write_text("{}")
    assert [clip.text for clip in read(f"{tmp_path}/hub:train")] == ["one two", "go"]
    with pytest.raises(UserError, match=r"several parts: \w+/test, \w+/train\. .* hub:\w+/test"):
        read(tmp_path / "hub")
    (tmp_path / f"hub/{names[1]}.parquet").unlink()
    warnings = own_data.survey(f"{tmp_path}/hub:train", tmp_path / "store").warnings
    assert any("holds 1 of the 2 files" in each for each in warnings) == ("-of-" in names[0])


def test_what_cannot_be_read_gets_one_message(tmp_path, files, read):
    path = tmp_path / "m.parquet"
    whole = write(path, audio=embedded(files), label=[0, 1, 2]).read_bytes()
    with pytest.raises(UserError, match=r"no text column.* Set corpus\.text_column"):
        read(path)
    write(path, audio=[None, {"bytes": b"not audio", "path": None}], text=["x", "y"])
    with pytest.raises(UserError, match=r"(?s)audio is missing \(.*m\.parquet, row 1.*not readable.*row 2"):
        read(path)
    for content, message in (
        (whole[:-9], "cannot be read as Parquet .* export"),
        (b"version https://git-lfs", "lfs pull"),
    ):
        path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            read(path)
