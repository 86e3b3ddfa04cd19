"""Values in Gemma 4's notation: how one is written, and the grammar of those that fit a schema."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from specrace.errors import SpecraceError
from specrace.structured.lark import MAX_BARE_MIN_LENGTH, LarkWriter, literal
from specrace.structured.schema_facts import Schema, alternatives, listed_values, type_of, types_of
from specrace.tokenizer.messages import to_json

QUOTE = '<|"|>'
_BARE_KEY = r'[^\s\x00-\x1f"<:,{}\[\]]+'
# With one of these keywords, a value of the type is written as JSON.
_NEED_JSON = {
    "string": {"pattern", "format"},
    "array": {"prefixItems", "additionalItems"},
    "object": {"patternProperties", "minProperties", "maxProperties"},
}


def write_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_write_key(key)}:{write_value(value[key])}" for key in _in_order(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write_value, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) and QUOTE not in value else to_json(value)


def _write_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else to_json(key)


def _in_order(members: Mapping[str, Any]) -> list[str]:
    """The template sorts keys, so that is the order that the model knows."""
    return sorted(members, key=str.lower)


class ValueRules:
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
            self._lark.rule(rule, *(form for each in forms for form in each))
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
            return [self._exactly(write_value(value)) for value in listed if type_of(value) in types]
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
