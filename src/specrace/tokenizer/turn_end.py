"""Finds the token with which a chat template closes the assistant's turn, by rendering a short chat.

Fine-tunes often bring a new template and leave the base model's `eos_token` in every config.
"""

import itertools
from collections.abc import Callable

from specrace.errors import SpecraceError
from specrace.tokenizer.chat_template import ChatTemplate
from specrace.tokenizer.vocabulary import Vocabulary

_REPLY, _FOLLOW_UP = "The first answer", "The second question"
_ONE_TURN = [{"role": "user", "content": "The first question"}, {"role": "assistant", "content": _REPLY}]
# Some templates leave the last turn open. Others, such as gpt-oss's, close earlier turns with a token that also
# occurs within a reply, so a turn that is not the last is only the second choice.
_CHATS = _ONE_TURN, [*_ONE_TURN, {"role": "user", "content": _FOLLOW_UP}]
_NO_TOOLS: list[object] = []  # for templates that fail without a list


def closing_token_id(template: ChatTemplate, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> int | None:
    """Return None if there is no template, or it closes a turn with ordinary text."""
    for chat, tools in itertools.product(_CHATS, (None, _NO_TOOLS)):
        try:
            text = template.render(chat, {"add_generation_prompt": False, "tools": tools})
            closing = text.partition(_REPLY)[2].partition(_FOLLOW_UP)[0].strip().partition("\n")[0]
            ids = encode(closing)
        except SpecraceError:
            continue
        # The unknown token is an added one too, but its text is not in the line.
        spellings = {each: vocabulary.added_tokens.get(each, "").strip() for each in ids}
        added = [each for each, spelling in spellings.items() if spelling and spelling in closing]
        special = [each for each in added if each in vocabulary.special_tokens]
        if special:
            return special[0]
        if added:  # a fine-tune may have added its token without marking it as special
            return added[-1]
    return None
