"""Checking a JSON schema before llguidance sees it.

llguidance refuses the standard keywords that it cannot enforce, but passes over any that it does not know. A misspelt
"requird" would then give replies that look checked and are not.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from specrace.errors import SpecraceError

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_LIMITS = {
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_NAMES = {"$schema", "$id", "id", "$anchor"}
_NOTES = {
    *("title", "description", "$comment", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "discriminator"),
}
_MAX_DEPTH = 32


def enforceable(schema: Any, name: str, path: str = "#", depth: int = 0) -> Any:
    """A copy without the notes, which rule nothing out. Errors call the schema `name`."""
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, Mapping):
        raise SpecraceError(f"{name} is not a JSON schema at {path[-200:]}; put an object there")
    if depth > _MAX_DEPTH:
        raise SpecraceError(f"{name} is nested more than {_MAX_DEPTH} deep; flatten it")
    kept = {}
    for keyword, value in _without_notes(schema):
        place = f"{path}/{keyword}"
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            value = {key: enforceable(each, name, f"{place}/{key}", depth + 1) for key, each in value.items()}
        elif keyword in _HOLD_SCHEMAS and isinstance(value, list):
            value = [enforceable(each, name, f"{place}/{index}", depth + 1) for index, each in enumerate(value)]
        elif keyword in _HOLD_SCHEMAS or keyword in _HOLD_NAMED_SCHEMAS:
            value = enforceable(value, name, place, depth + 1)
        elif keyword == "$ref" and not str(value).startswith("#"):
            raise SpecraceError(f"{name} is incomplete: {place[-200:]} leads outside it; copy that schema into $defs")
        elif keyword not in _LIMITS and keyword not in _NAMES:
            raise SpecraceError(f"{name} is not supported: no grammar can enforce {place[-200:]}; remove that keyword")
        kept[keyword] = value
    return kept


def _without_notes(schema: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    # Extensions go too, among them x-guidance, with which a schema could set llguidance's options.
    return ((key, value) for key, value in schema.items() if key not in _NOTES and not key.startswith("x-"))
