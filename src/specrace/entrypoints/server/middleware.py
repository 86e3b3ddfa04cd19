"""What surrounds every request: the rules of access, the body's limits, the shutdown deadline and the log."""

import asyncio
import hashlib
import hmac
import ipaddress
import re
import time
from collections.abc import AsyncIterator, Callable, Container, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError, is_ollama
from specrace.outputs import Stats

ACCOUNT_KEY = "specrace.account"  # Under this key of its scope, a request has the account of its API key.
BODY_KEY = "specrace.body"  # Under this key of its scope, a request has its whole body.
STATS_KEY = "specrace.stats"  # Under this key of its scope, a request for text leaves the Stats of each choice.
_CHAT_PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat", "/tokenize")


class Access:
    """Who may use the server: the holders of its API keys or, if it has none, the programs on this machine.

    Any web page can make a browser send requests to a loopback address. A page can also point its own domain at that
    address, and is then allowed to read the replies (DNS rebinding). The browser still names the page in the `Host` or
    the `Origin` header, so a server without a key refuses names that it does not know.
    """

    def __init__(self, api_keys: Sequence[str], hosts: Sequence[str], origins: Sequence[str]) -> None:
        """Beside loopback, a server without keys answers to these hosts and origins. "*" stands for all."""
        self.origins = origins
        self._key_digests = [_digest(key.encode()) for key in api_keys]
        self._hosts = {host_name(host) for host in hosts}

    def account(self, headers: Headers) -> str:
        """Return a name for the request's API key, which is empty if the server has none."""
        if not self._key_digests:
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""):
            given = _digest(key.strip().encode("latin-1"))
            if any(hmac.compare_digest(given, digest) for digest in self._key_digests):
                return given
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key: KEY"
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def check_site(self, headers: Headers) -> None:
        """Refuse what a foreign web page may have sent. Such a page has no key, so a server with keys is safe."""
        if self._key_digests:
            return
        if not self._knows(headers.get("host", "localhost")):
            message = "the Host header names another machine; start the server with --allow-host NAME, or with a key"
            raise ApiError(403, message, code="host_not_allowed")
        origin = headers.get("origin")
        if origin is not None and not self._knows(origin) and {origin, "*"}.isdisjoint(self.origins):
            remedy = "start the server with --allow-origin URL for that page, or --allow-host NAME for a proxy"
            raise ApiError(403, f"the Origin header names another site; {remedy}", code="origin_not_allowed")

    def _knows(self, address: str) -> bool:
        host = host_name(address)
        with suppress(ValueError):
            if ipaddress.ip_address(host).is_loopback:
                return True
        return host == "localhost" or not self._hosts.isdisjoint([host, "*"])


def host_name(address: str) -> str:
    """Return the host of a URL, or of a name with or without a port. It is empty if the address is malformed."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(address))
    with suppress(ValueError):
        return (urlsplit(address if "//" in address else f"//{address}").hostname or "").removesuffix(".")
    return ""


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()  # Comparing digests keeps even the key's length from showing in the time.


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


@dataclass
class AdmissionMiddleware:
    """Checks who is asking, and reads the whole body within the limits on its size and time."""

    app: ASGIApp
    access: Access
    open_paths: Container[str]  # These paths need no key.
    timeout_s: float
    deadline: DrainDeadline
    _num_body_bytes: int = field(default=0, init=False)  # The bodies of all open requests.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        body = scope[BODY_KEY] = bytearray()
        try:
            self.access.check_site(request.headers)
            if scope["path"] not in self.open_paths:
                scope[ACCOUNT_KEY] = self.access.account(request.headers)
            async with self.deadline.enforced():
                await self._read_into(body, request)
        except ClientDisconnect:
            return None
        except ApiError as error:
            await error.response(scope)(scope, receive, send)
        else:
            await self.app(scope, receive, send)
        finally:
            self._num_body_bytes -= len(body)
            body.clear()  # An idle connection keeps the scope of its last request.

    async def _read_into(self, body: bytearray, request: Request) -> None:
        max_bytes = limits.BODY_WITH_MEDIA_BYTES if request.scope["path"].startswith(_CHAT_PATHS) else limits.BODY_BYTES
        too_large = f"the body is larger than {max_bytes} bytes; send less"
        if int(request.headers.get("content-length", 0)) > max_bytes:
            raise ApiError(413, too_large)
        try:
            async with asyncio.timeout(self.timeout_s):
                async for piece in request.stream():
                    body += piece
                    self._num_body_bytes += len(piece)
                    if piece and self._num_body_bytes > limits.ALL_BODIES_BYTES:
                        raise ApiError.busy("the bodies of open requests have reached the server's memory limit")
                    if len(body) > max_bytes:
                        raise ApiError(413, too_large)
        except TimeoutError:
            raise ApiError(408, f"the body took over {self.timeout_s:g} seconds to arrive; send it again") from None
        # A browser lets any web page post some other types to a local server, with no CORS preflight. It always adds an
        # Origin to a POST, so the curl commands in Ollama's manual, which name no type, can be told from those.
        if is_ollama(request.scope) and "origin" not in request.headers:
            return
        if body and request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the body is not marked as JSON; send Content-Type: application/json")


@dataclass
class AccessLogMiddleware:
    """Writes a line for each request once it has ended, never with a prompt, a reply, a key or a query string."""

    app: ASGIApp
    write: Callable[[str], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started_s, status, is_whole = time.monotonic(), "-", False

        async def send_watched(message: Message) -> None:
            nonlocal status, is_whole
            status = str(message.get("status", status))
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self.app(scope, receive, send_watched)
        finally:
            # Whoever knows the id of a stored response may be able to read it, so that is left out.
            path = re.sub(r"resp_\w+", "ID", quote(scope["path"][:100], errors="replace"))
            client = (scope.get("client") or ["-"])[0]
            line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {client} {scope['method'][:20]} {path} {status}"
            outcome = f"{'in' if is_whole else 'broken off after'} {time.monotonic() - started_s:.3f} s"
            self.write(f"{line} {outcome}{_token_counts(scope.get(STATS_KEY, ()))}")


def _token_counts(all_stats: Sequence[Stats]) -> str:
    if not all_stats:
        return ""
    prompt, cached, new, calls = (
        sum(getattr(stats, name) for stats in all_stats)
        for name in ("prompt_tokens", "cached_tokens", "new_tokens", "target_calls")
    )
    return f": {prompt} prompt tokens ({cached} cached), {new} new tokens, {calls} target calls"
