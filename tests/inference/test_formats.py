import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr.inference.formats import WRITERS, NamedFile
from asr.inference.transcript import Transcript, Word
from asr.inference.transducer_words import _spelling
from asr.text.units import Units, UnitSettings

ODD = ["<i>", "</i>", "-->", "{\\an8}", "AT&T", "&lt;", "né", "你好", '"', "7", "x" * 50]


def spoken(texts, pause=0.1, first=0.0):
    starts = [first + place * (0.4 + pause) for place in range(len(texts))]
    words = tuple(Word(text, start, start + 0.4, 0.75) for text, start in zip(texts, starts, strict=True))
    return Transcript(words, first + len(texts) * (0.4 + pause))


@given(st.lists(st.sampled_from(ODD), max_size=40), st.sampled_from([0.0, 0.3, 2.0]))
def test_srt_cues_are_short_and_ordered_and_hold_the_words_as_text(texts, pause):
    cues = [
        cue.split("\n")
        for cue in WRITERS["srt"](NamedFile.by_stem(Path("a.wav")), spoken(texts, pause)).split("\n\n")[:-1]
    ]
    lines = [line for cue in cues for line in cue[2:]]
    times = [time for cue in cues for time in cue[1].split(" --> ")]
    assert html.unescape(" ".join(lines)).split() == texts and not re.search("[<>{]", "".join(lines))
    assert [cue[0] for cue in cues] == [str(number + 1) for number in range(len(cues))]
    assert times == sorted(times) and all(3 <= len(cue) <= 4 for cue in cues)


def test_a_phrase_without_spaces_is_timed_by_character_and_keeps_its_text():
    text = "你好 " + "今天天气很好" * 10
    units = Units.fit([text], UnitSettings("char"))
    spelt = _spelling(units, units.encode(text))
    words = tuple(Word(each, own[0] / 5, (own[-1] + 1) / 5, 1.0, attached) for each, own, attached in spelt)
    assert len(words) == 61 and Transcript(words, 13).text == text
    lines = re.findall(
        "^[你今天气很好].*", WRITERS["srt"](NamedFile.by_stem(Path("a.wav")), Transcript(words, 13)), re.MULTILINE
    )
    assert "".join(lines).replace(" ", "") == text.replace(" ", "") and max(map(len, lines)) <= 21


def test_each_format_spells_a_transcript_so():
    path, transcript = Path("day one/a b\n.1.wav"), spoken(["AT&T", "né"], first=3725.5)
    found = {name: write(NamedFile.by_stem(path), transcript) for name, write in WRITERS.items()}
    assert found["text"] == "a b .1 AT&T né\n"
    assert found["ctm"] == "a_b_.1 1 3725.500 0.400 AT&T 0.7500\na_b_.1 1 3726.000 0.400 né 0.7500\n"
    assert found["srt"] == "1\n01:02:05,500 --> 01:02:06,500\nAT&T né\n\n"
    record = json.loads(found["json"])
    assert (record["format"], record["file"], record["text"]) == (1, str(path), "AT&T né")
    assert record["words"][1] == {"word": "né", "start": 3726.0, "end": 3726.4, "confidence": 0.75}


@pytest.mark.skipif(not shutil.which("sctk"), reason="sctk is not installed")
def test_sclite_scores_the_ctm(tmp_path):
    (tmp_path / "hyp.ctm").write_text(
        WRITERS["ctm"](NamedFile.by_stem(Path("a b.wav")), spoken(["one", "two", "go", "go"]))
    )
    (tmp_path / "ref.stm").write_text("a_b 1 x 0 0.95 one two\na_b 1 x 0.95 2 go one\n")
    command = "sctk sclite -r ref.stm stm -h hyp.ctm ctm -o pralign stdout"
    done = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.findall(r"#I\) (.*)", done.stdout) == ["2 0 0 0", "1 1 0 0"]
