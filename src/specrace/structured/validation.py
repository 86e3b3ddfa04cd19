"""Checks a finished value against its JSON schema, with the jsonschema package.

A grammar cannot enforce every keyword, and it only approximates a few: it allows 29 February in any year, and counts a
repeated key twice. The check runs between the engine's steps on a schema that a client chose, so its time is limited.
"""

import datetime
import functools
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match

from specrace.errors import SpecraceError
from specrace.outputs import ToolCall
from specrace.sampling.grammar import GrammarError
from specrace.structured.output_spec import OutputSpec
from specrace.structured.patterns import PatternMatcher
from specrace.structured.schema_facts import Schema, assertions, cannot_overlap, resolve
from specrace.structured.schemas import compiles_alone

_HOLD_ONE_SCHEMA = {
    *("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_HOLD_LISTS_OF_SCHEMAS = {"prefixItems", "allOf", "anyOf", "oneOf"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas"}
_HOLD_DATA = {
    *("type", "enum", "const", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("minProperties", "maxProperties", "dependentRequired"),
}
_FOLLOWED_BY_GRAMMARS = {"items", "additionalProperties", "properties", "prefixItems", "allOf", "anyOf"}
_META_SCHEMA = Draft202012Validator(Draft202012Validator.META_SCHEMA)
_FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
_SECONDS, _SECONDS_PER_CHAR = 0.5, 1e-5  # This is processor time, so a busy machine refuses no more than an idle one.

_Faults = Iterator[ValidationError]


def _starts_with_a_real_date(value: object) -> object:
    return not isinstance(value, str) or datetime.date.fromisoformat(value[:10])


_FORMATS.checks("date-time", raises=ValueError)(_starts_with_a_real_date)


class ReplyChecker:
    """Holds a reply's content to a format that is not a best effort, and its calls to the functions that are strict."""

    def __init__(self, spec: OutputSpec) -> None:
        self._spec = spec
        self._content = None
        if spec.schema is not None and spec.is_checked:
            self._content = _Validator(spec.schema, "response_format", is_enforced=spec.is_strict)
        self._arguments = {
            name: _arguments_validator(function, is_enforced=True)
            for name, function in spec.functions.items()
            if function.get("strict")
        }

    def check_content(self, content: str) -> None:
        if self._content is not None:
            self._content.check(content)

    def check_calls(self, calls: Sequence[ToolCall], *, strict_by_default: bool) -> None:
        """With `strict_by_default`, a required call is checked even if its function does not mention `strict`."""
        for call in calls:
            function, validator = self._spec.functions[call.name], self._arguments.get(call.name)
            if strict_by_default and self._spec.must_call and "strict" not in function:
                with suppress(SpecraceError):  # Only a value may fail such a request, and never a schema.
                    validator = _arguments_validator(function, is_enforced=False)
            if validator is not None:
                validator.check(call.arguments)


class _Validator:
    def __init__(self, schema: Schema, subject: str, *, is_enforced: bool) -> None:
        """Refuse a keyword that can be neither checked nor enforced, unless the whole schema `is_enforced`."""
        self._subject = subject
        self._schema = _checkable(json.dumps(schema), subject, is_enforced)

    def check(self, text: str) -> None:
        """Raise a GrammarError unless the text is JSON that fits the schema."""
        max_seconds = _SECONDS + _SECONDS_PER_CHAR * len(text)
        try:
            with closing(PatternMatcher(max_seconds)) as patterns:
                validator = _limited_class(patterns, time.thread_time() + max_seconds)
                faults = validator(self._schema, format_checker=_FORMATS).iter_errors(
                    json.loads(text, parse_float=_number)
                )
                fault = best_match([first]) if (first := next(faults, None)) else None
        except (TimeoutError, RecursionError):
            raise GrammarError(f"the reply took too much work to check against {self._subject}; simplify it") from None
        except ValueError as error:
            raise GrammarError(f"the reply cannot be checked against {self._subject} ({error}); try again") from None
        if fault is not None:
            cause = f"{fault.validator or 'the schema'} is broken at {fault.json_path[:100]} ({fault.message[:200]})"
            raise GrammarError(
                f"the reply does not fit {self._subject}: {cause}; state that rule in the prompt, or try again"
            )


def _arguments_validator(function: Mapping[str, Any], *, is_enforced: bool) -> _Validator:
    subject = f"the parameters of {function['name']}"
    return _Validator(function.get("parameters", {}), subject, is_enforced=is_enforced)


@functools.lru_cache(64)
def _checkable(schema: str, subject: str, is_enforced: bool) -> Any:
    try:
        with closing(PatternMatcher(2 * _SECONDS)) as patterns:
            return _Copier(json.loads(schema), subject, patterns, is_enforced).copy_all()
    except (TimeoutError, RecursionError):
        raise SpecraceError(f"{subject} is too complex to check a reply against; simplify the schema") from None


class _Copier:
    """Restates a schema in draft 2020-12, with only well-formed keywords, and with references only to its own $defs."""

    def __init__(self, root: Schema, subject: str, patterns: PatternMatcher, is_enforced: bool) -> None:
        self._root, self._subject, self._patterns, self._is_enforced = root, subject, patterns, is_enforced
        self._targets: dict[tuple[str, bool], int] = {}
        self._pending: list[tuple[str, bool]] = []
        self._keywords: set[str] = set()

    def copy_all(self) -> dict[str, Any]:
        copy, definitions = self._copy(self._root, "#", in_grammar=True), {}
        for number, (target, in_grammar) in enumerate(self._pending):  # The list grows as references are found.
            definitions[str(number)] = self._copy(resolve(target, self._root), target, in_grammar=in_grammar)
        if {"unevaluatedProperties", "patternProperties"} <= self._keywords:  # jsonschema would match without a limit.
            raise self._refusal("unevaluatedProperties together with patternProperties")
        return {"allOf": [copy], "$defs": definitions}

    def _copy(self, schema: object, path: str, *, in_grammar: bool) -> Any:
        """A grammar follows a part that is `in_grammar`, and enforces its common formats and its patterns."""
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, Mapping):
            raise self._refusal(f"{path[-200:]}, which is not a schema")
        if schema.get("nullable") is True:
            return {"anyOf": [self._copy({**schema, "nullable": False}, path, in_grammar=in_grammar), {"type": "null"}]}
        copy = {}
        for keyword, value in _in_newest_draft(assertions(schema)).items():
            self._keywords.add(keyword)
            copy_part = functools.partial(self._copy, in_grammar=in_grammar and self._is_followed(keyword, schema))
            place = f"{path}/{keyword}"
            if keyword in _HOLD_ONE_SCHEMA:
                copy[keyword] = copy_part(value, place)
            elif keyword in _HOLD_LISTS_OF_SCHEMAS and isinstance(value, list):
                copy[keyword] = [copy_part(part, f"{place}/{index}") for index, part in enumerate(value)]
            elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping) and self._can_match(keyword, value):
                copy[keyword] = {key: copy_part(part, f"{place}/{key}") for key, part in value.items()}
            elif keyword == "$ref" and resolve(value, self._root) is not None:
                copy[keyword] = self._reference(str(value), in_grammar)
            elif self._can_check(keyword, value, in_grammar):
                copy[keyword] = value
            elif not self._is_left_to_grammar(keyword, value, in_grammar):
                raise self._refusal(f"{place[-200:]}, which is {json.dumps(value)[:100]}")
        if "patternProperties" in schema and "patternProperties" not in copy and self._is_enforced:
            copy.pop("additionalProperties", None)
        return copy

    def _is_followed(self, keyword: str, schema: Schema) -> bool:
        if keyword == "oneOf" and isinstance(options := schema[keyword], list):
            return "discriminator" in schema or cannot_overlap(options, self._root)
        return keyword in _FOLLOWED_BY_GRAMMARS and "patternProperties" not in schema

    def _is_left_to_grammar(self, keyword: str, value: object, in_grammar: bool) -> bool:
        return self._is_enforced or (in_grammar and keyword in ("pattern", "format") and compiles_alone(keyword, value))

    def _can_match(self, keyword: str, parts: Mapping[str, Any]) -> bool:
        return keyword != "patternProperties" or all(self._can_check("pattern", key, False) for key in parts)

    def _can_check(self, keyword: str, value: object, in_grammar: bool) -> bool:
        if keyword == "pattern":
            return isinstance(value, str) and self._patterns.search(value, "") is not None
        if keyword == "format":
            return str(value) in _FORMATS.checkers and (in_grammar or value != "date-time")
        if keyword == "required":
            return isinstance(value, list) and all(isinstance(key, str) for key in value)
        return keyword in _HOLD_DATA and _META_SCHEMA.is_valid({keyword: value})

    def _reference(self, target: str, in_grammar: bool) -> str:
        if (target, in_grammar) not in self._targets:
            self._targets[target, in_grammar] = len(self._pending)
            self._pending.append((target, in_grammar))
        return f"#/$defs/{self._targets[target, in_grammar]}"

    def _refusal(self, what: str) -> SpecraceError:
        remedy = "correct or remove it, or set strict to false"
        return SpecraceError(f"{self._subject} is not supported: nothing can enforce or check {what}; {remedy}")


def _in_newest_draft(schema: dict[str, Any]) -> dict[str, Any]:
    further_items = schema.pop("additionalItems", True)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], further_items
    if isinstance(schema.get("dependencies"), Mapping):
        needs = schema.pop("dependencies").items()
        schema["dependentSchemas"] = {
            key: {"required": need} if isinstance(need, list) else need for key, need in needs
        }
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    return schema


def _number(text: str) -> float:
    """To a schema, 1.0 is 1."""
    return int(value) if (value := float(text)).is_integer() else value


def _limited_class(patterns: PatternMatcher, deadline_s: float) -> Any:
    """Return a validator's class that raises TimeoutError at the deadline, and whose keywords are each quick."""

    def pattern(validator: Any, regex: str, value: object, schema: Schema) -> _Faults:
        if isinstance(value, str) and not patterns.search(regex, value):
            yield ValidationError(f"{value!r} does not match {regex!r}")

    def pattern_properties(validator: Any, parts: Schema, value: object, schema: Schema) -> _Faults:
        for key, member in value.items() if isinstance(value, dict) else ():
            for regex in (regex for regex in parts if patterns.search(regex, key)):
                yield from validator.descend(member, parts[regex], path=key)

    def additional_properties(validator: Any, part: Any, value: object, schema: Schema) -> _Faults:
        listed, regexes = schema.get("properties", ()), schema.get("patternProperties", ())
        for key, member in value.items() if isinstance(value, dict) else ():
            if key not in listed and not any(patterns.search(regex, key) for regex in regexes):
                refusal = [ValidationError(f"the key {key!r} is not allowed")]
                yield from refusal if part is False else validator.descend(member, part, path=key)

    def timed(check: Callable[..., Any]) -> Callable[..., Any]:
        def timed_check(*arguments: object) -> Any:
            if time.thread_time() > deadline_s:
                raise TimeoutError
            return check(*arguments)

        return timed_check

    checks = dict(Draft202012Validator.VALIDATORS) | {"multipleOf": _multiple_of, "uniqueItems": _unique_items}
    checks |= {
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }
    return validators.extend(Draft202012Validator, {keyword: timed(check) for keyword, check in checks.items()})


def _multiple_of(validator: Any, factor: float, value: object, schema: Schema) -> _Faults:
    """In floats, 0.07 would be no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(factor)):
        yield ValidationError(f"{value} is not a multiple of {factor}")


def _unique_items(validator: Any, must_differ: bool, value: object, schema: Schema) -> _Faults:
    """jsonschema would compare each object with every other."""
    if (
        must_differ
        and isinstance(value, list)
        and len({json.dumps(item, sort_keys=True) for item in value}) < len(value)
    ):
        yield ValidationError(f"{json.dumps(value)} repeats an item")
