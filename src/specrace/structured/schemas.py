"""From a user's JSON schema to the part of it that llguidance can enforce.

What cannot be enforced is refused by name if the schema is marked strict, and is otherwise left out and noted.
llguidance would itself ignore a misspelt "requird". Its limits on work also have gaps, which those here fill: it
follows references until the stack overflows, and one mask over many nested options takes it minutes.
"""

import functools
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from specrace.errors import SpecraceError
from specrace.structured.schema_facts import Schema, alternatives, assertions, cannot_overlap, listed_values, resolve

_HOLD_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_HOLD_LISTS_OF_SCHEMAS = {"items", "prefixItems", "allOf", "anyOf", "oneOf"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties"}
# Each of these is tried alone, on a value of the type that it constrains.
_TYPE_CONSTRAINED_BY = {
    **dict.fromkeys(["minLength", "maxLength", "pattern", "format"], "string"),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"], "number"),
    **dict.fromkeys(["minItems", "maxItems"], "array"),
    **dict.fromkeys(["minProperties", "maxProperties"], "object"),
    "type": None,
}
_MAX_DEPTH = 32
_TRIALS = "different types, bounds, patterns and formats"
_MAX_COUNTS = {
    "levels of $ref": 400,
    "options that are objects or arrays": 128,
    _TRIALS: 1000,
    "characters of patterns": 100_000,  # No grammar may be longer.
}


class SchemaChecker:
    """The schemas of one grammar share its limits."""

    def __init__(self) -> None:
        self.unenforced: set[str] = set()  # These keywords are not enforced somewhere.
        self._counts: Counter[str] = Counter()
        self._tried: set[str] = set()
        self._root: Schema = {}
        self._subject = ""
        self._is_strict = False
        self._targets: list[str] = []
        self._depths: dict[str, int] = {}  # This holds the depth of the deepest reference to each target.

    def enforceable(self, schema: Schema, subject: str, *, is_strict: bool) -> dict[str, Any]:
        """Return a copy whose references all have the form "#/$defs/NUMBER". Errors start with `subject`."""
        self._root, self._subject, self._is_strict = schema, subject, is_strict
        self._targets, self._depths = [], {}
        copy, definitions = self._copy(schema, "#", 0), {}
        for number, target in enumerate(self._targets):  # The list grows as references are found.
            definitions[str(number)] = self._copy(resolve(target, schema), target, 1)
        copy = copy if isinstance(copy, dict) else {"allOf": [copy]}
        return copy | ({"$defs": definitions} if definitions else {})

    def leave_unenforced(self, keyword: str, path: str, why: str = "") -> None:
        """Note that a keyword of the latest schema is not enforced, or refuse it if that schema is strict."""
        if self._is_strict:
            raise self._error(f"no grammar can enforce {f'{path}/{keyword}'[-200:]}{why}", "remove it, or strict")
        self.unenforced.add(keyword[:40])

    def _copy(self, schema: Any, path: str, depth: int) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, Mapping):
            raise self._error(f"{path[-200:]} is not a schema", "put an object there")
        if depth > _MAX_DEPTH:
            raise self._error(f"it is nested more than {_MAX_DEPTH} deep", "flatten it")
        if schema.get("not") in ({}, True):  # This is how zod writes "undefined".
            return False
        if schema.get("nullable") is True:  # This is how OpenAPI and smolagents allow null.
            return {"anyOf": [self._copy({**schema, "nullable": False}, path, depth), {"type": "null"}]}
        copy = {}
        for keyword, value in self._in_plain_keywords(schema, path).items():
            if (held := self._held_schemas(keyword, value, f"{path}/{keyword}", depth + 1)) is not None:
                copy[keyword] = held
            elif keyword == "$ref" and resolve(value, self._root) is not None:
                copy[keyword] = self._reference(str(value), depth + 1)
            elif self._is_enforceable(keyword, value, schema):
                copy[keyword] = value
            else:
                shown = keyword in _TYPE_CONSTRAINED_BY or keyword == "$ref"
                self.leave_unenforced(keyword, path, f", which is {json.dumps(value)[:100]}" if shown else "")
        return copy

    def _in_plain_keywords(self, schema: Schema, path: str) -> dict[str, Any]:
        """Drop what rules nothing out, and restate in other keywords what llguidance cannot take as it is."""
        plain = assertions(schema)
        if "oneOf" in plain and "anyOf" not in plain and isinstance(plain["oneOf"], list):
            self._restate_one_of(plain, schema.get("discriminator"), path)
        if "propertyNames" in plain and not plain.keys() & _HOLD_NAMED_SCHEMAS:
            self._restate_property_names(plain)
        patterns = plain.get("patternProperties")
        if isinstance(patterns, Mapping) and not all(self._compiles(pattern=pattern) for pattern in patterns):
            self.leave_unenforced("patternProperties", path)
            plain = {key: plain[key] for key in plain if key not in ("patternProperties", "additionalProperties")}
        return plain

    def _restate_one_of(self, plain: dict[str, Any], discriminator: object, path: str) -> None:
        """oneOf is anyOf if its options cannot overlap, which llguidance does not see behind references."""
        self._count("options that are objects or arrays", sum(map(_may_nest, plain["oneOf"])), dry_run=True)
        options = plain["oneOf"]
        tag = discriminator.get("propertyName") if isinstance(discriminator, Mapping) else None
        if not cannot_overlap(options, self._root):
            # pydantic does not list a tag that has a default as required, but its validator does require it.
            tagged = [_with_required(each, tag) for each in alternatives({"anyOf": options}, self._root)]
            if isinstance(tag, str) and cannot_overlap(tagged, self._root):
                plain |= _with_required(plain, tag)
            elif self._is_strict:
                return  # llguidance may find a proof of its own, and otherwise refuses the keyword.
            else:
                self.leave_unenforced("oneOf", path)
        plain["anyOf"] = plain.pop("oneOf")

    def _restate_property_names(self, plain: dict[str, Any]) -> None:
        options = alternatives(plain["propertyNames"], self._root)
        if len(options) != 1:
            return
        (names,), values = options, plain.get("additionalProperties", True)
        keywords = assertions(names).keys() - {"type"}
        if keywords in ({"enum"}, {"const"}):
            plain["properties"] = {name: values for name in listed_values(names) or () if isinstance(name, str)}
        elif keywords == {"pattern"} and isinstance(names["pattern"], str) and self._compiles(pattern=names["pattern"]):
            plain["patternProperties"] = {names["pattern"]: values}
        else:
            return
        plain["additionalProperties"] = False
        del plain["propertyNames"]

    def _held_schemas(self, keyword: str, value: Any, path: str, depth: int) -> Any:
        """Return a copy of the keyword's schemas, or None if it holds none."""
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            return {key: self._copy(each, f"{path}/{key}", depth) for key, each in value.items()}
        if keyword in _HOLD_LISTS_OF_SCHEMAS and isinstance(value, list):
            if keyword in ("anyOf", "oneOf"):
                self._count("options that are objects or arrays", sum(map(_may_nest, value)))
            return [self._copy(each, f"{path}/{index}", depth) for index, each in enumerate(value)]
        return self._copy(value, path, depth) if keyword in _HOLD_ONE_SCHEMA else None

    def _is_enforceable(self, keyword: str, value: object, schema: Schema) -> bool:
        if keyword == "required":
            return isinstance(value, list) and all(isinstance(key, str) for key in value)
        if keyword in ("minProperties", "maxProperties"):
            # llguidance counts properties only if all those that are listed are required.
            listed, required = schema.get("properties"), schema.get("required")
            required = required if isinstance(required, list) else []
            if isinstance(listed, Mapping) and not listed.keys() <= set(map(str, required)):
                return False
        if keyword in _TYPE_CONSTRAINED_BY:
            return self._compiles(**{keyword: value})
        return keyword == "const" or (keyword == "enum" and isinstance(value, list))

    def _compiles(self, **one_keyword: object) -> bool:
        ((keyword, value),) = one_keyword.items()
        if (trial := json.dumps(one_keyword)) not in self._tried:
            self._tried.add(trial)
            self._count(_TRIALS, 1)
            self._count("characters of patterns", len(str(one_keyword.get("pattern", ""))))
        return _is_valid(json.dumps({"type": _TYPE_CONSTRAINED_BY[keyword], keyword: value}))

    def _reference(self, target: str, depth: int) -> str:
        if target not in self._depths:
            self._targets.append(target)
        # A chain of references passes each target once at most, so none is deeper than the sum of these depths.
        deepest = self._depths.get(target, 0)
        self._count("levels of $ref", max(depth - deepest, 0))
        self._depths[target] = max(depth, deepest)
        return f"#/$defs/{self._targets.index(target)}"

    def _count(self, what: str, number: int, *, dry_run: bool = False) -> None:
        if self._counts[what] + number > _MAX_COUNTS[what]:
            raise self._error(f"a request may have {_MAX_COUNTS[what]} {what} at most", "use a smaller schema")
        self._counts[what] += 0 if dry_run else number

    def _error(self, cause: str, remedy: str) -> SpecraceError:
        return SpecraceError(f"{self._subject}: {cause}; {remedy}")


def _with_required(schema: Schema, key: object) -> dict[str, Any]:
    required = schema.get("required")
    return {**schema, "required": [*(required if isinstance(required, list) else ()), key]}


@functools.lru_cache(_MAX_COUNTS[_TRIALS])
def _is_valid(schema: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: %json {schema}")


def _may_nest(schema: object) -> bool:
    if not isinstance(schema, Mapping) or "const" in schema or "enum" in schema:
        return False
    return schema.get("type") not in ("null", "boolean", "integer", "number", "string")
