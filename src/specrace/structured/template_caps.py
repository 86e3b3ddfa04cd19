"""A chat template's capabilities, found by probing it with sample chats.

A template does not declare what it supports. Given anything else, it may raise an error, or silently leave a message
out. Every text in a sample is therefore a unique word, and a template passes if all of those words are in its output.
"""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from specrace.structured import history
from specrace.structured.conventions import HARMONY, NATIVE_CONVENTIONS, Convention
from specrace.structured.history import Rewrite
from specrace.tokenizer.chat_template import ChatTemplate, TemplateFailure
from specrace.tokenizer.messages import Message, normalize_messages, to_json

Tools = Sequence[Mapping[str, Any]]
_Routed = tuple[list[Message], dict[str, Any]]  # The messages to render, and the variables that carry the tools.
ToolRoute = Callable[[list[Message], Tools], _Routed]  # One of the ways in which templates take tools.

_SYSTEM_MESSAGE = {"role": "system", "content": "You are a helpful assistant with some tools."}
_SAMPLE_WORD = re.compile(r"sample_[a-z]+")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "The key."}}, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": "look_up", "description": "sample_tool", "parameters": _PARAMETERS}}
]


def _say(role: str, word: str) -> Message:
    return {"role": role, "content": f"sample_{word}"}


def _call(*arguments: object, **fields: str) -> Message:
    calls = [{"function": {"name": "look_up", "arguments": given}} for given in arguments]
    return {"role": "assistant", "tool_calls": calls, **fields}


_QUESTION, _RESULT, _ARGUMENTS = _say("user", "question"), _say("tool", "result"), {"key": "sample_argument"}
_NEXT_TURN = [_say("assistant", "answer"), _say("user", "next")]
_ROUND = [_QUESTION, _call(_ARGUMENTS), _RESULT]
_THOUGHTFUL_ROUND = [_QUESTION, _call(_ARGUMENTS, content="sample_text", reasoning_content="sample_thought"), _RESULT]

# A template may need one of these variables and rewrites to show any chat.
_BASIC_NEEDS: list[tuple[dict[str, Any], list[Rewrite]]] = [
    ({}, []),
    ({"tools": []}, []),
    ({}, [history.with_content_parts]),
    ({"functions": "[]", "datetime": "unknown"}, []),  # FireFunction's variables.
]
# A template needs at most one rewrite from each row to show a call at all.
_CALL_FORMS: list[list[Rewrite | None]] = [
    [None, history.with_arguments_as_text],
    [None, history.with_short_ids],
    [None, history.with_empty_content, history.with_null_content],
]
# A rewrite is needed if the sample beside it fails without the rewrite and passes with it.
_CALL_REPAIRS: list[tuple[Rewrite, list[Message]]] = [
    (
        history.with_arguments_as_objects,
        [_QUESTION, _call(["sample_malformed"]), _RESULT, _call("sample_invalid"), _RESULT],
    ),
    (history.with_stray_results_as_text, [_QUESTION, _RESULT]),
    (history.with_one_call_per_turn, [_QUESTION, _call(_ARGUMENTS, {"key": "sample_b"}), _RESULT, _say("tool", "c")]),
    (history.with_text_apart_from_calls, [_QUESTION, _call(_ARGUMENTS, content="Wait."), _RESULT]),
]
_ROLE_REPAIRS: list[tuple[Rewrite, list[Message]]] = [
    (history.without_system_role, [_say("system", "first"), _QUESTION]),
    (history.with_a_user_message, [_say("system", "first")]),
    (
        history.with_later_system_messages_as_user,
        [_say("system", "first"), _QUESTION, _NEXT_TURN[0], _say("system", "later"), _NEXT_TURN[1]],
    ),
]


def _in_tools(messages: list[Message], tools: Tools) -> _Routed:
    return messages, {"tools": tools}


def _in_xml_tools(messages: list[Message], tools: Tools) -> _Routed:
    """SmolLM3 has a variable of its own."""
    return messages, {"xml_tools": [tool["function"] for tool in tools]}


def _in_system_message(messages: list[Message], tools: Tools) -> _Routed:
    """Phi-4-mini reads JSON text from a field of the system message."""
    first, *rest = messages if messages[0]["role"] == "system" else [_SYSTEM_MESSAGE, *messages]
    return [{**first, "tools": to_json([tool["function"] for tool in tools])}, *rest], {}


_TOOL_ROUTES: list[ToolRoute] = [_in_tools, _in_xml_tools, _in_system_message]


@dataclass(frozen=True)
class TemplateCaps:
    """What a template can show, and what a chat needs before it is rendered. The defaults leave a chat as it is."""

    shows_calls: bool = True  # If so, earlier calls and their results appear in the prompt.
    convention: Convention | None = None  # None if the template shows no tools, or we cannot parse its calls.
    rewrites: Sequence[Rewrite] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # The user's own take precedence.
    tool_route: ToolRoute = _in_tools

    def apply(self, messages: list[Message], tools: Tools) -> _Routed:
        for rewrite in self.rewrites:
            messages = rewrite(messages)
        return self.tool_route(messages, tools) if tools else (messages, {})


_known_caps: WeakKeyDictionary[ChatTemplate, dict[bool, TemplateCaps]] = WeakKeyDictionary()


def template_caps(template: ChatTemplate, *, with_tools: bool) -> TemplateCaps:
    """Return the template's capabilities, which are probed once. They may differ with tools and without."""
    known = _known_caps.setdefault(template, {})
    if with_tools not in known:
        tools = _TOOLS if with_tools else []
        found = (_probe(template, tools, route) for route in _TOOL_ROUTES[: None if with_tools else 1])
        usual = next(found)
        known[with_tools] = usual if usual.convention else next((caps for caps in found if caps.convention), usual)
    return known[with_tools]


def _probe(template: ChatTemplate, tools: Tools, route: ToolRoute) -> TemplateCaps:
    found = (_Probe(template, variables, tools, route, rewrites).run() for variables, rewrites in _BASIC_NEEDS)
    # If all fail, nothing can be learnt, perhaps because the template needs a variable from the user.
    return next(filter(None, found), TemplateCaps(shows_calls=template.mentions("tool_calls")))


@dataclass
class _Probe:
    _template: ChatTemplate
    _variables: dict[str, Any]
    _tools: Tools
    _route: ToolRoute
    _last_rewrites: list[Rewrite]
    _shows_tools: bool = False

    def run(self) -> TemplateCaps | None:
        opening = self._render([_QUESTION], [])
        if opening is None:
            return None
        self._shows_tools = "sample_tool" in opening
        forms = ([rewrite for rewrite in form if rewrite] for form in itertools.product(*_CALL_FORMS))
        call_form = next((form for form in forms if self._shows_calls(form)), None)
        rewrites = self._with_repairs(call_form or [], _ROLE_REPAIRS + ([] if call_form is None else _CALL_REPAIRS))
        rewrites = self._with_reasoning_repair(rewrites) + self._last_rewrites
        convention = self._convention(call_form) if self._shows_tools else None
        return TemplateCaps(call_form is not None, convention, rewrites, self._variables, self._route)

    def _shows_calls(self, rewrites: list[Rewrite]) -> bool:
        texts = [self._render(sample, rewrites) for sample in (_ROUND, _ROUND + _NEXT_TURN)]
        # A template that wants the arguments as text prints a dict in Python's notation.
        return all(text is not None and repr(_ARGUMENTS) not in text for text in texts)

    def _with_repairs(self, last: list[Rewrite], repairs: list[tuple[Rewrite, list[Message]]]) -> list[Rewrite]:
        needed: list[Rewrite] = []
        for repair, sample in repairs:
            if not self._render(sample, needed + last) and self._render(sample, [*needed, repair, *last]):
                needed.append(repair)
        return needed + last

    def _with_reasoning_repair(self, rewrites: list[Rewrite]) -> list[Rewrite]:
        """Add a rewrite if a call's text and reasoning need one to show, and to show before its result."""
        repair = history.with_text_beside_calls_as_reasoning
        if self._template.mentions("[THINK]"):
            repair = history.with_reasoning_in_content
        for attempt in rewrites, [repair, *rewrites]:
            text = self._render(_THOUGHTFUL_ROUND, attempt)
            if text is not None and text.index("sample_text") < text.index("sample_result"):
                return attempt
        return rewrites

    def _convention(self, call_form: list[Rewrite] | None) -> Convention | None:
        """Return the convention in which the template writes a call or, if it writes none, the one that it names."""
        if call_form is None:
            named = next((known for known in NATIVE_CONVENTIONS if self._template.mentions(known.signature)), None)
            as_text = functools.partial(history.with_calls_as_text, convention=named) if named else None
            return named if as_text and self._render(_ROUND, [as_text]) else None
        if self._template.is_harmony:
            return HARMONY
        text = _without_spaces(self._render(_ROUND, call_form) or "")
        calls = history.with_short_ids(normalize_messages(_ROUND))[1]["tool_calls"]
        return next((own for own in NATIVE_CONVENTIONS if _without_spaces(own.write_calls(calls)) in text), None)

    def _render(self, sample: list[Message], rewrites: list[Rewrite]) -> str | None:
        """Return the prompt for a sample chat, or None if the template fails or leaves any of the sample out."""
        caps = TemplateCaps(rewrites=rewrites + self._last_rewrites, tool_route=self._route)
        messages, tool_variables = caps.apply(normalize_messages(sample), self._tools)
        try:
            text = self._template.render_normalized(messages, self._variables | tool_variables)
        except TemplateFailure:
            return None
        words = _SAMPLE_WORD.findall(to_json([sample, self._shows_tools and _TOOLS]))
        return text if all(word in text for word in words) else None


def _without_spaces(text: str) -> str:
    return "".join(text.split())
