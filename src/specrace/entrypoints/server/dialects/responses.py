"""Translates a request of OpenAI's Responses API into a chat.

The client runs functions, custom tools and its own search for tools. The other kinds are hosted by OpenAI, or known to
its models without a schema. Agents declare those by default, so they are left out, and the model never calls them.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects import entries
from specrace.entrypoints.server.dialects.chat import chat_for
from specrace.entrypoints.server.dialects.entries import Entries, Entry, Part, Parts, TypedEntry, by_path, read
from specrace.entrypoints.server.dialects.responses_replies import ResponseReplies
from specrace.entrypoints.server.dialects.responses_store import ResponseStore
from specrace.entrypoints.server.protocol import (
    Count,
    GenerationBody,
    Json,
    Messages,
    Moderation,
    ShortText,
    Tools,
    at_most,
)
from specrace.entrypoints.server.replies import Translation
from specrace.sampling.reply_forms import named_function
from specrace.utils.checks import JsonObject, without_nulls

_FIELD_NAMES = {"response_format.json_schema": "text.format", "response_format": "text.format"}
_FIELD_NAMES |= {".function": "", "messages": "input"}
_LOGPROBS = "message.output_text.logprobs"
# A response repeats these fields of its request.
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "reasoning"}
_ECHOED |= {"store", "text", "tool_choice", "tools"}
_NO_MESSAGES = ("additional_tools", "configuration_update")  # Items that change the request's settings.
_SEARCH = "tool_search"  # The model calls the client's search for tools by this name.
_ROLES: Any = Literal["user", "assistant", "system", "developer"]
# The limits are OpenAI's.
_Metadata = Annotated[dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], at_most(16)]


class Reasoning(JsonObject):
    hints = ("mode", "experimental")  # Both allow OpenAI's models more time.

    effort: ShortText | None = None
    # The reasoning is always returned whole, so these have no effect.
    summary: ShortText | None = None
    generate_summary: ShortText | None = None
    context: ShortText | None = None


class Text(JsonObject):
    format: dict[str, Any] = {"type": "text"}
    verbosity: ShortText | None = None  # A hint, with no effect.


class ResponsesBody(GenerationBody):
    hints = (
        *("user", "safety_identifier", "client_metadata", "service_tier", "stream_options"),
        *("access_programs", "storage_routing", "background_options", "image"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("truncation", "context_management"),  # An input that is too long is refused, and never cut.
        "max_tool_calls",  # The limit counts only calls of hosted tools.
    )
    neutral_values = {"background": [False], "top_logprobs": [0]}
    remedies = {
        "conversation": "this server keeps none, so use previous_response_id, or send the conversation in input",
        "prompt": "this server stores no prompts, so send the text in instructions and input",
    }
    default_names = r"gpt-[5-9]|codex-"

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


class _Tool(entries.CustomTool):
    """A tool, a mention of one, or a choice among several."""

    fields_by_type = {
        "function": ("namespace", "name", "description", "parameters", "strict"),
        "custom": ("namespace", "name", "description", "format"),
        "namespace": ("name", "description", "tools"),
        "tool_search": ("execution", "description", "parameters"),
        "allowed_tools": ("mode", "tools"),
    }

    type: str = Field()  # Unlike in a chat's custom tool, it has no default.
    namespace: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    tools: Entries["_Tool"] = ()
    execution: Any = None
    mode: str | None = None


class _Part(Part):
    fields_by_type = Part.fields_by_type | {"encrypted_content": ("encrypted_content",)}

    encrypted_content: str | None = None


class _Item(TypedEntry):
    common_fields = ("type", "role")
    fields_by_type = {
        **dict.fromkeys(["message", "agent_message"], ("content",)),
        "reasoning": ("content", "summary"),
        "function_call": ("call_id", "namespace", "name", "arguments"),
        "custom_tool_call": ("call_id", "namespace", "name", "input"),
        "tool_search_call": ("call_id", "arguments"),
        **dict.fromkeys(["function_call_output", "custom_tool_call_output"], ("call_id", "output")),
        "tool_search_output": ("call_id", "tools"),
        "additional_tools": ("tools",),
    }

    type: str = "message"
    role: str | None = None
    content: Parts[_Part] = ()
    summary: Any = None  # It is read only if there is no content.
    call_id: str | None = None
    namespace: str | None = None
    name: str = ""
    arguments: Any = None
    input: str = ""
    output: Parts[_Part] = ()
    tools: Entries[_Tool] = ()


class _Addition(Entry):
    definition: _Tool | None = None
    reference: _Tool | None = None

    @model_validator(mode="after")
    def _names_a_tool(self) -> Self:
        if self.definition is self.reference is None:
            raise ValueError("have a definition or a reference")
        return self


class _ToolChanges(Entry):
    replace: Entries[_Addition] | None = None
    remove: Entries[_Tool] = ()
    add: Entries[_Addition] = ()


class _NewText(Entry):
    format: Json | None = None


class _ConfigurationUpdate(Entry):
    tools: _ToolChanges | None = None
    reasoning: entries.Effort | None = None
    text: _NewText | None = None


def translate(body: ResponsesBody, store: ResponseStore) -> Translation:
    if _LOGPROBS in body.include:
        raise ApiError.unsupported(f"include has {_LOGPROBS}, which only /v1/chat/completions gives", "include")
    given = _conversation(body, store)
    items = {path: read(_Item, item, path) for path, item in given.items()}
    instructions = entries.without_billing_line(body.instructions or "")
    messages = ([{"role": "system", "content": instructions}] if instructions else []) + _chat_messages(items)
    if not messages:
        raise ApiError(400, "input is empty; send a string, or a list of messages", param="input")
    _check_latest(items)
    toolbox, effort, reply_format = _Toolbox(body.tools), body.reasoning.effort, body.text.format
    for path, item in items.items():
        toolbox.add(item.tools)
        if item.type == "configuration_update":
            update = read(_ConfigurationUpdate, given[path], path)
            toolbox.update(update.tools or _ToolChanges())
            effort = (update.reasoning and update.reasoning.effort) or effort
            if update.text and update.text.format is not None:
                reply_format = update.text.format
    chat = chat_for(
        body,
        messages,
        [tool.function for tool in toolbox.offered.values()],
        had_tools=bool(body.tools),
        max_tokens=body.max_output_tokens,
        tool_choice=toolbox.choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_response_format(reply_format),
        reasoning_effort=effort,
    )
    replies = partial(
        ResponseReplies,
        echoed=_echoed(body),
        calls={name: tool.call for name, tool in toolbox.offered.items()},
        keep=partial(store.add, body.cache_salt, list(given.values())) if body.store else None,
    )
    return Translation(chat, replies, _FIELD_NAMES)


def _echoed(body: ResponsesBody) -> Json:
    try:
        return dict(
            json.loads(json.dumps({name: getattr(body, name) for name in _ECHOED}, default=dict, allow_nan=False))
        )
    except ValueError:
        raise ApiError(400, "the body has NaN or an infinity, which JSON lacks; send finite numbers") from None


def _conversation(body: ResponsesBody, store: ResponseStore) -> dict[str, Json]:
    """Return the items of the previous response and of the input, by path. A reference becomes the item it names."""
    items, num_bytes = {}, 0
    if body.previous_response_id is not None:
        items = by_path(store.history(body.cache_salt, body.previous_response_id), "previous_response_id")
    new = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for path, item in by_path(new, "input").items():
        if item.get("type") == "item_reference" or (item.get("type") is None and item.keys() <= {"id", "type"}):
            stored = store.item(body.cache_salt, read(str, item.get("id"), f"{path}.id"), path)
            if (num_bytes := num_bytes + len(stored)) > limits.BODY_BYTES:
                raise ApiError(413, f"input refers to more than {limits.BODY_BYTES} bytes; send less", param="input")
            item = json.loads(stored)
        items[path] = item
    return items


def _check_latest(items: dict[str, _Item]) -> None:
    """Refuse what the model cannot read in the user's latest message, and a request for compaction."""
    said = [(path, item) for path, item in items.items() if item.type not in _NO_MESSAGES]
    roles = [item.role or ("tool" if item.type.endswith("_output") else "assistant") for _, item in said]
    if (latest := entries.latest_from_user(roles)) is not None:
        path, message = said[latest]
        parts = by_path(message.content, f"{path}.content") if message.type == "message" else {path: message}
        kinds = {path: part.type for path, part in parts.items()}
        # Older versions of Codex send a picture that the model asked to view as a message with nothing else.
        is_viewed = entries.follows_result(roles, latest) and list(kinds.values()) == ["input_image"]
        for path, kind in kinds.items():
            if kind not in entries.TEXT_KINDS and not is_viewed:
                raise entries.refusal(path, kind)
    if said and said[-1][1].type == "compaction_trigger":
        raise entries.refusal(said[-1][0], "compaction_trigger", "ask the model for a summary in a message instead")


def _chat_messages(items: dict[str, _Item]) -> list[Json]:
    """One turn of the assistant is several items here: its reasoning, its text and each of its calls."""
    messages: list[Json] = []

    def turn_without(*fields: str) -> Json:
        """Return the assistant's open turn, or a new one if that has any of these fields already."""
        if not messages or messages[-1]["role"] != "assistant" or any(name in messages[-1] for name in fields):
            messages.append({"role": "assistant"})
        return messages[-1]

    def add_call(item: _Item, name: str, arguments: object) -> None:
        call = {
            "id": item.call_id or "",
            "function": {"name": _full_name(item.namespace, name), "arguments": arguments},
        }
        turn_without().setdefault("tool_calls", []).append(call)

    def add_result(item: _Item, text: str) -> None:
        messages.append({"role": "tool", "tool_call_id": item.call_id or "", "content": text})

    for path, item in items.items():
        match item.type:
            case "message" if read(_ROLES, item.role, f"{path}.role") != "assistant":
                # The parts stay apart, so that a billing line ends with its part.
                texts = [{"type": "text", "text": part.shown} for part in item.content]
                messages.append({"role": item.role, "content": texts})
            case "message":
                turn_without("content")["content"] = _text(item.content)
            case "agent_message":
                messages.append({"role": "user", "content": "".join(map(_agents_text, item.content))})
            case "reasoning":
                if text := _text(item.content) or _text(read(Parts[_Part], item.summary, f"{path}.summary")):
                    turn_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            case "function_call":
                add_call(item, item.name, read(str, item.arguments, f"{path}.arguments"))
            case "custom_tool_call":
                add_call(item, item.name, entries.custom_arguments(item.input))
            case "tool_search_call":
                add_call(item, _SEARCH, item.arguments)
            case "function_call_output" | "custom_tool_call_output":
                add_result(item, _text(item.output))
            case "tool_search_output":
                names = ", ".join(tool.function["name"] for tool in _offers(item.tools))
                add_result(item, f"These tools are available: {names}." if names else "No tools were found.")
            case kind if kind not in _NO_MESSAGES:
                if len(items) == 1:
                    raise entries.refusal(path, kind, "the input has nothing else, so add a message")
                messages.append({"role": "user", "content": entries.placeholder(kind)})
    return messages


def _text(parts: Sequence[_Part]) -> str:
    return "".join(part.shown for part in parts)


def _agents_text(part: _Part) -> str:
    """Codex passes on what one agent wrote to another as encrypted content, though this server encrypts nothing."""
    return part.shown if part.encrypted_content is None else part.encrypted_content


def _response_format(given: Json) -> Json:
    """A chat keeps the schema, its name and its strictness one level deeper."""
    if given.get("type") != "json_schema":
        return given
    return {"type": "json_schema", "json_schema": {name: value for name, value in given.items() if name != "type"}}


class _Offer(NamedTuple):
    function: Json  # What the model is shown.
    call: Json  # The fields of the item for a call: its type, and what names the tool.


class _Toolbox:
    """The tools that are on offer at the end of a conversation, whose items may add and remove some."""

    def __init__(self, declared: list[Json]) -> None:
        self._known: dict[str, _Offer] = {}
        self._removed: set[str] = set()
        for tool in _offers(read(Entries[_Tool], declared, "tools")):
            if self._known.setdefault(name := tool.function["name"], tool) is not tool:
                raise ApiError(400, f"tools has two that are named {name[:128]}; rename one", param="tools")

    @property
    def offered(self) -> dict[str, _Offer]:
        return {name: tool for name, tool in self._known.items() if name not in self._removed}

    def add(self, tools: Sequence[_Tool]) -> None:
        for tool in _offers(tools):
            self._known[tool.function["name"]] = tool
            self._removed.discard(tool.function["name"])

    def update(self, changes: _ToolChanges) -> None:
        if changes.replace is not None:
            self._removed = set(self._known)
        self._removed.update(self._named(changes.remove))
        additions = (changes.replace or ()) + changes.add
        self.add([entry.definition for entry in additions if entry.definition])
        self._removed.difference_update(self._named([entry.reference for entry in additions if entry.reference]))

    def choice(self, given: str | Json) -> str | Json:
        if isinstance(given, str):
            return given
        choice = read(_Tool, given, "tool_choice")
        if choice.type in ("function", "custom"):
            return named_function(_full_name(choice.namespace, choice.name))
        if choice.type != "allowed_tools":
            raise entries.refusal("tool_choice", choice.type, "only a function or a custom tool can be chosen")
        allowed = list(map(named_function, self._named(choice.tools)))
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}

    def _named(self, references: Sequence[_Tool]) -> list[str]:
        names = [_full_name(tool.namespace, tool.name) for tool in references if tool.type in ("function", "custom")]
        if spaces := {tool.name for tool in references if tool.type == "namespace"}:
            names += [name for name, tool in self._known.items() if tool.call.get("namespace") in spaces]
        return names + [_SEARCH] * (_SEARCH in self._known and any(tool.type == _SEARCH for tool in references))


def _full_name(namespace: str | None, name: str) -> str:
    """Chat templates know no namespaces, so the model sees a function's namespace as the start of its name."""
    return f"{namespace}__{name}" if namespace and namespace != "functions" else name


def _offers(tools: Sequence[_Tool], namespace: str | None = None) -> Iterator[_Offer]:
    for tool in tools:
        function = {
            "name": _SEARCH,
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": tool.strict,
        }
        match tool.type:
            case "namespace" if not namespace:
                members = list(_offers(tool.tools, tool.name))
                if members and tool.description:  # Such as an MCP server's instructions. It opens its first tool's own.
                    first = members[0].function
                    first["description"] = f"{tool.description}\n\n{first.get('description', '')}".rstrip()
                yield from members
            case "function" | "custom":
                function = tool.as_function() if tool.type == "custom" else without_nulls(function)
                function["name"] = _full_name(namespace or tool.namespace, tool.name)
                kind = "custom_tool_call" if tool.type == "custom" else "function_call"
                yield _Offer(function, without_nulls({"type": kind, "name": tool.name, "namespace": namespace or None}))
            case "tool_search" if tool.execution == "client":
                yield _Offer(without_nulls(function), {"type": "tool_search_call", "execution": "client"})
