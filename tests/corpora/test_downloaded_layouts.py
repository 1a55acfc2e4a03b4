"""Corpora are read in the layouts in which they are published."""

import gzip

import own_data
import pytest
from asr.local.custom import Custom
from downloads import SAID, write_fleurs, write_gigaspeech, write_mls, write_tedlium
from own_data import speak

from asr.corpora.sources import read_source
from asr.corpora.sources.columns import Columns
from asr.errors import UserError

TEXTS = [text for _, text in SAID]


@pytest.fixture
def read(tmp_path):
    return lambda path, **settings: own_data.clips(path, tmp_path / "store", **settings)


def test_fleurs_needs_no_setting(tmp_path, read):
    table = write_fleurs(tmp_path)
    clips = read(table)
    assert [(clip.id, clip.text, clip.speaker) for clip in clips] == [(f"train{n}", TEXTS[n], None) for n in range(3)]
    assert read(table, audio_column="2", text_column="4", root=str(tmp_path / "audio/train")) == clips
    assert read(table, text_column="3", punctuation="keep", case="keep")[0].text == '"One Two.'
    table.write_text(table.read_text() + "3\ttrain0.wav\tcut off")
    with pytest.raises(UserError, match=r"train\.tsv:4: this is not a row of FLEURS"):
        read(table)


@pytest.mark.parametrize("delimiter", "\t;,|")
def test_columns_by_number_in_any_table(tmp_path, read, delimiter):
    for name in "ab":
        speak(tmp_path / f"{name}.wav")
    table = tmp_path / "list.txt"
    table.write_text("3|1|a.wav|one\n4|3|b.wav|text\n".replace("|", delimiter))  # cells that look like a header's
    assert [clip.text for clip in read(table, audio_column="3", text_column="4")] == ["one", "text"]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({}, "numbers in corpus.audio_column and corpus.text_column"),
        ({"audio_column": "2"}, "Set corpus.text_column"),
        ({"audio_column": "2", "text_column": "9"}, "no column '9', which corpus.text_column names"),
        ({"audio_column": "Datei", "text_column": "Satz"}, "with corpus.audio_column=Datei and .* 5 | a.wav | one"),
        ({"audio_column": "Datei"}, "set corpus.text_column too"),
    ],
)
def test_a_refusal_advises_only_what_is_not_set(tmp_path, read, settings, advice):
    (tmp_path / "list.tsv").write_text("5\ta.wav\tone\n")
    with pytest.raises(UserError, match=advice.replace("|", r"\|")) as refusal:
        read(tmp_path / "list.tsv", **settings)
    assert not [key for key in settings if f"set corpus.{key}" in str(refusal.value).lower()]


def test_too_little_to_hold_out_advises_only_what_is_not_set(tmp_path):
    own_data.write_folder(tmp_path / "data", speakers=1, each=1)
    data = str(tmp_path / "data")
    for settings, advice in ({"dev": data}, "test"), ({"dev": data, "test": data}, "reserve_test=false"):
        with pytest.raises(UserError, match=rf"Add data, or set corpus\.{advice}\.$"):
            Custom(train=data, **settings).survey(tmp_path / "store")


def test_a_part_of_mls(tmp_path, read):
    part = write_mls(tmp_path) / "dev"
    clips = read(part)
    assert [(clip.speaker, clip.text) for clip in clips] == SAID and clips[0].id == "7_1_000000"
    assert read(part / "transcripts.txt") == clips
    (part / "audio/7/1/7_1_000000.flac").unlink()
    with pytest.raises(UserError, match=r"audio/7/1/7_1_000000 is missing \(.*transcripts\.txt:1"):
        read(part)
    (part / "transcripts.txt").write_text("8_1_000001\tgo\n8_1_000002\ttwo go one\tchecked")
    with pytest.raises(UserError, match=r"transcripts\.txt:2: expected an id"):
        read(part)


def test_a_part_of_tedlium(tmp_path, read):
    part = write_tedlium(tmp_path) / "legacy/dev"
    clips = read(part)
    assert [(clip.id, clip.speaker, clip.text, clip.start, clip.duration) for clip in clips[:2]] == [
        ("Ada_dev-0", "Ada_dev", "one two", 0, 0.6),
        ("Ada_dev-1", "Ada_dev", "go", 0.6, 0.25),
    ]
    assert len(clips) == 4 and read(part / "stm") == clips and read(part / "stm/Ada_dev.stm") == clips[:2]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (";; a comment\nr A x 0 1 <O,en,F> yes\nr B y 0 1 <O,en,M>", [(0, "yes"), (1, "")]),
        ("r 1 x 0 1 <unk> yes\nr 2 y 0 1 no", [(0, "<unk> yes"), (1, "no")]),
        ("r 0 x 0 1 yes\nr 1 y 0 1 no", [(0, "yes"), (1, "no")]),
        ("r 1 x 0 1 <o,f0,male> the(2) end <sil> (r-0.00-1.00-F0_M-S1)", [(0, "the end <sil>")]),
        ("r 1 x 0 1 i { want to / wanna } go { @ / uh } {NOISE}", [(0, "i want to go  {NOISE}")]),
    ],
)
def test_the_lines_of_stm_files(tmp_path, content, expected):
    (tmp_path / "a.stm").write_text(content)
    source = read_source(tmp_path / "a.stm", Columns())
    assert [(row.channel, row.text) for row in source.rows] == expected
    assert bool(source.warnings) == ("/" in content)


@pytest.mark.parametrize(("line", "message"), [("r 1 x 0", "needs a recording"), ("r L x 0 1 a", "the channel 'L'")])
def test_a_wrong_line_of_an_stm_file(tmp_path, read, line, message):
    (tmp_path / "a.stm").write_text(f"r 1 x 0 1 yes\n{line}")
    with pytest.raises(UserError, match=rf"a\.stm:2: .*{message}"):
        read(tmp_path / "a.stm")


def test_a_subset_of_gigaspeech(tmp_path, read):
    path = write_gigaspeech(tmp_path)
    clips = read(f"{path}:S")
    assert [(clip.id, clip.text, clip.speaker, clip.start, clip.duration) for clip in clips] == [
        ("S0", "one", None, 0, 0.25),
        ("S1", "two", None, 0.3, 0.25),
    ]
    assert [clip.id for clip in read(f"{tmp_path}:xs+{path}:DEV")] == ["S0", "S2"]
    assert read(f"{path}:S", no_speaker=())[0].speaker == "N/A"
    with pytest.raises(UserError, match=r"several subsets, among them DEV, S, XS.* GigaSpeech\.json:DEV"):
        read(path)
    with pytest.raises(UserError, match=r"has no subset 'XL'.* It has DEV, S, XS"):
        read(f"{path}:XL")
    text = path.read_text()
    for content in text.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode()):
        path.write_bytes(content)
        assert read(f"{path}:S") == clips
    for broken, message in (text[:-20], "cut short"), (text.replace("end_time", "end"), "it lacks 'end_time'"):
        path.write_text(broken)
        with pytest.raises(UserError, match=message):
            read(f"{path}:S")


def test_gigaspeech_is_parsed_once(tmp_path, read, monkeypatch):
    path = write_gigaspeech(tmp_path)
    clips = read(f"{path}:S")
    monkeypatch.delattr("ijson.items")
    assert read(f"{path}:S") == clips


def test_gigaspeech_needs_no_subset_if_all_are_for_training(tmp_path, read):
    assert len(read(write_gigaspeech(tmp_path, [["{XS}", "{S}"], ["{S}"], []]))) == 3


def test_a_colon_in_a_name_and_a_part_of_what_has_none(tmp_path, read):
    table = write_fleurs(tmp_path / "12:30")
    assert len(read(table)) == 3
    with pytest.raises(UserError, match=r"has no parts\. Remove ':dev'"):
        read(f"{table}:dev")
