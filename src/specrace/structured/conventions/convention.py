"""What a tool-call convention must provide, and helpers for the many whose calls are JSON objects.

Arguments keep their spelling, so that no number is rounded.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from typing import Any

from specrace.outputs import ToolCall
from specrace.structured.cursor import Cursor, Mismatch, json_children
from specrace.structured.lark import LarkWriter, literal
from specrace.tokenizer.messages import Message, to_json

Functions = Mapping[str, Mapping[str, Any]]  # These are OpenAI's function objects, by name.

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_OTHER_KEYS = {"type", "name", "id"}
_FIRST_KEYS = [f'"{key}"' for key in ("name", "type", "id", "function", *_ARGUMENT_KEYS)]
_FENCE = "```"


class Convention(ABC):
    """One family's way to write tool calls. `read_calls` must read whatever `grammar` allows."""

    signature: str  # A template that writes no calls itself uses this convention if its source contains this text.
    markers: tuple[str, ...]  # These strings may be special tokens, which a reply's text leaves out.
    first_chars: str  # A call, even a sloppy one, starts with one of these characters.

    @abstractmethod
    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        """Read the calls at the cursor, and move past them and their markup.

        Raise `Mismatch` if there is no call there, or if it is to a function that is not among `functions`.
        """

    @abstractmethod
    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        """Define the rule `calls`, for a reply of calls alone, and `text_or_calls`, for one that need have none."""

    @abstractmethod
    def write_calls(self, calls: Sequence[Message]) -> str:
        """Return the calls of a normalised message as the model would have written them."""

    def result_messages(self, results: Sequence[Message]) -> list[Message]:
        """Return the messages that stand for tool messages, for a template that cannot show calls itself."""
        texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
        return [{"role": "user", "content": "\n".join(texts)}]


def read_json_calls(cursor: Cursor, functions: Container[str], *, lacks_marker: bool = False) -> list[ToolCall]:
    """Read a call or a list of calls. A sloppy model may put it in a code block, or never close the list.

    A call that lacks its convention's marker must have arguments, or any record with a function's name would be one.
    """
    is_fenced = cursor.is_lenient and cursor.accept(_FENCE + "json", _FENCE + "xml", _FENCE)
    is_list = cursor.accept("[")
    calls = [_read_object(cursor, functions, lacks_marker)]
    if is_list:
        while cursor.accept(",") and (call := cursor.attempt(lambda: _read_object(cursor, functions, lacks_marker))):
            calls.append(call)
        cursor.accept("]")
    if is_fenced:
        cursor.accept(_FENCE)
    return calls


def read_arguments(text: str) -> str:
    """Return the JSON object that `text` holds, directly or encoded once more as a string."""
    if text.startswith('"'):
        cursor = Cursor(json.loads(text).strip() or "{}", is_last=True)
        text = cursor.read_json_object()
        if not cursor.is_at_end():
            raise Mismatch
    if text in ("null", "[]"):
        return "{}"
    if not text.startswith("{"):
        raise Mismatch
    return text


def write_json_call(call: Message, key: str = "arguments", **extra: str) -> str:
    return to_json({"name": call["function"]["name"], key: call["function"]["arguments"], **extra})


def json_call_rule(lark: LarkWriter, functions: Functions, key: str = "arguments", ending: str = '"}"') -> str:
    """Return a rule for one call, as a JSON object, to any of the functions."""
    openings = {name: literal(f'{{"name": "{name}", "{key}": ') for name in functions}
    return lark.rule("function", *(f"{openings[name]} {lark.arguments(functions[name])} {ending}" for name in openings))


def _read_object(cursor: Cursor, functions: Container[str], needs_arguments: bool) -> ToolCall:
    # Looking at the first key lets other JSON be streamed at once, instead of being held until it ends.
    ahead = cursor.copy()
    ahead.expect("{")
    ahead.expect(*_FIRST_KEYS)
    return _call(cursor.read_json_object(), functions, needs_arguments)


def _call(text: str, functions: Container[str], needs_arguments: bool) -> ToolCall:
    children = json_children(text)
    members = dict(zip(map(json.loads, children[::2]), children[1::2], strict=True))
    if members.get("function", "").startswith("{"):
        return _call(members["function"], functions, needs_arguments)
    name = members.get("name", "")
    if not name.startswith('"') or json.loads(name) not in functions:
        raise Mismatch
    arguments = next((members[key] for key in _ARGUMENT_KEYS if key in members), None)
    # Without arguments, other keys would be misplaced arguments. With a description, it repeats the tool's definition.
    if "description" in members or (arguments is None and (needs_arguments or members.keys() - _OTHER_KEYS)):
        raise Mismatch
    return ToolCall(json.loads(name), read_arguments(arguments or "{}"))
