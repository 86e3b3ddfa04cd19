"""The server as a process: its socket, and how it ends."""

import asyncio
import logging
import os
import signal
import socket
import threading
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from specrace.entrypoints.server.connections import Connection, accept_connections
from specrace.entrypoints.server.drain import DrainDeadline
from specrace.errors import SpecraceError

_log = logging.getLogger("specrace")
_FLUSH_S = 2  # after the drain deadline, for clients to take their errors
_EXIT_S = 3  # after the drain deadline, for threads to finish what they are computing


def bound_socket(host: str, port: int) -> socket.socket:
    """Bound before the model loads, so that a port in use is reported at once. It listens only once it is served."""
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
    """Until SIGTERM or Ctrl-C. It then takes no more connections, and gives its requests `drain_s` to finish."""
    host, port = bound.getsockname()[:2]
    # At the level of warnings, any client could fill the log by sending malformed requests.
    config = uvicorn.Config(app, log_level="error", server_header=False, ws="none")
    server = _Server(config, bound, deadline, drain_s, timeout_s)
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again at the end, which would be a failure
    bound.listen(config.backlog)
    _log.info("Serving %s at http://%s:%d/v1", name, f"[{host}]" if ":" in host else host, port)
    server.run(sockets=[])  # it accepts connections itself


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, listener: socket.socket, deadline: DrainDeadline, drain_s: float, timeout_s: float
    ) -> None:
        super().__init__(config)
        self._listener = listener
        self._deadline = deadline
        self._drain_s = drain_s
        self._timeout_s = timeout_s
        self._connections: set[Connection] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        arguments = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        self._accepting = asyncio.create_task(
            accept_connections(
                self._listener, lambda: Connection(self._connections, self._timeout_s, **arguments), self._connections
            )
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            self._drain_s = 0  # a second Ctrl-C brings the deadline forward
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        enforcing = asyncio.create_task(self._enforce_deadline())
        await super().shutdown(sockets)  # waits for the open requests, and then for the engine's thread
        enforcing.cancel()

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
            connection.limit_unsent_bytes(2**30)  # the kernel goes on sending after the process has ended
        await asyncio.sleep(_FLUSH_S)
        for connection in list(self._connections):
            connection.transport.abort()
