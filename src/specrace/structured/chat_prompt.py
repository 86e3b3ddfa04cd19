"""From a chat and its tools to the text of a prompt, whatever the model's template can take.

A template that knows tools, in a convention that we can read, is left to show them. For any other, the tools are
described in the system message, and earlier calls and results are written out as text.

A history goes to the template as it is, apart from the rewrites that `template_caps` found necessary. If the template
refuses it, plainer forms of it are tried.
"""

from collections.abc import Iterator
from typing import NamedTuple

from specrace.errors import SpecraceError
from specrace.structured import history
from specrace.structured.conventions import FALLBACK, Convention
from specrace.structured.template_caps import TemplateCaps, Tools, template_caps
from specrace.tokenizer.chat_template import ChatTemplate, TemplateFailure, check_variables
from specrace.tokenizer.messages import Message, normalize_messages
from specrace.utils.checks import check_bool

_END_OF_PREFILL = "\ue000end of prefill\ue000"  # No template trims or rewrites these private-use characters.


class ChatPrompt(NamedTuple):
    text: str  # Typed control tokens are escaped in it, so only `Tokenizer.encode_escaped` may encode it.
    convention: Convention  # The model has been asked to write its calls in this one.
    prefill: str | None  # With continue_final_message, this is the start of the reply, as the caller wrote it.


class _Attempt(NamedTuple):
    messages: list[Message]
    caps: TemplateCaps
    convention: Convention = FALLBACK
    tools: Tools = ()  # The tools that are left to the template.


def render_chat(template: ChatTemplate, chat: object, tools: Tools, template_kwargs: object) -> ChatPrompt:
    messages, variables = normalize_messages(chat), check_variables({} if template_kwargs is None else template_kwargs)
    if tools and variables.get("tools") is not None:
        raise SpecraceError("tools is also among the template arguments; remove it there")
    prefill = None
    if check_bool("continue_final_message", variables.pop("continue_final_message", None) or False):
        prefill = _mark_end_of_prefill(messages[-1])
        variables["add_generation_prompt"] = False

    messages = template.with_opening(messages)
    control = template.control_tokens  # The markers that the rewrites add are ours, so escaping comes first.
    messages, tools, variables = control.escape_messages(messages), control.escape(tools), control.escape(variables)
    failures = []
    for attempt in _attempts(template, messages, tools, has_own_tools=variables.get("tools") is not None):
        shown, tool_variables = attempt.caps.apply(attempt.messages, attempt.tools)
        try:
            text = template.render_escaped(shown, {**attempt.caps.variables, **variables, **tool_variables})
        except TemplateFailure as failure:
            failures.append(failure)
        else:
            return ChatPrompt(text if prefill is None else _cut_at_end_of_prefill(text), attempt.convention, prefill)
    raise failures[0]


def _attempts(template: ChatTemplate, messages: list[Message], tools: Tools, has_own_tools: bool) -> Iterator[_Attempt]:
    """Yield forms of the chat, from the most faithful to the plainest."""
    caps = template_caps(template, with_tools=bool(tools) or has_own_tools)
    if caps.convention is not None or not tools:
        convention = caps.convention or FALLBACK
        as_text = history.with_calls_as_text(messages, convention)
        own = messages if caps.shows_calls else as_text
        yield _Attempt(own, caps, convention, tools)
        for form in (own, as_text):
            yield _Attempt(history.with_alternating_roles(form), caps, convention, _completed(tools))

    caps, plain = template_caps(template, with_tools=has_own_tools), history.with_calls_as_text(messages, FALLBACK)
    plain = _with_instructions(plain, FALLBACK.describe_tools(tools)) if tools else plain
    yield _Attempt(plain, caps)
    yield _Attempt(history.with_alternating_roles(plain), caps)
    yield _Attempt(history.with_alternating_roles(history.without_system_role(plain)), caps)


def _completed(tools: Tools) -> Tools:
    """Fill in the fields that OpenAI's API lets a function leave out, and that some templates need."""
    completed = []
    for tool in tools:
        function = dict(tool["function"])
        function.setdefault("description", "")
        function["parameters"] = {"type": "object", "properties": {}, "required": []} | function.get("parameters", {})
        completed.append({**tool, "function": function})
    return completed


def _with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def _mark_end_of_prefill(message: Message) -> str:
    if message["role"] != "assistant" or "tool_calls" in message:
        raise SpecraceError("continue_final_message needs a last message from the assistant, without tool calls")
    prefill: str = message["content"]
    message["content"] += _END_OF_PREFILL
    return prefill


def _cut_at_end_of_prefill(text: str) -> str:
    before, mark, _ = text.rpartition(_END_OF_PREFILL)
    if not mark:
        raise SpecraceError("the chat template leaves out the last message, so continue_final_message cannot work")
    return before
