"""Checking a JSON schema before llguidance sees it.

llguidance refuses the standard keywords that it cannot enforce, but passes over any that it does not know. A misspelt
"requird" would then give replies that look checked and are not. Its limits on work also have gaps, which those here
fill: it follows references until the stack overflows, and one mask over many nested options takes it minutes.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from specrace.errors import SpecraceError

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_CONSTRAINTS = {
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_NOTES = {
    *("title", "description", "$comment", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "discriminator", "$id", "id", "$anchor"),
    "$schema",  # if it named an old draft, llguidance would pass over the newer keywords
}
_MAX_DEPTH = 32
_MAX_COUNTS = {"levels of $ref": 400, "options that are objects or arrays": 128}


class SchemaChecker:
    """The schemas of one grammar share its limits."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._subject = ""
        self._paths: set[str] = set()
        self._references: dict[str, int] = {}  # by target, the depth of the deepest

    def enforceable(self, schema: Mapping[str, Any], subject: str) -> dict[str, Any]:
        """A copy without the notes, which rule nothing out. Errors start with `subject`."""
        self._subject, self._paths, self._references = subject, set(), {}
        copy: dict[str, Any] = self._copy(schema, "#", 0)
        if strays := self._references.keys() - self._paths:
            raise self._refusal(f"$ref {min(strays)[:200]} leads to no part of it", 'use a path like "#/$defs/name"')
        # A chain of references passes each target once at most, so none is deeper than this.
        self._count("levels of $ref", sum(self._references.values()))
        return copy

    def _copy(self, schema: Any, path: str, depth: int) -> Any:
        self._paths.add(path)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, Mapping):
            raise self._refusal(f"{path[-200:]} is not a schema", "put an object there")
        if depth > _MAX_DEPTH:
            raise self._refusal(f"it is nested more than {_MAX_DEPTH} deep", "flatten it")
        # Extensions go too, among them x-guidance, with which a schema could set llguidance's options.
        keywords = [keyword for keyword in schema if keyword not in _NOTES and not keyword.startswith("x-")]
        return {each: self._value(each, schema[each], f"{path}/{each}", depth + 1) for each in keywords}

    def _value(self, keyword: str, value: Any, path: str, depth: int) -> Any:
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            return {key: self._copy(each, f"{path}/{_escaped(key)}", depth) for key, each in value.items()}
        if keyword in _HOLD_SCHEMAS and isinstance(value, list):
            if keyword in ("anyOf", "oneOf"):
                self._count("options that are objects or arrays", sum(map(_may_nest, value)))
            return [self._copy(each, f"{path}/{index}", depth) for index, each in enumerate(value)]
        if keyword in _HOLD_SCHEMAS or keyword in _HOLD_NAMED_SCHEMAS:
            return self._copy(value, path, depth)
        if keyword not in _CONSTRAINTS:
            raise self._refusal(f"no grammar can enforce {path[-200:]}", "remove that keyword")
        if keyword == "$ref":
            target = unquote(str(value))
            self._references[target] = max(depth, self._references.get(target, 0))
        return value

    def _count(self, what: str, number: int) -> None:
        self._counts[what] += number
        if self._counts[what] > _MAX_COUNTS[what]:
            raise self._refusal(f"a request may have {_MAX_COUNTS[what]} {what} at most", "use a smaller schema")

    def _refusal(self, cause: str, remedy: str) -> SpecraceError:
        return SpecraceError(f"{self._subject}: {cause}; {remedy}")


def _may_nest(schema: object) -> bool:
    if not isinstance(schema, Mapping) or "const" in schema or "enum" in schema:
        return False
    return schema.get("type") not in ("null", "boolean", "integer", "number", "string")


def _escaped(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")
