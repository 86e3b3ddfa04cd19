"""The tags with which model families set their reasoning apart. gpt-oss has channels instead; see `harmony_parser`."""

from typing import NamedTuple

from specrace.structured.chat_prompt import ChatPrompt
from specrace.tokenizer import Tokenizer


class Thinking(NamedTuple):
    """The tags around a model's reasoning, as far as its template and its vocabulary tell."""

    start: str
    end: str
    has_begun: bool = False  # The prompt has opened the thought. Otherwise the reply may open one at its start.
    has_ended: bool = False  # The prompt has gone past the place for a thought, so a grammar allows none.
    channel: str = ""  # If this name follows `start`, the thought is a channel, which may also open in mid-reply.
    stray_tags: tuple[str, ...] = ()  # These are dropped from the content.

    @property
    def opening(self) -> str:
        return self.start + self.channel


_STYLES = [
    Thinking("<|channel>", "<channel|>", channel="thought", stray_tags=("<channel|>",)),  # Gemma 4
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),  # Mistral
    Thinking("Here is my thought process:", "Here is my response:"),  # Granite 3.2
]
_RESPONSE_TAGS = ("<response>", "</response>")  # When Granite 3.3 is to think, its prompt asks for these as well.


def thinking_after(prompt: ChatPrompt, tokenizer: Tokenizer) -> Thinking | None:
    """Return None if the reply to this prompt cannot hold a thought."""
    for style in _STYLES:
        is_in_template = tokenizer.has_chat_template and tokenizer.chat_template.mentions(style.start)
        if tokenizer.vocabulary.token_id(style.start) is None and not is_in_template:
            continue
        if prompt.prefill and prompt.prefill.strip():
            has_begun = prompt.prefill.lstrip().startswith(style.opening) and style.end not in prompt.prefill
            has_ended = not has_begun
        else:
            has_begun, has_ended = map(prompt.text.rstrip().endswith, (style.opening, style.end))
        if (asked := "".join(_RESPONSE_TAGS)) in prompt.text and tokenizer.chat_template.mentions(asked):
            style = style._replace(stray_tags=_RESPONSE_TAGS)
        return None if has_ended and not style.channel else style._replace(has_begun=has_begun, has_ended=has_ended)
    return None


def hides_thinking_tags(tokenizer: Tokenizer) -> bool:
    """Return whether special tokens alone set reasoning apart, so that it runs into the answer in a reply's text."""
    if not tokenizer.has_chat_template:
        return False
    template, special = tokenizer.chat_template, tokenizer.vocabulary.special_tokens.values()
    return template.is_harmony or any(template.mentions(each.end) and each.end in special for each in _STYLES)
