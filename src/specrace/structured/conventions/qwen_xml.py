"""The XML-like calls of Qwen3-Coder, Qwen3.5, Nemotron 3 and Step 3.5.

    <tool_call>
    <function=weather>
    <parameter=city>
    Oslo
    </parameter>
    </function>
    </tool_call>

A string is written without quotes and anything else as JSON, so only the function's schema says whether 12 is a string.
"""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specrace.results import ToolCall
from specrace.structured.conventions.base import Functions
from specrace.structured.conventions.hermes import CALL, END_CALL, Hermes
from specrace.structured.cursor import Cursor, Mismatch, is_json
from specrace.structured.lark import LarkWriter, literal
from specrace.structured.schema_facts import alternatives, listed_values, property_schema, types_of
from specrace.text.messages import Message, to_json

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_END_VALUE = "\n" + _END_PARAMETER
# llguidance can enforce these only on a JSON string, so the grammar has such a value written in quotes.
_NEED_QUOTES = {"pattern", "format", "allOf"}


class QwenXml(Hermes):
    signature = _PARAMETER

    def _read_body(self, cursor: Cursor, functions: Functions, *, is_tagged: bool) -> list[ToolCall]:
        calls = []
        while cursor.accept(_FUNCTION):
            calls.append(_read_function(cursor, functions))
        return calls or super()._read_body(cursor, functions, is_tagged=is_tagged)

    def _body_rule(self, lark: LarkWriter, functions: Functions, *, one_call: bool) -> str:
        rules = (
            f"{literal(f'{_FUNCTION}{name}>')} {_parameters_rule(lark, function)}"
            for name, function in functions.items()
        )
        return rf'"\n" {lark.rule("function", *rules)} "\n{_END_FUNCTION}\n"'

    def _write_body(self, call: Message) -> str:
        arguments, lines = call["function"]["arguments"], [f"{_FUNCTION}{call['function']['name']}>"]
        for key, value in (arguments if isinstance(arguments, dict) else {"arguments": arguments}).items():
            lines += [f"{_PARAMETER}{key}>", value if isinstance(value, str) else to_json(value), _END_PARAMETER]
        return "\n".join([*lines, _END_FUNCTION])


def _read_function(cursor: Cursor, functions: Functions) -> ToolCall:
    name = _read_name(cursor)
    if name not in functions:
        raise Mismatch
    schema, members = functions[name].get("parameters", {}), {}
    while cursor.accept(_PARAMETER):
        key = _read_name(cursor)
        members[key] = _as_json(_read_value(cursor), property_schema(schema, key, schema), schema)
    if not cursor.accept(_END_FUNCTION) and not cursor.is_at(END_CALL, CALL):
        raise Mismatch  # The call was cut off, and may lack parameters.
    return ToolCall(name, "{" + ", ".join(f"{to_json(key)}: {value}" for key, value in members.items()) + "}")


def _read_name(cursor: Cursor) -> str:
    name = cursor.read_until(">", "\n")
    cursor.expect(">")
    return name.strip('" ') if cursor.is_lenient else name


def _read_value(cursor: Cursor) -> str:
    if not cursor.is_lenient:
        value = cursor.read_until(_END_VALUE)
        cursor.expect(_END_PARAMETER)
        return value.removeprefix("\n")
    # The closing tag may be missing, or may be part of the value, so what follows it decides.
    value = ""
    while True:
        value += cursor.read_until(_END_PARAMETER, "\n" + _PARAMETER, "\n" + _END_FUNCTION).removesuffix("\n")
        start = cursor.position
        if not cursor.accept(_END_PARAMETER) or cursor.is_at(_PARAMETER, _END_FUNCTION, END_CALL):
            return value.removeprefix("\n")
        value += cursor.text[start - (cursor.text[start - 1] == "\n") : cursor.position]


def _as_json(text: str, schema: object, root: Mapping[str, Any]) -> str:
    """Return a parameter's value as JSON. The text is a string unless it spells another type that the schema allows."""
    spelt = text.strip()
    if not is_json(spelt):
        # Some templates write True and None, and so models do.
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            spelt = json.dumps(ast.literal_eval(spelt), ensure_ascii=False)
    if is_json(spelt):
        kind, allowed = _type_of(spelt), types_of(schema, root)
        options = alternatives(schema, root)
        is_quoted = any(_NEED_QUOTES & option.keys() for option in options)
        is_listed = any(text in (listed_values(option) or ()) for option in options)
        if "string" not in allowed or (not is_listed and (is_quoted if kind == "string" else kind in allowed)):
            return spelt
    return to_json(text)


def _type_of(spelt: str) -> str:
    kinds = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
    return kinds.get(spelt[0], "integer" if spelt.lstrip("-").isdigit() else "number")


def _parameters_rule(lark: LarkWriter, function: Mapping[str, Any]) -> str:
    root, properties, required = lark.properties(function)
    if properties is None:
        text = lark.text_until(_END_VALUE)
        return rf'("\n{_PARAMETER}" /[^>\n]+/ ">\n" {text})*'
    rules = []
    for key, schema in properties.items():
        values = (_value_rule(lark, option, root) for option in alternatives(schema, root))
        if options := " | ".join(rule for each in values for rule in each):
            opening = literal(f"\n{_PARAMETER}{key}>\n")
            rules.append(f"({opening} ({options})){'' if key in required else '?'}")
    return " ".join(rules)


def _value_rule(lark: LarkWriter, schema: Mapping[str, Any], root: Mapping[str, Any]) -> list[str]:
    """Return the alternatives for a value of a schema that is no union. Each includes the closing tag."""
    if (listed := listed_values(schema)) is not None:
        return [literal((each if isinstance(each, str) else to_json(each)) + _END_VALUE) for each in listed]
    types, rules = types_of(schema, root), []
    if "string" in types and not _NEED_QUOTES & schema.keys():
        rules.append(lark.text_until(_END_VALUE, schema.get("minLength", 0), schema.get("maxLength")))
        types, schema = types - {"string"}, {**schema, "type": sorted(types - {"string"})}
    if types:
        rules.append(f"{lark.json_within(schema, root)} {literal(_END_VALUE)}")
    return rules
