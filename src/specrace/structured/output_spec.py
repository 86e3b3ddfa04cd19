"""What a reply may or must contain, given the request's settings and the model's conventions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from specrace.sampling.params import SamplingParams
from specrace.sampling.reply_forms import chosen_functions
from specrace.structured.chat_prompt import ChatPrompt
from specrace.structured.conventions import FALLBACK, HARMONY, Convention
from specrace.structured.thinking import Thinking, thinking_after
from specrace.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """The grammar and the parser are both made from this, so they agree."""

    thinking: Thinking | None = None
    is_harmony: bool = False  # The reply is a series of messages with headers, which take the place of thinking tags.
    is_past_header: bool = False  # The prompt has written the header of Harmony's final message.
    has_prefill: bool = False  # The reply continues an assistant's message that the caller began.
    schema: Mapping[str, Any] | None = None  # The content must fit this JSON schema.
    is_strict: bool = False  # The grammar must enforce all of `schema`, or the request is refused.
    is_checked: bool = False  # The finished content must fit `schema`, or the request fails.
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # These may be called.
    convention: Convention = FALLBACK
    must_call: bool = False
    one_call: bool = False  # If so, the reply may have at most one call.
    markers: Sequence[str] = ()  # These set the reply's parts apart.
    marker_ids: Mapping[str, int] = field(default_factory=dict)  # These markers are special tokens.

    @property
    def has_fixed_form(self) -> bool:
        """The reply must be JSON or calls, and is of no use unless it is whole."""
        return self.schema is not None or self.must_call

    @property
    def needs_grammar(self) -> bool:
        return self.has_fixed_form or any(each.get("strict") for each in self.functions.values())


def output_spec(params: SamplingParams, chat: ChatPrompt | None, tokenizer: Tokenizer) -> OutputSpec:
    """`chat` is None for a raw prompt, whose reply is not split into parts."""
    schema, strict = _schema(params.response_format)
    is_strict, is_checked = strict is True, strict is not False
    if chat is None:
        return OutputSpec(schema=schema, is_strict=is_strict, is_checked=is_checked)
    choice, is_harmony = params.tool_choice, tokenizer.chat_template.is_harmony
    thinking = None if is_harmony else thinking_after(chat, tokenizer)
    functions = _chosen(offered_tools(params), choice)
    is_named = isinstance(choice, Mapping) and choice["type"] == "function"
    mode = choice["allowed_tools"]["mode"] if isinstance(choice, Mapping) and not is_named else choice
    markers = [*(thinking[:2] if thinking else ()), *(chat.convention.markers if functions else ())]
    markers += HARMONY.markers if is_harmony else ()
    return OutputSpec(
        thinking=thinking,
        is_harmony=is_harmony,
        is_past_header=is_harmony and chat.prefill is not None,
        has_prefill=bool(chat.prefill),
        schema=schema,
        is_strict=is_strict,
        is_checked=is_checked,
        functions={tool["function"]["name"]: tool["function"] for tool in functions},
        convention=chat.convention,
        must_call=is_named or mode == "required",
        one_call=is_named or not params.parallel_tool_calls,
        markers=[*markers, *(thinking.stray_tags if thinking else ())],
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


def _schema(response_format: Mapping[str, Any] | None) -> tuple[Mapping[str, Any] | None, bool | None]:
    """Return the schema, and its `strict`."""
    if response_format is None or response_format["type"] == "text":
        return None, False
    if response_format["type"] == "json_object":
        return {"type": "object"}, False
    return response_format["json_schema"]["schema"], response_format["json_schema"].get("strict")
