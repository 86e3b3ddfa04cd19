"""Checks of `response_format`, `tools` and `tool_choice`. They take OpenAI's dicts, and return plain JSON copies.

Whether a grammar can follow a schema is settled later, in `structured`.
"""

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from specrace.utils.checks import check_bool, check_choice, invalid_value

_FUNCTION_NAME = re.compile(r"[A-Za-z0-9_./:-]{1,128}")
_NAMED_FUNCTION = '{"type": "function", "function": {"name": ...}}'
_TOOL = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
_OTHER_NAMES = {"input_schema": "parameters", "inputSchema": "parameters"}  # These are Anthropic's and MCP's.


def response_format(name: str, value: object) -> dict[str, Any]:
    given = _object(name, _json_copy(name, value), "type", "json_schema")
    kind = check_choice(f"{name}.type", given.get("type"), ("text", "json_object", "json_schema"))
    if kind == "json_schema":
        inner = _object(f"{name}.json_schema", given.get("json_schema"), "name", "description", "schema", "strict")
        if not isinstance(inner.get("schema"), dict):
            raise invalid_value(f"{name}.json_schema.schema", inner.get("schema"), "a JSON schema, as a dict")
        check_bool(f"{name}.json_schema.strict", inner.get("strict", False))
    elif "json_schema" in given:
        raise invalid_value(f"{name}.type", kind, "json_schema, or the schema would do nothing")
    return given


def tools(name: str, value: object) -> tuple[dict[str, Any], ...] | None:
    if not isinstance(value, list | tuple):
        raise invalid_value(name, value, f"a list like [{_TOOL}]")
    checked: dict[str, dict[str, Any]] = {}
    for index, entry in enumerate(_json_copy(name, value)):
        tool = _tool(f"{name}[{index}]", entry)
        if checked.setdefault(function_name := tool["function"]["name"], tool) is not tool:
            raise invalid_value(f"{name}[{index}].function.name", function_name, "unlike the other tools' names")
    return tuple(checked.values()) or None


def tool_choice(name: str, value: object) -> str | dict[str, Any]:
    if isinstance(value, str) and value in ("auto", "none", "required"):
        return value
    if not isinstance(value, Mapping) or value.get("type") != "allowed_tools":
        return _named_function(name, value, f"auto, none, required, allowed_tools or {_NAMED_FUNCTION}")
    allowed = _object(f"{name}.allowed_tools", value.get("allowed_tools"), "mode", "tools")
    mode = check_choice(f"{name}.allowed_tools.mode", allowed.get("mode", "auto"), ("auto", "required"))
    name += ".allowed_tools.tools"
    if not isinstance(listed := allowed.get("tools"), list | tuple) or (mode == "required" and not listed):
        raise invalid_value(name, listed, f"a list like [{_NAMED_FUNCTION}]")
    named = [_named_function(f"{name}[{index}]", each, _NAMED_FUNCTION) for index, each in enumerate(listed)]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}


def chosen_functions(choice: str | Mapping[str, Any] | None) -> list[str] | None:
    """Return the names to which a checked tool_choice limits the calls, or None if it names none."""
    if not isinstance(choice, Mapping):
        return None
    return [each["function"]["name"] for each in choice.get("allowed_tools", {"tools": [choice]})["tools"]]


def check_choice_is_offered(choice: str | Mapping[str, Any] | None, offered: Sequence[Mapping[str, Any]]) -> None:
    if choice == "required" and not offered:
        raise invalid_value("tool_choice", choice, "auto or none when there are no tools")
    if missing := set(chosen_functions(choice) or ()) - {tool["function"]["name"] for tool in offered}:
        raise invalid_value("tool_choice", min(missing), "a function that is among the tools")


def _named_function(name: str, value: object, expected: str) -> dict[str, Any]:
    function = value.get("function") if isinstance(value, Mapping) and value.get("type") == "function" else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise invalid_value(name, value, expected)
    return {"type": "function", "function": {"name": function["name"]}}


def _tool(name: str, value: object) -> dict[str, Any]:
    tool = _object(name, value, "type", "function", allows_others=True)
    check_choice(f"{name}.type", tool.get("type"), ("function",))
    name += ".function"
    keys = ("name", "description", "parameters", "strict")
    function = _object(name, tool.get("function"), *keys, allows_others=True)
    if "strict" in tool:  # Some clients put it beside the function.
        function.setdefault("strict", tool["strict"])
    if not isinstance(function.get("name"), str) or not _FUNCTION_NAME.fullmatch(function["name"]):
        raise invalid_value(f"{name}.name", function.get("name"), "1 to 128 letters, digits and marks from _./:-")
    if not isinstance(function.get("description", ""), str):
        raise invalid_value(f"{name}.description", function["description"], "a string")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise invalid_value(f"{name}.parameters", parameters, "the JSON schema of an object, as a dict")
    check_bool(f"{name}.strict", function.get("strict", False))
    return {key: function if key == "function" else "function" for key in tool if key in ("type", "function")}


def _object(name: str, value: object, *keys: str, allows_others: bool = False) -> dict[str, Any]:
    """Clients send None for what is unset. A misspelt key is refused, since it would change the reply unnoticed."""
    if not isinstance(value, dict):
        raise invalid_value(name, value, "a dict with keys from " + ", ".join(keys))
    given = {key: entry for key, entry in value.items() if entry is not None}
    missing = [key for key in keys if key not in given]
    for key in (str(key)[:40] for key in given if key not in keys):
        if meant := difflib.get_close_matches(_OTHER_NAMES.get(key, key.lower()), missing, 1, cutoff=0.8):
            raise invalid_value(name, value, f"a dict with {meant[0]!r} in place of {key!r}")
        if not allows_others:
            raise invalid_value(name, value, f"a dict with keys from {', '.join(keys)}, and without {key!r}")
    return given


def _json_copy(name: str, value: object) -> Any:
    try:
        # Encoding finds lone surrogates, which JSON's escapes can spell and no text can hold.
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError):
        expected = "made of dicts, lists, valid strings and finite numbers, and not nested too deep"
        raise invalid_value(name, value, expected) from None
