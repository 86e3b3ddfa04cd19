"""How a model marks its reasoning, as far as its template and its vocabulary tell."""

from typing import NamedTuple

from specrace.structured.chat_prompt import ChatPrompt
from specrace.tokenizer import Tokenizer

_TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]


class Thinking(NamedTuple):
    start: str
    end: str
    has_begun: bool  # The prompt has opened the thought. Otherwise the reply may open one at its start.


def thinking_after(prompt: ChatPrompt, tokenizer: Tokenizer) -> Thinking | None:
    """Return None if the reply to this prompt cannot hold a thought."""
    for start, end in _TAGS:
        is_in_template = tokenizer.has_chat_template and tokenizer.chat_template.mentions(start)
        if tokenizer.vocabulary.token_id(start) is None and not is_in_template:
            continue
        if prompt.prefill and prompt.prefill.strip():
            is_open = prompt.prefill.lstrip().startswith(start) and end not in prompt.prefill
            return Thinking(start, end, has_begun=True) if is_open else None
        ending = prompt.text.rstrip()
        return None if ending.endswith(end) else Thinking(start, end, has_begun=ending.endswith(start))
    return None
