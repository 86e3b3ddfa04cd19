"""What a reply may or must contain, given the request's settings and the model's conventions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specrace.sampling.params import SamplingParams
from specrace.sampling.reply_forms import chosen_functions
from specrace.structured.chat_prompt import ChatPrompt
from specrace.structured.conventions import FALLBACK, Convention
from specrace.tokenizer import Tokenizer

_THINKING_TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]


class Thinking(NamedTuple):
    """The tags around a model's reasoning, as far as its template and its vocabulary tell."""

    start: str
    end: str
    has_begun: bool  # The prompt has opened the thought. Otherwise the reply may open one at its start.


def _thinking_after(prompt: ChatPrompt, tokenizer: Tokenizer) -> Thinking | None:
    """Return None if the reply to this prompt cannot hold a thought."""
    for start, end in _THINKING_TAGS:
        is_in_template = tokenizer.has_chat_template and tokenizer.chat_template.mentions(start)
        if tokenizer.vocabulary.token_id(start) is None and not is_in_template:
            continue
        if prompt.prefill and prompt.prefill.strip():
            is_open = prompt.prefill.lstrip().startswith(start) and end not in prompt.prefill
            return Thinking(start, end, has_begun=True) if is_open else None
        ending = prompt.text.rstrip()
        return None if ending.endswith(end) else Thinking(start, end, has_begun=ending.endswith(start))
    return None


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """The grammar and the parser are both made from this, so they agree."""

    thinking: Thinking | None = None
    has_prefill: bool = False  # The reply continues an assistant's message that the caller began.
    schema: Mapping[str, Any] | None = None  # The content must fit this JSON schema.
    is_strict: bool = False  # `schema` must be enforced in full, or refused.
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # These may be called.
    convention: Convention = FALLBACK
    must_call: bool = False
    one_call: bool = False  # If so, the reply may have at most one call.
    marker_ids: Mapping[str, int] = field(default_factory=dict)  # These markers are special tokens.

    @property
    def needs_grammar(self) -> bool:
        return self.schema is not None or self.must_call or any(each.get("strict") for each in self.functions.values())


def output_spec(params: SamplingParams, chat: ChatPrompt | None, tokenizer: Tokenizer) -> OutputSpec:
    """`chat` is None for a raw prompt, whose reply is not split into parts."""
    schema, is_strict = _schema(params.response_format)
    if chat is None:
        return OutputSpec(schema=schema, is_strict=is_strict)
    choice, thinking = params.tool_choice, _thinking_after(chat, tokenizer)
    functions = _chosen(offered_tools(params), choice)
    is_named = isinstance(choice, Mapping) and choice["type"] == "function"
    mode = choice["allowed_tools"]["mode"] if isinstance(choice, Mapping) and not is_named else choice
    markers = [*(thinking[:2] if thinking else ()), *(chat.convention.markers if functions else ())]
    return OutputSpec(
        thinking=thinking,
        has_prefill=bool(chat.prefill),
        schema=schema,
        is_strict=is_strict,
        functions={tool["function"]["name"]: tool["function"] for tool in functions},
        convention=chat.convention,
        must_call=is_named or mode == "required",
        one_call=is_named or not params.parallel_tool_calls,
        marker_ids={text: token for token, text in tokenizer.vocabulary.special_tokens.items() if text in markers},
    )


def offered_tools(params: SamplingParams) -> Sequence[Mapping[str, Any]]:
    """Return the tools to show. A model that was shown tools that it may not call would write calls all the same."""
    choice, tools = params.tool_choice, params.tools or ()
    if isinstance(choice, Mapping) and choice["type"] == "allowed_tools":
        return _chosen(tools, choice)
    return () if choice == "none" else tools


def _chosen(tools: Sequence[Mapping[str, Any]], choice: str | Mapping[str, Any] | None) -> Sequence[Mapping[str, Any]]:
    names = chosen_functions(choice)
    return tools if names is None else [tool for tool in tools if tool["function"]["name"] in names]


def _schema(response_format: Mapping[str, Any] | None) -> tuple[Mapping[str, Any] | None, bool]:
    if response_format is None or response_format["type"] == "text":
        return None, False
    if response_format["type"] == "json_object":
        return {"type": "object"}, False
    return response_format["json_schema"]["schema"], bool(response_format["json_schema"].get("strict"))
