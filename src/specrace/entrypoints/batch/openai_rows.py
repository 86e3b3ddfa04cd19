"""Answers the rows of OpenAI's Batch API with the server's own code, which is why such rows need the serve extra."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from specrace.engine.core import EngineCore
from specrace.engine.request import Request
from specrace.entrypoints.batch.fingerprints import digest
from specrace.entrypoints.batch.input_file import Row, endpoint_of
from specrace.entrypoints.batch.job_settings import RowDefaults
from specrace.entrypoints.server.api_errors import ApiError, api_error_for
from specrace.entrypoints.server.dialects.completions import replies_for
from specrace.entrypoints.server.preparation import prepare
from specrace.entrypoints.server.protocol import Body, ChatBody, CompletionBody, Json, parse_body
from specrace.errors import SpecraceError
from specrace.outputs import Chunk
from specrace.utils.checks import invalid_value

_Formatter = Callable[[list[list[Chunk]]], Json]
_STREAMING_FIELDS = ("stream", "stream_options")  # These are ignored, as a reply in a file is always whole.
# A body that has one of these has set the flag's field under another name.
_OTHER_NAMES = {
    "max_tokens": ("max_completion_tokens", "n_predict"),
    "repetition_penalty": ("repeat_penalty",),
    "thinking_budget": ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"),
    "response_format": (
        "json_schema",
        "structured_outputs",
        "grammar",
        "guided_json",
        "guided_choice",
        "guided_regex",
        "guided_grammar",
    ),
}


def api_requests(row: Row, core: EngineCore, defaults: RowDefaults) -> tuple[list[Request], _Formatter]:
    """Return a request for each choice, and a function from all their chunks to the output row's fields."""
    if not row.has_own_id:
        raise SpecraceError('there is no "custom_id"; give each row its own')
    given = _checked_body(row.fields).items()
    own = {name: value for name, value in given if value is not None and name not in _STREAMING_FIELDS}
    flags, target = _flags_as_fields(row, defaults), core.target
    flags = {name: value for name, value in flags.items() if own.keys().isdisjoint(_OTHER_NAMES.get(name, ()))}

    if endpoint_of(row.fields) == "chat":
        body: Body = parse_body(ChatBody, _chat_fields(own, flags, defaults))
    else:
        body = parse_body(CompletionBody, flags | own)
    prepared = prepare(body, core, strict_by_default=True)
    replies = replies_for(prepared, target.name, target.tokenizer)
    return prepared.requests, lambda chunks: _response_fields(row, 200, replies.whole(chunks))


def api_failure(row: Row, error: Exception, message: str) -> Json:
    """Return the output row's fields with the server's response to this error, but with the given message."""
    failure = api_error_for(error) if isinstance(error, SpecraceError) else ApiError(500, message)
    return _response_fields(row, failure.status, {"error": failure.body["error"] | {"message": message}})


def _checked_body(fields: Mapping[str, Any]) -> Json:
    if str(fields.get("method", "POST")).strip().upper() != "POST":
        raise invalid_value("method", fields["method"], "POST")
    for name in ("url", "body"):
        if name not in fields:
            raise SpecraceError(f'there is no "{name}"; a Batch API row has "custom_id", "url" and "body"')
    if endpoint_of(fields) is None:
        raise invalid_value("url", fields["url"], "/v1/chat/completions or /v1/completions")
    if not isinstance(fields["body"], dict):
        raise invalid_value("body", fields["body"], "an object, as the server would take it")
    return fields["body"]


def _response_fields(row: Row, status: int, body: Json) -> Json:
    """A failure is reported both in the response and in `error`, because clients look in either."""
    unique, error = digest([row.id, row.digest]), body.get("error")
    return {
        "id": f"batch_req_{unique}",
        "custom_id": row.id,
        "response": {"status_code": status, "request_id": f"req_{unique}", "body": body},
        "error": error and {"code": error["code"] or error["type"], "message": error["message"]},
    }


def _flags_as_fields(row: Row, defaults: RowDefaults) -> Json:
    """Return the sampling flags that were given, as a body would spell them."""
    fields: Json = json.loads(json.dumps(defaults.given_for(row.id)))
    if "prediction" in fields:
        fields["prediction"] = {"type": "content", "content": fields["prediction"]}
    if "prompt_logprobs" in fields:  # In a body it is the number of alternatives.
        fields["prompt_logprobs"] = fields.get("logprobs", 0)
    return fields | ({"n": defaults.n} if defaults.n > 1 else {})


def _chat_fields(own: Json, flags: Json, defaults: RowDefaults) -> Json:
    """Add the flags to a chat's body. What is malformed in the body stays so, for the server's code to refuse."""
    if "logprobs" in flags:
        top = {"top_logprobs": flags["logprobs"]} if own.get("logprobs", True) else {}
        flags = flags | {"logprobs": True} | top
    fields = flags | own
    if isinstance(messages := own.get("messages"), list) and messages and isinstance(messages[0], dict):
        fields["messages"] = defaults.with_opening(messages)
    if isinstance(variables := own.get("chat_template_kwargs", {}), dict):
        fields["chat_template_kwargs"] = {**defaults.template_variables, **variables}
    return fields
