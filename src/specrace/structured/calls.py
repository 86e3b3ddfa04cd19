"""From the JSON that a model wrote to tool calls. Arguments keep their spelling, so no number is rounded on the way."""

import json
import re
from collections.abc import Container, Iterator
from typing import NoReturn

from specrace.results import ToolCall

_KEYS = {"type", "name", "arguments", "parameters"}
_NOT_PUNCTUATION = re.compile(r"[^\s,:]")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


# Python limits the digits of an integer, and JSON does not.
_DECODER = json.JSONDecoder(parse_int=float, parse_constant=_refuse)


def end_of_value(text: str, start: int) -> int | None:
    """Where the JSON value at `start` ends, if it is whole and valid."""
    try:
        return _DECODER.raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None


def read_calls(text: str, functions: Container[str]) -> list[ToolCall]:
    """One call, or a list of them as SmolLM2 was taught. Empty unless all of the text is calls to these functions."""
    text = text.strip()
    if end_of_value(text, 0) != len(text):
        return []
    calls = [_call(each) for each in (_children(text) if text.startswith("[") else [text])]
    known = [call for call in calls if call is not None and call.name in functions]
    return known if len(known) == len(calls) else []


def _call(text: str) -> ToolCall | None:
    if not text.startswith("{"):
        return None
    children = list(_children(text))
    members = dict(zip(map(json.loads, children[::2]), children[1::2], strict=True))
    name, arguments = members.get("name", ""), members.get("arguments") or members.get("parameters") or "{}"
    if members.keys() <= _KEYS and name.startswith('"') and arguments.startswith("{"):
        return ToolCall(json.loads(name), arguments)
    return None


def _children(container: str) -> Iterator[str]:
    """The texts of a valid array's items, or of a valid object's keys and values in turn."""
    position = 1
    while (found := _NOT_PUNCTUATION.search(container, position)) and (end := end_of_value(container, found.start())):
        yield container[found.start() : end]
        position = end
