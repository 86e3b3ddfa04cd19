"""Gemma 4's calls. Keys are bare, and a string stands between two delimiter tokens, with nothing escaped.

    <|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>

Any value may be plain JSON instead. The grammar asks for that where llguidance can enforce a schema in no other form.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from specrace.outputs import ToolCall
from specrace.structured.conventions.convention import Convention, Functions
from specrace.structured.conventions.gemma_values import QUOTE, ValueRules, write_value
from specrace.structured.cursor import Cursor, Incomplete, Mismatch, is_json
from specrace.structured.lark import LarkWriter, literal
from specrace.tokenizer.messages import Message, to_json

CALL, END_CALL = "<|tool_call>", "<tool_call|>"


class Gemma(Convention):
    signature = CALL
    markers = (CALL, END_CALL, QUOTE)
    first_chars = "<"

    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        cursor.expect(CALL)
        cursor.expect("call:")
        name = cursor.read_until("{", END_CALL).strip()
        if name not in functions:
            raise Mismatch
        if not cursor.is_last and cursor.text.find(END_CALL, cursor.position) < 0:
            raise Incomplete  # Waiting for the end saves reading a long call again at every token.
        arguments = None
        with suppress(RecursionError):
            arguments = "{}" if cursor.is_at(END_CALL) else _read_value(cursor)
        if arguments is None:
            raise Mismatch
        cursor.accept(END_CALL)
        return [ToolCall(name, arguments)]

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        values = ValueRules(lark)
        calls = [f"{literal(f'call:{name}')} {values.arguments(function)}" for name, function in functions.items()]
        rest = f"{lark.rule('function', *calls)} {lark.marker(END_CALL)}"
        lark.calls_after_marker(CALL, rest, separator="", one_call=one_call)

    def write_calls(self, calls: Sequence[Message]) -> str:
        functions = (call["function"] for call in calls)
        return "".join(f"{CALL}call:{each['name']}{write_value(each['arguments'])}{END_CALL}" for each in functions)


def _read_value(cursor: Cursor) -> str:
    """Return the value at the cursor as JSON."""
    if cursor.accept("{"):
        return "{" + _read_items(cursor, _read_member, "}") + "}"
    if cursor.accept("["):
        return "[" + _read_items(cursor, _read_value, "]") + "]"
    if (string := _read_string(cursor)) is not None:
        return string
    word = cursor.read_until(",", "}", "]").strip()
    word = "null" if word == "None" else word  # Some templates show the model Python's word.
    if not is_json(word):
        raise Mismatch
    return word


def _read_items(cursor: Cursor, read_item: Callable[[Cursor], str], closing: str) -> str:
    items = []
    while not cursor.accept(closing):
        items.append(read_item(cursor))
        if not cursor.is_at(closing):
            cursor.expect(",")
    return ", ".join(items)


def _read_member(cursor: Cursor) -> str:
    key = _read_string(cursor) or to_json(cursor.read_until(":", "}", QUOTE).strip())
    cursor.expect(":")
    return f"{key}: {_read_value(cursor)}"


def _read_string(cursor: Cursor) -> str | None:
    """Return the string at the cursor as JSON, or None if none starts there."""
    if cursor.is_at('"'):
        return cursor.read_json_string()
    if not cursor.accept(QUOTE):
        return None
    text = cursor.read_until(QUOTE)
    cursor.expect(QUOTE)
    return to_json(text)
