"""`specrace serve`: a server for OpenAI's, Anthropic's and Ollama's clients, with a chat page."""

import ipaddress
import os
from functools import partial
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from specrace.config import EngineConfig
from specrace.entrypoints.cli import console, interrupts
from specrace.entrypoints.cli.config_file import ConfigFile, usual_path
from specrace.entrypoints.cli.engine_options import DEFAULT_MODEL, ENGINE_FLAGS
from specrace.entrypoints.cli.flags import Command, Flag
from specrace.entrypoints.cli.request_options import TEMPLATE_FLAGS, sampling_flags
from specrace.errors import SpecraceError
from specrace.utils.checks import Real, Whole, invalid_value
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore

_KEY_VARIABLE = "SPECRACE_API_KEY"
_TIMEOUT_HELP = "The seconds that a client may take to send, or pause in reading."
_ALL_HELP = "Serve every downloaded model too, on demand. This is the default if no model is named."
_server = partial(Flag, section="Server")
_SERVER_FLAGS = [
    Flag("--host", "ADDRESS", "Where to listen; 0.0.0.0 is all.", default="127.0.0.1"),
    Flag("--port", Whole(0, 65535), "The port; 0 picks a free one.", default=8000),
    Flag("--api-key", "KEY", f"A key that clients may send, or {_KEY_VARIABLE}. Repeatable.", multiple=True),
    Flag("--config", "FILE", "A TOML file with any of these flags.", unset="config.toml in specrace's settings folder"),
    _server("--all-downloaded/--no-all-downloaded", None, _ALL_HELP, default=None),
    _server("--allow-host", "NAME", "Answer to this name without a key, or * for all. Repeatable.", multiple=True),
    _server("--allow-origin", "URL", "Let pages from there call it (CORS), or * for all. Repeatable.", multiple=True),
    _server("--max-queue", Whole(0), "The most replies that may wait, for each key.", default=256),
    _server("--drain-seconds", Whole(0), "How long open requests get after SIGTERM.", default=600),
    _server("--client-timeout", Real(0, above=True), _TIMEOUT_HELP, default=60),
    _server("--buffer-mb", Whole(1), "Memory for replies, until clients have read them.", default=256),
]
_MODEL_FLAGS = [
    click.Argument(["model_arguments"], nargs=-1, metavar="[MODEL]..."),
    Flag(
        "-m --model",
        "NAME",
        "A model to serve. Repeatable, and the first is the default.",
        multiple=True,
        unset=DEFAULT_MODEL,
    ),
    _server("--served-model-name", "NAME", "What clients see the first model as.", unset="its own name"),
    *(flag for flag in ENGINE_FLAGS if flag.name != "model"),
    *TEMPLATE_FLAGS,
    # Only a client can run a tool, so only a client may offer one.
    *(flag for flag in sampling_flags() if "tool" not in str(flag.name)),
]


@click.command(cls=Command, params=[*_MODEL_FLAGS, *_SERVER_FLAGS])
def serve(**flags: Any) -> None:
    """Serve models to OpenAI's, Anthropic's and Ollama's clients, and browsers.

    The sampling and template flags are defaults, for the requests that leave them out.
    """
    source_of = click.get_current_context().get_parameter_source
    typed = {name: value for name, value in flags.items() if source_of(name) is ParameterSource.COMMANDLINE}
    if names := list(dict.fromkeys([*flags["model"], *flags["model_arguments"]])):
        typed["model"] = names
    file = None
    if (path := flags["config"]) is not None or (path := usual_path()).exists():
        file = ConfigFile(path, {str(flag.name) for flag in _SERVER_FLAGS})
        console.say(f"Read the settings in {path}")
    from_variable = {"api_key": keys} if (keys := os.environ.get(_KEY_VARIABLE, "").splitlines()) else {}
    flags |= (file.common if file else {}) | from_variable | typed

    for package in ("fastapi", "uvicorn", "prometheus_client", "llguidance"):
        require_extra("serve", package, "serve")
    api_keys, host = flags["api_key"], flags["host"]
    if not all(key.strip() == key != "" and key.isascii() and key.isprintable() for key in api_keys):
        raise SpecraceError("the API key could not be sent in a header; use printable ASCII, with no space at an end")
    with interrupts.exiting_at_once():
        from specrace.entrypoints.cli.served_models import ServedModels
        from specrace.entrypoints.server import app, http_server, middleware
        from specrace.entrypoints.server.catalog import Catalog
        from specrace.entrypoints.server.pool import ModelPool
    for allowed in flags["allow_host"]:
        if not middleware.host_name(allowed):
            raise invalid_value("--allow-host", allowed, "the name or the address of a host")
    models = ServedModels(flags, typed, file)
    catalog, pool = Catalog([*models.named, *models.others], models.for_downloads), ModelPool(_load)

    with http_server.bound_socket(host, flags["port"]) as bound:
        pool.preload(catalog, len(models.named))
        is_loopback = ipaddress.ip_address(bound.getsockname()[0]).is_loopback
        if not api_keys and not is_loopback:
            console.say(f"Anyone who can reach this machine can use the server; set --api-key or {_KEY_VARIABLE}")
        hosts, timeout_s = [host, *flags["allow_host"]] if is_loopback else ["*"], flags["client_timeout"]
        config = app.ServerConfig(
            access=middleware.Access(api_keys, hosts, flags["allow_origin"]),
            max_queue=flags["max_queue"],
            max_reply_bytes=flags["buffer_mb"] * 10**6,
            timeout_s=timeout_s,
            log=console.say,
        )
        deadline = middleware.DrainDeadline()
        offered = [entry.name for entry in catalog.listed] + ["every downloaded model"] * bool(models.for_downloads)
        served, drain_s = app.make_app(catalog, pool, config, deadline), flags["drain_seconds"]
        with console.never_blocking():
            http_server.run(served, bound, ", ".join(offered), deadline=deadline, drain_s=drain_s, timeout_s=timeout_s)


def _load(config: EngineConfig) -> "EngineCore":
    from specrace.engine.core import EngineCore

    with console.load_progress() as progress:
        return EngineCore.load(config, progress, as_if_alone=True)
