"""How a model marks its thinking and its tool calls, as far as its template and its vocabulary tell."""

from collections.abc import Sequence
from enum import Enum, auto

from specrace.text import Tokenizer

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

_XML_ARGUMENTS = ("<function=", "<arg_key>")  # some templates put these between the same tags
_ENDING_TOKENS = 16  # enough for a marker that is spelt a letter at a time


class Thinking(Enum):
    NEVER = auto()
    OPTIONAL = auto()  # the reply may start with <think>
    BEGUN = auto()  # the template has written <think> itself


class CallStyle(Enum):
    TAGGED = auto()  # <tool_call>{"name": ..., "arguments": ...}</tool_call>, anywhere in the reply
    LLAMA = auto()  # {"name": ..., "parameters": ...} at the reply's start, perhaps after <|python_tag|>


def thinking_after(chat: Sequence[int], tokenizer: Tokenizer) -> Thinking:
    if tokenizer.vocabulary.token_id(THINK) is None and not tokenizer.template_mentions(THINK):
        return Thinking.NEVER
    ending = "".join(map(tokenizer.token_text, chat[-_ENDING_TOKENS:])).rstrip()
    if ending.endswith(THINK):
        return Thinking.BEGUN
    return Thinking.NEVER if ending.endswith(END_THINK) else Thinking.OPTIONAL


def template_call_style(tokenizer: Tokenizer) -> CallStyle | None:
    """None if the template takes no tools, or asks for calls in a style that we cannot read."""
    if not tokenizer.has_chat_template or not tokenizer.template_uses("tools"):
        return None
    if tokenizer.template_mentions(CALL):
        return None if any(map(tokenizer.template_mentions, _XML_ARGUMENTS)) else CallStyle.TAGGED
    return CallStyle.LLAMA if tokenizer.template_mentions("<|start_header_id|>") else None
