"""The JSON values of a prompts file, one after another.

A value may take one line, as in JSON Lines, or many, as jq writes them. Only about one value is held at a time, and a
broken one does not take the following ones with it.
"""

import json
import re
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from itertools import islice, tee
from typing import NamedTuple

from specrace.errors import SpecraceError
from specrace.utils.user_files import json_or

_OPENS_OBJECT = re.compile(r"""\{\s*(["'\u201c]|(id|question_id|category|prompt|turns)\s*:|\}?$)""")
_OPENS_ARRAY = re.compile(r"""\[\s*([{"]|\]?$)""")
_OPENS_MEMBER = re.compile(r'"[^"]*"\s*:')
_BETWEEN_VALUES = re.compile(r"[ \t,\ufeff]*")
_DECODER = json.JSONDecoder()


def looks_like_json(line: str) -> bool:
    """Return whether the line is meant as the start of an object or an array, though it may be a broken one."""
    if not (_OPENS_OBJECT.match(line) or _OPENS_ARRAY.match(line)):
        return False
    try:
        value, end = _DECODER.raw_decode(line)
    except (ValueError, RecursionError):
        return True
    # Words after a whole value make it a question about some JSON, unless the value holds a prompt itself.
    holds_prompt = isinstance(value, dict) and ("prompt" in value or "turns" in value)
    return holds_prompt or not re.match(r"\s*[:-]?\s*\w", line[end:])


def json_entries(lines: Iterable[str], file: str) -> Iterator[tuple[str, object]]:
    """Yield the place and the value of each entry. A broken entry has its SpecraceError for a value.

    In a file that starts with an array, the items are the entries, and an error anywhere in it refuses the whole file.
    """
    numbered = (_Line(number, len(line) - len(line.lstrip()), line.strip()) for number, line in enumerate(lines, 1))
    [unread] = tee((line for line in numbered if line.text), 1)
    has_arrays, num_items = any(_OPENS_ARRAY.match(line.text) for line in _peek(unread)), 0
    while ahead := _peek(unread):
        place = f"line {ahead[0].number}"
        try:
            values = _take_values(unread)
        except _ParseError as fault:
            if has_arrays:
                raise fault.as_error(file) from None
            yield place, _drop_broken_value(unread, fault).as_error(file)
            continue
        for value in values:
            if has_arrays and isinstance(value, list):
                yield from ((f"item {number}", item) for number, item in enumerate(value, num_items + 1))
                num_items += len(value)
            else:
                yield place, value


class _Line(NamedTuple):
    number: int
    indent: int
    text: str  # The white space around it has been stripped.


def _peek(unread: Iterator[_Line], count: int = 1) -> list[_Line]:
    """Return the next lines without taking them. `unread` comes from `tee`, so a copy of it advances by itself."""
    return list(islice(copy(unread), count))


@dataclass(eq=False)
class _ParseError(Exception):
    line_number: int
    cause: str
    is_unfinished: bool = False  # If so, more lines might complete the value.

    def as_error(self, file: str) -> SpecraceError:
        remedy = 'write each prompt as {"prompt": "..."}'
        return SpecraceError(f"line {self.line_number} of {file} is not valid JSON ({self.cause}); {remedy}")


def _take_values(unread: Iterator[_Line]) -> list[object]:
    """Doubling the number of lines that are tried keeps the time linear in the length of the value."""
    count = 1
    while True:
        lines = _peek(unread, count)
        try:
            values, num_lines = _parse(lines)
        except _ParseError as fault:
            if not fault.is_unfinished or len(lines) < count:
                raise
            count *= 2
        else:
            for _ in range(num_lines):
                next(unread)
            return values


def _parse(lines: list[_Line]) -> tuple[list[object], int]:
    """Return the first value and any objects that start on the line where it ends, and how many lines they take."""
    text, values, position = "\n".join(line.text for line in lines), [], 0
    try:
        while True:
            value, end = _DECODER.raw_decode(text, position)
            values.append(value)
            position = _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
            if text[position : position + 1] in ("", "\n"):
                return values, text.count("\n", 0, position) + 1
            if text[position] != "{":
                raise json.JSONDecodeError("Extra data", text, position)
    except json.JSONDecodeError as error:
        line = lines[error.lineno - 1]
        cause = f"{error.msg.removesuffix(' at')} at column {line.indent + error.colno}"
        raise _ParseError(line.number, cause, is_unfinished=error.pos == len(text)) from None
    except (ValueError, RecursionError):
        raise _ParseError(lines[0].number, "a number is too long, or the nesting too deep") from None


def _drop_broken_value(unread: Iterator[_Line], fault: _ParseError) -> _ParseError:
    """Drop the lines of the next value, and return the error to report for it."""
    first = next(unread)

    def is_inside(line: _Line) -> bool:
        return line.indent > first.indent or not line.text.startswith("{")

    def continues_first(line: _Line) -> bool:
        is_laid_out = first.text == "{" or line.indent > first.indent or _OPENS_MEMBER.match(line.text)
        return bool(is_laid_out) and is_inside(line) and json_or(line.text, fallback=...) is ...

    try:
        _parse([first])
    except _ParseError as own:
        if not (own.is_unfinished and any(map(continues_first, _peek(unread)))):
            return own  # It is a row of JSON Lines, and the next line is the next row.
    while any(map(is_inside, _peek(unread))):
        line = next(unread)
        if line.indent <= first.indent and line.text == "}":
            break
    return fault
