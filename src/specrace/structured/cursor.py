"""A cursor for parsing text that is still arriving.

Whenever an answer depends on text that has not arrived, the cursor raises `Incomplete`, and the caller starts again
when there is more. A convention can therefore be read as if the whole reply were there, and the result never depends on
how the reply was cut into pieces.
"""

import copy
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NoReturn, TypeVar

from specrace.tokenizer.stream import start_of_partial_match

_Result = TypeVar("_Result")
_SPACE = re.compile(r"\s*")
_STRING = r'"(?:[^"\\]|\\.)*+"'
_WHOLE_STRING = re.compile(f"({_STRING})", re.DOTALL)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+(?:"|(?P<cut>\\?)\Z)|[{}\[\]]', re.DOTALL)
_STRING_OR_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[}}\]])", re.DOTALL)
_NOT_PUNCTUATION = re.compile(r"[^\s,:]")


class Incomplete(Exception):
    """More text is needed to decide.

    `may_decide` takes each further piece in turn, and says whether it is worth starting again. Without it, a long call
    would be read from its start at every token.
    """

    def __init__(self, may_decide: Callable[[str], bool] = lambda piece: True) -> None:
        self.may_decide = may_decide


class Mismatch(Exception):
    """The text is not what the parser expects."""


@dataclass
class Cursor:
    """A position in a text. All methods but `read_until` skip white space before what they look for."""

    text: str
    position: int = 0
    _: KW_ONLY
    is_last: bool  # No more text will arrive.
    is_lenient: bool = True  # Sloppy calls count. They do not under a grammar, which would not have checked them.
    starts_line: bool = True  # Only white space lies between the last line break or call and the first position.
    starts_answer: bool = True  # Only white space and thinking lie before the first position.
    has_called: bool = False

    def copy(self) -> "Cursor":
        return copy.copy(self)

    def attempt(self, read: Callable[[], _Result]) -> _Result | None:
        """Return the result of `read`. If it raises `Mismatch`, move back and return None."""
        start = self.position
        try:
            return read()
        except Mismatch:
            self.position = start
            return None

    def is_at_end(self) -> bool:
        return self._next_word() == len(self.text)

    def is_at(self, *literals: str) -> bool:
        return self.copy().accept(*literals)

    def accept(self, *literals: str) -> bool:
        """Move past the first of the literals that comes next, if any does."""
        start = self._next_word()
        for literal in literals:
            ahead = self.text[start : start + len(literal)]
            if ahead == literal:
                self.position = start + len(literal)
                return True
            if literal.startswith(ahead) and not self.is_last:
                raise Incomplete
        return False

    def expect(self, *literals: str) -> None:
        if not self.accept(*literals):
            raise Mismatch

    def read_until(self, *literals: str) -> str:
        """Return the text before the first of the literals, and stop in front of that literal."""
        found = [index for literal in literals if (index := self.text.find(literal, self.position)) >= 0]
        if not found:
            raise Mismatch if self.is_last else Incomplete
        start, self.position = self.position, min(found)
        return self.text[start : self.position]

    def read_json_object(self) -> str:
        """Return a valid JSON object as text. Raw line breaks in strings and trailing commas are corrected."""
        self.expect("{")
        start, open_object = self.position - 1, _OpenObject()
        if (end := open_object.end_in(self.text, self.position)) is None:
            raise Mismatch if self.is_last else Incomplete(open_object.is_closed_by)
        self.position = end
        text = _STRING_OR_LAST_COMMA.sub(_corrected, self.text[start:end])
        if not is_json(text):
            raise Mismatch
        return text

    def read_json_string(self) -> str:
        """Return the valid JSON string that starts at the cursor, as text. Raw line breaks are corrected."""
        match = _WHOLE_STRING.match(self.text, self._next_word())
        if match is None:
            raise Mismatch if self.is_last else Incomplete
        self.position = match.end()
        if not is_json(text := _corrected(match)):
            raise Mismatch
        return text

    def _next_word(self) -> int:
        space = _SPACE.match(self.text, self.position)
        assert space is not None
        if space.end() == len(self.text) and not self.is_last:
            raise Incomplete
        return space.end()


class _OpenObject:
    """Looks for the bracket that closes a JSON object, in one piece of its text after another."""

    def __init__(self) -> None:
        self._depth = 1
        self._open_string = ""  # If the last piece ended inside a string, this is its quote and any unused backslash.

    def end_in(self, text: str, start: int) -> int | None:
        for match in _STRING_OR_BRACKET.finditer(text, start):
            self._open_string = "" if match["cut"] is None else '"' + match["cut"]
            self._depth += (match[0] in "{[") - (match[0] in "}]")
            if self._depth == 0:
                return match.end()
        return None

    def is_closed_by(self, piece: str) -> bool:
        return self.end_in(self._open_string + piece, 0) is not None


def find_first(text: str, tags: Sequence[str], *, is_last: bool) -> tuple[int, str | None]:
    """Return the place of the first of the tags, and that tag. If there is none, return where one might yet start."""
    if found := [(index, tag) for tag in tags if (index := text.find(tag)) >= 0]:
        return min(found)
    return min((start_of_partial_match(text, tag) for tag in tags if not is_last), default=len(text)), None


def _corrected(match: re.Match[str]) -> str:
    return (match[1] or "").replace("\n", r"\n").replace("\r", r"\r").replace("\t", r"\t")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


# Python limits the digits of an integer, and JSON does not.
_DECODER = json.JSONDecoder(parse_int=float, parse_constant=_refuse)


def is_json(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def json_children(valid_object: str) -> list[str]:
    """Return the texts of an object's keys and values, in turn."""
    children, position = [], 1
    while (found := _NOT_PUNCTUATION.search(valid_object, position)) and found.end() < len(valid_object):
        position = _DECODER.raw_decode(valid_object, found.start())[1]
        children.append(valid_object[found.start() : position])
    return children
