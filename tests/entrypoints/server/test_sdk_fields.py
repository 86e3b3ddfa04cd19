"""Every field in the official SDKs' types is accepted, or is listed here with the reason why it is refused."""

from collections.abc import Iterator
from inspect import isclass
from typing import get_args

import anthropic.types
import anthropic.types.beta
import openai.types
import openai.types.chat
import openai.types.responses
import pytest
from typing_extensions import get_type_hints, is_typeddict

from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects.messages import MessagesBody
from specrace.entrypoints.server.dialects.responses import ResponsesBody
from specrace.entrypoints.server.protocol import ChatBody, CompletionBody, parse_body
from specrace.utils.checks import JsonObject

HELLO = [{"role": "user", "content": "hello"}]
SMALLEST = {ChatBody: {"messages": HELLO}, ResponsesBody: {"input": HELLO}, MessagesBody: {"messages": HELLO}}
HEADERS = {"betas", "user_profile_id", "workspace_id"}  # Anthropic's SDK sends these outside the body.
# These stand for text that only the provider has.
STORED = {"conversation", "prompt", "thread.previous_message_id", "resumption.token"}
OTHER_REPLIES = {"web_search_options", "compaction"}  # These ask for a reply that the server cannot give.


def within(annotation, is_wanted):
    """Return the wanted types anywhere in an annotation's unions and lists."""
    if is_wanted(annotation):
        return [annotation]
    return [found for argument in get_args(annotation) for found in within(argument, is_wanted)]


def unknown_fields(params, body) -> Iterator[str]:
    """Objects that a body keeps as plain dicts take any field, and have no fields to compare."""
    fields = {field.alias or name: field.annotation for name, field in body.model_fields.items()}
    for name, annotation in get_type_hints(params).items():
        if name not in (*fields, *body.hints, *body.neutral_values):
            yield name
        for inner_body in within(fields.get(name), lambda kind: isclass(kind) and issubclass(kind, JsonObject)):
            for inner_params in within(annotation, is_typeddict):
                yield from (f"{name}.{inner}" for inner in unknown_fields(inner_params, inner_body))


@pytest.mark.parametrize(
    ("params", "body"),
    [
        (openai.types.chat.CompletionCreateParams, ChatBody),
        (openai.types.CompletionCreateParams, CompletionBody),
        (openai.types.responses.ResponseCreateParams, ResponsesBody),
        (anthropic.types.MessageCreateParams, MessagesBody),
        (anthropic.types.MessageCountTokensParams, MessagesBody),
        (anthropic.types.beta.MessageCreateParams, MessagesBody),
        (anthropic.types.beta.MessageCountTokensParams, MessagesBody),
    ],
    ids=["chat", "completions", "responses", "messages", "count", "beta messages", "beta count"],
)
def test_the_bodies_know_the_fields_of_the_sdks(params, body):
    forms = within(params, is_typeddict)
    assert forms
    assert {name for form in forms for name in unknown_fields(form, body)} - HEADERS - STORED - OTHER_REPLIES == set()


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (MessagesBody, {"container": "c_1", "diagnostics": {"previous_message_id": "msg_1"}, "fallbacks": "default"}),
        (MessagesBody, {"container": {"id": "c_1"}, "thread": {"type": "create"}, "resumption": {"type": "enabled"}}),
        (MessagesBody, {"output_config": {"task_budget": {"type": "tokens", "total": 9}}}),
        (MessagesBody, {"thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}}),
        (ResponsesBody, {"reasoning": {"mode": "pro"}, "moderation": {"model": "a"}, "image": {}}),
        (ChatBody, {"moderation": {"model": "a", "policy": {"input": {"mode": "score"}}}, "function_call": "none"}),
    ],
)
def test_what_cannot_make_a_reply_wrong_is_accepted(server, body, fields):
    path = {ChatBody: "/v1/chat/completions", ResponsesBody: "/v1/responses", MessagesBody: "/v1/messages"}[body]
    base = SMALLEST[body] | {
        "max_output_tokens" if body is ResponsesBody else "max_tokens": 5,
        "seed": 1,
        "trace": True,
    }
    replies = [server.post(path, base | extra) for extra in ({}, fields)]
    tokens = [[token["id"] for token in reply.get("choices", [reply])[0]["trace"]["tokens"]] for reply in replies]
    assert tokens[0] == tokens[1] != []


@pytest.mark.parametrize(
    ("body", "fields", "words"),
    [
        (ResponsesBody, {"conversation": "conv_1"}, "conversation is not supported; this server keeps none"),
        (ResponsesBody, {"prompt": {"id": "p"}}, "prompt is not supported; this server stores no prompts"),
        (ResponsesBody, {"moderation": {"policy": {"output": {"mode": "block"}}}}, "output.mode is 'block'"),
        (ChatBody, {"web_search_options": {}}, "web_search_options is not supported; this server cannot search"),
        (MessagesBody, {"compaction": {"type": "summarize"}}, "compaction is not supported; ask the model"),
        (MessagesBody, {"thread": {"type": "continue", "previous_message_id": "a"}}, "thread.previous_message_id is"),
        (MessagesBody, {"resumption": {"type": "enabled", "token": "a"}}, "resumption.token is not supported"),
        (MessagesBody, {"container": {"skills": [{"skill_id": "a"}]}}, "container.skills is .*0 items"),
    ],
)
def test_what_would_make_a_reply_wrong_is_refused_by_name(body, fields, words):
    with pytest.raises(ApiError, match=words):
        parse_body(body, SMALLEST[body] | fields)
