"""Chat messages, checked and put in the one form that templates are written for.

Callers, OpenAI clients above all, have several ways to say the same thing. Templates expect content as a string,
a tool call's arguments as an object, and no key at all in place of None.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from specrace.errors import SpecraceError

EXAMPLE = '{"role": "user", "content": "Hello"}'
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def normalize_messages(messages: object) -> list[dict[str, Any]]:
    """A checked copy; the caller's messages are left as they are."""
    if not isinstance(messages, list | tuple) or not messages:
        raise SpecraceError(f"a chat needs a list of one or more messages; pass one such as [{EXAMPLE}]")
    copies = plain_data(messages, "the messages")
    return [_normalize(message, f"messages[{index}]") for index, message in enumerate(copies)]


def plain_data(value: object, what: str) -> Any:
    """A copy made of JSON's types. A template could call the methods of any richer object."""
    try:
        return json.loads(json.dumps(value, default=_mapping_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise SpecraceError(f"{what} are not JSON data ({error}); use strings, numbers, lists and dicts") from error


def _mapping_as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"found a value of type {type(value).__name__}")
    return dict(value)


def _normalize(entry: object, where: str) -> dict[str, Any]:
    if not isinstance(entry, dict) or not isinstance(entry.get("role"), str) or not entry["role"]:
        raise SpecraceError(f"{where} has no role; write each message like {EXAMPLE}")
    message = {key: value for key, value in entry.items() if value is not None}
    role = message["role"].strip()
    message["role"] = "system" if role == "developer" else role  # OpenAI's newer name is unknown to templates
    for key in ("function_call", "audio"):
        if key in message:
            raise SpecraceError(f"{where} has {key}, which no template would show; use text and tool_calls")

    if "content" in message:
        message["content"] = _content_text(message["content"], where)
    elif not message.get("tool_calls"):
        raise SpecraceError(f"{where} has no content; write each message like {EXAMPLE}")
    _parse_tool_arguments(message.get("tool_calls", []), where)

    # Templates disagree on where a message keeps its reasoning.
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message["reasoning_content"] = reasoning[0]
        message.setdefault("thinking", reasoning[0])
    return message


def _content_text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    raise SpecraceError(
        f'the content of {where} is not text; pass a string, or a list of parts like {{"type": "text", "text": "Hi"}}'
    )


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _parse_tool_arguments(tool_calls: object, where: str) -> None:
    if not isinstance(tool_calls, list) or not all(isinstance(call, dict) for call in tool_calls):
        raise SpecraceError(f"the tool_calls of {where} are malformed; pass a list with one dict for each call")
    for call in tool_calls:
        function = call.get("function")
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            # A model may have written invalid JSON, and the history should show what it wrote.
            with contextlib.suppress(ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"])
