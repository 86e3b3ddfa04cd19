"""LFM2's calls, which are a Python list of calls with keyword arguments.

    <|tool_call_start|>[weather(city="Oslo", days=[1, 2], metric=True), time()]<|tool_call_end|>

A value may be in Python's notation or in JSON, and the templates mix the two. The grammar asks for JSON, in which
llguidance can enforce a schema.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from specrace.errors import SpecraceError
from specrace.outputs import ToolCall
from specrace.structured.conventions.convention import Convention, Functions
from specrace.structured.cursor import Cursor, Incomplete, Mismatch, is_json
from specrace.structured.lark import LarkWriter, literal
from specrace.structured.schema_facts import alternatives, types_of
from specrace.tokenizer.messages import Message, to_json

_Item = TypeVar("_Item")
CALLS, END_CALLS = "<|tool_call_start|>", "<|tool_call_end|>"
_BARE_KEY = r"[A-Za-z0-9_.$-]+"
_WORDS = {"True": "true", "False": "false", "None": "null"}
_STRING = re.compile(r"""\s*(["'])((?:(?!\1)[^\\]|\\.)*+)\1""", re.DOTALL)
_CODE = r"x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}"
_ESCAPE = re.compile(rf"\\(?P<code>{_CODE})|" r"""(?P<json>\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\'|["\\\x00-\x1f]""")


class Pythonic(Convention):
    """`quote` is the mark that the template puts around a string."""

    signature = "List of tools: "
    markers = (CALLS, END_CALLS)
    first_chars = "<"

    def __init__(self, quote: str) -> None:
        self._quote = quote

    def read_calls(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        cursor.expect(CALLS)
        if not cursor.is_last and cursor.text.find(END_CALLS, cursor.position) < 0:
            raise Incomplete  # Waiting for the end saves reading a long call again at every token.
        try:
            is_list = cursor.accept("[")
            calls = _read_items(cursor, lambda at: _read_call(at, functions), "]" if is_list else END_CALLS)
        except RecursionError:
            raise Mismatch from None
        if not calls:
            raise Mismatch
        if is_list:
            cursor.accept(END_CALLS)
        return calls

    def grammar(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> None:
        rules = (
            f'{literal(f"{name}(")} {_arguments_rule(lark, function, f"arguments_{number}")} ")"'
            for number, (name, function) in enumerate(functions.items())
        )
        call = lark.rule("function", *rules)
        calls = call if one_call else lark.repeat(call, ", ")
        lark.calls_after_marker(CALLS, f'"[" {calls} "]" {lark.marker(END_CALLS)}', separator="", one_call=True)

    def write_calls(self, calls: Sequence[Message]) -> str:
        return f"{CALLS}[{', '.join(self._write_call(call['function']) for call in calls)}]{END_CALLS}"

    def result_messages(self, results: Sequence[Message]) -> list[Message]:
        return list(results)

    def _write_call(self, function: Mapping[str, Any]) -> str:
        given = function["arguments"]
        members = (given if isinstance(given, dict) else {"arguments": given}).items()
        return f"{function['name']}({', '.join(f'{_write_key(key)}={self._write(value)}' for key, value in members)})"

    def _write(self, value: object) -> str:
        is_python = value is None or isinstance(value, bool) or (isinstance(value, str) and self._quote == "'")
        return repr(value) if is_python else to_json(value)


def _write_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else to_json(key)


def _read_items(cursor: Cursor, read_item: Callable[[Cursor], _Item], closing: str) -> list[_Item]:
    items = []
    while not cursor.accept(closing):
        items.append(read_item(cursor))
        if not cursor.is_at(closing):
            cursor.expect(",")
    return items


def _read_call(cursor: Cursor, functions: Functions) -> ToolCall:
    name = cursor.read_until("(", END_CALLS).strip()
    if name not in functions:
        raise Mismatch
    cursor.expect("(")
    return ToolCall(name, _read_members(cursor, "=", ")"))


def _read_members(cursor: Cursor, separator: str, closing: str) -> str:
    """Return the keys and values before `closing` as a JSON object."""

    def read_member(cursor: Cursor) -> str:
        if (key := _read_string(cursor)) is None:
            if not re.fullmatch(_BARE_KEY, word := cursor.read_until(separator, closing).strip()):
                raise Mismatch
            key = to_json(word)
        cursor.expect(separator)
        return f"{key}: {_read_value(cursor)}"

    return "{" + ", ".join(_read_items(cursor, read_member, closing)) + "}"


def _read_value(cursor: Cursor) -> str:
    """Return the value at the cursor as JSON. A number keeps its spelling."""
    if cursor.accept("{"):
        return _read_members(cursor, ":", "}")
    for opening, closing in ("[", "]"), ("(", ")"):
        if cursor.accept(opening):
            return "[" + ", ".join(_read_items(cursor, _read_value, closing)) + "]"
    if (string := _read_string(cursor)) is not None:
        return string
    word = cursor.read_until(",", ")", "]", "}").strip()
    if not is_json(word := _WORDS.get(word, word)):
        raise Mismatch
    return word


def _read_string(cursor: Cursor) -> str | None:
    """Return the string at the cursor as JSON, or None if none starts there."""
    if not cursor.is_at('"', "'"):
        return None
    if (match := _STRING.match(cursor.text, cursor.position)) is None:
        raise Mismatch if cursor.is_last else Incomplete
    cursor.position = match.end()
    return f'"{_ESCAPE.sub(_in_json, match[2])}"'


def _in_json(match: re.Match[str]) -> str:
    if (code := match["code"]) is None:
        return match["json"] or to_json(match[0][-1])[1:-1]
    return rf"\u00{code[1:]}" if code[0] == "x" else json.dumps(chr(int(code[1:], 16)))[1:-1]


def _arguments_rule(lark: LarkWriter, function: Mapping[str, Any], name: str) -> str:
    root, properties, required = lark.properties(function)
    if properties is None:
        return f"({lark.repeat(f'/{_BARE_KEY}=/ {lark.json_within({}, root)}', ', ')})?"
    # `members` matches one or more arguments from this key on, and `rest` whatever may follow the key before it.
    members, rest, is_optional = "", "", True
    for number, (key, schema) in enumerate(reversed(properties.items())):
        if not any(types_of(option, root) for option in alternatives(schema, root)):
            if key in required:
                raise SpecraceError(
                    f"no value fits the required parameter {key[:40]!r} of {function['name']}; correct it"
                )
            continue
        value = lark.json_within(schema if isinstance(schema, dict) else {}, root)
        skipping = [members] if members and key not in required else []
        members = lark.rule(f"{name}_{number}", f"{literal(_write_key(key) + '=')} {value} {rest}", *skipping)
        is_optional &= key not in required
        rest = f'(", " {members}){"?" if is_optional else ""}'
    return members + ("?" if members and is_optional else "")
