"""The ways in which chat templates take tools. Each route returns the messages and the variables that carry them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specrace.tokenizer.messages import Message, to_json

Tools = Sequence[Mapping[str, Any]]
ToolRoute = Callable[[list[Message], Tools], tuple[list[Message], dict[str, Any]]]

_SYSTEM_MESSAGE = {"role": "system", "content": "You are a helpful assistant with some tools."}


def in_tools(messages: list[Message], tools: Tools) -> tuple[list[Message], dict[str, Any]]:
    return messages, {"tools": tools}


def in_xml_tools(messages: list[Message], tools: Tools) -> tuple[list[Message], dict[str, Any]]:
    """This is SmolLM3's variable."""
    return messages, {"xml_tools": [tool["function"] for tool in tools]}


def in_system_message(messages: list[Message], tools: Tools) -> tuple[list[Message], dict[str, Any]]:
    """Phi-4-mini reads JSON text from a field of the system message."""
    first, *rest = messages if messages[0]["role"] == "system" else [_SYSTEM_MESSAGE, *messages]
    return [{**first, "tools": to_json([tool["function"] for tool in tools])}, *rest], {}


TOOL_ROUTES: list[ToolRoute] = [in_tools, in_xml_tools, in_system_message]
