"""Every format, as people save it, gives the utterances of the clean file."""

import csv
import gzip
import json
import os
import shutil
import unicodedata

import lhotse
import own_data
import pytest
from asr.local.custom import Custom
from hypothesis import given
from hypothesis import strategies as st
from own_data import speak
from support import shared

from asr.corpora.sources import read_source
from asr.corpora.sources.columns import Columns
from asr.data.manifests import make_cut, make_recording, write_manifest
from asr.errors import UserError

TEXTS = {"a1": "One, two.", "a2": "go", "b1": "Ünï «two»", "b2": "two go one"}
EXPECTED = [("a1", "one two", "a"), ("a2", "go", "a"), ("b1", "ünï two", "b"), ("b2", "two go one", "b")]
FOLDER = "mes données"


@pytest.fixture
def root(tmp_path):
    for name, text in TEXTS.items():
        speak(tmp_path / FOLDER / name[0] / f"{name}.wav", text)
    return tmp_path


@pytest.fixture
def read(root):
    def run(path, **settings):
        return own_data.clips(root / path, root / "store", **settings)

    return run


def said(clips):
    return [(clip.id, clip.text, clip.speaker) for clip in clips]


def lines(pattern):
    return "".join(
        pattern.format(id=name, path=f"{FOLDER}/{name[0]}/{name}.wav", text=text, speaker=name[0]) + "\n"
        for name, text in TEXTS.items()
    )


KALDI = {"wav.scp": lines("{id} {path}"), "text": lines("{id} {text}"), "utt2spk": lines("{id} {speaker}")}
FORMATS = {
    "kaldi": KALDI,
    "kaldi segments": KALDI | {"wav.scp": lines("r{id} {path}"), "segments": lines("{id} r{id} 0.00 -1")},
    "nemo": {
        "m.json": lines('{{"audio_filepath": "{path}", "duration": 0.6, "text": "{text}", "speaker": "{speaker}"}}')
    },
    "wenet": {"data.list": lines('{{"key": "{id}", "wav": "{path}", "txt": "{text}", "speaker": "{speaker}"}}')},
    "common voice": {"m.tsv": "client_id\tpath\tsentence\tage\n" + lines("{speaker}\t{path}\t{text}\t")},
    "speechbrain": {"m.csv": "ID,duration,wav,spk_id,wrd\n" + lines('{id},0.6,$data_root/{path},{speaker},"{text}"')},
}
SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "separators only": lambda text: text.replace("\n", "\n,,,\n\t\t\n;;\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "macOS accents": lambda text: unicodedata.normalize("NFD", text).encode(),
}


def save(root, files, encode=str.encode):
    for name, text in files.items():
        (root / name).write_bytes(encode(text))
    return root if len(files) > 1 else root / next(iter(files))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_format_however_it_is_saved(root, read, kind):
    clean = read(save(root, FORMATS["kaldi"]))
    assert said(clean) == EXPECTED and [clip.duration for clip in clean] == [0.6, 0.3, 0.6, 0.9]
    for way, encode in SAVED.items():
        assert read(save(root, FORMATS[kind], encode)) == clean, way


@pytest.mark.parametrize(
    "table",
    [
        "PATH,Sentence,Speaker ID\n" + lines('{path},"{text}",{speaker}'),
        "audio;transcript;speaker\n" + lines("{path};{text};{speaker}"),
        "My recordings, text and all\nsep=;\n;;\nwav;text;speaker\n" + lines("{path};{text};{speaker};;"),
        'Title,,\n"path", "text", "speaker"\n' + lines('"{path}", "{text}", "{speaker}"'),
        "text\tpath\tspeaker\n" + lines('"{text}\n"\t{path}\t{speaker}'),
        "path|speaker|text\n" + lines("{path}|{speaker}|{text}").replace("/", "\\"),
        "path,text,speaker\n" + lines('{path},"\n{text}\n",{speaker}') + "path,text,speaker\n",
    ],
)
def test_tables_as_spreadsheets_write_them(root, read, table):
    assert said(read(save(root, {"m.csv": table}))) == EXPECTED


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize(
    "texts", [('"he said', "go", "two", "one"), ('"a', "b", 'c"', 'd" e'), ('"a" b', '"', "x", "y")]
)
def test_stray_quotes_lose_no_row(root, read, delimiter, texts):
    rows = [f"{FOLDER}/{name[0]}/{name}.wav{delimiter}{text}" for name, text in zip(TEXTS, texts, strict=True)]
    path = save(root, {"m.tsv": "\n".join([f"path{delimiter}sentence", *rows])})
    assert [clip.text for clip in read(path, punctuation="keep")] == list(texts)


@given(st.lists(st.text(' ab,;"|\té', min_size=1).map(lambda text: f"x{text}x"), min_size=1), st.sampled_from(",;\t"))
def test_what_pythons_csv_writes_is_read_back(tmp_path, texts, delimiter):
    with (tmp_path / "m.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("text", "path"), *((text, "a.wav") for text in texts)])
    assert [row.text for row in read_source(tmp_path / "m.csv", Columns()).rows] == texts


def test_columns_by_a_setting(root, read):
    path = save(root, {"m.csv": "Datei;Wer;Gesagt;text\n" + lines("{path};{speaker};{text};no")})
    assert said(read(path, audio_column="datei", text_column="Gesagt", speaker_column="wer")) == EXPECTED
    with pytest.raises(UserError, match=r"m\.csv:1: there is no audio column .* Datei, Wer.* corpus\.audio_column"):
        read(path)
    with pytest.raises(UserError, match=r"no column 'Who'.* corpus\.speaker_column"):
        read(path, audio_column="datei", speaker_column="Who")


def test_ljspeech_and_other_lists_without_a_header(root, read):
    for name in TEXTS:
        speak(root / "lj/wavs" / f"{name}.wav")
    (root / "lj/metadata.csv").write_text('a1|"In 1, it|"In one, it\na2|go|go\nb1|two|\n')
    assert said(read("lj")) == [("a1", "in one it", None), ("a2", "go", None), ("b1", "two", None)]
    (root / "lj/metadata.csv").write_text("My clips;;\na1;1, 2;one, two\na2;go;go\n")
    assert said(read("lj")) == [("a1", "one two", None), ("a2", "go", None)]
    path = save(root, {"vits.txt": lines("{path}|{speaker}|{text}")})
    with pytest.raises(UserError, match=r"vits\.txt: there is no header"):
        read(path)
    assert said(read(path, text_column="3", speaker_column="2")) == EXPECTED


def test_manifests_that_lhotse_wrote(root, read):
    recordings = lhotse.RecordingSet.from_recordings(map(lhotse.Recording.from_file, sorted(root.rglob("*.wav"))))
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(each.id, each.id, 0.1, 0.15, text=TEXTS[each.id], speaker=each.id[0])
        for each in recordings
    )
    (root / "pair").mkdir()
    recordings.to_file(root / "pair/x_recordings.jsonl.gz")
    supervisions.to_file(root / "pair/x_supervisions.jsonl.gz")
    cuts = lhotse.CutSet.from_manifests(recordings, supervisions).to_eager()
    cuts.to_file(root / "cuts.json")
    cuts.trim_to_supervisions().to_file(root / "trimmed.jsonl")
    for path in "pair", "pair/x_recordings.jsonl.gz", "pair/x_supervisions.jsonl.gz", "cuts.json", "trimmed.jsonl":
        assert said(clips := read(path)) == EXPECTED
        assert {(clip.start, clip.duration) for clip in clips} == {(0.1, 0.15)}
    (root / "pair/x_recordings.jsonl.gz").write_bytes(b"")
    with pytest.raises(UserError, match=r"x_recordings\.jsonl\.gz holds no lhotse recordings"):
        read("pair")


def test_a_folder_of_audio_and_text(root, read):
    for name, text in TEXTS.items():
        (root / FOLDER / name[0] / f"{name}.txt").write_text(text, encoding="utf-16")
    (root / FOLDER / "README.txt").write_text("no speech")
    assert said(read(FOLDER)) == EXPECTED
    shutil.copytree(root / FOLDER / "a", root / FOLDER / "c")
    speak(root / FOLDER / "c/un said.flac")
    found = own_data.survey(root / FOLDER, root / "store")
    assert sorted(clip.id for clip in found.sets["train"]) == ["a-a1", "a-a2", "b1", "b2", "c-a1", "c-a2"]
    assert [(name, reason[:17]) for name, reason in found.set_aside["train"]] == [("un_said", "has no transcript")]


def test_a_folder_for_each_word_names_no_speakers(tmp_path):
    for word in "one", "two":
        for number in range(2):
            speak(tmp_path / "data" / word / f"{number}.wav").with_suffix(".txt").write_text(word)
    assert {clip.speaker for clip in own_data.clips(tmp_path / "data", tmp_path / "store")} == {None}


def test_where_relative_paths_start(root, read, monkeypatch):
    (root / "lists").mkdir()
    path = save(root / "lists", FORMATS["nemo"])
    with pytest.raises(UserError, match=r"(?s)4 utterance.*a1\.wav is missing"):
        read(path)
    assert said(read(path, root=str(root))) == EXPECTED
    monkeypatch.chdir(root)
    assert said(read(path)) == EXPECTED


def test_wav_scp_and_text_alone_and_several_sources(root, read):
    path = save(root, {name: KALDI[name] for name in ("wav.scp", "text")})
    assert said(read(path)) == [(name, text, None) for name, text, _ in EXPECTED]
    save(root, {"more.csv": f"id,path,text\nz,{FOLDER}/a/a1.wav,go"})
    assert [clip.id for clip in read(f"{path}+{root / 'more.csv'}")] == [*TEXTS, "z"]


@pytest.mark.parametrize("end", ["-1", "-1.0", "0.905", "0.9", "0,9", "0:00.9", "０．９"])
def test_a_segment_that_runs_to_the_end(root, read, end):
    files = {"wav.scp": f"r {FOLDER}/b/b2.wav", "text": "u go", "segments": f"u r 0.3 {end}"}
    assert [(clip.start, clip.duration) for clip in read(save(root, files))] == [(0.3, 0.6)]


@pytest.mark.parametrize(
    "manifest",
    [
        '{"audio_filepath": "$", "duration": 0.3, "text": "x"}\n'
        '{"audio_filepath": "$", "offset": 0.3, "duration": 0.5, "text": "y"}',
        "ID,duration,wav,start,stop,wrd\na,0.3,$,0,4800,x\nb,0.5,$,4800,12800,y",
        "path;start;end;text\n$;0;0,3;x\n$;0,3;0,8;y",
        json.dumps(
            {
                k: {"wav": {"file": "$", "start": a, "stop": b}, "wrd": k}
                for k, a, b in [("x", 0, 4800), ("y", 4800, 12800)]
            }
        ),
    ],
)
def test_segments_in_other_formats(root, read, manifest):
    clips = read(save(root, {"m": manifest.replace("$", f"{FOLDER}/b/b2.wav")}))
    assert [(clip.text, clip.start, clip.duration) for clip in clips] == [("x", 0, 0.3), ("y", 0.3, 0.5)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            FORMATS["kaldi segments"] | {"segments": lines("{id} r{id} 0 -1").replace("ra2 0 -1", "ra2 0 3")},
            "'a2'.*ends at 3 s",
        ),
        (FORMATS["kaldi segments"] | {"segments": lines("{id} r{id} 0.2 0.1")}, "'a1'.*not within its audio"),
        (FORMATS["kaldi segments"] | {"segments": "a1 ra1 0 nan"}, "segments:1: the end 'nan' is not a time"),
        (KALDI | {"text": KALDI["text"] + "a2 again"}, "text:5: the id 'a2' is already at .*text:2"),
        (KALDI | {"text": KALDI["text"] + "c1 lost"}, "'c1': has a transcript, but its audio is missing"),
        ({"m.csv": "path;text\n" + 2 * lines("{path};{text}")}, "m.csv:6: the id 'a1' is already at .*m.csv:2"),
        ({"m.csv": "path,text\n" + lines("{path},{text}")}, "m.csv:2: there are 3 cells for 2 columns"),
        ({"m.csv": "path,text,Text\n" + lines("{path},a,b")}, "two columns are named 'text'"),
        ({"m.csv": "path,text\n"}, "m.csv lists no utterances"),
        ({"m.yaml": ""}, "m.yaml lists no utterances"),
        ({"m.yaml": "- a: b\n\tc: d"}, r"m.yaml: not valid YAML \(.* at line 2"),
        ({"m.csv": "some words"}, "m.csv: no header"),
        ({"m.json": FORMATS["nemo"]["m.json"] + "{"}, "m.json:5: not valid JSON"),
        ({"m.json": "[" * 100_000}, "nested too deeply"),
        ({"m.json": '{"audio": "a.wav", "text": ["a"]}'}, "m.json:1: the text must be text"),
        ({"m.csv": "path,text\na.wav," + "x" * 10**6}, "m.csv:2: .* limit of 1,000,000 characters"),
        ({"m.json": json.dumps({"text": "x" * 6 * 10**6}) + "\n{}"}, "m.json:1: .* limit of 1,000,000 characters"),
        ({"m.csv": f"path,text\n{FOLDER}/a/a1.wav," + "go " * 4000}, r"'a1'.*corpus\.max_characters=10000"),
    ],
)
def test_a_wrong_file_gets_one_message(root, read, files, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        read(save(root, files))


def test_limits_on_a_file_and_an_utterance(root, read, monkeypatch):
    with pytest.raises(UserError, match=r"'b2': lasts 0.9 s, over the limit corpus\.max_seconds=0.8"):
        read(save(root, KALDI), max_seconds=0.8)
    os.truncate(save(root, {"m.csv": "path,text\n"}), 2**30 + 1)
    with pytest.raises(UserError, match=r"m\.csv: is over the limit of 1024 MiB"):
        read("m.csv")
    monkeypatch.setattr("asr.corpora.sources.MAX_FILE_BYTES", 2**20)
    (root / "m.csv").write_bytes(gzip.compress(b"\n" * 2**21))
    with pytest.raises(UserError, match="limit of 1 MiB"):
        read("m.csv")


def test_a_command_runs_only_if_allowed_and_then_once(root, read, monkeypatch):
    monkeypatch.chdir(root)
    save(root, KALDI | {"wav.scp": lines("{id} mkdir -p ran/{id}-$$; cat '{path}' |")})
    with pytest.raises(UserError, match=r"wav\.scp:1: .*corpus\.allow_commands=true"):
        read(".", skip_bad=True)
    assert not (root / "ran").exists()
    assert said(read(".", allow_commands=True)) == said(read(".", allow_commands=True)) == EXPECTED
    assert len(list((root / "ran").iterdir())) == 4
    speak(root / FOLDER / "a/a1.wav", "go")
    assert read(".", allow_commands=True)[0].duration == 0.3
    save(root, {"wav.scp": lines("{id} echo no such codec >&2; exit 3 |")})
    with pytest.raises(UserError, match="status 3: no such codec"):
        read(".", allow_commands=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "audio", "text"),
    [
        ("commonvoice-old/dev.tsv", 4, "8f4.mp3", "Es"),
        ("kaldi-plain", 5, "files/wav_1.wav", "who am i"),
        ("kaldi-piped-segments", 38, "sox ", "BECAUSE YOU"),
        ("lhotse-manifests", 38, "sox ", "BECAUSE YOU"),
        ("lhotse-cuts/cuts.json", 1, "test/fixtures/libri/libri-1088", "EXAMPLE OF TEXT"),
        ("mpl-repo/commonvoice", 5, "common_voice_en_20005954.mp3", "The applicants"),
        ("mpl-repo/ljspeech", 8, "LJ001-0001", "Printing, in"),
        ("nemo-manifests/an4_val.json", 10, "tests/data/asr/test/an4/wav/an443", "no"),
        ("speechbrain-manifests/ASR_train.csv", 2, "tests/samples/ASR/spk1_snt1.wav", "the child"),
        ("speechbrain-manifests/ASR_train.json", 8, "{data_root}/spk1_snt1.wav", "THE CHILD"),
        ("wenet-lists/data.list", 2, "test/resources/dataset/aishell", "广州市"),
    ],
)
def test_files_of_other_toolkits(name, count, audio, text):
    rows = list(read_source(shared("data/user-files") / name, Columns()).rows)
    assert len(rows) == count and rows[0].audio.startswith(audio) and rows[0].text.startswith(text)


@pytest.mark.parametrize(
    ("speakers", "unit"), [(20, "speakers"), (5, "speakers"), (3, "utterances"), (1, "utterances")]
)
def test_holding_out(tmp_path, speakers, unit):
    rows = own_data.write_folder(tmp_path / "data", speakers=speakers, word_seconds=0.05)
    found = Custom(train=str(tmp_path / "data")).survey(tmp_path / "store")
    assert found.hold_out == unit and all(found.sets.values()) and len(found.sets["train"]) >= len(rows) / 2
    assert sorted(clip.id for clips in found.sets.values() for clip in clips) == sorted(row[0] for row in rows)
    if unit == "speakers":
        assert sum(len({clip.speaker for clip in clips}) for clips in found.sets.values()) == speakers


def test_too_little_to_hold_out(tmp_path):
    own_data.write_folder(tmp_path / "data", speakers=1, each=2)
    with pytest.raises(UserError, match="2 usable utterances, too few"):
        Custom(train=str(tmp_path / "data")).survey(tmp_path / "store")


@pytest.fixture
def takes(root):
    for name in "take 1", "a2", "a3":
        speak(root / "lj/wavs" / f"{name}.wav")
    return root / "lj"


@pytest.mark.parametrize("delimiter", "|;,\t")
@pytest.mark.parametrize("title", ["", "Transcripts, March 2024\n", "Transcripts||\n", "My corpus | v2 | final\n"])
def test_a_list_without_a_header_loses_no_row_and_names_its_title(takes, delimiter, title):
    if delimiter == "," and "," in title:
        title = title.replace(",", "")  # it would have the shape of a row, whose audio is then reported as missing
    rows = "take 1|one\na2|two\na3.wav|go\n".replace("|", delimiter)
    found = own_data.survey(save(takes, {"metadata.csv": title + rows}), takes / "store")
    assert sorted(clip.text for clip in found.sets["train"]) == ["go", "one", "two"]
    assert any("metadata.csv:1 is taken for a title" in each for each in found.warnings) == bool(title)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("m.csv", 'id,text\ntake 1,"one\na2,two\na3,go"', ["two", "go", "one"]),
        ("m.yaml", "- {path: a2, text: 007}\n- {path: a3, text: no}", ["007", "no"]),
        ("m.json", '{"path": "a2", "text": NaN}\n{"path": "a3", "text": "don´t"}', ["don't"]),
        ("m.csv", "path,text,channel\na2,one,1", ["one"]),
    ],
)
def test_transcripts_arrive_as_written(takes, read, name, content, texts):
    assert [clip.text for clip in read(save(takes, {name: content}))] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", "a2.wav,one\na3.wav,the cat, the dog", "m.csv:2: there are 3 cells for 2 columns"),
        ("m.csv", "a2|hello Ada|hallo Ada", "which column is the transcript"),
        ("m.csv", "a2|one|one|checked\na3|go|go|checked", "which column is the transcript"),
        ("m.csv", "a2.wav one\na3.wav\ttwo\ntake 1.wav\tgo", None),
        ("m.csv", "path,text,\na2,hello, world", "m.csv:2: there are 3 cells"),
        ("m.csv", "path,text,speaker\na2,hello, world,\na3,go,ada", "m.csv:2: there are 4 cells"),
        ("m.json", '{"u": {"wav": "a2", "wrd": "a"}, "u": {"wav": "a3", "wrd": "b"}}', "'u' occurs twice"),
        ("m.yaml", "u: {wav: a2, wrd: a}\nu: {wav: a3, wrd: b}", "'u' occurs twice"),
        ("data.list", '# mine\n{"wav": "a2", "txt": "a"}', "data.list:1: not valid JSON"),
    ],
)
def test_what_could_be_misread_is_refused(takes, read, name, content, message):
    with pytest.raises(UserError, match=message or r"a2\.wav one is missing"):
        read(save(takes, {name: content}))


def test_segments_whose_times_go_unread_get_a_warning(takes):
    for unit, warned in ("sec", False), ("ms", True):
        path = save(takes, {"m.csv": f"id,path,text,start_{unit},end_{unit}\na,a2,one,0,0.1\nb,a2,two,0.1,0.2"})
        assert any("each take all of" in each for each in own_data.survey(path, takes / "store").warnings) == warned


def test_an_empty_start_beside_an_end_gets_a_warning(takes):
    path = save(takes, {"m.csv": "id,path,text,start,end\na,a2,one,,0.1\nb,a2,two,0,0.2\nc,a3,go,,"})
    warnings = own_data.survey(path, takes / "store").warnings
    assert warnings[0] == "in corpus.train, 1 segments have an end but an empty start, and are taken to start at 0 s: a"


def test_a_folder_keeps_files_that_differ_only_in_their_suffix(tmp_path):
    for name, text in {"a.wav": "one", "a.flac": "two"}.items():
        speak(tmp_path / "data" / name)
        (tmp_path / f"data/{name}.txt").write_text(text)
    (tmp_path / "data/a.hyp.txt").write_text("a go")
    assert said(own_data.clips(tmp_path / "data", tmp_path / "store")) == [
        ("a.flac", "two", None),
        ("a.wav", "one", None),
    ]
    (tmp_path / "data/notes_1.txt").write_text("go")
    with pytest.raises(UserError, match="'notes_1': has a transcript, but its audio is missing"):
        own_data.clips(tmp_path / "data", tmp_path / "store")


def test_small_speakers_are_not_all_held_out(tmp_path):
    own_data.write_folder(tmp_path / "data", speakers=5, each=2, word_seconds=0.05)
    speak(tmp_path / "data/s0/s0-0.wav", word_seconds=20)
    found = Custom(train=str(tmp_path / "data")).survey(tmp_path / "store")
    assert len({clip.speaker for clip in found.sets["train"]}) == 3


def test_lhotse_manifests_that_another_program_wrote(root, read):
    recording = {"sources": [{"type": "file", "channels": [0], "source": f"{FOLDER}/a/a1.wav"}], "studio": "B"}
    supervision = {"id": "u", "start": 0.1, "duration": 0.2, "text": "go", "checked": True}
    cut = {"id": "c", "start": 0.1, "duration": 0.5, "supervisions": [supervision], "recording": recording}
    (clip,) = read(save(root, {"cuts.jsonl": json.dumps(cut)}))
    assert (clip.id, clip.text, clip.start, clip.duration) == ("u", "go", 0.2, 0.2)
    recording["sources"][0]["channels"] = ["0"]
    assert read(save(root, {"cuts.jsonl": json.dumps(cut)})) == [clip]
    supervision["channel"] = 1
    with pytest.raises(UserError, match=r"cuts\.jsonl:1: the recording of 'u' has no channel 1"):
        read(save(root, {"cuts.jsonl": json.dumps(cut)}))
    supervision["channel"] = 0
    recording["sources"][0]["type"] = "url"
    with pytest.raises(UserError, match=r"cuts\.jsonl:1: the audio of 'u' is a source of type 'url'"):
        read(save(root, {"cuts.jsonl": json.dumps(cut)}))
    del supervision["start"]
    with pytest.raises(UserError, match=r"cuts\.jsonl:1: not as lhotse writes it .*'start'"):
        read(save(root, {"cuts.jsonl": json.dumps(cut)}))


def test_a_name_that_is_not_utf8_survives_the_manifest(tmp_path):
    name = os.fsdecode(b"caf\xe9 \xe4\xb8\xad")
    write_manifest(tmp_path / "cuts.jsonl.gz", [make_cut("u", make_recording(name, name, 1, 8000, 80), "中", name)])
    with gzip.open(tmp_path / "cuts.jsonl.gz") as file:
        (supervision,) = json.load(file)["supervisions"]
    assert (supervision["speaker"], supervision["text"]) == (name, "中")
