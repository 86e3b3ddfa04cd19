"""`specrace serve`: a server for OpenAI's and Anthropic's clients, with a chat page."""

import ipaddress
import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from specrace.entrypoints.cli import console, interrupts
from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.errors import SpecraceError
from specrace.utils.checks import check_float, check_int, invalid_value
from specrace.utils.extras import require_extra

_option = partial(typer.Option, rich_help_panel="Server")
_KEY_VARIABLE = "SPECRACE_API_KEY"


def serve(
    *,
    host: Annotated[str, _option(metavar="ADDRESS", help="Where to listen; 0.0.0.0 is all.")] = "127.0.0.1",
    port: Annotated[int, _option(metavar="N", help="The port; 0 picks a free one.")] = 8000,
    served_model_name: Annotated[
        str | None, _option(metavar="NAME", help="What clients call the model.", show_default="its own name")
    ] = None,
    api_key: Annotated[
        list[str] | None, _option(metavar="KEY", help=f"A key that clients may send, or {_KEY_VARIABLE}. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, _option(metavar="NAME", help="Answer to this name without a key, or * for all. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _option(metavar="URL", help="Let pages from there call it (CORS), or * for all. Repeatable.")
    ] = None,
    max_queue: Annotated[int, _option(metavar="N", help="The most replies that may wait, for each key.")] = 256,
    drain_seconds: Annotated[int, _option(metavar="N", help="How long open requests get after SIGTERM.")] = 600,
    client_timeout: Annotated[
        float, _option(metavar="SECONDS", help="How long a client may take to send a request, or pause in reading.")
    ] = 60,
    buffer_mb: Annotated[int, _option(metavar="N", help="Memory for replies, until clients have read them.")] = 256,
    engine_options: EngineOptions,
) -> None:
    """Serve a model to OpenAI's and Anthropic's clients, and to a browser."""
    for package in ("fastapi", "uvicorn", "prometheus_client", "llguidance"):
        require_extra("serve", package, "serve")
    check_int("--port", port, 0, 65535)
    check_int("--max-queue", max_queue, 0)
    check_int("--drain-seconds", drain_seconds, 0)
    check_float("--client-timeout", client_timeout, 0, above=True)
    check_int("--buffer-mb", buffer_mb, 1)
    if engine_options.tree.startswith("optimal:") and engine_options.acceptance is None:
        raise SpecraceError("calibrating optimal:K for each new temperature would stall all clients; add --acceptance")
    api_keys = api_key or os.environ.get(_KEY_VARIABLE, "").splitlines()
    if not all(key.strip() == key != "" and key.isascii() and key.isprintable() for key in api_keys):
        raise SpecraceError("the API key could not be sent in a header; use printable ASCII, with no space at an end")
    with interrupts.exiting_at_once():
        from specrace.entrypoints.server import access, http_server, middleware, routes, service
    for allowed in allow_host or []:
        if not access.host_name(allowed):
            raise invalid_value("--allow-host", allowed, "the name or the address of a host")

    with http_server.bound_socket(host, port) as bound:
        core, name = engine_options.load(), served_model_name or _public_name(engine_options.model)
        is_loopback = ipaddress.ip_address(bound.getsockname()[0]).is_loopback
        if not api_keys and not is_loopback:
            console.say(f"Anyone who can reach this machine can use the server; set --api-key or {_KEY_VARIABLE}")
        hosts = [host, *(allow_host or [])] if is_loopback else ["*"]
        config = service.ServerConfig(
            name=name,
            other_name=None if served_model_name else engine_options.model,
            access=access.Access(api_keys, hosts, allow_origin or []),
            max_queue=max_queue,
            max_reply_bytes=buffer_mb * 10**6,
            timeout_s=client_timeout,
            log=console.say_unless_blocked,
        )
        deadline = middleware.DrainDeadline()
        served = routes.make_app(core, config, deadline)
        http_server.run(served, bound, name, deadline=deadline, drain_s=drain_seconds, timeout_s=client_timeout)


def _public_name(model: str) -> str:
    """Clients see a hub id as it is, and of a path only its last part."""
    from specrace.checkpoints import layout

    places = model, model.rpartition(":")[0]  # A folder may be followed by a quantisation.
    is_path = any(place and layout.expanded(place).exists() for place in places)
    return Path(os.path.normpath(layout.expanded(model).absolute())).name if is_path else model
