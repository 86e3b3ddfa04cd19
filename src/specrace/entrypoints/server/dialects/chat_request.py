"""Translates what OpenAI's chats may hold beyond text and functions."""

import json
from collections.abc import Iterator
from typing import Any

from specrace.entrypoints.server.dialects import custom_tools, parts
from specrace.entrypoints.server.dialects.entries import Entry, entries
from specrace.entrypoints.server.protocol import ChatBody
from specrace.tokenizer.messages import parsed_arguments, to_json

_Json = dict[str, Any]
_PAYLOADS = {"source", "data", "image_url", "file_id", "file_data", "file_url"}


def plain_chat(body: ChatBody) -> ChatBody:
    """Return a copy that the engine can take. What is malformed is left as it is, for the engine to refuse."""
    roles = [str(message.get("role")) for message in body.messages]
    latest = parts.latest_from_user(roles)
    if latest is not None and parts.follows_result(roles, latest):
        latest = None  # A result can hold only text here, so agents put its pictures in the next message.
    messages = [
        message
        for index, entry in enumerate(entries(body.messages, "messages"))
        for message in _plain_message(entry, is_latest=index == latest)
    ]
    tools = [
        {"type": "function", "function": custom_tools.as_function(tool.child("custom"))}
        if _is_custom(tool.fields)
        else tool.fields
        for tool in entries(body.tools, "tools")
        if not _is_hosted(tool.fields)
    ]
    shown = {
        "messages": parts.with_note_on_tools(messages) if body.tools and not tools else messages,
        "tools": tools,
        "documents": body.documents,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    return body.model_copy(update=_well_formed(shown) | {"tool_choice": _choice(body.tool_choice)})


def custom_names(body: ChatBody) -> set[str]:
    return {tool["custom"]["name"] for tool in body.tools if _is_custom(tool)}


def _well_formed(value: Any) -> Any:
    """Replace each lone surrogate with U+FFFD. JavaScript leaves one where it cuts a tool's output amid an emoji."""
    text = json.dumps(value, ensure_ascii=False)
    mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value if mended == text else json.loads(mended)


def _plain_message(entry: Entry, *, is_latest: bool) -> Iterator[_Json]:
    message = dict(entry.fields)
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list | dict):
        given = content if isinstance(content, list) else [content]
        if is_latest:
            typed = ((index, part) for index, part in enumerate(given) if _kind(part))
            parts.refuse_unreadable(Entry(part, f"{entry.path}.content[{index}]") for index, part in typed)
        if role != "tool":
            message["content"] = [part if _is_readable(part) else _placeholder(part) for part in given]
        elif any(_kind(part) in parts.MEDIA for part in given):
            message["content"] = _result(given)
    if role == "assistant" and message.pop("audio", None):
        message["content"] = message.get("content") or parts.placeholder("audio")
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = [_call(Entry(call, f"{entry.path}.tool_calls[{i}]")) for i, call in enumerate(calls)]
    if role in parts.SYSTEM_ROLES and (rest := _without_billing_line(message.get("content"))) != message.get("content"):
        if not rest:
            return
        message["content"] = rest
    yield message


def _kind(part: object) -> str | None:
    return kind if isinstance(part, dict) and isinstance(kind := part.get("type"), str) else None


def _is_readable(part: object) -> bool:
    return _kind(part) in (None, "thinking", *parts.TEXT_KINDS)


def _is_custom(value: object) -> bool:
    return _kind(value) == "custom"


def _is_hosted(tool: Any) -> bool:
    return _kind(tool) not in (None, "function", "custom") and "function" not in tool


def _placeholder(part: _Json) -> _Json:
    return {"type": "text", "text": parts.placeholder(part["type"])}


def _result(given: list[Any]) -> list[Any] | str:
    """A result may be any JSON, such as a listing with entries of type "file". So only a part with a payload goes."""
    result = [
        _placeholder(part) if _kind(part) in parts.MEDIA and part.keys() & {part["type"], *_PAYLOADS} else part
        for part in given
    ]
    return result if all(_kind(part) in parts.TEXT_KINDS for part in result) else to_json(result)


def _without_billing_line(content: object) -> object:
    match content:
        case str():
            return parts.without_billing_line(content)
        case [dict({"text": str(text)}) as first, *others]:
            rest = parts.without_billing_line(text)
            return [first | {"text": rest}, *others] if rest or not text else others
    return content


def _call(call: Entry) -> object:
    fields = call.fields
    if _is_custom(fields):
        custom = call.child("custom")
        function = {"name": custom.get("name", str), "arguments": custom_tools.as_arguments(custom)}
        fields = call.subset("id") | {"function": function}
    match fields:
        case {"function": {"arguments": str(text)} as given}:  # JSON within a string hides its surrogates in escapes.
            return fields | {"function": {**given, "arguments": parsed_arguments(text)}}
    return fields


def _choice(given: object) -> object:
    match given:
        case {"type": "custom", "custom": named}:
            return {"type": "function", "function": named}
        case {"allowed_tools": {"tools": list(tools)} as allowed, **others}:
            return others | {
                "allowed_tools": {**allowed, "tools": [_choice(tool) for tool in tools if not _is_hosted(tool)]}
            }
    return given
