"""Rewrites of a chat's history, for templates that cannot take it as it is.

Each function takes normalised messages and returns new ones that say the same. `template_caps` finds out which of them
a template needs.
"""

import hashlib
import itertools
from collections.abc import Callable
from typing import Any

from specrace.structured.conventions import Convention
from specrace.tokenizer.control_tokens import without_marks
from specrace.tokenizer.messages import REASONING_KEYS, Message, to_json

Rewrite = Callable[[list[Message]], list[Message]]

_ACKNOWLEDGEMENT = "OK."  # It fills a turn that a template demands, and some templates refuse an empty one.


def with_empty_content(messages: list[Message]) -> list[Message]:
    return [{"content": "", **message} for message in messages]


def with_null_content(messages: list[Message]) -> list[Message]:
    return [{**each, "content": each.get("content") or None} if "tool_calls" in each else each for each in messages]


def with_arguments_as_text(messages: list[Message]) -> list[Message]:
    return _with_arguments(messages, lambda value: value if isinstance(value, str) else to_json(value))


def with_arguments_as_objects(messages: list[Message]) -> list[Message]:
    return _with_arguments(messages, lambda value: value if isinstance(value, dict) else {"arguments": value})


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates demand ids of nine letters and digits."""

    def shorten(call_id: object) -> str:
        text = without_marks(str(call_id))
        return str(call_id) if len(str(call_id)) == 9 else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    messages = _with_calls(messages, lambda call: {**call, "id": shorten(call["id"])})
    return [
        {**each, "tool_call_id": shorten(each.get("tool_call_id"))} if each["role"] == "tool" else each
        for each in messages
    ]


def with_one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Each further call of a turn gets a turn of its own, just before its result."""
    rewritten: list[Message] = []
    postponed: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] != "tool":
            rewritten += itertools.chain.from_iterable(postponed.values())  # These calls have no result.
            postponed = {}
        elif turns := postponed.get(str(message.get("tool_call_id"))):
            rewritten.append(turns.pop(0))
        first, *others = message.get("tool_calls", [None])
        rewritten.append({**message, "tool_calls": [first]} if others else message)
        for call in others:
            postponed.setdefault(call["id"], []).append({"role": "assistant", "tool_calls": [call]})
    return [*rewritten, *itertools.chain.from_iterable(postponed.values())]


def with_text_apart_from_calls(messages: list[Message]) -> list[Message]:
    rewritten = []
    for message in messages:
        if "tool_calls" in message and message.get("content"):
            rewritten.append(_without(message, "tool_calls"))
            message = {"role": "assistant", "tool_calls": message["tool_calls"]}
        rewritten.append(message)
    return rewritten


def with_text_beside_calls_as_reasoning(messages: list[Message]) -> list[Message]:
    """Gemma 4 and gpt-oss have no place for other text before a call."""
    rewritten = []
    for message in messages:
        if "tool_calls" in message and message.get("content"):
            text = "\n\n".join(str(each) for each in (message.get("reasoning_content"), message["content"]) if each)
            message = {**message, **dict.fromkeys(REASONING_KEYS, text), "content": ""}
        rewritten.append(message)
    return rewritten


def with_reasoning_in_content(messages: list[Message]) -> list[Message]:
    """Mistral's reasoning models see their earlier thoughts, but their templates look for them only in the content."""
    return [
        {**each, "content": f"[THINK]{each['reasoning_content']}[/THINK]{each.get('content', '')}"}
        if each["role"] == "assistant" and each.get("reasoning_content")
        else each
        for each in messages
    ]


def with_later_system_messages_as_user(messages: list[Message]) -> list[Message]:
    """The system messages that open the chat become one, and any others become the user's."""
    opening = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    return _merged(opening) + without_system_role(messages[len(opening) :])


def without_system_role(messages: list[Message]) -> list[Message]:
    if all(message["role"] != "system" for message in messages):
        return messages
    return _merged([{**each, "role": "user"} if each["role"] == "system" else each for each in messages])


def with_a_user_message(messages: list[Message]) -> list[Message]:
    """A chat of nothing but system messages becomes the user's."""
    return without_system_role(messages) if all(each["role"] == "system" for each in messages) else messages


def with_stray_results_as_text(messages: list[Message]) -> list[Message]:
    """A result that follows no call, as in a history that was cut short, becomes the user's text."""
    rewritten: list[Message] = []
    for message in messages:
        follows_call = rewritten and ("tool_calls" in rewritten[-1] or rewritten[-1]["role"] == "tool")
        rewritten.append({**message, "role": "user"} if message["role"] == "tool" and not follows_call else message)
    return rewritten


def with_content_parts(messages: list[Message]) -> list[Message]:
    """Some templates of multimodal models read only a list of parts."""
    return [{**each, "content": [{"type": "text", "text": each.get("content") or ""}]} for each in messages]


def with_alternating_roles(messages: list[Message]) -> list[Message]:
    """The user speaks first, and then the two sides take turns, with calls and results inside the assistant's turn."""
    said = [each for each in messages if each["role"] != "assistant" or each.get("content") or "tool_calls" in each]
    rewritten: list[Message] = []
    for message in _merged(with_later_system_messages_as_user(said)):
        previous = rewritten[-1] if rewritten else {"role": "system"}
        if message["role"] == "assistant" and previous["role"] == "system":
            rewritten.append({"role": "user", "content": ""})
        elif message["role"] == "user" and (previous["role"] == "tool" or "tool_calls" in previous):
            rewritten.append({"role": "assistant", "content": _ACKNOWLEDGEMENT})
        rewritten.append(message)
    return rewritten


def with_calls_as_text(messages: list[Message], convention: Convention) -> list[Message]:
    """Calls become the assistant's text, and their results take the convention's form."""
    rewritten = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            rewritten += convention.result_messages(list(group))
            continue
        for message in group:
            if "tool_calls" in message:
                texts = [message.get("content"), convention.write_calls(message["tool_calls"])]
                message = _without(message, "tool_calls") | {"content": "\n".join(filter(None, texts))}
            rewritten.append(message)
    return rewritten


def _merged(messages: list[Message]) -> list[Message]:
    """Neighbours of one role become one message, unless the first has calls or they are results."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and runs[-1][-1]["role"] == message["role"] != "tool" and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] if len(run) == 1 else _joined(run) for run in runs]


def _joined(run: list[Message]) -> Message:
    content = "\n\n".join(filter(None, (message.get("content") for message in run)))
    return _without(run[-1], *REASONING_KEYS) | {"content": content}


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _with_calls(messages: list[Message], change: Callable[[Message], Message]) -> list[Message]:
    return [
        {**each, "tool_calls": list(map(change, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def _with_arguments(messages: list[Message], change: Callable[[Any], object]) -> list[Message]:
    def changed(call: Message) -> Message:
        return {**call, "function": {**call["function"], "arguments": change(call["function"]["arguments"])}}

    return _with_calls(messages, changed)
