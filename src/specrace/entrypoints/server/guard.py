"""What a request must pass before its body is parsed: the key, and the limits on the body's size and time."""

import asyncio
import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.drain import DrainDeadline
from specrace.entrypoints.server.errors import ApiError


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, timeout_s: float, deadline: DrainDeadline) -> None:
        self._app = app
        self._key_digest = None if api_key is None else _digest(api_key.encode())
        self._timeout_s = timeout_s
        self._deadline = deadline
        self._num_body_bytes = 0  # of all open requests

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
                raise ApiError.busy("the open requests fill the server's memory")
            return message

        try:
            if scope["path"] != "/health":
                self._check_key(headers.get("authorization", ""))
            async with self._deadline.enforced():
                unread.append(await self._read_body(headers, receive_counted))
        except ApiError as refusal:
            await refusal.response()(scope, receive, send)
        else:
            if unread[0]["type"] == "http.request":
                await self._app(scope, receive_again, send)
        finally:
            self._num_body_bytes -= num_bytes
        return None

    def _check_key(self, authorization: str) -> None:
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip().encode("latin-1") if scheme.lower() == "bearer" else b"")
        if self._key_digest is not None and not hmac.compare_digest(given, self._key_digest):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    async def _read_body(self, headers: Headers, receive: Receive) -> Message:
        """Return one message with the whole body, or the message that the client has left."""
        too_large = f"the body is larger than {limits.BODY_BYTES} bytes; send less"
        if int(headers.get("content-length", 0)) > limits.BODY_BYTES:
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
                    if len(body) > limits.BODY_BYTES:
                        raise ApiError(413, too_large)
        except TimeoutError:
            raise ApiError(408, f"the body took over {self._timeout_s:g} seconds to arrive; send it again") from None
        # A web page can post any other type to a local server without asking.
        if body and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the body is not marked as JSON; send Content-Type: application/json")
        return {"type": "http.request", "body": bytes(body)}


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()  # so that not even the key's length shows in the time
