"""The shapes of OpenAI's Batch API: a row that wraps a request's body, and the row that answers it.

This module needs no extra, so that any job can recognise such rows. `api_requests` does the work for them.
"""

from collections.abc import Mapping
from typing import Any, Literal

from specrace.entrypoints.batch.digests import digest
from specrace.errors import SpecraceError
from specrace.utils.checks import invalid_value

Endpoint = Literal["chat", "completions"]


def is_api_row(fields: Mapping[str, Any]) -> bool:
    return "prompt" not in fields and "messages" not in fields and ("custom_id" in fields or "body" in fields)


def endpoint_of(fields: Mapping[str, Any]) -> Endpoint | None:
    """Only the end of the url counts, since Azure's has no /v1 and some tools write the host too."""
    path = str(fields.get("url")).strip().rstrip("/").lower()
    return "chat" if path.endswith("chat/completions") else "completions" if path.endswith("/completions") else None


def checked_body(fields: Mapping[str, Any]) -> dict[str, Any]:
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


def response_fields(custom_id: int | str, input_digest: str, status: int, body: Mapping[str, Any]) -> dict[str, Any]:
    """A failure is reported both in the response and in `error`, because clients look in either."""
    unique, error = digest([custom_id, input_digest]), body.get("error")
    return {
        "id": f"batch_req_{unique}",
        "custom_id": custom_id,
        "response": {"status_code": status, "request_id": f"req_{unique}", "body": body},
        "error": error and {"code": error["code"] or error["type"], "message": error["message"]},
    }
