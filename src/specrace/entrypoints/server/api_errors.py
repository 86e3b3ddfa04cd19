"""Errors in the shapes that OpenAI's, Anthropic's and Ollama's clients expect."""

import json
import logging
import re
import traceback
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from specrace.errors import ContextLengthError, InvalidValueError, MachineError, NonFiniteLogitsError, SpecraceError
from specrace.sampling.params import SAMPLING_FIELDS

# Responses are ASCII, as a client's lone surrogate may come back in an error, and some clients break lines at U+2028.
JSON_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_log = logging.getLogger("specrace")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


@dataclass(eq=False)
class ApiError(SpecraceError):
    """An HTTP status with a message."""

    status: int
    message: str
    _: KW_ONLY
    param: str | None = None  # The request's field that is at fault.
    code: str | None = None
    headers: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        super().__init__(self.message)

    @classmethod
    def busy(cls, cause: str) -> "ApiError":
        return cls(429, f"{cause}; try again shortly", code="queue_full", headers={"Retry-After": "1"})

    @classmethod
    def unsupported(cls, message: str, param: str) -> "ApiError":
        return cls(400, message, param=param, code="unsupported_parameter")

    @property
    def body(self) -> dict[str, Any]:
        """The error as OpenAI's API reports it."""
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        opening = ""
        # Anthropic's clients recognise an overflow by these words, and Claude Code shortens the chat by these numbers.
        if self.code == "context_length_exceeded":
            opening = "prompt is too long: "
            if sizes := re.search(r"has (\d+) tokens, .* is (\d+) tokens", str(self)):
                num_tokens, limit = map(int, sizes.groups())
                opening += f"{max(num_tokens, limit + 1)} tokens > {limit} maximum; "  # The reply needs a token too.
        return {"type": "error", "error": {"type": kind, "message": f"{opening}{self}"}}

    @property
    def ollama_body(self) -> dict[str, Any]:
        return {"error": str(self)}

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """Return the error in another dialect's words. A message about a field starts with that field's path."""
        (path, space, rest), param = str(self).partition(" "), self.param
        for own, other in names.items():
            path, param = path.replace(own, other), param and param.replace(own, other)
        return replace(self, message=path + space + rest, param=param)

    def response(self, scope: Scope) -> Response:
        """Return the error in the dialect of this request."""
        is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
        body = self.ollama_body if is_ollama(scope) else self.anthropic_body if is_anthropic else self.body
        return Response(JSON_ENCODER.encode(body), self.status, self.headers, "application/json")


def is_ollama(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/api/"))


def api_error_for(error: Exception) -> ApiError:
    """Return what the client is told. A bug of ours is logged without its message, which might quote a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, NonFiniteLogitsError | MachineError):
        _log.error("A request failed: %s", error)
        return ApiError(500, str(error))
    if isinstance(error, SpecraceError):
        param = error.field if isinstance(error, InvalidValueError) and error.field in SAMPLING_FIELDS else None
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        return ApiError(400, str(error), param=param, code=code)
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("A request failed with %s at\n%s", type(error).__name__, frames)
    return ApiError(500, "the server failed on this request; its log says where")
