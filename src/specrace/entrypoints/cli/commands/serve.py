"""`specrace serve`: a server for OpenAI's and Anthropic's clients, with a chat page."""

import ipaddress
import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from specrace.entrypoints.cli import console, interrupts
from specrace.entrypoints.cli.engine_options import ENGINE_FLAGS, MODEL_ARGUMENT, engine_config, load_engine
from specrace.entrypoints.cli.flags import Command, Flag
from specrace.errors import SpecraceError
from specrace.utils.checks import Real, Whole, invalid_value
from specrace.utils.extras import require_extra

_KEY_VARIABLE = "SPECRACE_API_KEY"
_TIMEOUT_HELP = "The seconds that a client may take to send, or pause in reading."
_server = partial(Flag, section="Server")
_SERVER_FLAGS = [
    Flag("--host", "ADDRESS", "Where to listen; 0.0.0.0 is all.", default="127.0.0.1"),
    Flag("--port", Whole(0, 65535), "The port; 0 picks a free one.", default=8000),
    Flag("--api-key", "KEY", f"A key that clients may send, or {_KEY_VARIABLE}. Repeatable.", multiple=True),
    _server("--served-model-name", "NAME", "What clients call the model.", unset="its own name"),
    _server("--allow-host", "NAME", "Answer to this name without a key, or * for all. Repeatable.", multiple=True),
    _server("--allow-origin", "URL", "Let pages from there call it (CORS), or * for all. Repeatable.", multiple=True),
    _server("--max-queue", Whole(0), "The most replies that may wait, for each key.", default=256),
    _server("--drain-seconds", Whole(0), "How long open requests get after SIGTERM.", default=600),
    _server("--client-timeout", Real(0, above=True), _TIMEOUT_HELP, default=60),
    _server("--buffer-mb", Whole(1), "Memory for replies, until clients have read them.", default=256),
]


@click.command(cls=Command, params=[MODEL_ARGUMENT, *ENGINE_FLAGS, *_SERVER_FLAGS])
def serve(
    host: str,
    port: int,
    api_key: tuple[str, ...],
    served_model_name: str | None,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    max_queue: int,
    drain_seconds: int,
    client_timeout: float,
    buffer_mb: int,
    **flags: Any,
) -> None:
    """Serve a model to OpenAI's and Anthropic's clients, and browsers."""
    engine = engine_config(flags)
    for package in ("fastapi", "uvicorn", "prometheus_client", "llguidance"):
        require_extra("serve", package, "serve")
    if engine.tree.startswith("optimal:") and engine.acceptance is None:
        raise SpecraceError("calibrating optimal:K for each new temperature would stall all clients; add --acceptance")
    api_keys = api_key or os.environ.get(_KEY_VARIABLE, "").splitlines()
    if not all(key.strip() == key != "" and key.isascii() and key.isprintable() for key in api_keys):
        raise SpecraceError("the API key could not be sent in a header; use printable ASCII, with no space at an end")
    with interrupts.exiting_at_once():
        from specrace.entrypoints.server import app, http_server, middleware
    for allowed in allow_host:
        if not middleware.host_name(allowed):
            raise invalid_value("--allow-host", allowed, "the name or the address of a host")

    with http_server.bound_socket(host, port) as bound:
        core, name = load_engine(engine), served_model_name or _public_name(engine.model)
        is_loopback = ipaddress.ip_address(bound.getsockname()[0]).is_loopback
        if not api_keys and not is_loopback:
            console.say(f"Anyone who can reach this machine can use the server; set --api-key or {_KEY_VARIABLE}")
        hosts = [host, *allow_host] if is_loopback else ["*"]
        config = app.ServerConfig(
            name=name,
            other_name=None if served_model_name else engine.model,
            access=middleware.Access(api_keys, hosts, allow_origin),
            max_queue=max_queue,
            max_reply_bytes=buffer_mb * 10**6,
            timeout_s=client_timeout,
            log=console.say_unless_blocked,
        )
        deadline = middleware.DrainDeadline()
        served = app.make_app(core, config, deadline)
        http_server.run(served, bound, name, deadline=deadline, drain_s=drain_seconds, timeout_s=client_timeout)


def _public_name(model: str) -> str:
    """Clients see a hub id as it is, and of a path only its last part."""
    from specrace.checkpoints import layout

    places = model, model.rpartition(":")[0]  # A folder may be followed by a quantisation.
    is_path = any(place and layout.expanded(place).exists() for place in places)
    return Path(os.path.normpath(layout.expanded(model).absolute())).name if is_path else model
