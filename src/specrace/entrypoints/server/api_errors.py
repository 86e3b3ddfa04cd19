"""Errors in the shape that OpenAI's clients expect."""

import json
import logging
import traceback
from collections.abc import Mapping

from starlette.responses import Response

from specrace.errors import ContextLengthError, InvalidValueError, NonFiniteLogitsError, OutOfMemoryError, SpecraceError
from specrace.sampling.params import SAMPLING_FIELDS

# Responses are ASCII, as a client's lone surrogate may come back in an error, and some clients break lines at U+2028.
JSON_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_log = logging.getLogger("specrace")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(SpecraceError):
    """An HTTP status with OpenAI's error object. `param` names the request's field that is at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        self._headers = headers

    @classmethod
    def busy(cls, cause: str) -> "ApiError":
        return cls(429, f"{cause}; try again shortly", code="queue_full", headers={"Retry-After": "1"})

    def response(self) -> Response:
        return Response(JSON_ENCODER.encode(self.body), self.status, self._headers, "application/json")


def api_error_for(error: Exception) -> ApiError:
    """Return what the client is told. A bug of ours is logged without its message, which might quote a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, NonFiniteLogitsError | OutOfMemoryError):
        _log.error("A request failed: %s", error)
        return ApiError(500, str(error))
    if isinstance(error, SpecraceError):
        param = error.name if isinstance(error, InvalidValueError) and error.name in SAMPLING_FIELDS else None
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        return ApiError(400, str(error), param=param, code=code)
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("A request failed with %s at\n%s", type(error).__name__, frames)
    return ApiError(500, "the server failed on this request; its log says where")
