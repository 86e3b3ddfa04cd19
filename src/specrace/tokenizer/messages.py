"""Chat messages, checked and put in the one form that templates are written for.

Callers, OpenAI clients above all, have several ways to say the same thing. Templates expect content as a string, a tool
call's arguments as an object, and no key at all in place of None or of an empty list of calls.
"""

import json
from collections.abc import Mapping
from typing import Any

from specrace.errors import SpecraceError
from specrace.utils.user_files import json_or

Message = dict[str, Any]

_EXAMPLE = '{"role": "user", "content": "Hello"}'
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_KEY_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "input_file")


def normalize_messages(messages: object) -> list[Message]:
    """Return a checked copy, and leave the caller's messages as they are.

    In the copy, every call is {"id", "type", "function": {"name", "arguments"}}, and every result that follows a call
    has a `tool_call_id` and a `name`. Only an assistant's message with calls may lack `content`.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise SpecraceError(f"a chat needs a list of one or more messages; pass one such as [{_EXAMPLE}]")
    copies = [_normalize(message, index) for index, message in enumerate(json_copy(messages, "the messages"))]
    _link_results_to_calls(copies)
    return copies


def json_copy(value: object, what: str) -> Any:
    """Return a copy made of JSON's types. A template could call the methods of any richer object."""
    try:
        return json.loads(json.dumps(value, default=_mapping_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise SpecraceError(f"{what} are not JSON data ({error}); use strings, numbers, lists and dicts") from error


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _mapping_as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"found a value of type {type(value).__name__}")
    return dict(value)


def _normalize(entry: object, index: int) -> Message:
    where = f"messages[{index}]"
    if not isinstance(entry, dict) or not isinstance(entry.get("role"), str) or not entry["role"]:
        raise SpecraceError(f"{where} has no role; write each message like {_EXAMPLE}")
    message = {key: value for key, value in entry.items() if value is not None}
    role = message["role"].strip()
    message["role"] = "system" if role == "developer" else role  # Templates do not know OpenAI's newer name.
    for key in ("function_call", "audio"):
        if message.get(key):
            raise SpecraceError(f"{where} has {key}, which no template would show; use text and tool_calls")

    if calls := _calls(message.pop("tool_calls", None), index):
        message["tool_calls"] = calls
    if role == "assistant" and isinstance(message.get("content"), list):
        _move_thinking_parts(message)
    if "content" in message:
        message["content"] = _content_text(message["content"], where, is_result=role == "tool")
    elif not calls:
        if role not in ("assistant", "tool"):
            raise SpecraceError(f"{where} has no content; write each message like {_EXAMPLE}")
        message["content"] = str(message.get("refusal", ""))

    # Templates disagree on where a message keeps its reasoning.
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message["reasoning_content"] = reasoning[0]
        message.setdefault("thinking", reasoning[0])
    return message


def _move_thinking_parts(message: Message) -> None:
    """Mistral's and Anthropic's clients keep reasoning among the parts of the content."""
    thoughts, others = [], []
    for part in message["content"]:
        if isinstance(part, dict) and part.get("type") == "thinking":
            thoughts.append(_content_text(part.get("thinking", ""), "a thinking part"))
        else:
            others.append(part)
    if thoughts:
        message["content"] = others
        message.setdefault("reasoning_content", "".join(thoughts))


def _content_text(content: object, where: str, *, is_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    texts = [text for part in parts if isinstance(text := _text_of_part(part), str)]
    if len(texts) == len(parts):
        return "".join(texts)
    if is_result and not any(isinstance(part, dict) and part.get("type") in _MEDIA_PARTS for part in parts):
        return to_json(content)  # The client has passed on its function's return value as it was.
    raise SpecraceError(
        f'the content of {where} is not text; pass a string, or a list of parts like {{"type": "text", "text": "Hi"}}'
    )


def _text_of_part(part: object) -> object:
    return part.get(_TEXT_KEY_OF_PART.get(str(part.get("type")))) if isinstance(part, dict) else None


def _calls(given: object, index: int) -> list[Message]:
    entries = [given] if isinstance(given, dict) and given else given or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict | None) for entry in entries):
        raise SpecraceError(f"the tool_calls of messages[{index}] are malformed; pass a list with a dict for each call")
    calls = []
    for number, entry in enumerate(filter(None, entries)):
        function = entry.get("function", entry)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise SpecraceError(
                f'a tool call in messages[{index}] names no function; write {{"function": {{"name": ...}}}}'
            )
        call_id = f"call_{index}_{number}" if entry.get("id") in (None, "") else str(entry["id"])
        function = {"name": function["name"], "arguments": parsed_arguments(function.get("arguments"))}
        calls.append({"id": call_id, "type": "function", "function": function})
    return calls


def parsed_arguments(given: object) -> object:
    """A model may have written invalid JSON. That stays text, since the history should show what it wrote."""
    for _ in range(2):  # Some clients encode the arguments twice.
        if isinstance(given, str):
            given = json_or(given.strip() or "{}", fallback=given)
    return {} if given in (None, []) else given


def _link_results_to_calls(messages: list[Message]) -> None:
    """A result whose id matches no open call answers the first of them."""
    open_calls: dict[int, Message] = {}
    numbers_by_id: dict[str, int] = {}
    for message in messages:
        if "tool_calls" in message:
            open_calls = dict(enumerate(message["tool_calls"]))
            numbers_by_id = {call["id"]: number for number, call in open_calls.items()}
        elif message["role"] == "tool" and open_calls:
            number = numbers_by_id.get(str(message.get("tool_call_id")), -1)
            call = open_calls.pop(number if number in open_calls else next(iter(open_calls)))
            message["tool_call_id"] = call["id"]
            message.setdefault("name", call["function"]["name"])
