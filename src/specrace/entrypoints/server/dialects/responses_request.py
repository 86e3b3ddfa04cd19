"""Translates a request of OpenAI's Responses API into a chat."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects import custom_tools, parts
from specrace.entrypoints.server.dialects.entries import Entry, entries
from specrace.entrypoints.server.dialects.responses_replies import ResponseReplies
from specrace.entrypoints.server.dialects.responses_store import ResponseStore
from specrace.entrypoints.server.dialects.responses_tools import SEARCH, Toolbox, function_name, search_result
from specrace.entrypoints.server.parsing import parse_body
from specrace.entrypoints.server.protocol import (
    ChatBody,
    Count,
    GenerationBody,
    Messages,
    Moderation,
    ShortText,
    Tools,
    at_most,
    served_for,
)
from specrace.entrypoints.server.replies import Json, Translation
from specrace.utils.checks import JsonObject

_FIELD_NAMES = {"response_format.json_schema": "text.format", "response_format": "text.format"}
_FIELD_NAMES |= {".function": "", "messages": "input"}
_LOGPROBS = "message.output_text.logprobs"
# A response repeats these fields of its request.
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "reasoning"}
_ECHOED |= {"store", "text", "tool_choice", "tools"}
_NO_MESSAGES = ("additional_tools", "configuration_update")  # These items change the request's settings.
# These are OpenAI's limits.
_Metadata = Annotated[dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], at_most(16)]


class Reasoning(JsonObject):
    hints = ("mode", "experimental")  # These allow OpenAI's models more time.

    effort: ShortText | None = None
    # The reasoning is always returned whole, so these have no effect.
    summary: ShortText | None = None
    generate_summary: ShortText | None = None
    context: ShortText | None = None


class Text(JsonObject):
    format: dict[str, Any] = {"type": "text"}
    verbosity: ShortText | None = None  # This is a hint, with no effect.


class ResponsesBody(GenerationBody):
    hints = (
        *("user", "safety_identifier", "client_metadata", "service_tier", "stream_options"),
        *("access_programs", "storage_routing", "background_options", "image"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("truncation", "context_management"),  # An input that is too long is refused, and never cut.
        "max_tool_calls",  # This counts only calls of hosted tools.
    )
    neutral_values = {"background": [False], "top_logprobs": [0]}
    remedies = {
        "conversation": "this server keeps none, so use previous_response_id, or send the conversation in input",
        "prompt": "this server stores no prompts, so send the text in instructions and input",
    }

    model: Annotated[str | None, served_for(r"gpt-[5-9]|codex-")] = None
    input: str | Messages | Annotated[list[Any], Field(max_length=0)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[str], Field(max_length=limits.INCLUDES)] = []
    metadata: _Metadata = {}
    moderation: Moderation | None = None


def translate(body: ResponsesBody, store: ResponseStore) -> Translation:
    if _LOGPROBS in body.include:
        raise ApiError.unsupported(f"include has {_LOGPROBS}, which only /v1/chat/completions gives", "include")
    items = [*_earlier_items(body.previous_response_id, store), *_new_items(body.input, store)]
    instructions = parts.without_billing_line(body.instructions or "")
    messages = ([{"role": "system", "content": instructions}] if instructions else []) + _chat_messages(items)
    if not messages:
        raise ApiError(400, "input is empty; send a string, or a list of messages", param="input")
    _check_latest(items)
    toolbox, effort, reply_format = _settings(body, items)
    if body.tools and not toolbox.offered:
        messages = parts.with_note_on_tools(messages)
    fields = body.common_fields() | {
        "messages": messages,
        "max_tokens": body.max_output_tokens,
        "tools": [{"type": "function", "function": tool.function} for tool in toolbox.offered.values()],
        "tool_choice": toolbox.choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "response_format": _response_format(reply_format),
        "reasoning_effort": effort,
    }
    replies = partial(
        ResponseReplies,
        echoed=_echoed(body),
        calls={name: tool.call for name, tool in toolbox.offered.items()},
        keep=partial(store.add, input_items=[item.fields for item in items]) if body.store else None,
    )
    return Translation(parse_body(ChatBody, fields), replies, _FIELD_NAMES)


def not_stored(what: str, param: str | None = None, code: str = "not_found") -> ApiError:
    reason = "The server keeps only its latest responses, in memory, and none that said store: false"
    return ApiError(
        404, f"{what} was not found; send the whole conversation in input. {reason}", param=param, code=code
    )


def _echoed(body: ResponsesBody) -> Json:
    try:
        return dict(
            json.loads(json.dumps({name: getattr(body, name) for name in _ECHOED}, default=dict, allow_nan=False))
        )
    except ValueError:
        raise ApiError(400, "the body has NaN or an infinity, which JSON lacks; send finite numbers") from None


def _earlier_items(response_id: str | None, store: ResponseStore) -> list[Entry]:
    if response_id is None:
        return []
    if (history := store.history(response_id)) is None:
        raise not_stored("the previous response", "previous_response_id", "previous_response_not_found")
    return entries(history, "previous_response_id")


def _new_items(given: str | list[Any], store: ResponseStore) -> Iterator[Entry]:
    """Yield the input's items, with each reference replaced by the stored item that it names."""
    num_bytes = 0
    for item in entries([{"role": "user", "content": given}] if isinstance(given, str) else given, "input"):
        if item.kind("item_reference" if item.fields.keys() <= {"id", "type"} else "message") == "item_reference":
            if (stored := store.item(item.get("id", str))) is None:
                raise not_stored(f"the item that {item.path} refers to", item.path)
            if (num_bytes := num_bytes + len(stored)) > limits.BODY_BYTES:
                raise ApiError(413, f"input refers to more than {limits.BODY_BYTES} bytes; send less", param="input")
            item = Entry(json.loads(stored), item.path)
        yield item


def _check_latest(items: list[Entry]) -> None:
    """Refuse what the model cannot read in the user's latest message, and a request for compaction."""
    said = [item for item in items if item.kind("message") not in _NO_MESSAGES]
    roles = [
        item.get("role", str, "tool" if item.kind("message").endswith("_output") else "assistant") for item in said
    ]
    if (latest := parts.latest_from_user(roles)) is not None:
        message = said[latest]
        content = message.parts("content") if message.kind("message") == "message" else [message]
        # Older versions of Codex send a picture that the model asked to view as a message with nothing else.
        if not (parts.follows_result(roles, latest) and [part.kind() for part in content] == ["input_image"]):
            parts.refuse_unreadable(content)
    if said and said[-1].kind("message") == "compaction_trigger":
        raise said[-1].refusal("ask the model for a summary in a message instead")


def _settings(body: ResponsesBody, items: list[Entry]) -> tuple[Toolbox, str | None, Json]:
    """Return the tools, the effort and the format that hold at the end of the conversation."""
    toolbox, effort, reply_format = Toolbox(entries(body.tools, "tools")), body.reasoning.effort, body.text.format
    for item in items:
        match item.kind("message"):
            case "additional_tools" | "tool_search_output":
                toolbox.add(item.parts("tools"))
            case "configuration_update":
                toolbox.update(item.child("tools"))
                effort = item.child("reasoning").get("effort", str, "") or effort
                reply_format = item.child("text").get("format", dict, reply_format)
    return toolbox, effort, reply_format


def _chat_messages(items: list[Entry]) -> list[Json]:
    """One turn of the assistant is several items here: its reasoning, its text and each of its calls."""
    messages: list[Json] = []

    def turn_without(*fields: str) -> Json:
        """Return the assistant's open turn, or a new one if that has any of these fields already."""
        if not messages or messages[-1]["role"] != "assistant" or any(name in messages[-1] for name in fields):
            messages.append({"role": "assistant"})
        return messages[-1]

    def add_call(item: Entry, name: str, arguments: object) -> None:
        call = {"id": item.get("call_id", str, ""), "function": {"name": name, "arguments": arguments}}
        turn_without().setdefault("tool_calls", []).append(call)

    def add_result(item: Entry, text: str) -> None:
        messages.append({"role": "tool", "tool_call_id": item.get("call_id", str, ""), "content": text})

    for item in items:
        match kind := item.kind("message"):
            case "message" if item.role("user", "assistant", *parts.SYSTEM_ROLES) != "assistant":
                # The parts stay apart, so that a billing line ends with its part.
                texts = [{"type": "text", "text": parts.text_of(part)} for part in item.parts("content")]
                messages.append({"role": item.fields["role"], "content": texts})
            case "message":
                turn_without("content")["content"] = _text(item, "content")
            case "agent_message":
                messages.append({"role": "user", "content": "".join(map(_agents_text, item.parts("content")))})
            case "reasoning":
                if text := _text(item, "content") or _text(item, "summary"):
                    turn_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            case "function_call":
                add_call(item, function_name(item), item.get("arguments", str))
            case "custom_tool_call":
                add_call(item, function_name(item), custom_tools.as_arguments(item))
            case "tool_search_call":
                add_call(item, SEARCH, item.fields.get("arguments"))
            case "function_call_output" | "custom_tool_call_output":
                add_result(item, _text(item, "output"))
            case "tool_search_output":
                add_result(item, search_result(item.parts("tools")))
            case _ if len(items) == 1 and kind not in _NO_MESSAGES:
                raise item.refusal("the input has nothing else, so add a message")
            case _ if kind not in _NO_MESSAGES:
                messages.append({"role": "user", "content": parts.placeholder(kind)})
    return messages


def _text(item: Entry, field: str) -> str:
    return "".join(map(parts.text_of, item.parts(field)))


def _agents_text(part: Entry) -> str:
    """Codex passes on what one agent wrote to another as encrypted content, though this server encrypts nothing."""
    return part.get("encrypted_content", str) if part.kind() == "encrypted_content" else parts.text_of(part)


def _response_format(given: Json) -> Json:
    """A chat keeps the schema, its name and its strictness one level deeper."""
    if given.get("type") != "json_schema":
        return given
    return {"type": "json_schema", "json_schema": {name: value for name, value in given.items() if name != "type"}}
