"""Limits on connections, which uvicorn leaves to a proxy: how many are open, and how long each may do nothing."""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from specrace.entrypoints.server import limits

# By default the kernel takes megabytes that it cannot yet send. They would count against no bound, and a slow reader
# would seem to take nothing for minutes.
_UNSENT_BYTES = 2**15
# A client's kernel may buffer megabytes too, and says nothing until much of that has been read. So a client is given
# the time to read what it was sent at this pace, which is 8 KB a second by default.
_BYTES_PER_TIMEOUT = 480_000
_MAX_TIMEOUTS = 10
_EVICTABLE_AFTER_S = 1.0  # a new connection has this long to send its request, however many others wait
_RETRY_S = 0.05


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1 protocol, with time-outs for sending headers and for taking a part of the response."""

    def __init__(self, open_connections: set["Connection"], timeout_s: float, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self.awaited_since: float | None = None  # set until the next request has arrived in full
        self._open_connections = open_connections
        self._timeout_s = timeout_s
        self._read_by = 0.0  # when a client at the slowest pace will have read all that it was sent
        self._num_requests = 0  # with pipelining, one may start just before the previous one returns
        self._headers_timer: asyncio.TimerHandle | None = None
        self._reader_timer: asyncio.TimerHandle | None = None
        self._inner_app, self.app = self.app, self._serve_request

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._open_connections.add(self)
        self.limit_unsent_bytes(_UNSENT_BYTES)
        transport.set_write_buffer_limits(0)  # so writing is paused exactly while the kernel takes no more
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._open_connections.discard(self)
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
        with suppress(OSError):  # the connection may just have been closed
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
            await receive()  # the disconnect, after which uvicorn does not report the unfinished response
        finally:
            self._num_requests -= 1
            if not self._num_requests and not self.transport.is_closing():
                self._await_request()


async def accept_connections(
    listener: socket.socket, make_connection: Callable[[], Connection], open_connections: set[Connection]
) -> None:
    """Accept until cancelled. asyncio's own server would use up the descriptors, and then log each failed attempt.

    At the limit, the connection whose request is longest overdue makes room. If there is none, new clients wait in the
    kernel's queue.
    """
    loop = asyncio.get_running_loop()
    most = min(limits.CONNECTIONS, os.sysconf("SC_OPEN_MAX") * 3 // 4)  # the rest are left for files and devices
    listener.setblocking(False)
    while True:
        try:
            client, _ = await loop.sock_accept(listener)
            await loop.connect_accepted_socket(make_connection, client)
        except OSError:  # the client has left already, or the descriptors have run out after all
            await asyncio.sleep(_RETRY_S)
        while len(open_connections) > most:
            await asyncio.sleep(0 if _evict_one(open_connections) else _RETRY_S)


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
