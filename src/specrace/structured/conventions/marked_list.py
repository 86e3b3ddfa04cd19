"""A JSON list after a special token, as Granite 3 and Phi-4-mini write it. Only Phi closes it with another.

    <|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>

Granite 3.1 often opens the list with Hermes's <tool_call> instead, so that counts too.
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
from specrace.structured.conventions.hermes import CALL, Hermes
from specrace.structured.cursor import Cursor, Mismatch
from specrace.structured.lark import LarkWriter
from specrace.tokenizer.messages import Message

CALLS, END_CALLS = "<|tool_call|>", "<|/tool_call|>"


class MarkedList(Convention):
    markers = (CALLS, END_CALLS, CALL)
    first_chars = Hermes.first_chars

    def __init__(self, signature: str, *, is_closed: bool) -> None:
        self.signature = signature
        self._is_closed = is_closed

    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        if cursor.accept(CALLS) or (not cursor.is_lenient and cursor.accept(CALL)):
            calls = read_json_calls(cursor, functions)
        elif cursor.is_lenient:
            calls = Hermes().read_calls(cursor, functions)
        else:
            raise Mismatch
        if self._is_closed:
            cursor.accept(END_CALLS)
        return calls

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        call, ending = json_call_rule(lark, functions), lark.marker(END_CALLS) if self._is_closed else ""
        calls = call if one_call else lark.repeat(call, ", ")
        lark.calls_after_marker(CALLS, f'"[" {calls} "]" {ending}', separator="", one_call=True, also_after=CALL)

    def write_calls(self, calls: Sequence[Message]) -> str:
        return f"{CALLS}[{', '.join(map(write_json_call, calls))}]{END_CALLS if self._is_closed else ''}"

    def result_messages(self, results: Sequence[Message]) -> list[Message]:
        return [{"role": "tool_response", "content": result["content"]} for result in results]
