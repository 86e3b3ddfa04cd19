"""The one place where users' text files and standard input become strings.

chardet chooses among the Unicode encodings. It is not offered the older code pages, because their bytes can mean more
than one text; such a file is refused at its first line that is not UTF-8.
"""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from specrace.errors import SpecraceError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_REMEDY = "save it as UTF-8 text"


def read_text(path: str | os.PathLike[str]) -> str:
    return "".join(read_file_lines(path))


def decode_text(data: bytes, where: str) -> str:
    """Return the text with LF line ends. Errors call the data `where`."""
    return "".join(_decoded_lines(io.BytesIO(data), where))


def read_file_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the lines, with LF line ends, of a file that may be too large to hold."""
    try:
        with Path(path).open("rb") as stream:
            yield from _decoded_lines(stream, os.fspath(path))
    except OSError as error:
        raise SpecraceError(f"cannot read {path} ({error.strerror}); name a text file that you can read") from None


def read_lines(stream: BinaryIO, where: str) -> Iterator[str]:
    """Yield each line, without its end, as soon as it arrives. The writer may be waiting for an answer to it."""
    return (line.removesuffix("\n") for line in _decoded_lines(stream, where))


def _decoded_lines(stream: BinaryIO, where: str) -> Iterator[str]:
    import chardet  # it takes 40 ms, and most programs read no text file

    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(io.BytesIO(stream.read()))
    encoding = chardet.detect(buffered.peek(), include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"]
    text, number = io.TextIOWrapper(buffered, encoding or "utf-8"), 0
    try:
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise SpecraceError(f"line {number} of {where} has a NUL byte, so it looks binary; {_REMEDY}")
            yield line.lstrip("\ufeff")  # joining files leaves byte order marks in the middle
    except UnicodeDecodeError as error:  # it is about a block of bytes, which may hold several more lines
        number += len(re.split(r"\r\n?|\n", error.object[: error.start].decode(error.encoding)))
        cause = f"is not {error.encoding.upper()} text (byte 0x{error.object[error.start]:02x})"
        raise SpecraceError(f"line {number} of {where} {cause}; {_REMEDY}") from None
    finally:
        text.detach()  # the stream is the caller's to close
