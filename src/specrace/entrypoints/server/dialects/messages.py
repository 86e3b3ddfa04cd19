"""Anthropic's Messages API: its request as a chat, and the engine's chunks as a message or as its stream of events."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects import entries
from specrace.entrypoints.server.dialects.chat import chat_for
from specrace.entrypoints.server.dialects.entries import Effort, Entries, Entry, Part, Parts, TypedEntry, by_path, read
from specrace.entrypoints.server.preparation import PreparedRequest
from specrace.entrypoints.server.protocol import Count, GenerationBody, Json, Messages, ShortText, Tools
from specrace.entrypoints.server.replies import Block, BlockReplies, Framing, Translation
from specrace.sampling.reply_forms import named_function
from specrace.tokenizer import Tokenizer
from specrace.utils.checks import JsonObject, without_nulls

_FIELD_NAMES = {"response_format.json_schema": "output_config.format", "response_format": "output_config.format"}
_FIELD_NAMES |= {".function.parameters": ".input_schema", ".function": ""}
# When an error opens with these words, Claude Code takes the attachment out of its history. Otherwise it would send it
# again as part of the user's next message.
_ATTACHMENT_ERRORS = {"image": "Could not process image", "document": "Could not process PDF"}
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_DELTAS = {"text": ("text_delta", "text"), "reasoning": ("thinking_delta", "thinking")}
_DELTAS["call"] = ("input_json_delta", "partial_json")
_SIGNATURE = "unsigned"  # Some clients drop thinking from the history unless it has a signature. None is ever checked.


class Thinking(JsonObject):
    hints = ("block_binding",)

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None  # A hint, with no effect.


class OutputFormat(JsonObject):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(JsonObject):
    hints = ("task_budget",)

    effort: ShortText | None = None
    format: OutputFormat | None = None


class ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Container(JsonObject):
    """A container serves only hosted tools. Its skills would be instructions for the model, and are refused."""

    hints = ("id",)

    skills: Annotated[list[Any], Field(max_length=0)] = []


class Resumption(JsonObject):
    type: Literal["enabled", "disabled"]  # No reply has a token to resume from.


class Thread(JsonObject):
    remedies = {"previous_message_id": "this server keeps no threads, so send the whole conversation in messages"}

    type: Literal["create"]


class MessagesBody(GenerationBody):
    hints = (
        *("metadata", "service_tier", "speed", "inference_geo", "billing_policy", "server_timeout_minutes"),
        *("cache_control", "diagnostics", "context_management"),
        *("fallbacks", "fallback_credit_token"),  # Settings for replies that Anthropic's policy stops.
        "safeguards",  # Claude Code notices that no verdict comes back, and then checks the calls by itself.
    )
    neutral_values = {"mcp_servers": [[]]}
    remedies = {"compaction": "ask the model for a summary in a message instead"}
    default_names = "claude-"

    container: Container | str | None = None
    resumption: Resumption | None = None
    thread: Thread | None = None
    messages: Messages
    system: str | Messages | Annotated[list[Any], Field(max_length=0)] = ""
    max_tokens: Count | None = None
    stop_sequences: Annotated[list[ShortText], Field(max_length=limits.STOPS)] = []
    tools: Tools = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.


class _Tool(TypedEntry):
    """A tool, or a change's mention of one."""

    common_fields = ("type", "name")
    fields_by_type = {"custom": ("name", "description", "strict", "input_schema"), "tool_definition": ("definition",)}

    type: str = "custom"
    name: str = ""
    description: str | None = None
    strict: bool | None = None
    input_schema: Json = {}
    definition: "_Tool | None" = None


_NO_TOOL = _Tool(type="")


class _Source(TypedEntry):
    fields_by_type = dict.fromkeys(["text", "content"], ("data", "content"))

    type: str = ""
    data: Parts[Part] = ()
    content: Parts[Part] = ()


class _ContentBlock(Part):
    fields_by_type = Part.fields_by_type | {
        "thinking": ("thinking",),
        "tool_use": ("id", "name", "input"),
        "tool_result": ("tool_use_id", "content", "is_error", "status"),
        "tool_reference": ("tool_name",),
        "document": ("title", "context", "source"),
        "search_result": ("title", "source", "content"),
        "compaction": ("content", "tool_changes"),
        **dict.fromkeys(_TOOL_CHANGES, ("tool",)),
    }

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Parts["_ContentBlock"] = ()
    is_error: bool | None = None
    status: Any = None
    tool_name: str = ""
    title: Parts[Part] = ()
    context: Parts[Part] = ()
    source: _Source | str | None = None
    tool_changes: Entries["_ContentBlock"] = ()
    tool: _Tool = Field(default_factory=lambda: _NO_TOOL)  # A plain default would be copied for every block.


class _Message(Entry):
    role: Literal["user", "assistant", "system"]
    content: Parts[_ContentBlock] = ()
    clear_at: Any = None
    output_config: Effort | None = None  # A system message within the chat may change the effort.


def translate(body: MessagesBody) -> Translation:
    given = read(Entries[_Message], body.messages, "messages")
    _check_latest(given)
    messages = _system_message(read(Parts[_ContentBlock], body.system, "system"))
    last_from_user = max((index for index, message in enumerate(given) if message.role == "user"), default=0)
    for index, message in enumerate(given):
        if message.role != "system":
            path = f"messages[{index}]"
            if body.messages[index].get("content") is None:
                raise ApiError(400, f"{path} has no content; send a string, or a list of blocks", param=path)
            messages += _chat_messages(message, path)
        elif index > last_from_user or message.clear_at != "next_user_message":
            messages += _system_message(message.content)
    if not messages:
        raise ApiError(400, "messages has no text; send a message from the user", param="messages")
    choice, reply_format = body.tool_choice, body.output_config.format or body.output_format
    chat = chat_for(
        body,
        messages,
        _functions(body, given),
        had_tools=bool(body.tools),
        # A last message from the assistant is the start of the reply.
        continue_final_message=(messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]) or None,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        tool_choice={"any": "required", "tool": named_function(choice.name)}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=_effort(body, given),
        thinking_budget_tokens=body.thinking and body.thinking.budget_tokens,
        response_format=reply_format and {"type": "json_schema", "schema": reply_format.json_schema},  # A strict form.
    )
    return Translation(chat, _MessageReplies, _FIELD_NAMES, strict_by_default=True)


def _effort(body: MessagesBody, given: Sequence[_Message]) -> str | None:
    effort = body.output_config.effort
    for message in given:
        effort = (message.output_config and message.output_config.effort) or effort
    if body.thinking is None:
        return effort
    return "none" if body.thinking.type == "disabled" else effort or "medium"


def _check_latest(given: Sequence[_Message]) -> None:
    """A message with a tool's result is the agent's, and so are the attachments beside that result."""
    roles = ["tool" if "tool_result" in (block.type for block in turn.content) else turn.role for turn in given]
    if (latest := entries.latest_from_user(roles)) is None:
        return
    for block_path, block in by_path(given[latest].content, f"messages[{latest}].content").items():
        for path, part in _unpacked(block, block_path).items():
            if part.type not in entries.TEXT_KINDS:
                error, opening = entries.refusal(path, part.type), _ATTACHMENT_ERRORS.get(part.type)
                raise ApiError.unsupported(f"{opening}: {error}", path) if opening else error


def _system_message(blocks: Sequence[_ContentBlock]) -> list[Json]:
    texts = (entries.without_billing_line(_text(block)) for block in blocks if block.type not in _TOOL_CHANGES)
    return [{"role": "system", "content": text}] if (text := "\n\n".join(filter(None, texts))) else []


def _chat_messages(message: _Message, path: str) -> Iterator[Json]:
    """Tool results lie within a user's message here, and are messages of their own in a chat."""
    texts, thoughts, calls, results = [], [], [], []
    for block_path, block in by_path(message.content, f"{path}.content").items():
        match block.type, message.role:
            case "thinking", "assistant":
                thoughts.append(block.thinking)
            case "redacted_thinking" | "tool_addition" | "tool_removal", _:
                pass  # Only Anthropic can read the first, and the others change the list of tools.
            case "tool_use", "assistant":
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
            case "tool_result", "user":
                opening = "Error: " if block.is_error or block.status == "failed" else ""  # No template has the flag.
                text = opening + "\n".join(map(_text, block.content))
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": text})
            case "thinking" | "tool_use" | "tool_result", _:
                raise entries.refusal(block_path, block.type, f"a message from the {message.role} cannot have it")
            case _:
                texts.append(_text(block))
    yield from results
    if texts or not results:
        extras = {"reasoning_content": "".join(thoughts) or None, "tool_calls": calls or None}
        yield {"role": message.role, "content": "".join(texts)} | without_nulls(extras)


def _text(block: _ContentBlock) -> str:
    parts = list(_unpacked(block).values())
    text = "\n".join(part.shown for part in parts)
    return f"{text}\n\n" if block.type in ("document", "search_result") and parts != [block] else text


def _unpacked(block: _ContentBlock, path: str = "") -> dict[str, Part]:
    """Return the parts within a block that only wraps text, by their paths. Any other block is its own one part."""
    fields: Json
    match block.type, block.source:
        case "document", _Source(type="text" | "content", data=data, content=content):
            fields = {"title": block.title, "context": block.context, "source.data": data, "source.content": content}
        case "search_result", str() | None as source:
            origin = [] if source is None else [Part(type="text", text=source)]
            fields = {"title": block.title, "source": origin, "content": block.content}
        case "compaction", _:
            fields = {"content": block.content}
        case "tool_reference", _:  # A search for tools answers with these. The model sees all tools from the start.
            return {path: Part(type="text", text=f"The tool {block.tool_name} is available.")}
        case _:
            return {path: block}
    return {place: part for name in fields for place, part in by_path(fields[name], f"{path}.{name}").items()}


def _functions(body: MessagesBody, given: Sequence[_Message]) -> list[Json]:
    """Return the tools that have a schema, and are on offer at the end of the chat, whose blocks may change them.

    The other tools are hosted by Anthropic, or known to its models. They are left out, so the model never calls them.
    """
    added, is_removed = {}, {}
    for block in (block for message in given for block in message.content):
        for change in block.tool_changes or [block]:
            if change.type in _TOOL_CHANGES:
                tool = change.tool.definition or change.tool
                if change.tool.definition:
                    added[tool.name] = tool
                is_removed[tool.name] = change.type == "tool_removal"
    declared = (tool for tool in read(Entries[_Tool], body.tools, "tools") if tool.name not in added)
    return [
        {"name": tool.name, "description": tool.description, "strict": tool.strict, "parameters": tool.input_schema}
        for tool in (*declared, *added.values())
        if tool.type == "custom" and not is_removed.get(tool.name)
    ]


class _MessageFraming(Framing):
    def error_body(self, error: ApiError) -> Json:
        return error.anthropic_body

    def keep_alive(self) -> bytes:
        return self.encode([{"type": "ping"}])


class _MessageReplies(BlockReplies):
    def __init__(self, prepared: PreparedRequest, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(prepared, tokenizer, _MessageFraming())
        self._unique = secrets.token_hex(12)
        self._head: Json = {"id": f"msg_{self._unique}", "type": "message", "role": "assistant", "model": model_name}
        self._head["seed"] = self._request.params.seed

    def opening_events(self) -> bytes:
        usage = {"input_tokens": self._request.stats.prompt_tokens, "output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return self.framing.encode([{"type": "message_start", "message": message}])

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def _delta(self, block: Block, text: str) -> Iterator[Json]:
        kind, name = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}

    def _close(self, block: Block, *, is_cut_off: bool) -> Iterator[Json]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def _finish(self) -> Json:
        stats = self._completion.stats
        usage = {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,  # Anthropic counts the cached ones apart.
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": stats.new_tokens,
        }
        ending = {"stop_reason": self._stop_reason(), "stop_sequence": self._request.stop_string, "usage": usage}
        return self._head | {"content": list(map(self._content, self._blocks))} | ending | self._records(self._chunks)

    def _last_events(self, response: Json) -> list[Json]:
        delta = {name: response[name] for name in ("stop_reason", "stop_sequence")}
        last = {name: response[name] for name in ("usage", "trace", "receipt") if name in response}
        return [{"type": "message_delta", "delta": delta} | last, {"type": "message_stop"}]

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
        arguments = entries.arguments_object(block.text)
        call_id = f"toolu_{self._unique}_{block.index}"
        return {"type": "tool_use", "id": call_id, "name": block.function, "input": arguments}

    def _stop_reason(self) -> str:
        completion = self._completion
        if completion.finish_reason == "length":
            is_at_limit = completion.stats.new_tokens == self._request.params.max_tokens
            return "max_tokens" if is_at_limit else "model_context_window_exceeded"
        if self._request.stop_string:
            return "stop_sequence"
        return "tool_use" if completion.tool_calls else "end_turn"
