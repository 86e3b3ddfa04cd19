"""Getting tools, earlier calls and their results into a prompt.

A template that knows tools is left to it. Any other would drop them without a word, so for those we write them into the
messages, in the <tool_call> convention.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from specrace.errors import SpecraceError
from specrace.structured.conventions import CALL, END_CALL, template_call_style
from specrace.text import Tokenizer
from specrace.text.messages import normalize_messages

Message = Mapping[str, Any]

_INSTRUCTIONS = f"""\
You can call these functions:
{{functions}}

To call one, reply in this form:
{CALL}
{{{{"name": "the function's name", "arguments": {{{{"a parameter": "its value"}}}}}}}}
{END_CALL}
Its result will come back in <tool_response> tags. If you need no function, answer in plain words."""


def encode_chat_with_tools(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], tokenizer: Tokenizer, variables: Any
) -> list[int]:
    if not tools:
        is_lost = any(map(_is_about_calls, messages)) and not tokenizer.template_mentions("tool_calls")
        return tokenizer.encode_chat(_spelt_out(messages) if is_lost else messages, variables)
    if isinstance(variables, Mapping) and variables.get("tools") is not None:
        raise SpecraceError("tools is also among the template arguments; remove it there")
    if template_call_style(tokenizer) is None:
        return tokenizer.encode_chat(_with_instructions(_spelt_out(messages), tools), variables)
    if isinstance(variables, Mapping | None):  # the template refuses anything else
        variables = {**(variables or {}), "tools": tools}
    return tokenizer.encode_chat(messages, variables)


def _is_about_calls(message: object) -> bool:
    return isinstance(message, Mapping) and (message.get("role") == "tool" or bool(message.get("tool_calls")))


def _with_instructions(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    functions = ({key: value for key, value in tool["function"].items() if key != "strict"} for tool in tools)
    instructions = _INSTRUCTIONS.format(functions="\n".join(map(_json, functions)))
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def _spelt_out(messages: Sequence[Message]) -> list[Message]:
    """Calls become the assistant's text. Their results become one turn of the user's, as roles must often alternate."""
    plain: list[Message] = []
    previous_role = None
    for index, message in enumerate(normalize_messages(messages)):
        calls = [_call_text(call, f"messages[{index}]") for call in message.pop("tool_calls", [])]
        content = "\n".join(filter(None, [message.get("content"), *calls]))
        if message["role"] == "tool":
            earlier = plain.pop()["content"] + "\n" if previous_role == "tool" else ""
            plain.append({"role": "user", "content": f"{earlier}<tool_response>\n{content}\n</tool_response>"})
        else:
            plain.append({**message, "content": content})
        previous_role = message["role"]
    return plain


def _call_text(call: Mapping[str, Any], where: str) -> str:
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise SpecraceError(f'a tool call in {where} names no function; write {{"function": {{"name": ...}}}}')
    return f"{CALL}\n{_json({'name': function['name'], 'arguments': function.get('arguments') or {}})}\n{END_CALL}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
