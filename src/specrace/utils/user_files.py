"""The one place where users' text files and standard input become strings, or JSON values.

chardet chooses among the Unicode encodings. It is not offered the older code pages, because their bytes can mean more
than one text; such a file is refused at its first line that is not UTF-8.
"""

import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from specrace.errors import SpecraceError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_REMEDY = "save it as UTF-8 text"


def read_text(path: str | os.PathLike[str]) -> str:
    return "".join(read_file_lines(path))


def read_json(path: str | os.PathLike[str], remedy: str = "correct it") -> object:
    """Return the one JSON value in a file. If the file is not JSON, the error message ends with `remedy`."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise SpecraceError(f"line {error.lineno} of {path} is not valid JSON ({error.msg}); {remedy}") from None
    except (ValueError, RecursionError):
        raise SpecraceError(f"{path} is nested too deep, or has too long a number; {remedy}") from None


def json_or(text: str | bytes, fallback: object) -> Any:
    """Return the JSON value of a text, or `fallback` if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return fallback


def to_strict_json(value: object) -> str:
    """JSON has no infinity, so a banned token's bias, or the log of a vanishing probability, is written as null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def decode_text(data: bytes, where: str) -> str:
    """Return the text with LF line ends. `where` names the data in error messages."""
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
    import chardet  # The import takes 40 ms, and most programs read no text file.

    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(io.BytesIO(stream.read()))
    encoding = chardet.detect(buffered.peek(), include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"]
    text, number = io.TextIOWrapper(buffered, encoding or "utf-8"), 0
    try:
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise SpecraceError(f"line {number} of {where} has a NUL byte, so it looks binary; {_REMEDY}")
            yield line.lstrip("\ufeff")  # Joining files leaves byte order marks in the middle.
    except UnicodeDecodeError as error:  # The error is about a block of bytes, which may hold several more lines.
        number += len(re.split(r"\r\n?|\n", error.object[: error.start].decode(error.encoding)))
        cause = f"is not {error.encoding.upper()} text (byte 0x{error.object[error.start]:02x})"
        raise SpecraceError(f"line {number} of {where} {cause}; {_REMEDY}") from None
    finally:
        text.detach()  # The caller closes the stream.
