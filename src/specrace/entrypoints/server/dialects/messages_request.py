"""Translates a request of Anthropic's Messages API into a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects.entries import Entry, entries
from specrace.entrypoints.server.dialects.messages_replies import MessageReplies
from specrace.entrypoints.server.parsing import Strict, parse_body
from specrace.entrypoints.server.protocol import ChatBody, Count, GenerationBody, Messages, ShortText, Tools
from specrace.entrypoints.server.replies import Json, Translation

_FIELD_NAMES = {"response_format.json_schema": "output_config.format", "response_format": "output_config.format"}
_FIELD_NAMES |= {".function.parameters": ".input_schema", ".function": ""}
_ONLY_TEXT = "this server reads only text, thinking, tool calls and their results"
# Claude Code opens its system prompt with this note for Anthropic. It varies, which would defeat the prefix cache.
_BILLING_NOTE = "x-anthropic-billing-header:"


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None  # This and the next are hints, with no effect.
    display: str | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    effort: ShortText | None = None
    format: OutputFormat | None = None


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesBody(GenerationBody):
    hints = ("metadata", "service_tier", "speed", "inference_geo", "cache_control", "context_management")
    neutral_values = {"mcp_servers": [[]]}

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
    opening = [text for block in entries(body.system, "system") if not (text := _text(block)).startswith(_BILLING_NOTE)]
    messages = [{"role": "system", "content": "\n\n".join(opening)}] if any(opening) else []
    messages += [message for entry in entries(body.messages, "messages") for message in _chat_messages(entry)]
    choice, reply_format = body.tool_choice, body.output_config.format or body.output_format
    named = {"type": "function", "function": {"name": choice.name}}
    fields = body.common_fields() | {
        "messages": messages,
        # A last message from the assistant is the start of the reply.
        "continue_final_message": (messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]) or None,
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
        "tools": list(map(_tool, entries(body.tools, "tools"))),
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": _effort(body),
    }
    if reply_format is not None:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": reply_format.json_schema}}
    return Translation(parse_body(ChatBody, fields), MessageReplies, _FIELD_NAMES)


def _effort(body: MessagesBody) -> str | None:
    effort = {"max": "xhigh"}.get(body.output_config.effort or "", body.output_config.effort)
    if body.thinking is None:
        return effort
    return "none" if body.thinking.type == "disabled" else effort or "medium"


def _chat_messages(entry: Entry) -> Iterator[Json]:
    """Tool results lie within a user's message here, and are messages of their own in a chat."""
    role = entry.role("user", "assistant", "system")
    if entry.fields.get("content") is None:
        raise ApiError(400, f"{entry.path} has no content; send a string, or a list of blocks", param=entry.path)
    texts, thoughts, calls, results = [], [], [], []
    for block in entry.parts("content"):
        match block.kind(), role:
            case "thinking", "assistant":
                thoughts.append(block.get("thinking", str))
            case "redacted_thinking", "assistant":
                pass  # Only Anthropic can read it.
            case "tool_use", "assistant":
                function = {"name": block.get("name", str), "arguments": block.get("input", dict)}
                calls.append({"id": block.get("id", str), "function": function})
            case "tool_result", "user":
                results.append(_result(block))
            case _:
                texts.append(_text(block))
    yield from results
    if texts or not results:
        extras = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
        yield {"role": role, "content": "".join(texts)} | {name: value for name, value in extras.items() if value}


def _result(block: Entry) -> Json:
    # A search for tools answers with references. The model has been shown all the tools from the start.
    texts = [
        f"The tool {part.get('tool_name', str)} is available." if part.kind() == "tool_reference" else _text(part)
        for part in block.parts("content")
    ]
    opening = "Error: " if block.get("is_error", bool, False) else ""  # No chat template has a place for this flag.
    return {"role": "tool", "tool_call_id": block.get("tool_use_id", str), "content": opening + "\n".join(texts)}


def _text(block: Entry) -> str:
    if block.kind() != "text":
        raise block.refusal(_ONLY_TEXT)
    return block.get("text", str)


def _tool(tool: Entry) -> Json:
    if tool.kind("custom") != "custom":
        raise tool.refusal("this server hosts no tools, so send only your own, each with an input_schema")
    function = tool.subset("name", "description", "strict") | {"parameters": tool.get("input_schema", dict)}
    return {"type": "function", "function": function}
