"""What a request must pass before its body is parsed: the key, and the limits on size and nesting."""

import asyncio
import hashlib
import hmac

import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specrace.server import limits
from specrace.server.errors import Refusal

_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key_digest = None if api_key is None else _digest(api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            if scope["path"] != "/health":
                self._check_key(headers.get("authorization", ""))
            body = await _read_body(headers, receive)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        if body is None:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)

    def _check_key(self, authorization: str) -> None:
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip().encode("latin-1") if scheme.lower() == "bearer" else b"")
        if self._key_digest is not None and not hmac.compare_digest(given, self._key_digest):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise Refusal(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()  # so that not even the key's length shows in the time


async def _read_body(headers: Headers, receive: Receive) -> bytes | None:
    """None if the client has left."""
    too_large = Refusal(413, f"the body is larger than {limits.BODY_BYTES} bytes; send less")
    if int(headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body, has_more = bytearray(), True
    try:
        async with asyncio.timeout(limits.SILENCE_S):
            while has_more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                body += message.get("body", b"")
                has_more = message.get("more_body", False)
                if len(body) > limits.BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"the body took over {limits.SILENCE_S} seconds to arrive; send it again") from None
    # A web page can post any other type to a local server without asking.
    if body and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "the body is not marked as JSON; send Content-Type: application/json")
    if _nesting(bytes(body)) > limits.NESTING:
        raise Refusal(400, f"the body is nested deeper than {limits.NESTING} levels; flatten it")
    return bytes(body)


def _nesting(body: bytes) -> int:
    codes = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quoted = np.logical_xor.accumulate(codes == ord('"'))
    return int(np.cumsum(_STEPS[codes] * ~is_quoted, dtype=np.int32).max(initial=0))
