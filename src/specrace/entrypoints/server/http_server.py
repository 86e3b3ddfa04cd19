"""Runs the app under uvicorn: the listening socket, limits on connections, and shutting down.

uvicorn leaves it to a proxy to limit how many connections are open and how long each may idle, so that is done here.
"""

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.middleware import DrainDeadline
from specrace.errors import SpecraceError

_log = logging.getLogger("specrace")
_FLUSH_S = 2  # After the drain deadline, clients have this long to take their errors.
_EXIT_S = 3  # After the drain deadline, threads have this long to finish what they are computing.
# By default the kernel takes megabytes that it cannot yet send. They would count against no bound, and a slow reader
# would seem to take nothing for minutes.
_UNSENT_BYTES = 2**15
# A client's kernel may buffer megabytes too, and says nothing until much of that has been read. So a client is given
# the time to read what it was sent at this pace, which is 8 KB a second by default.
_BYTES_PER_TIMEOUT = 480_000
_MAX_TIMEOUTS = 10
_EVICTABLE_AFTER_S = 1.0  # A new connection has this long to send its request, however many others wait.
_RETRY_S = 0.05


def bound_socket(host: str, port: int) -> socket.socket:
    """Call this before the model loads, so that a port in use is reported at once. `run` starts listening on it."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise SpecraceError(f"cannot listen on {host}, port {port} ({error}); change --host or --port") from None
    return bound


def run(
    app: ASGIApp, bound: socket.socket, name: str, *, deadline: DrainDeadline, drain_s: float, timeout_s: float
) -> None:
    """Serve until SIGTERM or Ctrl-C. Then take no more connections, and give open requests `drain_s` to finish."""
    host, port = bound.getsockname()[:2]
    # At the level of warnings, any client could fill the log by sending malformed requests.
    config = uvicorn.Config(app, log_level="error", server_header=False, ws="none")
    server = _Server(config, bound, deadline, drain_s, timeout_s)
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again at the end, which would kill us.
    bound.listen(config.backlog)
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    _log.info("Serving %s at %s/v1", name, address)  # Scripts take the URL from the end of this line.
    _log.info("The chat page is at %s/", address)
    server.run(sockets=[])  # `_accept_connections` takes the place of uvicorn's listening.


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, listener: socket.socket, deadline: DrainDeadline, drain_s: float, timeout_s: float
    ) -> None:
        super().__init__(config)
        self._listener = listener
        self._deadline = deadline
        self._drain_s = drain_s
        self._timeout_s = timeout_s
        self._connections = cast(set[Connection], self.server_state.connections)  # uvicorn keeps the set up to date.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._accepting = asyncio.create_task(self._accept_connections())

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            self._drain_s = 0  # A second Ctrl-C brings the deadline forward.
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        enforcing = asyncio.create_task(self._enforce_deadline())
        await super().shutdown(sockets)  # This waits for the open requests, and then for the engine's thread.
        enforcing.cancel()

    async def _accept_connections(self) -> None:
        """Accept until cancelled. asyncio's own server would use up the descriptors, and then log each failed attempt.

        At the limit, the connection that has waited longest for its request is closed. If none is waiting, new clients
        stay in the kernel's queue.
        """
        loop, connections = asyncio.get_running_loop(), self._connections
        most = min(limits.CONNECTIONS, os.sysconf("SC_OPEN_MAX") * 3 // 4)  # The rest are left for files and devices.
        arguments = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        self._listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(self._listener)
                await loop.connect_accepted_socket(lambda: Connection(self._timeout_s, **arguments), client)
            except OSError:  # The client has left already, or the descriptors have run out after all.
                await asyncio.sleep(_RETRY_S)
            while len(connections) > most:
                await asyncio.sleep(0 if _evict_one(connections) else _RETRY_S)

    async def _enforce_deadline(self) -> None:
        loop = asyncio.get_running_loop()
        started = loop.time()
        while loop.time() < started + self._drain_s:
            await asyncio.sleep(0.1)
        last_resort = threading.Timer(_EXIT_S, os._exit, [0])
        last_resort.daemon = True
        last_resort.start()
        self._deadline.expire()
        for connection in self._connections:
            connection.limit_unsent_bytes(2**30)  # The kernel goes on sending after the process has ended.
        await asyncio.sleep(_FLUSH_S)
        for connection in list(self._connections):
            connection.transport.abort()


class Connection(H11Protocol):
    """Extends uvicorn's HTTP/1.1 protocol with time-outs for a client's headers, and for its reading of a response."""

    def __init__(self, timeout_s: float, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self.awaited_since: float | None = None  # It is None once the request has arrived in full.
        self._timeout_s = timeout_s
        self._read_by = 0.0  # By this time, a client at the slowest pace will have read all that it was sent.
        self._num_requests = 0  # With pipelining, one may start just before the previous one returns.
        self._headers_timer: asyncio.TimerHandle | None = None
        self._reader_timer: asyncio.TimerHandle | None = None
        self._inner_app, self.app = self.app, self._serve_request

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.limit_unsent_bytes(_UNSENT_BYTES)
        transport.set_write_buffer_limits(0)  # Writing is then paused exactly while the kernel takes no more.
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._headers_timer)
        _cancel(self._reader_timer)

    def pause_writing(self) -> None:
        super().pause_writing()
        delay_s = max(self._timeout_s, self._read_by - time.monotonic())
        self._reader_timer = asyncio.get_running_loop().call_later(delay_s, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._reader_timer)

    def limit_unsent_bytes(self, num_bytes: int) -> None:
        with suppress(OSError):  # The connection may just have been closed.
            self.transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, num_bytes)

    def _await_request(self) -> None:
        self.awaited_since = time.monotonic()
        delay_s = min(limits.HEADERS_S, self._timeout_s)
        # Unlike abort, close first sends what is left of the previous response.
        self._headers_timer = asyncio.get_running_loop().call_later(delay_s, self.transport.close)

    async def _serve_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_watched() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                self.awaited_since = None
            return message

        async def send_watched(message: Message) -> None:
            await send(message)
            now = time.monotonic()
            reading_s = self._timeout_s * len(message.get("body", b"")) / _BYTES_PER_TIMEOUT
            self._read_by = min(max(self._read_by, now) + reading_s, now + _MAX_TIMEOUTS * self._timeout_s)

        _cancel(self._headers_timer)
        self._num_requests += 1
        try:
            await self._inner_app(scope, receive_watched, send_watched)
        except ConnectionAbortedError:
            self.transport.abort()
            await receive()  # Once we have received the disconnect, uvicorn does not log the unfinished response.
        finally:
            self._num_requests -= 1
            if not self._num_requests and not self.transport.is_closing():
                self._await_request()


def _evict_one(connections: set[Connection]) -> bool:
    latest = time.monotonic() - _EVICTABLE_AFTER_S
    overdue = {
        each: each.awaited_since
        for each in connections
        if each.awaited_since is not None and each.awaited_since < latest and not each.transport.get_write_buffer_size()
    }
    if overdue:
        min(overdue, key=overdue.__getitem__).transport.abort()
    return bool(overdue)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
