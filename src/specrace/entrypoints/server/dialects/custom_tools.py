"""OpenAI's custom tools, which take free text. Chat templates know only functions, so each becomes a function."""

import json
from typing import Any

from specrace.entrypoints.server.dialects.entries import Entry
from specrace.utils.user_files import json_or

_INPUT = {"type": "string", "description": "The tool's whole input, as plain text."}
_PARAMETERS = {"type": "object", "properties": {"input": _INPUT}, "required": ["input"], "additionalProperties": False}


def as_function(tool: Entry) -> dict[str, Any]:
    """The model is shown the tool's grammar, but is not held to it. The tool reports a faulty input."""
    paragraphs = [tool.get("description", str, "")]
    if (form := tool.child("format")).kind("text") == "grammar":
        grammar = form.child("grammar") if "grammar" in form.fields else form  # Chats keep it one level deeper.
        syntax, definition = grammar.get("syntax", str), grammar.get("definition", str)
        paragraphs.append(f"The argument input must follow this {syntax} grammar:\n{definition}")
    return {
        "name": tool.get("name", str),
        "description": "\n\n".join(filter(None, paragraphs)),
        "parameters": _PARAMETERS,
    }


def as_arguments(call: Entry) -> str:
    return json.dumps({"input": call.get("input", str)})


def input_in(arguments: str) -> str:
    """Return the text for the tool. A model may misname its one argument, and anything stranger is passed on whole."""
    match json_or(arguments, fallback=None):
        case {"input": str(text)}:
            return text
        case dict(given) if len(given) == 1 and isinstance(text := next(iter(given.values())), str):
            return text
    return arguments
