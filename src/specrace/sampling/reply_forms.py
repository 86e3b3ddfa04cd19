"""Checks of the settings that give a reply its form. They take OpenAI's dicts, and return copies in plain JSON types.

Whether a grammar can follow a schema is settled later, in `structured`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from specrace.checks import flag, one_of, refusal

_FUNCTION_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


def response_format(name: str, value: object) -> dict[str, Any]:
    given = _object(name, _json_copy(name, value), "type", "json_schema")
    kind = one_of(f"{name}.type", given.get("type"), ("text", "json_object", "json_schema"))
    if kind == "json_schema":
        inner = _object(f"{name}.json_schema", given.get("json_schema"), "name", "description", "schema", "strict")
        if not isinstance(inner.get("schema"), dict):
            raise refusal(f"{name}.json_schema.schema", inner.get("schema"), "a JSON schema, as a dict")
    elif "json_schema" in given:
        raise refusal(f"{name}.type", kind, "json_schema, or the schema would do nothing")
    return given


def tools(name: str, value: object) -> tuple[dict[str, Any], ...] | None:
    if not isinstance(value, list | tuple):
        raise refusal(name, value, 'a list like [{"type": "function", "function": {"name": ..., "parameters": ...}}]')
    checked: dict[str, dict[str, Any]] = {}
    for index, entry in enumerate(_json_copy(name, value)):
        tool = _tool(f"{name}[{index}]", entry)
        if checked.setdefault(tool["function"]["name"], tool) is not tool:
            raise refusal(f"{name}[{index}].function.name", tool["function"]["name"], "unlike the other tools' names")
    return tuple(checked.values()) or None


def tool_choice(name: str, value: object) -> str | dict[str, Any]:
    if isinstance(value, str) and value in ("auto", "none", "required"):
        return value
    function = value.get("function") if isinstance(value, Mapping) and value.get("type") == "function" else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise refusal(name, value, 'auto, none, required or {"type": "function", "function": {"name": ...}}')
    return {"type": "function", "function": {"name": function["name"]}}


def check_choice_is_offered(choice: str | Mapping[str, Any] | None, offered: Sequence[Mapping[str, Any]]) -> None:
    if choice == "required" and not offered:
        raise refusal("tool_choice", choice, "auto or none when there are no tools")
    if isinstance(choice, Mapping):
        chosen = choice["function"]["name"]
        if all(tool["function"]["name"] != chosen for tool in offered):
            raise refusal("tool_choice", chosen, "a function that is among the tools")


def _tool(name: str, value: object) -> dict[str, Any]:
    tool = _object(name, value, "type", "function")
    one_of(f"{name}.type", tool.get("type"), ("function",))
    name += ".function"
    function = tool["function"] = _object(name, tool.get("function"), "name", "description", "parameters", "strict")
    if not isinstance(function.get("name"), str) or not _FUNCTION_NAME.fullmatch(function["name"]):
        raise refusal(f"{name}.name", function.get("name"), "1 to 128 letters, digits and marks from _.:-")
    if not isinstance(function.get("description", ""), str):
        raise refusal(f"{name}.description", function["description"], "a string")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise refusal(f"{name}.parameters", parameters, "the JSON schema of an object, as a dict")
    flag(f"{name}.strict", function.get("strict", False))
    return tool


def _object(name: str, value: object, *keys: str) -> dict[str, Any]:
    """Clients send None for what is unset. A misspelt key is refused, since it would change the reply unnoticed."""
    if not isinstance(value, dict):
        raise refusal(name, value, "a dict with keys from " + ", ".join(keys))
    given = {key: entry for key, entry in value.items() if entry is not None}
    for key in given:
        if key not in keys:
            raise refusal(name, value, f"a dict with keys from {', '.join(keys)}, and without {key[:40]!r}")
    return given


def _json_copy(name: str, value: object) -> Any:
    try:
        # Encoding finds lone surrogates, which JSON's escapes can spell and no text can hold.
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError):
        raise refusal(name, value, "made of dicts, lists, valid strings and finite numbers, not too deep") from None
