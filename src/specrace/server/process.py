"""The server as a process: its socket, and how it ends."""

import logging
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from specrace.errors import SpecraceError
from specrace.server import limits

_log = logging.getLogger("specrace")


def bound_socket(host: str, port: int) -> socket.socket:
    """Bound before the model loads, so that a port in use is reported at once. It listens only once it is served."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # or closing would wait for ever on a client that has stopped reading
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.SILENCE_S)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise SpecraceError(f"cannot listen on {host}, port {port} ({error}); change --host or --port") from None
    return bound


def run(app: ASGIApp, bound: socket.socket, name: str, drain_s: int) -> None:
    """Until SIGTERM or Ctrl-C. It then takes no more connections, and finishes the requests that it has."""
    host, port = bound.getsockname()[:2]
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=drain_s, server_header=False, ws="none")
    server = uvicorn.Server(config)
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again at the end, which would be a failure
    bound.listen(config.backlog)
    _log.info("Serving %s at http://%s:%d/v1", name, f"[{host}]" if ":" in host else host, port)
    server.run([bound])
