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

from specrace.errors import SpecraceError
from specrace.outputs import ToolCall
from specrace.structured.conventions.convention import Functions
from specrace.structured.conventions.json_calls import CALL, END_CALL, Hermes
from specrace.structured.cursor import Cursor, Mismatch, is_json
from specrace.structured.lark import MAX_BARE_MIN_LENGTH, LarkWriter, literal
from specrace.structured.schema_facts import Schema, alternatives, listed_values, property_schema, type_of, types_of
from specrace.tokenizer.messages import Message, to_json

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_END_VALUE = "\n" + _END_PARAMETER
_NEED_QUOTES = {"pattern", "format", "allOf"}  # llguidance can enforce these only on a JSON string.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Some templates write these, and so models do.


class QwenXml(Hermes):
    signature = _PARAMETER

    def _read_body(self, cursor: Cursor, functions: Functions, *, is_tagged: bool) -> list[ToolCall]:
        calls = []
        while call := cursor.attempt(lambda: _read_function(cursor, functions)):
            calls.append(call)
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
    cursor.expect(_FUNCTION)
    name = _read_name(cursor)
    if name not in functions:
        raise Mismatch
    schema, texts = functions[name].get("parameters", {}), {}
    while cursor.accept(_PARAMETER):
        key = _read_name(cursor)
        texts[key] = _read_value(cursor)
    if not cursor.accept(_END_FUNCTION) and not cursor.is_at(END_CALL, CALL):
        raise Mismatch  # The call was cut off, and may lack parameters.
    members = {key: _as_json(text, property_schema(schema, key, schema), schema) for key, text in texts.items()}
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
    # A closing tag may be missing, or may be part of the value, so what follows it decides.
    start = cursor.position
    while True:
        cursor.read_until(_END_PARAMETER, "\n" + _PARAMETER, "\n" + _END_FUNCTION)
        end = cursor.position
        if cursor.accept(_END_PARAMETER):
            has_ended = cursor.is_at(_PARAMETER, _END_FUNCTION, END_CALL)
        elif cursor.accept(_END_FUNCTION):
            if has_ended := cursor.is_at(END_CALL, CALL, _FUNCTION) or cursor.is_at_end():
                cursor.position = end
        else:
            has_ended = True
        if has_ended:
            return cursor.text[start:end].removesuffix("\n").removeprefix("\n")


def _as_json(text: str, schema: object, root: Mapping[str, Any]) -> str:
    """Return a parameter's value as JSON. The text is a string unless it spells another type that the schema allows."""
    spelt, allowed = _PYTHON_WORDS.get(text.strip(), text.strip()), types_of(schema, root)
    if spelt[:1] + spelt[-1:] in ("[]", "{}") and allowed & {"array", "object"} and not is_json(spelt):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            spelt = json.dumps(ast.literal_eval(spelt))
    if is_json(spelt):
        kind, options = _type_of(spelt), alternatives(schema, root)
        is_quoted = _needs_quotes(options, root)
        is_listed = any(text in (listed_values(option) or ()) for option in options)
        if "string" not in allowed or (not is_listed and (is_quoted if kind == "string" else kind in allowed)):
            return spelt
    return to_json(text)


def _needs_quotes(options: list[Schema], root: Schema) -> bool:
    """Return whether the grammar has a string written in quotes.

    It does so too where a bare string could spell a number or a list, which would then escape the schema's limits.
    """
    return any(
        _NEED_QUOTES & option.keys()
        or (isinstance(least := option.get("minLength"), int) and least > MAX_BARE_MIN_LENGTH)
        or (option.keys() - {"type", "title", "description", "default"} and types_of(option, root) - {"string", "null"})
        for option in options
    )


def _type_of(spelt: str) -> str:
    kinds = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
    return kinds.get(spelt[0], "integer" if spelt.lstrip("-").isdigit() else "number")


def _parameters_rule(lark: LarkWriter, function: Mapping[str, Any]) -> str:
    root, properties, required = lark.properties(function)
    if properties is None:
        text = lark.lines_until(_END_VALUE)
        return rf'("\n{_PARAMETER}" /[^>\n]+/ ">" {text})*'
    rules = []
    for key, schema in properties.items():
        options = alternatives(schema, root)
        is_quoted = _needs_quotes(options, root)
        values = [rule for option in options for rule in _value_rules(lark, option, root, is_quoted=is_quoted)]
        if values:
            opening = literal(f"\n{_PARAMETER}{key}>")
            rules.append(f"({opening} ({' | '.join(values)})){'' if key in required else '?'}")
        elif key in required:
            raise SpecraceError(f"no value fits the required parameter {key[:40]!r} of {function['name']}; correct it")
    return " ".join(rules)


def _value_rules(lark: LarkWriter, schema: Schema, root: Schema, *, is_quoted: bool) -> list[str]:
    """Return the alternatives for a value of a schema that is no union, from the line break to the closing tag."""
    types, rules = types_of(schema, root), []
    if (listed := listed_values(schema)) is not None:
        texts = (value if isinstance(value, str) else to_json(value) for value in listed if type_of(value) in types)
        return [rf'"\n" {literal(text + _END_VALUE)}' for text in texts]
    if "string" in types and not is_quoted:
        rules.append(lark.lines_until(_END_VALUE, schema.get("minLength", 0), schema.get("maxLength")))
        types, schema = types - {"string"}, {**schema, "type": sorted(types - {"string"})}
    if types:
        rules.append(rf'"\n" {lark.json_within(schema, root)} {literal(_END_VALUE)}')
    return rules
