"""Writes a grammar in llguidance's dialect of Lark. Methods return expressions that can go into a rule."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from specrace.structured.schema_facts import Schema, alternatives

if TYPE_CHECKING:
    from specrace.structured.schemas import SchemaChecker

# JSON must be spaced as by json.dumps. A model then cannot emit endless white space, and more of the text is forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_BARE_MIN_LENGTH = 10  # Keeping a string's ending out of a longer start of it costs llguidance too much.
_NO_PARAMETERS = {"additionalProperties": False}
_LINE_BREAK = r'"\n"'
_REFERENCE = re.compile(r'"\$ref": "#/\$defs/(\d+)"')


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class LarkWriter:
    def __init__(self, checker: "SchemaChecker", marker_ids: Mapping[str, int], *, must_call: bool) -> None:
        """With `must_call`, the arguments of all functions are held to their schemas, and otherwise the strict ones."""
        self._checker = checker
        self._marker_ids = marker_ids
        self._must_call = must_call
        self._rules = {"TEXT": "/(?s:.*)/", "GAP": r"/[ \n]{1,4}/"}
        self._lazy_rules: dict[str, str] = {}
        self._terminals: dict[str, str] = {}

    def __str__(self) -> str:
        lines = [f"{name}: {body}" for name, body in self._rules.items()]
        return "\n".join(lines + [f"{name}[lazy]: {body}" for body, name in self._lazy_rules.items()])

    def rule(self, name: str, *alternatives: str) -> str:
        self._rules[name] = " | ".join(alternatives)
        return name

    def repeat(self, item: str, separator: str) -> str:
        return f"{item} ({literal(separator) if separator else ''} {item})*"

    def marker(self, marker: str) -> str:
        return f"<[{self._marker_ids[marker]}]>" if marker in self._marker_ids else literal(marker)

    def up_to(self, text: str, marker: str) -> str:
        """Match `text` and then the marker, whether that is spelt out or is a special token."""
        spelt = self._lazy(f"{text} {literal(marker)}")
        return f"({spelt} | {text} {self.marker(marker)})" if marker in self._marker_ids else spelt

    def lines_until(self, ending: str, min_chars: int = 0, max_chars: int | None = None) -> str:
        """Match a line break and any text of this length, and then the first occurrence of `ending`.

        Where the text may be empty, the line break may be left out too.
        """
        if not min_chars:
            return self._lazy(rf'("\n" {_chars(0, max_chars)})? {literal(ending)}')
        return self._lazy(f"{_chars_before(ending, min_chars, max_chars, _LINE_BREAK)} {literal(ending)}")

    def text_until(self, marker: str, min_chars: int, max_chars: int | None) -> str:
        """Match any text of this length, and then the first occurrence of the marker."""
        text = _chars_before(marker, min_chars, max_chars) if min_chars else _chars(0, max_chars)
        return self.up_to(self._terminal(text), marker)

    def calls_after_marker(
        self, marker: str, rest: str, *, separator: str, one_call: bool, also_after: str | None = None
    ) -> None:
        """Define `calls` and `text_or_calls` for a convention in which a call is the marker and then `rest`.

        In a text, the marker `also_after` starts a call too.
        """
        rest = self.rule("after_marker", rest)
        call = self.rule("call", f"{self.marker(marker)} {rest}")
        self.rule("calls", call if one_call else self.repeat(call, separator))
        text_and_call = f"({' | '.join(self.up_to('TEXT', each) for each in (marker, also_after) if each)}) {rest}"
        self.rule("text_or_calls", f"{text_and_call} | TEXT" if one_call else f"({text_and_call})* TEXT")

    def content(self, schema: Schema, *, is_strict: bool) -> str:
        return _json(self._checker.enforceable(schema, "response_format is not supported", is_strict=is_strict))

    def arguments(self, function: Mapping[str, Any]) -> str:
        """Match a function's arguments as a JSON object."""
        return _json(self.parameters(function))

    def properties(self, function: Mapping[str, Any]) -> tuple[Schema, dict[str, Any] | None, list[str]]:
        """Return the schema of all the arguments, each argument's schema, and the names of those that are required.

        This is for conventions that write arguments one by one. The second is None if any names and values will do.
        """
        root = self.parameters(function)
        top = {key: value for key, value in root.items() if key != "$defs"}
        if len(options := alternatives(top, root)) == 1:
            top = dict(options[0])
        for keyword in top.keys() - {"type", "properties", "required", "additionalProperties"}:
            self._checker.leave_unenforced(keyword, "#", " in this model's tool calls")
        others, required = top.get("additionalProperties", True), top.get("required", [])
        properties = top.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        if properties or others is False:
            return root, properties, required
        if others not in (True, {}):
            self._checker.leave_unenforced("additionalProperties", "#", " in this model's tool calls")
        return root, None, required

    def json_within(self, schema: Schema, root: Schema) -> str:
        """Match JSON that fits a part of the schema `root`, which came from `parameters`."""
        definitions: dict[str, Any] = {}
        pending = [schema]
        while pending:
            for number in _REFERENCE.findall(json.dumps(pending.pop())):
                if number not in definitions and number in root.get("$defs", {}):
                    definitions[number] = root["$defs"][number]
                    pending.append(definitions[number])
        return _json({**schema, "$defs": definitions})

    def parameters(self, function: Mapping[str, Any]) -> dict[str, Any]:
        """Return the schema that a function's arguments are held to."""
        is_strict = bool(function.get("strict"))
        parameters = function.get("parameters", _NO_PARAMETERS) if self._must_call or is_strict else {}
        subject = f"tools is not supported, in the parameters of {function['name']}"
        return self._checker.enforceable(parameters, subject, is_strict=is_strict) | {"type": "object"}

    def _terminal(self, body: str) -> str:
        """Only a terminal may intersect and negate patterns."""
        return self.rule(self._terminals.setdefault(body, f"CHARS_{len(self._terminals)}"), body)

    def _lazy(self, body: str) -> str:
        """A lazy rule ends at its first match."""
        return self._lazy_rules.setdefault(body, f"lazy_{len(self._lazy_rules)}")


def _chars(least: int, most: int | None) -> str:
    return f"/(?s:.{{{least},{'' if most is None else most}}})/"


def _chars_before(ending: str, least: int, most: int | None, opening: str = "") -> str:
    """The ending must not hide in the first characters. Ruling it out in all of a long text would cost too much."""
    window, no_ending = least + len(ending), f"~(TEXT {literal(ending)} TEXT)"
    texts = [f"(({opening} {_chars(least, min(window, most or window))}) & {no_ending})"]
    if most is None or most > window:
        texts.append(f"(({opening} {_chars(window, window)}) & {no_ending}) {_chars(0, most and most - window)}")
    return f"({' | '.join(texts)})"


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})
