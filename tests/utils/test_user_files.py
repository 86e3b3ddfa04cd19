import io

import pytest

from specrace import SpecraceError
from specrace.utils.user_files import decode_text, read_lines, read_text

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
TEXT = "Ċafé 你好 🙂\n\nthe last line\n"  # in UTF-16, Ċ has a newline byte


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_marked_encodings_and_line_ends(encoding, line_end):
    data = ("\ufeff" + TEXT.replace("\n", line_end)).encode(encoding)
    assert decode_text(data, "here") == TEXT
    assert list(read_lines(io.BytesIO(data), "here")) == TEXT.splitlines()


@pytest.mark.parametrize("encoding", ENCODINGS[:3])
@pytest.mark.parametrize("text", [TEXT, "", "hello", "Привет, мир", "\n\nhi you", "Γιατί ο ουρανός;", "a" * 9000 + "é"])
def test_unmarked_encodings(encoding, text):
    assert decode_text(text.encode(encoding), "here") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["a", "42", "\t\n", "\x1b[31m log\f", "“Q", "~{ab~}", "+/v8 x", "%PDF-1.4 is what?"])
def test_utf_8_and_marked_text_are_right_however_short_or_odd(encoding, text):
    assert decode_text(text.encode(encoding), "here") == text


def test_unmarked_utf_16_of_a_few_letters_is_refused():
    with pytest.raises(SpecraceError, match="save it as UTF-8"):
        decode_text("hi".encode("utf-16-le"), "here")


@pytest.mark.parametrize(
    ("data", "line"),
    [
        ("one\r\ntwo\rcafé\n".encode("cp1252"), 3),
        pytest.param(b"a line\r\n" * 5000 + "café".encode("cp1252"), 5001, id="far down"),
        ("天空为什么是蓝色的".encode("gbk"), 1),
        (b"\x89PNG\r\n\x1a\n\0\0", 1),
        (b"one\ntwo\0", 2),
        (bytes(100), 1),
        ("one\ntwo".encode("utf-16")[:-1], 2),
        ("one".encode("utf-32-le"), 1),
    ],
)
def test_what_is_not_text_is_refused_by_line(data, line):
    with pytest.raises(SpecraceError, match=f"line {line} of here .* save it as UTF-8"):
        decode_text(data, "here")
    with pytest.raises(SpecraceError, match=f"line {line} of here"):
        list(read_lines(io.BytesIO(data), "here"))


@pytest.mark.parametrize("name", ["missing.txt", "."])
def test_what_cannot_be_read_is_named(tmp_path, name):
    with pytest.raises(SpecraceError, match=f"cannot read {tmp_path}"):
        read_text(tmp_path / name)
