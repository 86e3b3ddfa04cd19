"""Turns what users pass as a prompt into checked token ids."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from specrace.backends.model import Model
from specrace.errors import ContextLengthError, InvalidValueError, SpecraceError
from specrace.sampling.params import SamplingParams
from specrace.structured.chat_prompt import ChatPrompt, render_chat
from specrace.structured.output_spec import offered_tools
from specrace.tokenizer.infill import Infill, InfillFormat
from specrace.utils.checks import FAIL_FAST, Whole, checked, invalid_value

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_CHARS_PER_TOKEN = 8  # Ordinary text has about half as many.
_TOKENS_AT_A_CUT = 1024  # Cutting a text changes far fewer of its last tokens.


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    chat: ChatPrompt | None = None  # Raw text and token ids have none.
    prediction: tuple[int, ...] = ()


def encode_prompt(
    prompt: Prompt, params: SamplingParams, model: Model, template_kwargs: Mapping[str, Any] | None
) -> EncodedPrompt:
    given: object = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if not isinstance(given, str | list | tuple | range):
        raise invalid_value("the prompt", given, "a string, a list of chat messages or a list of token ids")
    if len(given) == 0:
        raise SpecraceError("the prompt is empty; give some text")
    is_chat = isinstance(given[0], Mapping)
    if template_kwargs and not is_chat:
        raise SpecraceError("template arguments do nothing for raw text or token ids; pass chat messages, or drop them")
    if params.tools and not is_chat:
        raise SpecraceError("tools is for chats, and the prompt is raw text or token ids; pass chat messages")

    tokens: Sequence[object] = given
    chat, limit = None, model.backend.max_positions
    if is_chat:
        chat = render_chat(model.tokenizer.chat_template, given, offered_tools(params), template_kwargs)
        tokens = encode_within(limit, model.tokenizer.encode_escaped, chat.text)
    elif isinstance(given, str):
        tokens = encode_within(limit, model.tokenizer.encode, given)
    if not tokens:
        raise SpecraceError("the prompt is empty once tokenised; give some text")
    if len(tokens) >= limit:
        raise ContextLengthError.of(f"{len(tokens)} tokens", limit)
    predicted = model.tokenizer.encode_fragment(params.prediction) if params.prediction else []
    prediction = tuple(token for token in predicted if token < model.backend.vocab_size)
    return EncodedPrompt(checked_token_ids(tokens, "the prompt", model), chat, prediction)


def chat_tokens(
    messages: object, params: SamplingParams, model: Model, template_kwargs: Mapping[str, Any] | None
) -> list[int]:
    """Return the ids that `encode_prompt` would give a chat, even if they are more than the context holds."""
    chat = render_chat(model.tokenizer.chat_template, messages, offered_tools(params), template_kwargs)
    return model.tokenizer.encode_escaped(chat.text)


def infill_tokens(infill: Infill, model: Model, *, add_special_tokens: bool = True) -> tuple[list[int], frozenset[int]]:
    """Return the ids of a prompt to fill in the middle, and those that end its reply."""
    form, limit = InfillFormat(model.tokenizer, model.backend.vocab_size), model.backend.max_positions
    if not form.is_known:
        cause = f"{model.name} has no fill-in-the-middle tokens, so it cannot write before a suffix"
        raise SpecraceError(f"{cause}; use a model that has them, such as Qwen2.5-Coder or Granite 4")
    num_left = limit + _TOKENS_AT_A_CUT

    def encode(text: str) -> list[int]:
        nonlocal num_left
        tokens = encode_within(limit, form.encode_text, text)
        if (num_left := num_left - len(tokens)) < 0:
            raise ContextLengthError.of(f"more than {limit} tokens", limit)
        return tokens

    return form.tokens(infill, encode, add_special_tokens=add_special_tokens), form.end_ids | model.chat_eos_token_ids


def encode_within(limit: int, encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Tokenising takes over 100 bytes a character, so a long text is refused as soon as its start is too long."""
    num_chars = _CHARS_PER_TOKEN * (limit + _TOKENS_AT_A_CUT)
    while 2 * num_chars < len(text):
        if len(encode(text[:num_chars])) > limit + _TOKENS_AT_A_CUT:
            raise ContextLengthError.of(f"more than {limit} tokens", limit)
        num_chars *= 2
    return encode(text)


def checked_token_ids(tokens: Sequence[object], where: str, model: Model) -> list[int]:
    known = Whole(0, model.backend.vocab_size - 1)
    try:
        return list(checked(Annotated[list[Annotated[int, known]], FAIL_FAST], list(tokens)))
    except InvalidValueError as error:
        raise InvalidValueError.of(f"a token id in {where}", error.complaint) from None
