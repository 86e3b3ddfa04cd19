"""Translates a request of OpenAI's Responses API into a chat."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects.entries import Entry, entries
from specrace.entrypoints.server.dialects.responses_replies import ResponseReplies
from specrace.entrypoints.server.dialects.responses_store import ResponseStore
from specrace.entrypoints.server.parsing import Strict, parse_body
from specrace.entrypoints.server.protocol import ChatBody, Count, GenerationBody, Messages, ShortText, Tools
from specrace.entrypoints.server.replies import Json, Translation

_FIELD_NAMES = {"response_format.json_schema": "text.format", "response_format": "text.format"}
_FIELD_NAMES |= {".function": "", "messages": "input"}
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_LOGPROBS = "message.output_text.logprobs"
# A response repeats these fields of its request.
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "reasoning"}
_ECHOED |= {"store", "text", "tool_choice", "tools"}


class Reasoning(Strict):
    effort: ShortText | None = None
    # The reasoning is always returned whole, so these have no effect.
    summary: ShortText | None = None
    generate_summary: ShortText | None = None
    context: ShortText | None = None


class Text(Strict):
    format: dict[str, Any] = {"type": "text"}
    verbosity: ShortText | None = None  # This is a hint, with no effect.


class ResponsesBody(GenerationBody):
    hints = (
        *("user", "safety_identifier", "client_metadata", "service_tier", "stream_options"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("truncation", "context_management"),  # An input that is too long is refused, and never cut.
        "max_tool_calls",  # This counts only calls of hosted tools.
    )
    neutral_values = {"background": [False], "top_logprobs": [0]}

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
    include: Annotated[list[str], Field(max_length=limits.FIELDS)] = []
    metadata: Annotated[dict[str, Any], Field(max_length=limits.FIELDS)] = {}


def translate(body: ResponsesBody, store: ResponseStore) -> Translation:
    if _LOGPROBS in body.include:
        raise ApiError.unsupported(f"include has {_LOGPROBS}, which only /v1/chat/completions gives", "include")
    items = [*_earlier_items(body.previous_response_id, store), *_new_items(body.input, store)]
    opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if not (messages := opening + _chat_messages(items)):
        raise ApiError(400, "input is empty; send a string, or a list of messages", param="input")
    functions = list(_functions(entries(body.tools, "tools")))
    fields = body.common_fields() | {
        "messages": messages,
        "max_tokens": body.max_output_tokens,
        "tools": [{"type": "function", "function": function} for function, _ in functions],
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "response_format": _response_format(body.text.format),
        "reasoning_effort": body.reasoning.effort,
    }
    replies = partial(
        ResponseReplies,
        echoed=_echoed(body),
        names={function["name"]: names for function, names in functions},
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


def _chat_messages(items: list[Entry]) -> list[Json]:
    """One turn of the assistant is several items here: its reasoning, its text and each of its calls."""
    messages: list[Json] = []

    def turn_without(*fields: str) -> Json:
        """Return the assistant's open turn, or a new one if that has any of these fields already."""
        if not messages or messages[-1]["role"] != "assistant" or any(name in messages[-1] for name in fields):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item.kind("message"):
            case "message" if item.role("user", "assistant", "system", "developer") != "assistant":
                messages.append({"role": item.fields["role"], "content": _text(item, "content")})
            case "message":
                turn_without("content")["content"] = _text(item, "content")
            case "reasoning":
                if text := _text(item, "content") or _text(item, "summary"):
                    turn_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            case "function_call":
                function = {"name": _function_name(item), "arguments": item.get("arguments", str)}
                turn_without().setdefault("tool_calls", []).append(
                    {"id": item.get("call_id", str), "function": function}
                )
            case "function_call_output":
                call_id = item.get("call_id", str)
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _text(item, "output")})
            case _:
                raise item.refusal("this server reads only messages, reasoning, function calls and their outputs")
    return messages


def _text(item: Entry, field: str) -> str:
    texts = []
    for part in item.parts(field):
        if part.kind() not in (*_TEXT_PARTS, "refusal"):
            raise part.refusal("this server reads only text")
        texts.append(part.get("refusal" if part.kind() == "refusal" else "text", str))
    return "".join(texts)


def _function_name(entry: Entry, namespace: str = "") -> str:
    """Chat templates know no namespaces, so the model sees a function's namespace as the start of its name."""
    namespace = namespace or entry.get("namespace", str, "")
    return f"{namespace}__{entry.get('name', str)}" if namespace else entry.get("name", str)


def _functions(tools: list[Entry], namespace: str = "") -> Iterator[tuple[Json, Json]]:
    """Yield each function as a chat has it, with the fields that name it in a call."""
    for tool in tools:
        if tool.kind() == "namespace" and not namespace:
            yield from _functions(tool.parts("tools"), tool.get("name", str))
        elif tool.kind() == "function":
            names = {"name": tool.get("name", str)} | ({"namespace": namespace} if namespace else {})
            yield {"name": _function_name(tool, namespace)} | tool.subset("description", "parameters", "strict"), names
        else:
            raise tool.refusal("this server hosts no tools, and takes only functions; turn that tool off in the client")


def _tool_choice(given: str | Json) -> str | Json:
    if isinstance(given, str):
        return given
    choice = Entry(given, "tool_choice")
    if choice.kind() != "allowed_tools":
        return _named_function(choice)
    allowed = {"mode": choice.get("mode", str, "auto"), "tools": list(map(_named_function, choice.parts("tools")))}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _named_function(entry: Entry) -> Json:
    if entry.kind() != "function":
        raise entry.refusal("only a function can be chosen")
    return {"type": "function", "function": {"name": _function_name(entry)}}


def _response_format(given: Json) -> Json:
    """A chat keeps the schema, its name and its strictness one level deeper."""
    if given.get("type") != "json_schema":
        return given
    return {"type": "json_schema", "json_schema": {name: value for name, value in given.items() if name != "type"}}
