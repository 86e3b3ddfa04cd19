"""Finds the token with which a chat template closes the assistant's turn, by rendering a short chat.

Fine-tunes often bring a new template and leave the base model's `eos_token` in every config.
"""

from collections.abc import Callable

from specrace.errors import SpecraceError
from specrace.text.chat_template import ChatTemplate
from specrace.text.vocabulary import Vocabulary

_REPLY, _FOLLOW_UP = "The first answer", "The second question"
_ONE_TURN = [{"role": "user", "content": "The first question"}, {"role": "assistant", "content": _REPLY}]
# Some templates leave the last turn open. Others, such as gpt-oss's, close earlier turns with a token that also
# occurs within a reply, so a turn that is not the last is only the second choice.
_CHATS = _ONE_TURN, [*_ONE_TURN, {"role": "user", "content": _FOLLOW_UP}]


def closing_token_id(template: ChatTemplate, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> int | None:
    """Return None if there is no template, or it closes a turn with ordinary text."""
    for chat in _CHATS:
        try:
            _, _, after_reply = template.render(chat, {"add_generation_prompt": False}).partition(_REPLY)
            closing = after_reply.partition(_FOLLOW_UP)[0].strip().partition("\n")[0]
            ids = encode(closing)
        except SpecraceError:
            continue
        # A token whose text is not in the line is the unknown token.
        added = {
            each: text for each in ids if (text := vocabulary.added_tokens.get(each, "").strip()) and text in closing
        }
        special = [each for each in added if each in vocabulary.special_tokens]
        if special:
            return special[0]
        if added:  # a fine-tune may have added its token without marking it as special
            return list(added)[-1]
    return None
