"""Failures in the shape that OpenAI's clients expect."""

import logging
import traceback
from collections.abc import Mapping

from starlette.responses import Response

from specrace.entrypoints.server.encoding import encoded
from specrace.errors import ContextLengthError, NonFiniteLogitsError, OutOfMemoryError, SpecraceError

_log = logging.getLogger("specrace")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        self._headers = headers

    @classmethod
    def busy(cls, cause: str) -> "ApiError":
        return cls(429, f"{cause}; try again shortly", code="queue_full", headers={"Retry-After": "1"})

    def response(self) -> Response:
        return Response(encoded(self.body), self.status, self._headers, "application/json")


def api_error_for(error: Exception) -> ApiError:
    """What the client is told. Faults of ours are logged without their message, which might quote a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, NonFiniteLogitsError | OutOfMemoryError):
        _log.error("A request failed: %s", error)
        return ApiError(500, str(error))
    if isinstance(error, SpecraceError):
        is_too_long = isinstance(error, ContextLengthError)
        return ApiError(400, str(error), code="context_length_exceeded" if is_too_long else None)
    _log.error(
        "A request failed with %s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return ApiError(500, "the server failed on this request; its log says where")
