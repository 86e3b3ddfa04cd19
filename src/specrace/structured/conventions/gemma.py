"""Gemma 4's calls. Keys are bare, and a string stands between two delimiter tokens, with nothing escaped.

    <|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>

Any value may be plain JSON instead. The grammar asks for that where llguidance can enforce a schema in no other form.
"""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from specrace.errors import SpecraceError
from specrace.outputs import ToolCall
from specrace.structured.conventions.convention import Convention, Functions
from specrace.structured.cursor import Cursor, Incomplete, Mismatch, is_json
from specrace.structured.lark import MAX_BARE_MIN_LENGTH, LarkWriter, literal
from specrace.structured.schema_facts import Schema, alternatives, listed_values, type_of, types_of
from specrace.tokenizer.messages import Message, to_json

CALL, END_CALL = "<|tool_call>", "<tool_call|>"
QUOTE = '<|"|>'
_BARE_KEY = r'[^\s\x00-\x1f"<:,{}\[\]]+'
# With one of these keywords, a value of the type is written as JSON.
_NEED_JSON = {
    "string": {"pattern", "format"},
    "array": {"prefixItems", "additionalItems"},
    "object": {"patternProperties", "minProperties", "maxProperties"},
}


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
        values = _ValueRules(lark)
        calls = [f"{literal(f'call:{name}')} {values.arguments(function)}" for name, function in functions.items()]
        rest = f"{lark.rule('function', *calls)} {lark.marker(END_CALL)}"
        lark.calls_after_marker(CALL, rest, separator="", one_call=one_call)

    def write_calls(self, calls: Sequence[Message]) -> str:
        functions = (call["function"] for call in calls)
        return "".join(f"{CALL}call:{call['name']}{_write_value(call['arguments'])}{END_CALL}" for call in functions)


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


def _write_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_write_key(key)}:{_write_value(value[key])}" for key in _in_order(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write_value, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) and QUOTE not in value else to_json(value)


def _write_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else to_json(key)


def _in_order(members: Mapping[str, Any]) -> list[str]:
    """The template sorts keys, so that is the order that the model knows."""
    return sorted(members, key=str.lower)


class _ValueRules:
    """Writes one rule for each distinct schema within the parameters of a grammar's functions."""

    def __init__(self, lark: LarkWriter) -> None:
        self._lark = lark
        self._root: Schema = {}
        self._names: dict[str, str] = {}
        self._numbers = itertools.count()
        self._pending: list[tuple[str, list[Schema]]] = []

    def arguments(self, function: Mapping[str, Any]) -> str:
        """Return the name of the rule for all of a function's arguments."""
        self._root = self._lark.parameters(function)
        # A reference means something else in each function.
        self._names = {key: name for key, name in self._names.items() if '"$ref"' not in key}
        name = self._rule_for({key: value for key, value in self._root.items() if key != "$defs"})
        if name is None:
            raise SpecraceError(f"no value fits the parameters of {function['name']}; correct them")
        while self._pending:  # References may lead in circles, or deeper than Python's stack.
            rule, options = self._pending.pop()
            forms = (self._forms(option, f"{rule}_{number}") for number, option in enumerate(options))
            self._lark.rule(rule, *(form for of_option in forms for form in of_option))
        return name

    def _rule_for(self, schema: object) -> str | None:
        """Return None if no value fits."""
        options = [option for option in alternatives(schema, self._root) if types_of(option, self._root)]
        if options and (key := json.dumps(options)) not in self._names:
            self._names[key] = f"value_{next(self._numbers)}"
            self._pending.append((self._names[key], options))
        return self._names[key] if options else None

    def _forms(self, schema: Schema, name: str) -> list[str]:
        """Return the alternatives for a schema that is no union."""
        types, listed = types_of(schema, self._root), listed_values(schema)
        if schema.keys() & {"allOf", "oneOf"} or (listed is not None and schema.keys() - {"type", "enum", "const"}):
            return [self._lark.json_within(schema, self._root)]
        if listed is not None:
            return [self._exactly(_write_value(value)) for value in listed if type_of(value) in types]
        own = {kind for kind, keywords in _NEED_JSON.items() if kind in types and not keywords & schema.keys()}
        forms = {
            "string": self._string(schema) if "string" in own else None,
            "array": self._array(schema) if "array" in own else None,
            "object": self._object(schema, name) if "object" in own else None,
        }
        written = {kind: form for kind, form in forms.items() if form is not None}
        if rest := types - written.keys():
            written["json"] = self._lark.json_within({**schema, "type": sorted(rest)}, self._root)
        return list(written.values())

    def _exactly(self, text: str) -> str:
        pieces = (literal(piece) if piece else "" for piece in text.split(QUOTE))
        return f" {self._lark.marker(QUOTE)} ".join(pieces)

    # Each of the next three returns None to leave the value to llguidance, which also refuses what nothing fits.

    def _string(self, schema: Schema) -> str | None:
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        if least > MAX_BARE_MIN_LENGTH or (most is not None and most < least):
            return None
        return f"{self._lark.marker(QUOTE)} {self._lark.text_until(QUOTE, least, most and int(most))}"

    def _array(self, schema: Schema) -> str | None:
        least, most, items = int(schema.get("minItems", 0)), schema.get("maxItems"), schema.get("items", True)
        if isinstance(items, list) or (most is not None and most < max(least, 1)):
            return None
        if (item := self._rule_for(items)) is None:
            return None
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema, name: str) -> str | None:
        others, required = schema.get("additionalProperties", True), schema.get("required", [])
        properties = dict.fromkeys(required, others) | schema.get("properties", {})
        if not properties:
            value = self._rule_for(others)
            return '"{" "}"' if value is None else f'"{{" ({self._lark.repeat(f"/{_BARE_KEY}:/ {value}", ",")})? "}}"'
        # `members` matches one or more members from this key on, and `rest` whatever may follow the key before it.
        members, rest, is_optional = "", "", True
        for number, key in enumerate(reversed(_in_order(properties))):
            if (value := self._rule_for(properties[key])) is None:
                if key in required:
                    return None
                continue
            skipping = [members] if members and key not in required else []
            members = self._lark.rule(f"{name}_{number}", f"{literal(_write_key(key) + ':')} {value} {rest}", *skipping)
            is_optional &= key not in required
            rest = f'("," {members}){"?" if is_optional else ""}'
        return f'"{{" {members}{"?" if members and is_optional else ""} "}}"'
