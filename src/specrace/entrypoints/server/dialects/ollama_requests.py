"""The bodies of Ollama's /api/chat and /api/generate, and the chat or the completion that each becomes."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects.entries import Entries, Entry, read, refusal
from specrace.entrypoints.server.protocol import (
    Body,
    ChatBody,
    CompletionBody,
    GenerationBody,
    Json,
    ShortText,
    Tools,
    parse_body,
)
from specrace.utils.checks import without_nulls

FIELD_NAMES = {"response_format.json_schema": "format", "response_format": "format", ".content[": ".images["}
FIELD_NAMES |= {"repetition_penalty": "repeat_penalty"}
_DEFAULT_WINDOW = 64  # Ollama's default for repeat_last_n, which clients send when their user has chosen nothing.
_BARE_TEMPLATE = "{{ .Prompt }}"


class Options(GenerationBody):
    """The server's own fields are options too, since Ollama's clients cannot add any elsewhere."""

    hints = (
        *Body.hints,
        *("num_ctx", "num_keep", "num_batch", "num_thread", "num_gpu", "main_gpu", "draft_num_predict", "use_mmap"),
        # Ollama has dropped these, and its clients still send them.
        *("use_mlock", "numa", "low_vram", "f16_kv", "num_gqa", "logits_all", "vocab_only", "embedding_only"),
        "penalize_newline",
    )
    neutral_values = Body.neutral_values

    num_predict: int | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    stop: ShortText | Annotated[list[ShortText], Field(max_length=limits.STOPS)] | None = None


class OllamaBody(GenerationBody):
    hints = ("truncate", "shift")  # A prompt that is too long is refused, and never cut.

    stream: bool = True
    options: Options = Options()
    format: Literal["", "json"] | Json = ""
    think: bool | ShortText | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)] = 0
    keep_alive: float | ShortText | None = None

    def _common_fields(self) -> Json:
        """What the client left out stays out, so that the server's defaults apply."""
        fields = self.model_dump(include=set(GenerationBody.model_fields), exclude_unset=True)
        fields |= self.options.model_dump(exclude_unset=True) | {"model": self.model, "stream": self.stream}
        if (limit := fields.pop("num_predict", None)) is not None:
            fields["max_tokens"] = limit if limit > 0 else -1
        if fields.get("repeat_last_n") == _DEFAULT_WINDOW:
            del fields["repeat_last_n"]
        if self.format == "json":
            fields["response_format"] = {"type": "json_object"}
        elif self.format != "":
            fields["response_format"] = {"type": "json_schema", "schema": self.format}
        return fields

    def _chat(self, **fields: Any) -> ChatBody:
        fields["reasoning_effort"] = "medium" if self.think is True else "none" if self.think is False else self.think
        fields |= {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs}
        return parse_body(ChatBody, self._common_fields() | fields)


class OllamaChatBody(OllamaBody):
    messages: Annotated[list[Json], Field(max_length=limits.MESSAGES)] = []
    tools: Tools = []

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def translated(self) -> Body:
        messages = list(_chat_messages(read(Entries[_Message], self.messages, "messages")))
        # A last message from the assistant is the start of the reply.
        is_begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        tools = list(map(_tool, self.tools))
        return self._chat(messages=messages, tools=tools, continue_final_message=is_begun or None)


class OllamaGenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    template: str = ""
    context: list[Any] = []
    images: list[Any] = []

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def translated(self) -> Body:
        if self.images:
            raise refusal("images[0]", "image")
        if self.context:
            raise ApiError.unsupported("context is not supported; send the conversation to /api/chat", "context")
        if self.template not in ("", _BARE_TEMPLATE):
            raise ApiError.unsupported("template is not supported; fill it in yourself, and set raw", "template")
        if not (self.raw or self.suffix or self.template):
            system = [{"role": "system", "content": self.system}] if self.system else []
            return self._chat(messages=[*system, {"role": "user", "content": self.prompt}])
        if self.system:
            raise ApiError.unsupported("system has no place beside raw, suffix or template; drop it", "system")
        fields = {
            "prompt": self.prompt,
            "suffix": self.suffix,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        # Without the -1, a completion would end after OpenAI's 16 tokens. The server's own limit still applies.
        return parse_body(CompletionBody, {"max_tokens": -1} | self._common_fields() | fields)


def _tool(given: Json) -> Json:
    """Clients in Go write what was left unset as an empty string or a null."""
    match given := given | {"type": given.get("type") or "function"}:
        case {"function": {"parameters": dict(schema)} as function}:
            parameters = without_nulls(schema) | {"type": schema.get("type") or "object"}
            return given | {"function": {**function, "parameters": parameters}}
    return given


class _Call(Entry):
    id: str | None = None
    function: Json


class _Message(Entry):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: Entries[_Call] = ()
    tool_name: str | None = None
    tool_call_id: str | None = None


def _chat_messages(given: Sequence[_Message]) -> Iterator[Json]:
    """Calls need no ids here, so a result without one answers the first open call of the tool that it names."""
    open_ids = defaultdict[str | None, deque[str]](deque)
    for index, message in enumerate(given):
        text, calls, call_id = message.content or "", [], message.tool_call_id
        if message.tool_calls:
            open_ids.clear()
        for number, call in enumerate(message.tool_calls):
            calls.append({"id": (own_id := call.id or f"call_{index}_{number}"), "function": call.function})
            open_ids[str(call.function.get("name"))].append(own_id)
        if not call_id and (waiting := open_ids[message.tool_name]):
            call_id = waiting.popleft()
        content = [{"type": "image", "image": ""}, {"type": "text", "text": text}] if message.images else text
        extras = {"reasoning_content": message.thinking, "tool_calls": calls, "tool_call_id": call_id}
        extras["name"] = message.tool_name
        yield {"role": message.role.lower(), "content": content} | {key: extras[key] for key in extras if extras[key]}
