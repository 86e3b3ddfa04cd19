"""Answering a Batch API row with the server's own code, which is why such rows need the serve extra."""

import json
from typing import TYPE_CHECKING, Any

from specrace.entrypoints.batch.api_rows import checked_body, endpoint_of, response_fields
from specrace.entrypoints.batch.defaults import Defaults
from specrace.entrypoints.batch.field_names import API_FIELDS, check_names
from specrace.entrypoints.batch.input_file import Row
from specrace.entrypoints.batch.tasks import Task, described
from specrace.entrypoints.server.api_errors import ApiError, api_error_for
from specrace.entrypoints.server.preparation import prepare
from specrace.entrypoints.server.protocol import ChatBody, CompletionBody, parse_body
from specrace.entrypoints.server.replies import replies_for
from specrace.errors import SpecraceError

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore

_STREAMING_FIELDS = ("stream", "stream_options")  # a reply in a file is always whole
# A body that has one of these has set the flag's field under another name.
_OTHER_NAMES = {
    "max_tokens": ("max_completion_tokens", "n_predict"),
    "repetition_penalty": ("repeat_penalty",),
    "response_format": ("json_schema", "guided_json", "structured_outputs"),
}


def api_task(row: Row, core: "EngineCore", defaults: Defaults) -> Task:
    check_names(row.fields, API_FIELDS)
    if not row.has_own_id:
        raise SpecraceError('there is no "custom_id"; give each row its own')
    given = checked_body(row.fields).items()
    own = {name: value for name, value in given if value is not None and name not in _STREAMING_FIELDS}
    flags, target = _flags_as_fields(row, defaults), core.target
    flags = {name: value for name, value in flags.items() if own.keys().isdisjoint(_OTHER_NAMES.get(name, ()))}

    if endpoint_of(row.fields) == "chat":
        prepared = prepare(parse_body(ChatBody, _chat_fields(own, flags, defaults)), core)
    else:
        prepared = prepare(parse_body(CompletionBody, flags | own), core)
    replies = replies_for(prepared, target.name, target.tokenizer)
    return Task(row, prepared.requests, lambda chunks: response_fields(row.id, row.digest, 200, replies.whole(chunks)))


def api_failure(row: Row, error: Exception) -> dict[str, Any]:
    """Return the server's response to this error, with the row's place added to its message."""
    refusal = api_error_for(error) if isinstance(error, ApiError | SpecraceError) else ApiError(500, "")
    details = refusal.body["error"]
    cause = SpecraceError(str(details["message"])) if isinstance(error, ApiError) else error
    body = {"error": details | {"message": described(row, cause)}}
    return response_fields(row.id, row.digest, refusal.status, body)


def _flags_as_fields(row: Row, defaults: Defaults) -> dict[str, Any]:
    """Return the sampling flags that were given, as a body would spell them."""
    fields: dict[str, Any] = json.loads(json.dumps(defaults.given_for(row.id)))
    if "prediction" in fields:
        fields["prediction"] = {"type": "content", "content": fields["prediction"]}
    return fields


def _chat_fields(own: dict[str, Any], flags: dict[str, Any], defaults: Defaults) -> dict[str, Any]:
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
