"""What a request must pass before its body is parsed: the rules of access, its limits and the shutdown deadline."""

import asyncio
from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.access import ACCOUNT_KEY, Access
from specrace.entrypoints.server.api_errors import ApiError

_CHAT_PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize")


class DrainDeadline:
    """When the server shuts down, open requests may go on until this expires."""

    def __init__(self) -> None:
        self._has_passed = False
        self._timeouts: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """When the deadline passes, interrupt the block and raise an ApiError from it."""
        try:
            async with asyncio.timeout(0 if self._has_passed else None) as timeout:
                self._timeouts.add(timeout)
                try:
                    yield
                finally:
                    self._timeouts.remove(timeout)
        except TimeoutError:
            if not timeout.expired():
                raise
            message = "the server shut down before this request was done; send it again"
            raise ApiError(503, message, code="server_shutting_down") from None

    def expire(self) -> None:
        if not self._has_passed:
            self._has_passed = True
            for timeout in self._timeouts:
                timeout.reschedule(0)


class AdmissionMiddleware:
    """Checks who is asking, and reads the whole body within the limits on its size and time."""

    def __init__(
        self, app: ASGIApp, access: Access, open_paths: Container[str], timeout_s: float, deadline: DrainDeadline
    ) -> None:
        """The `open_paths` need no key."""
        self._app = app
        self._open_paths = open_paths
        self._access = access
        self._timeout_s = timeout_s
        self._deadline = deadline
        self._num_body_bytes = 0  # This counts the bodies of all open requests.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        unread: list[Message] = []
        num_bytes = 0

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def receive_counted() -> Message:
            nonlocal num_bytes
            message = await receive()
            num_bytes += (size := len(message.get("body", b"")))
            self._num_body_bytes += size
            if size and self._num_body_bytes > limits.ALL_BODIES_BYTES:
                raise ApiError.busy("the bodies of open requests have reached the server's memory limit")
            return message

        try:
            self._access.check_site(headers)
            if scope["path"] not in self._open_paths:
                scope[ACCOUNT_KEY] = self._access.account(headers)
            max_bytes = limits.BODY_WITH_MEDIA_BYTES if scope["path"].startswith(_CHAT_PATHS) else limits.BODY_BYTES
            async with self._deadline.enforced():
                unread.append(await self._read_body(headers, receive_counted, max_bytes))
        except ApiError as error:
            await error.response(scope)(scope, receive, send)
        else:
            if unread[0]["type"] == "http.request":
                await self._app(scope, receive_again, send)
        finally:
            self._num_body_bytes -= num_bytes
        return None

    async def _read_body(self, headers: Headers, receive: Receive, max_bytes: int) -> Message:
        """Return one message with the whole body, or the message that the client has left."""
        too_large = f"the body is larger than {max_bytes} bytes; send less"
        if int(headers.get("content-length", 0)) > max_bytes:
            raise ApiError(413, too_large)
        body, has_more = bytearray(), True
        try:
            async with asyncio.timeout(self._timeout_s):
                while has_more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return message
                    body += message.get("body", b"")
                    has_more = message.get("more_body", False)
                    if len(body) > max_bytes:
                        raise ApiError(413, too_large)
        except TimeoutError:
            raise ApiError(408, f"the body took over {self._timeout_s:g} seconds to arrive; send it again") from None
        # A browser lets any web page post some other types to a local server, with no CORS preflight.
        if body and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the body is not marked as JSON; send Content-Type: application/json")
        return {"type": "http.request", "body": bytes(body)}
