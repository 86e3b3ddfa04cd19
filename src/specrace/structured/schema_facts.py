"""What a JSON schema allows, as far as can be told without a validator. The schema may be malformed in any way."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

ALL_TYPES = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])
_METADATA = ("title", "description", "default")
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ANNOTATIONS = {
    *("title", "description", "$comment", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "discriminator", "$id", "id", "$anchor", "markdownDescription"),
    *("enumNames", "enumDescriptions", "errorMessage", "externalDocs", "propertyOrdering", "xml"),
    *("$defs", "definitions"),  # Those that are used are copied when a reference leads to them.
    "$schema",  # If it named an old draft, llguidance would ignore the newer keywords.
}
_RULE_NOTHING_OUT = [
    *(("uniqueItems", False), ("nullable", False), ("type", "any")),
    *(("propertyNames", True), ("propertyNames", {}), ("propertyNames", {"type": "string"})),
    *(("format", name) for name in ("binary", "password", "path", "file-path", "directory-path")),
]
# zod names these formats beside a pattern that says the same.
_NAMES_OF_PATTERNS = [
    *("base64", "base64url", "cidrv4", "cidrv6", "cuid", "cuid2", "e164", "emoji", "ksuid", "nanoid", "ulid", "xid"),
    *("starts_with", "ends_with", "includes", "lowercase", "uppercase"),
]


def assertions(schema: Schema) -> dict[str, Any]:
    """Return the keywords at the top of a schema that may rule a value out."""
    kept = {
        keyword: value
        for keyword, value in schema.items()
        # Extensions go too, among them x-guidance, with which a schema could set llguidance's options.
        if keyword not in _ANNOTATIONS
        and not keyword.startswith("x-")
        and (keyword, value) not in _RULE_NOTHING_OUT
        and (value is not None or keyword == "const")
    }
    name = kept.get("format")
    is_for_strings = "string" in types_of({"type": kept.get("type")}, {})  # Formats such as int32 are only annotations.
    if not is_for_strings or (name in _NAMES_OF_PATTERNS and "pattern" in kept):
        kept.pop("format", None)
    elif (version := re.fullmatch("uuid([1-8])", str(name))) and "pattern" not in kept:  # These are pydantic's.
        del kept["format"]
        kept["pattern"] = f"^h{{8}}-h{{4}}-{version[1]}h{{3}}-[89ab]h{{3}}-h{{12}}$".replace("h", "[0-9a-f]")
    return kept


def resolve(reference: object, root: Schema) -> Any:
    """Return the part of `root` that a reference such as "#/$defs/name" leads to, or None."""
    start, *steps = unquote(str(reference)).split("/")
    part: Any = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        children = {str(index): item for index, item in enumerate(part)} if isinstance(part, list) else part
        part = children.get(key) if isinstance(children, Mapping) else None
    return part if isinstance(part, Mapping | bool) else None


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Return schemas without a reference or a union at their top, which together allow what `schema` allows."""
    found, pending, followed = list[Schema](), [schema], set[str]()
    while pending:
        if (current := pending.pop()) is False:
            continue
        rest = dict(current) if isinstance(current, Mapping) else {}
        if rest.pop("nullable", None) is True:
            options = [rest, {"type": "null"}]
        elif "$ref" in rest:
            reference = str(rest.pop("$ref"))
            options = [] if reference in followed else [_both(rest, resolve(reference, root))]
            followed.add(reference)
        elif union := next((key for key in ("anyOf", "oneOf") if isinstance(rest.get(key), list)), None):
            options = [_both(rest, option) for option in rest.pop(union)]
        elif isinstance(rest.get("allOf"), list) and len(rest["allOf"]) == 1 and rest.keys() <= {"allOf", *_METADATA}:
            options = rest["allOf"]
        else:
            found.append(rest)
            continue
        pending += reversed(options)
    return found


def _both(first: Schema, second: object) -> Any:
    if not isinstance(second, Mapping):
        return False if second is False else first
    if all(first[key] == second[key] or key in _METADATA for key in first.keys() & second.keys()):
        return {**second, **first}
    return {"allOf": [first, second]}


def listed_values(schema: Schema) -> list[Any] | None:
    """Return the values of `const` or `enum`, or None if the schema has neither."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def types_of(schema: object, root: Schema) -> set[str]:
    """Return the types that a value may have. Where "number" is among them, so is "integer"."""
    types = set[str]()
    for option in alternatives(schema, root):
        given = option.get("type")
        named = ALL_TYPES & set(map(str, given if isinstance(given, list) else [given])) or ALL_TYPES
        named |= {"integer"} if "number" in named else set()
        listed = listed_values(option)
        types |= named if listed is None else named & set(map(type_of, listed))
    return types


def property_schema(schema: Schema, key: str, root: Schema) -> Schema:
    """Return the schema of one property of the objects that `schema` allows."""
    options = []
    for option in alternatives(schema, root):
        properties = option.get("properties")
        has_own = isinstance(properties, Mapping) and key in properties
        options.append(option["properties"][key] if has_own else option.get("additionalProperties", True))
    return {"anyOf": options}


def cannot_overlap(options: list[Any], root: Schema) -> bool:
    """Return True if the options' types, listed values or tags prove that no value fits two of them.

    A tag is a required property with listed values, as in the tagged unions of pydantic and zod.
    """
    flattened = [alternatives(option, root) for option in options]
    if _differ_in_value(flattened, root):
        return True
    objects = [[each for each in option if "object" in types_of(each, root)] for option in flattened]
    others = [[each for each in option if types_of(each, root) != {"object"}] for option in flattened]
    required = [each.get("required") for each in itertools.chain.from_iterable(objects)]
    if not required or not all(isinstance(keys, list) for keys in required) or not _differ_in_value(others, root):
        return False
    return any(
        _differ_in_value([alternatives(property_schema({"anyOf": each}, tag, root), root) for each in objects], root)
        for tag in set.intersection(*(set(map(str, keys or ())) for keys in required))
    )


def _differ_in_value(options: list[list[Schema]], root: Schema) -> bool:
    owners_of_types: dict[str, int] = {}
    values: list[tuple[int, Any]] = []
    for index, option in enumerate(options):
        for each in option:
            if (listed := listed_values(each)) is not None:
                values += [(index, value) for value in listed]
            elif any(owners_of_types.setdefault(kind, index) != index for kind in types_of(each, root)):
                return False
    owners_of_values: dict[str, int] = {}
    return all(
        owners_of_types.get(type_of(value), index) == index
        and owners_of_values.setdefault(json.dumps(value, sort_keys=True), index) == index
        for index, value in values
    )
