"""The forms of `response_format`, `tools` and `tool_choice`, which are OpenAI's, with three more types of format.

Each check returns a copy in plain JSON. A tool's keys keep their order, since a chat template prints them. Whether a
grammar can follow a schema is settled later, in `structured`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from specrace.utils.checks import FAIL_FAST, JsonObject, MustBe, checked, invalid_value, without_nulls

TEXT_FORMS = ("choice", "regex", "grammar")  # A format of such a type has its value under the same name.
_Text = Annotated[str, Field(min_length=1)]
_FUNCTION_NAME = Field(pattern=r"^[A-Za-z0-9_./:-]{1,128}$")


def _of_an_object(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type", "object") != "object":
        raise ValueError("be the JSON schema of an object")
    return schema


class _JsonSchema(JsonObject):
    hints = ("name", "description")

    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class _ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema", "choice", "regex", "grammar"]
    json_schema: _JsonSchema | None = None
    choice: Annotated[list[_Text], Field(min_length=1), FAIL_FAST] | None = None
    regex: _Text | None = None
    grammar: _Text | None = None


class _Function(JsonObject, extra="ignore"):
    remedies = dict.fromkeys(["input_schema", "inputSchema"], "did you mean parameters?")  # Anthropic's and MCP's.

    name: Annotated[str, _FUNCTION_NAME, MustBe("1 to 128 letters, digits and marks from _./:-")]
    description: str = ""
    parameters: Annotated[dict[str, Any], AfterValidator(_of_an_object)] | None = None
    strict: bool = False


class _Tool(JsonObject, extra="ignore"):
    type: Literal["function"]
    function: _Function
    strict: bool = False  # Some clients put it beside the function.


class _Name(JsonObject, extra="ignore"):
    name: str


class _NamedFunction(JsonObject, extra="ignore"):
    type: Literal["function"]
    function: _Name


class _AllowedTools(JsonObject):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[_NamedFunction], FAIL_FAST]


def response_format(value: object) -> dict[str, Any]:
    valid = checked(_ResponseFormat, given := _json_copy(value), "response_format")
    for name in ("json_schema", *TEXT_FORMS):
        if valid.type == name and getattr(valid, name) is None:
            expected = "given for this type" if name in TEXT_FORMS else 'an object such as {"schema": ...}'
            raise invalid_value(f"response_format.{name}", None, expected)
        if valid.type != name and getattr(valid, name) is not None:
            noun = name.removeprefix("json_")
            raise invalid_value("response_format.type", valid.type, f"{name}, or the {noun} would do nothing")
    return without_nulls(given)


def tools(value: object) -> tuple[dict[str, Any], ...] | None:
    checked(Annotated[list[_Tool], FAIL_FAST], given := _json_copy(value), "tools")
    by_name: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(map(without_nulls, given)):
        function = tool["function"] = without_nulls(tool["function"])
        if "strict" in tool:
            function.setdefault("strict", tool["strict"])
        if function["name"] in by_name:
            raise invalid_value(f"tools[{index}].function.name", function["name"], "unlike the other tools' names")
        by_name[function["name"]] = {key: tool[key] for key in tool if key in ("type", "function")}
    return tuple(by_name.values()) or None


def tool_choice(value: object) -> Any:
    match given := _json_copy(value):
        case "auto" | "none" | "required":
            return given
        case {"type": "allowed_tools"}:
            allowed = checked(_AllowedTools, given.get("allowed_tools"), "tool_choice.allowed_tools")
            if allowed.mode == "required" and not allowed.tools:
                raise invalid_value("tool_choice.allowed_tools.tools", [], "a list of one or more functions")
            named = [named_function(tool.function.name) for tool in allowed.tools]
            return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": named}}
        case {"type": "function"}:
            return named_function(checked(_NamedFunction, given, "tool_choice").function.name)
    raise ValueError(f"be auto, none, required, allowed_tools or {json.dumps(named_function('...'))}")


def named_function(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def chosen_functions(choice: str | Mapping[str, Any] | None) -> list[str] | None:
    """Return the names to which a checked tool_choice limits the calls, or None if it names none."""
    if not isinstance(choice, Mapping):
        return None
    return [tool["function"]["name"] for tool in choice.get("allowed_tools", {"tools": [choice]})["tools"]]


def check_choice_is_offered(choice: str | Mapping[str, Any] | None, offered: Sequence[Mapping[str, Any]]) -> None:
    if choice == "required" and not offered:
        raise invalid_value("tool_choice", choice, "auto or none when there are no tools")
    if missing := set(chosen_functions(choice) or ()) - {tool["function"]["name"] for tool in offered}:
        raise invalid_value("tool_choice", min(missing), "a function that is among the tools")


def _json_copy(value: object) -> Any:
    try:
        # Encoding finds lone surrogates, which JSON's escapes can spell and no text can hold.
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError):
        raise ValueError("be made of dicts, lists, valid strings and finite numbers, and not nested too deep") from None
