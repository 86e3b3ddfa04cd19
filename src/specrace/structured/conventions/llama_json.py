"""Bare JSON, as Llama 3.1 and later write it. The call may follow <|python_tag|>, and a turn has only one.

{"name": "weather", "parameters": {"city": "Oslo"}}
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

PYTHON_TAG = "<|python_tag|>"


class Llama(Convention):
    signature = "<|start_header_id|>"
    markers = (PYTHON_TAG,)
    first_chars = "<{[`;"

    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        may_start = cursor.starts_line if cursor.is_lenient else cursor.starts_answer and not cursor.is_at("[")
        if cursor.has_called:
            cursor.accept(";")
        is_tagged = cursor.accept(PYTHON_TAG)
        if not may_start and not (is_tagged and cursor.is_lenient):
            raise Mismatch
        return read_json_calls(cursor, functions)

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        lark.rule("calls", f"{lark.marker(PYTHON_TAG)}? {json_call_rule(lark, functions, 'parameters')}")
        no_call = lark.rule("NO_CALL", rf'TEXT & ~(/\s*/ ("{{" | "{PYTHON_TAG}") TEXT)')
        lark.rule("text_or_calls", "calls", no_call)

    def write_calls(self, calls: Sequence[Message]) -> str:
        return "; ".join(write_json_call(call, "parameters") for call in calls)
