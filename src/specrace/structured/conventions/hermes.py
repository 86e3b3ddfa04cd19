"""JSON in tags, which Hermes introduced and Qwen2.5, Qwen3 and many others use.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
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
from specrace.structured.lark import LarkWriter
from specrace.tokenizer.messages import Message

CALL, END_CALL = "<tool_call>", "</tool_call>"


class Hermes(Convention):
    signature = CALL
    markers = (CALL, END_CALL)
    first_chars = "<{[`"

    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        if cursor.has_called and cursor.accept(END_CALL):
            return []  # The tag was left over from a call that other text had followed.
        is_tagged = cursor.accept(CALL)
        while is_tagged and cursor.accept(CALL):
            pass
        if not is_tagged and not cursor.is_lenient:
            raise Mismatch
        calls = self._read_body(cursor, functions, is_tagged=is_tagged)
        cursor.accept(END_CALL)
        return calls

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        body = self._body_rule(lark, functions, one_call=one_call)
        lark.calls_after_marker(CALL, f"{body} {lark.marker(END_CALL)}", separator="\n", one_call=one_call)

    def write_calls(self, calls: Sequence[Message]) -> str:
        return "\n".join(f"{CALL}\n{self._write_body(call)}\n{END_CALL}" for call in calls)

    def _read_body(self, cursor: Cursor, functions: Functions, *, is_tagged: bool) -> list[ToolCall]:
        starts_line = cursor.starts_line
        if is_tagged and cursor.is_at("{{"):  # Some templates of Qwen2.5 show the model a call in doubled braces.
            cursor.accept("{")
        calls = read_json_calls(cursor, functions, lacks_marker=not is_tagged)
        while is_tagged:  # One pair of tags may hold several calls, and brackets too many.
            if more := cursor.attempt(lambda: read_json_calls(cursor, functions)):
                calls += more
            elif not cursor.accept("}", "]", ",", ";"):
                break
        if not is_tagged and not starts_line and not cursor.is_at(END_CALL):
            raise Mismatch  # JSON in the middle of a sentence is only being talked about.
        return calls

    def _body_rule(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> str:
        return rf'"\n" {json_call_rule(lark, functions)} "\n"'

    def _write_body(self, call: Message) -> str:
        return write_json_call(call)
