import codecs
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr.errors import UserError
from asr.files import all_lines, check_format, read_lines

MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
}


@given(
    st.lists(st.text("a é中😀\t\f\u2028"), min_size=1),
    st.sampled_from([None, *MARKS]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.sampled_from(["text", "text.gz"]),
)
def test_lines_are_the_same_however_they_are_saved(tmp_path, monkeypatch, lines, encoding, line_end, compress, name):
    monkeypatch.setattr("asr.files._BLOCK_BYTES", 5)  # so that characters and line ends lie across blocks
    content = MARKS.get(encoding, b"") + line_end.join(lines).encode(encoding or "utf-8")
    (tmp_path / name).write_bytes(gzip.compress(content) if compress else content)
    assert all_lines(tmp_path / name) == lines


def test_files_that_were_joined_or_come_from_dos(tmp_path):
    (tmp_path / "text").write_bytes("a\n\n".encode("utf-8-sig") + " b \n\x1a".encode("utf-8-sig"))
    assert list(read_lines(tmp_path / "text")) == [(1, "a"), (3, "b")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\né".encode("latin-1"), "text:2: not valid UTF-8"),
        (codecs.BOM_UTF8 + "a\nb\né".encode("latin-1"), "text:3: not valid UTF-8"),
        ("a\nb".encode("utf-16")[:-1], "text:2: not valid UTF-16"),
        (b"one\ntwo\0", "text:2: holds a NUL"),
        (gzip.compress(b"one two", mtime=0)[:-9], "cannot be unpacked"),
        (gzip.compress(b"one two", mtime=0)[:10] + b"\xff" * 20, "cannot be unpacked"),
    ],
)
def test_what_is_not_text_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(UserError, match=message):
        all_lines(tmp_path / "text")


def test_only_a_newer_or_unreadable_format_is_refused(tmp_path):
    for older_or_same in 1, 2, 3:
        check_format(tmp_path, older_or_same, 3)
    with pytest.raises(UserError, match=r"format version 4.*Upgrade asr"):
        check_format(tmp_path, 4, 3)
    for unreadable in None, "1", 0, 1.5, True, [1], float("nan"):
        with pytest.raises(UserError, match="no readable format version"):
            check_format(tmp_path, unreadable, 3)
