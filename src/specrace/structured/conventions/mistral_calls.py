"""Mistral's calls, in their three generations. The markers are special tokens. Any of the forms is read for any model.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
"""

from collections.abc import Sequence

from specrace.outputs import ToolCall
from specrace.structured.conventions.convention import (
    Convention,
    Functions,
    json_call_rule,
    read_json_calls,
    write_json_call,
)
from specrace.structured.cursor import Cursor, Mismatch
from specrace.structured.lark import LarkWriter, literal
from specrace.tokenizer.messages import Message, to_json

TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = "/[A-Za-z0-9]{9}/"


class Mistral(Convention):
    signature = ARGS
    markers = (TOOL_CALLS, CALL_ID, ARGS)
    first_chars = "[{`"

    def __init__(self, *, has_ids: bool) -> None:
        self._has_ids = has_ids

    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        starts_line, is_marked = cursor.starts_line, cursor.accept(TOOL_CALLS)
        if not is_marked and not (cursor.is_lenient and starts_line):
            raise Mismatch
        if not is_marked or cursor.is_at("[", "{", "`"):
            return read_json_calls(cursor, functions, lacks_marker=not is_marked)
        name = cursor.read_until(CALL_ID, ARGS, "{").strip()
        if name not in functions:
            raise Mismatch
        if cursor.accept(CALL_ID):
            cursor.read_until(ARGS, "{")
        cursor.accept(ARGS)
        return [ToolCall(name, cursor.read_json_object())]

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        middle = (f"{lark.marker(CALL_ID)} {_ID} " if self._has_ids else "") + lark.marker(ARGS)
        calls = (f"{literal(name)} {middle} {lark.arguments(function)}" for name, function in functions.items())
        lark.calls_after_marker(TOOL_CALLS, lark.rule("function", *calls), separator="", one_call=one_call)

    def write_calls(self, calls: Sequence[Message]) -> str:
        return "".join(
            f"{TOOL_CALLS}{call['function']['name']}{CALL_ID + call['id'] if self._has_ids else ''}"
            f"{ARGS}{to_json(call['function']['arguments'])}"
            for call in calls
        )


class MistralList(Mistral):
    """The first generation, of Mistral 7B and Nemo."""

    signature = TOOL_CALLS

    def __init__(self) -> None:
        super().__init__(has_ids=True)

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        call = json_call_rule(lark, functions, ending=rf'(", \"id\": \"" {_ID} "\"")? "}}"')
        calls = call if one_call else lark.repeat(call, ", ")
        lark.calls_after_marker(TOOL_CALLS, f'" "? "[" {calls} "]"', separator="", one_call=True)

    def write_calls(self, calls: Sequence[Message]) -> str:
        return f"{TOOL_CALLS}[{', '.join(write_json_call(call, id=call['id']) for call in calls)}]"
