"""What a reply may or must contain, given the request's settings and the model's conventions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specrace.sampling.params import SamplingParams
from specrace.sampling.reply_forms import TEXT_FORMS, chosen_functions
from specrace.structured.chat_prompt import ChatPrompt
from specrace.structured.conventions import FALLBACK, HARMONY, Convention
from specrace.tokenizer import Tokenizer


class Thinking(NamedTuple):
    """The tags around a model's reasoning, as far as its template and its vocabulary tell. gpt-oss has channels."""

    start: str
    end: str
    has_begun: bool = False  # The prompt has opened the thought. Otherwise the reply may open one at its start.
    has_ended: bool = False  # The prompt has gone past the place for a thought, so a grammar allows none.
    channel: str = ""  # If this name follows `start`, the thought is a channel, which may also open in mid-reply.
    stray_tags: tuple[str, ...] = ()  # Tags that are dropped from the content.

    @property
    def opening(self) -> str:
        return self.start + self.channel


_STYLES = [
    Thinking("<|channel>", "<channel|>", channel="thought", stray_tags=("<channel|>",)),  # Gemma 4
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),  # Mistral
    Thinking("Here is my thought process:", "Here is my response:"),  # Granite 3.2
]
_RESPONSE_TAGS = ("<response>", "</response>")  # When Granite 3.3 is to think, its prompt asks for these as well.


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """The grammar and the parser are both made from this, so they agree."""

    thinking: Thinking | None = None
    is_harmony: bool = False  # The reply is a series of messages with headers, which take the place of thinking tags.
    is_past_header: bool = False  # The prompt has written the header of Harmony's final message.
    has_prefill: bool = False  # The reply continues an assistant's message that the caller began.
    schema: Mapping[str, Any] | None = None  # The content must fit this JSON schema.
    text_form: Mapping[str, Any] | None = None  # Or it must fit this format, whose type is among TEXT_FORMS.
    is_strict: bool = False  # The grammar must enforce all of `schema`, or the request is refused.
    is_checked: bool = False  # The finished content must fit `schema`, or the request fails.
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # The functions that may be called.
    convention: Convention = FALLBACK
    must_call: bool = False
    one_call: bool = False  # If so, the reply may have at most one call.
    markers: Sequence[str] = ()  # The strings that set the reply's parts apart.
    marker_ids: Mapping[str, int] = field(default_factory=dict)  # The markers that are special tokens.

    @property
    def has_format(self) -> bool:
        return self.schema is not None or self.text_form is not None

    @property
    def has_fixed_form(self) -> bool:
        """The reply must fit a format or be calls, and is of no use unless it is whole."""
        return self.has_format or self.must_call

    @property
    def takes_stops(self) -> bool:
        """A stop could only break JSON, a call or a choice. A regex or a grammar may have no end of its own."""
        is_open_ended = self.text_form is not None and self.text_form["type"] != "choice" and not self.must_call
        return is_open_ended or not self.has_fixed_form

    @property
    def needs_grammar(self) -> bool:
        return self.has_fixed_form or any(function.get("strict") for function in self.functions.values())


def output_spec(params: SamplingParams, chat: ChatPrompt | None, tokenizer: Tokenizer) -> OutputSpec:
    """`chat` is None for a raw prompt, whose reply is not split into parts."""
    schema, strict = _schema(params.response_format)
    is_strict, is_checked = strict is True, strict is not False
    text_form = params.response_format if (params.response_format or {}).get("type") in TEXT_FORMS else None
    if chat is None:
        return OutputSpec(schema=schema, text_form=text_form, is_strict=is_strict, is_checked=is_checked)
    choice, is_harmony = params.tool_choice, tokenizer.chat_template.is_harmony
    thinking = None if is_harmony else _thinking_after(chat, tokenizer)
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
        text_form=text_form,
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
    if response_format is None or response_format["type"] in ("text", *TEXT_FORMS):
        return None, False
    if response_format["type"] == "json_object":
        return {"type": "object"}, False
    return response_format["json_schema"]["schema"], response_format["json_schema"].get("strict")


def _thinking_after(prompt: ChatPrompt, tokenizer: Tokenizer) -> Thinking | None:
    """Return None if the reply to this prompt cannot hold a thought."""
    for style in _STYLES:
        is_in_template = tokenizer.has_chat_template and tokenizer.chat_template.mentions(style.start)
        if tokenizer.vocabulary.token_id(style.start) is None and not is_in_template:
            continue
        if prompt.prefill and prompt.prefill.strip():
            has_begun = prompt.prefill.lstrip().startswith(style.opening) and style.end not in prompt.prefill
            has_ended = not has_begun
        else:
            has_begun, has_ended = map(prompt.text.rstrip().endswith, (style.opening, style.end))
        if (asked := "".join(_RESPONSE_TAGS)) in prompt.text and tokenizer.chat_template.mentions(asked):
            style = style._replace(stray_tags=_RESPONSE_TAGS)
        return None if has_ended and not style.channel else style._replace(has_begun=has_begun, has_ended=has_ended)
    return None


def hides_thinking_tags(tokenizer: Tokenizer) -> bool:
    """Return whether special tokens alone set reasoning apart, so that it runs into the answer in a reply's text."""
    if not tokenizer.has_chat_template:
        return False
    template, special = tokenizer.chat_template, tokenizer.vocabulary.special_tokens.values()
    return template.is_harmony or any(template.mentions(tags.end) and tags.end in special for tags in _STYLES)
