"""The one place where users' text files and standard input become strings.

Editors and shells save the same text in several ways, and each must give the same prompt. Where the bytes could mean
more than one text, as in Windows' code pages, we refuse instead of guessing.
"""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from specrace.errors import SpecraceError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",  # first, because it starts with UTF-16's mark
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}
_NOT_IN_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a]")
_SAMPLE_BYTES = 4096


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None
    return decode_text(data, os.fspath(path))


def read_file_lines(path: str) -> Iterator[str]:
    """For a file that may be too large to hold."""
    try:
        with Path(path).open("rb") as stream:
            yield from read_lines(stream, path)
    except OSError as error:
        raise _unreadable(path, error) from None


def decode_text(data: bytes, where: str, *, first_line: int = 1) -> str:
    """The text, with no byte order mark and with LF line ends. Errors call the data `where`."""
    encoding = _encoding_of(data)
    try:
        text = _with_plain_line_ends(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = first_line + _with_plain_line_ends(data[: error.start].decode(encoding)).count("\n")
        raise SpecraceError(
            f"line {line} of {where} is not {encoding} text (byte 0x{data[error.start]:02x}); save it as UTF-8 text"
        ) from None
    if "\0" in text:
        line = first_line + text.count("\n", 0, text.index("\0"))
        raise SpecraceError(f"line {line} of {where} has a NUL byte, so it looks binary; save it as UTF-8 text")
    return text.lstrip("\ufeff")


def read_lines(stream: BinaryIO, where: str) -> Iterator[str]:
    """Each line as soon as it arrives, so that the writer may wait for an answer before it sends the next."""
    number = 1
    while data := stream.readline():
        if number == 1 and (b"\0" in data or _encoding_of(data) != "UTF-8"):
            data += stream.read()  # in the wider encodings, a newline byte need not end a line
        lines = decode_text(data, where, first_line=number).removesuffix("\n").split("\n")
        number += len(lines)
        yield from lines


def _unreadable(path: str | os.PathLike[str], error: OSError) -> SpecraceError:
    return SpecraceError(f"cannot read {path} ({error.strerror}); name a text file that you can read")


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    sample = data[:_SAMPLE_BYTES]
    fitting = [encoding for encoding in ("UTF-16-LE", "UTF-16-BE") if _looks_like(sample, encoding)]
    return fitting[0] if len(fitting) == 1 else "UTF-8"


def _looks_like(sample: bytes, utf16: str) -> bool:
    # Below U+0900 (Latin to Arabic), one byte of each pair is a control code that 8-bit text doesn't use.
    text = sample.decode(utf16, errors="replace")
    return 2 * sum(character < "\u0900" for character in text) > len(text) and not _NOT_IN_TEXT.search(text)


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
