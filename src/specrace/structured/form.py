"""What a reply may or must hold, given the request's settings and the model's conventions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from specrace.sampling.params import SamplingParams
from specrace.structured import conventions
from specrace.structured.conventions import CallStyle, Thinking
from specrace.text import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Form:
    thinking: Thinking = Thinking.NEVER
    schema: Mapping[str, Any] | None = None  # of the content
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # that may be called, by name
    style: CallStyle = CallStyle.TAGGED
    must_call: bool = False
    one_call: bool = False  # at most
    hidden_markers: Mapping[str, int] = field(default_factory=dict)  # those that are special tokens, with their ids

    @property
    def needs_grammar(self) -> bool:
        return self.schema is not None or self.must_call or any(each.get("strict") for each in self.functions.values())


def reply_form(params: SamplingParams, prompt: Sequence[int], tokenizer: Tokenizer, *, is_chat: bool) -> Form:
    if not is_chat:
        return Form(schema=_schema(params.response_format))
    thinking, style = conventions.thinking_after(prompt, tokenizer), CallStyle.TAGGED
    markers = [] if thinking is Thinking.NEVER else [conventions.THINK, conventions.END_THINK]
    functions = {tool["function"]["name"]: tool["function"] for tool in offered_tools(params)}
    if functions:
        style = conventions.template_call_style(tokenizer) or style
        markers += [conventions.PYTHON_TAG] if style is CallStyle.LLAMA else [conventions.CALL, conventions.END_CALL]
    chosen = params.tool_choice["function"]["name"] if isinstance(params.tool_choice, Mapping) else None
    return Form(
        thinking=thinking,
        schema=_schema(params.response_format),
        functions=functions if chosen is None else {chosen: functions[chosen]},
        style=style,
        must_call=chosen is not None or params.tool_choice == "required",
        one_call=chosen is not None or not params.parallel_tool_calls,
        hidden_markers={
            marker: token
            for marker in markers
            if (token := tokenizer.vocabulary.token_id(marker)) is not None
            and tokenizer.vocabulary.visible_token(token) is None
        },
    )


def offered_tools(params: SamplingParams) -> Sequence[Mapping[str, Any]]:
    """A model that was shown tools that it may not call would write calls all the same."""
    return () if params.tool_choice == "none" else params.tools or ()


def _schema(response_format: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if response_format is None or response_format["type"] == "text":
        return None
    return {"type": "object"} if response_format["type"] == "json_object" else response_format["json_schema"]["schema"]
