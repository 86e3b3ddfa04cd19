"""Checks a finished value against its JSON schema, with the jsonschema package.

A grammar cannot enforce every keyword, and it only approximates a few: it allows 29 February in any year, and counts a
repeated key twice. The check runs between the engine's steps on a schema that a client chose, so its time is limited.
"""

import datetime
import difflib
import functools
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match
from llguidance import LLMatcher, LLTokenizer

from specrace.errors import SpecraceError
from specrace.outputs import ToolCall
from specrace.sampling.grammar import GrammarError
from specrace.structured.output_spec import OutputSpec
from specrace.structured.schema_facts import Schema, assertions, resolve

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
_KEYWORDS = {
    *(*_HOLD_ONE_SCHEMA, *_HOLD_LISTS_OF_SCHEMAS, *_HOLD_NAMED_SCHEMAS, *_HOLD_DATA),
    *("required", "pattern", "format", "nullable", "dependencies", "$ref", "$dynamicRef", "$recursiveRef"),
}
_UNCHECKED = "unchecked"  # In a copy, this keyword takes the place of those that cannot be checked. Any value fits it.
_FAIL_IF_TOO_MUCH_FITS = {"not", "if", "oneOf", "contains"}
_META_SCHEMA = Draft202012Validator(Draft202012Validator.META_SCHEMA)
_FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
_SECONDS, _SECONDS_PER_CHAR = 0.5, 1e-5  # Processor time, so a busy machine refuses no more than an idle one.

_BYTES = LLTokenizer("byte")
# Compiling cannot be interrupted, and llguidance takes 10 ms to ignore the case of each wide class, such as \S.
_IGNORES_CASE = re.compile(r"\(\?[A-Za-z]*i")
_MAX_CHARS, _MAX_CHARS_IF_IGNORING_CASE = 10_000, 100
_SEARCH_PROGRAM = """
import json, re, signal, sys
signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
for line in sys.stdin:
    try:
        print(json.dumps(bool(re.search(*json.loads(line)))), flush=True)
    except (re.error, OverflowError, RecursionError):
        print("null", flush=True)
"""

_Faults = Iterator[ValidationError]


def _starts_with_a_real_date(value: object) -> object:
    return not isinstance(value, str) or datetime.date.fromisoformat(value[:10])


_FORMATS.checks("date-time", raises=ValueError)(_starts_with_a_real_date)


class _PatternMatcher:
    """Matches a caller's regular expressions and formats, within one allowance of processor time.

    llguidance matches those that it can, so that they mean the same to the check as to the grammar. The rest, such as
    look-arounds, go to Python's matcher in a child process, which has as much time again: that matcher can backtrack
    for hours, and no thread can be interrupted.
    """

    def __init__(self, max_seconds: float) -> None:
        self._command = [sys.executable, "-I", "-S", "-W", "ignore", "-c", _SEARCH_PROGRAM, str(max_seconds)]
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline_s = time.thread_time() + max_seconds

    def check_time(self) -> None:
        if time.thread_time() > self._deadline_s:
            raise TimeoutError

    def fits_grammar(self, keyword: str, value: str, text: str) -> bool | None:
        """Return whether a grammar with this `pattern` or `format` allows the text, or None if it cannot tell."""
        self.check_time()
        if len(value) > (_MAX_CHARS_IF_IGNORING_CASE if _IGNORES_CASE.search(value) else _MAX_CHARS):
            return None
        matcher = _compiled(keyword, value).deep_copy()
        spelt = json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f").encode(errors="replace")
        num_allowed = matcher.try_consume_tokens(list(spelt))
        return None if matcher.is_error() else num_allowed == len(spelt)

    def search(self, pattern: str, text: str) -> bool | None:
        """Return None for a pattern that neither matcher can read. Raise TimeoutError once the allowance is spent."""
        if (fits := self.fits_grammar("pattern", pattern, text)) is not None:
            return fits
        if self._process is None:
            # In a session of its own, it does not get the Ctrl-C that is meant for its parent.
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self._process.stdin is not None and self._process.stdout is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([pattern, text]).encode() + b"\n")
            self._process.stdin.flush()
        if not (answer := self._process.stdout.readline()):
            raise TimeoutError
        is_found: bool | None = json.loads(answer)
        return is_found

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()


@functools.lru_cache(256)
def _compiled(keyword: str, value: str) -> LLMatcher:
    return LLMatcher(_BYTES, f"start: %json {json.dumps({'type': 'string', keyword: value})}", log_level=0)


class ReplyChecker:
    """Holds a reply's content to a format that is not a best effort, and its calls to the functions that are strict."""

    def __init__(self, spec: OutputSpec) -> None:
        self._spec = spec
        self._content = None
        if spec.schema is not None and spec.is_checked:
            self._content = _Validator(spec.schema, "response_format", may_skip=spec.is_strict)
        self._arguments = {
            name: _arguments_validator(function) for name, function in spec.functions.items() if function.get("strict")
        }

    def check_content(self, content: str) -> None:
        if self._content is not None:
            self._content.check(content)

    def check_calls(self, calls: Sequence[ToolCall], *, strict_by_default: bool) -> None:
        """With `strict_by_default`, a required call is checked even if its function does not mention `strict`."""
        for call in calls:
            function, validator = self._spec.functions[call.name], self._arguments.get(call.name)
            if strict_by_default and self._spec.must_call and "strict" not in function:
                validator = _arguments_validator(function)
            if validator is not None:
                validator.check(call.arguments)


class _Validator:
    def __init__(self, schema: Schema, subject: str, *, may_skip: bool) -> None:
        """A keyword that cannot be checked is refused, unless the check `may_skip` it."""
        self._subject = subject
        self._schema = _checkable(json.dumps(schema), subject, may_skip)

    def check(self, text: str) -> None:
        """Raise a GrammarError unless the text is JSON that fits the schema."""
        max_seconds = _SECONDS + _SECONDS_PER_CHAR * len(text)
        try:
            with closing(_PatternMatcher(max_seconds)) as patterns:
                faults = _limited_class(patterns)(self._schema).iter_errors(json.loads(text, parse_float=_number))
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


def _arguments_validator(function: Mapping[str, Any]) -> _Validator:
    """The schemas of tools are mostly someone else's, such as an MCP server's, so an odd keyword fails no request."""
    return _Validator(function.get("parameters", {}), f"the parameters of {function['name']}", may_skip=True)


@functools.lru_cache(64)
def _checkable(schema: str, subject: str, may_skip: bool) -> Any:
    try:
        with closing(_PatternMatcher(2 * _SECONDS)) as patterns:
            return _Copier(json.loads(schema), subject, patterns, may_skip).copy_all()
    except (TimeoutError, RecursionError):
        raise SpecraceError(f"{subject} is too complex to check a reply against; simplify the schema") from None


class _Copier:
    """Restates a schema in draft 2020-12, with only well-formed keywords, and with references only to its own $defs."""

    def __init__(self, root: Schema, subject: str, patterns: _PatternMatcher, may_skip: bool) -> None:
        self._root, self._subject, self._patterns, self._may_skip = root, subject, patterns, may_skip
        self._numbers: dict[str, int] = {}
        self._targets: list[str] = []
        self._copies: list[dict[str, Any]] = []

    def copy_all(self) -> dict[str, Any]:
        whole, definitions = self._copy(self._root, "#"), {}
        for number, target in enumerate(self._targets):  # The list grows as references are found.
            definitions[str(number)] = self._copy(resolve(target, self._root), target)
        if any("patternProperties" in copy for copy in self._copies):  # jsonschema would match without a limit.
            for copy in self._copies:
                if copy.pop("unevaluatedProperties", True) is not True:
                    copy |= self._skipped("unevaluatedProperties together with patternProperties")
        return {"allOf": [whole], "$defs": definitions}

    def _copy(self, schema: object, path: str) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, Mapping):
            return self._skipped(f"{path[-200:]}, which is not a schema")
        if schema.get("nullable") is True:
            return {"anyOf": [self._copy({**schema, "nullable": False}, path), {"type": "null"}]}
        self._copies.append(copy := dict[str, Any]())
        given = _in_newest_draft(assertions(schema))
        for keyword, value in given.items():
            self._patterns.check_time()
            place = f"{path}/{keyword}"
            if keyword in _HOLD_ONE_SCHEMA:
                copy[keyword] = self._copy(value, place)
            elif keyword in _HOLD_LISTS_OF_SCHEMAS and isinstance(value, list):
                copy[keyword] = [self._copy(part, f"{place}/{index}") for index, part in enumerate(value)]
            elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping) and self._can_match(keyword, value):
                copy[keyword] = {key: self._copy(part, f"{place}/{key}") for key, part in value.items()}
            elif keyword == "$ref" and resolve(value, self._root) is not None:
                copy[keyword] = self._reference(str(value))
            elif self._can_check(keyword, value):
                copy[keyword] = value
            elif keyword in _KEYWORDS:
                copy |= self._skipped(f"{place[-200:]}, which is {json.dumps(value)[:100]}")
            elif meant := _meant_by(keyword):  # To JSON Schema, any other unknown keyword is an annotation.
                copy |= self._skipped(f"{place[-200:]}, which looks like {meant}")
        if "patternProperties" in given and "patternProperties" not in copy:
            copy.pop("additionalProperties", None)
        return copy

    def _can_match(self, keyword: str, parts: Mapping[str, Any]) -> bool:
        return keyword != "patternProperties" or all(self._can_check("pattern", key) for key in parts)

    def _can_check(self, keyword: str, value: object) -> bool:
        if keyword == "pattern":
            return isinstance(value, str) and self._patterns.search(value, "") is not None
        if keyword == "required":
            return isinstance(value, list) and all(isinstance(key, str) for key in value)
        return keyword in (*_HOLD_DATA, "format") and _META_SCHEMA.is_valid({keyword: value})

    def _reference(self, target: str) -> str:
        if target not in self._numbers:
            self._numbers[target] = len(self._targets)
            self._targets.append(target)
        return f"#/$defs/{self._numbers[target]}"

    def _skipped(self, what: str) -> dict[str, Any]:
        if self._may_skip:
            return {_UNCHECKED: True}
        cause = f"nothing can enforce or check {what}"
        raise SpecraceError(f"{self._subject} is not supported: {cause}; correct or remove it")


@functools.lru_cache(256)
def _meant_by(unknown: str) -> str | None:
    """Return the keyword that was misspelt, if any. Words such as "note" and "cost" are too short to be near one."""
    known, word = {keyword.lower(): keyword for keyword in sorted(_KEYWORDS)}, unknown[:40].lower()
    near = [name for name in known if sorted(name.lstrip("$")) == sorted(word)]
    near += difflib.get_close_matches(word, known, 1, cutoff=0.8) if len(word) > 4 or f"{word}s" in known else []
    return known[near[0]] if near else None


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


def _limited_class(patterns: _PatternMatcher) -> Any:
    """Return a validator's class that raises TimeoutError at the deadline, and whose keywords are each quick."""
    num_unchecked = 0

    def unchecked(*arguments: object) -> None:
        nonlocal num_unchecked
        num_unchecked += 1

    def unless_unchecked(check: Callable[..., _Faults]) -> Callable[..., _Faults]:
        """A value may fit a part only because some of that part went unchecked, and then it proves no fault."""

        def certain_check(*arguments: object) -> _Faults:
            before, fault = num_unchecked, next(check(*arguments), None)
            if fault is not None and num_unchecked == before:
                yield fault

        return certain_check

    def string_format(validator: Any, name: str, value: object, schema: Schema) -> _Faults:
        if isinstance(value, str) and (fits := patterns.fits_grammar("format", name, value)) is None:
            unchecked()  # To JSON Schema, an unknown format is an annotation.
        elif isinstance(value, str) and not (fits and _FORMATS.conforms(value, name)):
            yield ValidationError(f"{value!r} is not a {name!r}")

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
            patterns.check_time()
            return check(*arguments)

        return timed_check

    checks = dict(Draft202012Validator.VALIDATORS) | {"multipleOf": _multiple_of, "uniqueItems": _unique_items}
    checks |= {
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
        "format": string_format,
        _UNCHECKED: unchecked,
    }
    checks |= {keyword: unless_unchecked(checks[keyword]) for keyword in _FAIL_IF_TOO_MUCH_FITS}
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
