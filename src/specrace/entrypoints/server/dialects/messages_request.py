"""Translates a request of Anthropic's Messages API into a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects import parts
from specrace.entrypoints.server.dialects.entries import Entry, entries
from specrace.entrypoints.server.dialects.messages_replies import MessageReplies
from specrace.entrypoints.server.parsing import parse_body
from specrace.entrypoints.server.protocol import ChatBody, Count, GenerationBody, Messages, ShortText, Tools, served_for
from specrace.entrypoints.server.replies import Json, Translation
from specrace.utils.checks import JsonObject

_FIELD_NAMES = {"response_format.json_schema": "output_config.format", "response_format": "output_config.format"}
_FIELD_NAMES |= {".function.parameters": ".input_schema", ".function": ""}
# When an error opens with these words, Claude Code takes the attachment out of its history. Otherwise it would send it
# again as part of the user's next message.
_ATTACHMENT_ERRORS = {"image": "Could not process image", "document": "Could not process PDF"}
_TOOL_CHANGES = ("tool_addition", "tool_removal")


class Thinking(JsonObject):
    hints = ("block_binding",)

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None  # This and the next are hints, with no effect.
    display: str | None = None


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
        *("fallbacks", "fallback_credit_token"),  # These concern replies that Anthropic's policy stops.
        "safeguards",  # Claude Code notices that no verdict comes back, and then checks the calls by itself.
    )
    neutral_values = {"mcp_servers": [[]]}
    remedies = {"compaction": "ask the model for a summary in a message instead"}

    model: Annotated[str | None, served_for("claude-")] = None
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
    output_format: OutputFormat | None = None  # This is the older place of `output_config.format`.


def translate(body: MessagesBody) -> Translation:
    given = entries(body.messages, "messages")
    _check_latest(given)
    messages = _system_message(entries(body.system, "system"))
    last_from_user = max((index for index, entry in enumerate(given) if entry.fields.get("role") == "user"), default=0)
    for index, entry in enumerate(given):
        if entry.role("user", "assistant", "system") != "system":
            messages += _chat_messages(entry)
        elif index > last_from_user or entry.fields.get("clear_at") != "next_user_message":
            messages += _system_message(entry.parts("content"))
    if not messages:
        raise ApiError(400, "messages has no text; send a message from the user", param="messages")
    if not (tools := _tools(body, given)) and body.tools:
        messages = parts.with_note_on_tools(messages)
    choice, reply_format = body.tool_choice, body.output_config.format or body.output_format
    named = {"type": "function", "function": {"name": choice.name}}
    fields = body.common_fields() | {
        "messages": messages,
        # A last message from the assistant is the start of the reply.
        "continue_final_message": (messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]) or None,
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
        "tools": tools,
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": _effort(body, given),
    }
    if reply_format is not None:
        fields["response_format"] = {"type": "json_schema", "schema": reply_format.json_schema}  # This form is strict.
    return Translation(parse_body(ChatBody, fields), MessageReplies, _FIELD_NAMES, strict_by_default=True)


def _effort(body: MessagesBody, given: list[Entry]) -> str | None:
    """A system message within the chat may change the effort."""
    effort = body.output_config.effort
    for entry in given:
        effort = entry.child("output_config").get("effort", str, "") or effort
    if body.thinking is None:
        return effort
    return "none" if body.thinking.type == "disabled" else effort or "medium"


def _check_latest(given: list[Entry]) -> None:
    """A message with a tool's result is the agent's, and so are the attachments beside that result."""
    roles = [
        "tool" if any(block.kind() == "tool_result" for block in entry.parts("content")) else entry.get("role", str)
        for entry in given
    ]
    if (latest := parts.latest_from_user(roles)) is None:
        return
    for block in (inner for outer in given[latest].parts("content") for inner in _unpacked(outer)):
        try:
            parts.refuse_unreadable([block])
        except ApiError as error:
            opening = _ATTACHMENT_ERRORS.get(block.kind())
            raise ApiError.unsupported(f"{opening}: {error}" if opening else str(error), block.path) from None


def _system_message(blocks: list[Entry]) -> list[Json]:
    texts = (parts.without_billing_line(_text(block)) for block in blocks if block.kind() not in _TOOL_CHANGES)
    return [{"role": "system", "content": text}] if (text := "\n\n".join(filter(None, texts))) else []


def _chat_messages(entry: Entry) -> Iterator[Json]:
    """Tool results lie within a user's message here, and are messages of their own in a chat."""
    role = entry.fields["role"]
    if entry.fields.get("content") is None:
        raise ApiError(400, f"{entry.path} has no content; send a string, or a list of blocks", param=entry.path)
    texts, thoughts, calls, results = [], [], [], []
    for block in entry.parts("content"):
        match block.kind(), role:
            case "thinking", "assistant":
                thoughts.append(block.get("thinking", str))
            case "redacted_thinking" | "tool_addition" | "tool_removal", _:
                pass  # Only Anthropic can read the first, and the others change the list of tools.
            case "tool_use", "assistant":
                function = {"name": block.get("name", str), "arguments": block.get("input", dict)}
                calls.append({"id": block.get("id", str), "function": function})
            case "tool_result", "user":
                results.append(_result(block))
            case "thinking" | "tool_use" | "tool_result", _:
                raise block.refusal(f"a message from the {role} cannot have it")
            case _:
                texts.append(_text(block))
    yield from results
    if texts or not results:
        extras = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
        yield {"role": role, "content": "".join(texts)} | {name: value for name, value in extras.items() if value}


def _result(block: Entry) -> Json:
    has_failed = block.get("is_error", bool, False) or block.fields.get("status") == "failed"
    opening = "Error: " if has_failed else ""  # No chat template has a place for this flag.
    text = opening + "\n".join(map(_text, block.parts("content")))
    return {"role": "tool", "tool_call_id": block.get("tool_use_id", str), "content": text}


def _text(block: Entry) -> str:
    inner = _unpacked(block)
    text = "\n".join(map(parts.text_of, inner))
    return f"{text}\n\n" if block.kind() in ("document", "search_result") and inner != [block] else text


def _unpacked(block: Entry) -> list[Entry]:
    """Return the parts within a block that only wraps text. Any other block is its own one part."""

    def texts(entry: Entry, *names: str) -> list[Entry]:
        return [part for name in names for part in entry.parts(name)]

    match block.kind():
        case "document" if (source := block.child("source")).kind("") in ("text", "content"):
            return texts(block, "title", "context") + texts(source, "data", "content")
        case "search_result":
            return texts(block, "title", "source", "content")
        case "compaction":
            return texts(block, "content")
        case "tool_reference":  # A search for tools answers with these. The model is shown all tools from the start.
            return entries(f"The tool {block.get('tool_name', str)} is available.", block.path)
    return [block]


def _tools(body: MessagesBody, given: list[Entry]) -> list[Json]:
    """Return the tools that have a schema, and are on offer at the end of the chat, whose blocks may change them.

    The other tools are hosted by Anthropic, or known to its models. They are left out, so the model never calls them.
    """
    declared, added, is_removed = entries(body.tools, "tools"), {}, {}
    blocks = [block for entry in given for block in entry.parts("content")]
    for block in blocks:
        for change in block.parts("tool_changes") if block.kind() == "compaction" else [block]:
            if change.kind() in _TOOL_CHANGES:
                tool = change.child("tool")
                if tool.kind() == "tool_definition":
                    tool = tool.child("definition")
                    added[tool.get("name", str, "")] = tool
                is_removed[tool.get("name", str, "")] = change.kind() == "tool_removal"
    tools = [*(tool for tool in declared if tool.get("name", str, "") not in added), *added.values()]
    functions = [
        tool.subset("name", "description", "strict") | {"parameters": tool.get("input_schema", dict)}
        for tool in tools
        if tool.kind("custom") == "custom" and not is_removed.get(tool.get("name", str))
    ]
    return [{"type": "function", "function": function} for function in functions]
