"""Translates what OpenAI's chats may hold beyond text and functions. The other dialects pass through here too."""

import json
from collections.abc import Iterator
from typing import Any

from specrace.entrypoints.server.dialects import entries
from specrace.entrypoints.server.dialects.entries import CustomTool, Entry, by_path, read
from specrace.entrypoints.server.protocol import SYSTEM_ROLES, ChatBody, GenerationBody, Json, parse_body
from specrace.tokenizer.messages import parsed_arguments, to_json

_PAYLOADS = {"source", "data", "image_url", "file_id", "file_data", "file_url"}


class _CustomCall(Entry):
    name: str
    input: str


def chat_for(
    body: GenerationBody, messages: list[Json], functions: list[Json], had_tools: bool, **fields: Any
) -> ChatBody:
    """Return the chat that another dialect's body becomes. `had_tools` says whether it declared tools of any kind."""
    fields["messages"] = _with_note_on_tools(messages) if had_tools and not functions else messages
    fields["tools"] = [{"type": "function", "function": function} for function in functions]
    return parse_body(ChatBody, {name: getattr(body, name) for name in GenerationBody.model_fields} | fields)


def plain_chat(body: ChatBody) -> ChatBody:
    """Return a copy that the engine can take. What is malformed is left as it is, for the engine to refuse."""
    roles = [str(message.get("role")) for message in body.messages]
    latest = entries.latest_from_user(roles)
    if latest is not None and entries.follows_result(roles, latest):
        latest = None  # A result can hold only text here, so agents put its pictures in the next message.
    messages = [
        message
        for index, given in enumerate(body.messages)
        for message in _plain_message(dict(given), f"messages[{index}]", is_latest=index == latest)
    ]
    tools = [
        {"type": "function", "function": read(CustomTool, tool.get("custom"), f"{path}.custom").as_function()}
        if _kind(tool) == "custom"
        else tool
        for path, tool in by_path(body.tools, "tools").items()
        if not _is_hosted(tool)
    ]
    shown = {
        "messages": _with_note_on_tools(messages) if body.tools and not tools else messages,
        "tools": tools,
        "documents": body.documents,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    return body.model_copy(update=_well_formed(shown) | {"tool_choice": _choice(body.tool_choice)})


def custom_names(body: ChatBody) -> set[str]:
    return {tool["custom"]["name"] for tool in body.tools if _kind(tool) == "custom"}


def _with_note_on_tools(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Tell the model that all of a request's tools were left out, or it would make up what they might have found."""
    note = {"role": "system", "content": "No tools are available, not even web search. Say so if the task needs one."}
    roles = (message.get("role") for message in messages)
    start = next((index for index, role in enumerate(roles) if role not in SYSTEM_ROLES), 0)
    return [*messages[:start], note, *messages[start:]]


def _well_formed(value: Any) -> Any:
    """Replace each lone surrogate with U+FFFD. JavaScript leaves one where it cuts a tool's output amid an emoji."""
    text = json.dumps(value, ensure_ascii=False)
    mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value if mended == text else json.loads(mended)


def _plain_message(message: Json, path: str, *, is_latest: bool) -> Iterator[Json]:
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list | dict):
        given = content if isinstance(content, list) else [content]
        for index, kind in enumerate(map(_kind, given) if is_latest else ()):
            if kind and kind not in entries.TEXT_KINDS:
                raise entries.refusal(f"{path}.content[{index}]", kind)
        if role != "tool":
            message["content"] = [part if _is_readable(part) else _placeholder(part) for part in given]
        elif any(_kind(part) in entries.MEDIA for part in given):
            message["content"] = _result(given)
    if role == "assistant" and message.pop("audio", None):
        message["content"] = message.get("content") or entries.placeholder("audio")
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = [_call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(calls)]
    content = message.get("content")
    if role in SYSTEM_ROLES and (rest := _without_billing_line(content)) != content:
        if not rest:
            return
        message["content"] = rest
    yield message


def _kind(part: object) -> str | None:
    return kind if isinstance(part, dict) and isinstance(kind := part.get("type"), str) else None


def _is_readable(part: object) -> bool:
    return _kind(part) in (None, "thinking", *entries.TEXT_KINDS)


def _is_hosted(tool: Any) -> bool:
    return _kind(tool) not in (None, "function", "custom") and "function" not in tool


def _placeholder(part: Json) -> Json:
    return {"type": "text", "text": entries.placeholder(part["type"])}


def _result(given: list[Any]) -> list[Any] | str:
    """A result may be any JSON, such as a listing with entries of type "file". So only a part with a payload goes."""
    result = [
        _placeholder(part) if _kind(part) in entries.MEDIA and part.keys() & {part["type"], *_PAYLOADS} else part
        for part in given
    ]
    return result if all(_kind(part) in entries.TEXT_KINDS for part in result) else to_json(result)


def _without_billing_line(content: object) -> object:
    match content:
        case str():
            return entries.without_billing_line(content)
        case [dict({"text": str(text)}) as first, *others]:
            rest = entries.without_billing_line(text)
            return [first | {"text": rest}, *others] if rest or not text else others
    return content


def _call(call: Any, path: str) -> object:
    if _kind(call) == "custom":
        custom = read(_CustomCall, call.get("custom"), f"{path}.custom")
        function = {"name": custom.name, "arguments": entries.custom_arguments(custom.input)}
        call = {"id": call.get("id"), "function": function}
    match call:
        case {"function": {"arguments": str(text)} as given}:  # JSON within a string hides its surrogates in escapes.
            return call | {"function": {**given, "arguments": parsed_arguments(text)}}
    return call


def _choice(given: object) -> object:
    match given:
        case {"type": "custom", "custom": named}:
            return {"type": "function", "function": named}
        case {"allowed_tools": {"tools": list(tools)} as allowed, **others}:
            return others | {
                "allowed_tools": {**allowed, "tools": [_choice(tool) for tool in tools if not _is_hosted(tool)]}
            }
    return given
