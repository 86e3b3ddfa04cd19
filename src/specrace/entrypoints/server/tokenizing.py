"""/tokenize and /detokenize. They take the field names of both vLLM and llama.cpp, and answer with both."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from specrace.engine.core import EngineCore
from specrace.engine.prompts import checked_token_ids
from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.catalog import ModelEntry
from specrace.entrypoints.server.defaults import RequestDefaults
from specrace.entrypoints.server.preparation import check_num_chars, prompt_tokens
from specrace.entrypoints.server.protocol import ChatBody, Json, Messages, Tools, parse_body
from specrace.utils.checks import JsonObject

_CHAT_FIELDS = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")


class TokenizeBody(JsonObject):
    neutral_values = {"parse_special": [True]}

    model: str | None = None

    # vLLM's fields.
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    messages: Messages | None = None
    tools: Tools = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}

    # llama.cpp's fields.
    content: str | None = None
    add_special: bool = False
    with_pieces: bool = False


class DetokenizeBody(JsonObject):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True, max_length=limits.DETOKENIZED)]


def tokenize(body: TokenizeBody, core: EngineCore, defaults: RequestDefaults) -> Json:
    tokenizer = core.target.tokenizer
    if [body.prompt, body.content, body.messages].count(None) != 2:
        raise ApiError(400, "the body must have exactly one of prompt, content and messages", param="prompt")
    if body.messages is not None:
        chat = parse_body(ChatBody, {name: getattr(body, name) for name in _CHAT_FIELDS})
        tokens = prompt_tokens(chat, core, defaults)
    else:
        text = body.prompt or body.content or ""
        check_num_chars(text, {}, core.target.backend.max_positions)
        adds_special = body.add_special or (body.prompt is not None and body.add_special_tokens)
        tokens = tokenizer.encode(text) if adds_special else tokenizer.encode_fragment(text)
    result: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": core.max_length}
    if body.with_pieces or body.return_token_strs:
        text_of = {token: tokenizer.token_text(token) for token in set(tokens)}
        if body.with_pieces:
            result["tokens"] = [{"id": token, "piece": text_of[token]} for token in tokens]
        if body.return_token_strs:
            result["token_strs"] = [text_of[token] for token in tokens]
    return result


def detokenize(body: DetokenizeBody, core: EngineCore, defaults: RequestDefaults) -> Json:
    text = core.target.tokenizer.vocabulary.spelt_out(checked_token_ids(body.tokens, "tokens", core.target))
    return {"prompt": text, "content": text}


def check_one_tokenizer(entries: Sequence[ModelEntry]) -> None:
    """lm-eval names no model when it tokenises, so it would send the first model's token ids to any other."""
    if sum(entry.task == "text" for entry in entries) > 1:
        cause = "this server has several models, and a client of /tokenizer_info does not say whose tokenizer it wants"
        raise ApiError(400, f"{cause}; serve one model, or tokenise in the client")


def tokenizer_info(core: EngineCore) -> Json:
    """Answer /tokenizer_info with those of vLLM's fields that lm-eval reads."""
    tokens = core.target.tokenizer.chat_template.tokens_by_role
    return {role: tokens.get(role) for role in ("bos_token", "eos_token", "pad_token")}
