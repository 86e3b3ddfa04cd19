"""The list of commands, and what each way of failing looks like to the user."""

import signal
from collections.abc import Sequence
from typing import Annotated

import typer

from specrace.entrypoints.cli import console
from specrace.entrypoints.cli.commands.analyze import analyze
from specrace.entrypoints.cli.commands.audit import audit
from specrace.entrypoints.cli.commands.batch import batch
from specrace.entrypoints.cli.commands.bench import bench
from specrace.entrypoints.cli.commands.chat import chat
from specrace.entrypoints.cli.commands.generate import generate
from specrace.entrypoints.cli.commands.models import models
from specrace.entrypoints.cli.commands.run import run as run_model
from specrace.entrypoints.cli.commands.serve import serve
from specrace.entrypoints.cli.help_pages import Command, Group
from specrace.entrypoints.cli.model_argument import with_model_argument
from specrace.entrypoints.cli.option_groups import switch, with_option_groups
from specrace.errors import SpecraceError

_EXAMPLES = "Examples: specrace run HuggingFaceTB/SmolLM2-360M-Instruct, or specrace serve model.gguf"

app = typer.Typer(
    cls=Group, add_completion=False, context_settings={"help_option_names": ["-h", "--help"]}, epilog=_EXAMPLES
)
for command in (run_model, serve, chat, generate, batch, bench, analyze, audit):
    flattened = with_option_groups(command)
    # The arguments of these two are a prompt and a file.
    app.command(cls=Command)(flattened if command in (generate, batch) else with_model_argument(flattened))
app.add_typer(models, name="models")


def _show_version(wanted: bool) -> None:
    if not wanted:
        return
    from importlib import metadata

    try:
        version = metadata.version("specrace")
    except metadata.PackageNotFoundError:
        version = "(not installed, so of no known version)"
    console.write(f"specrace {version}\n")
    raise typer.Exit


@app.callback()
def specrace(
    version: Annotated[
        bool, switch("--version", "Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Lossless speculative decoding: the drafter changes the speed, never the text."""


def _usage_hint(args: Sequence[str], error: typer.TyperException) -> str:
    """Return advice for the mistakes that users of other engines make."""
    first, message = args[0], error.format_message()
    if first in ("pull", "list", "ls", "rm"):
        return f"; try `specrace models {first}`"
    if first.startswith(("-m", "--model")) or (not first.startswith("-") and any(mark in first for mark in "/.:")):
        return "; the command comes first, as in `specrace run MODEL` or `specrace serve --model MODEL`"
    if "unexpected extra argument" in message and first in ("generate", "batch"):
        return "; name the model with --model" + (", and put the prompt in quotes" if first == "generate" else "")
    return "; put the prompt in quotes" if "unexpected extra argument" in message and first == "run" else ""


def run(args: Sequence[str]) -> int:
    """Run a command line and return its exit status. KeyboardInterrupt passes through."""
    # Calling `app` would leave the errors to typer, which draws a box of several lines around them.
    commands = typer.main.get_command(app)
    try:
        with console.showing_log(), commands.make_context("specrace", list(args) or ["--help"]) as context:
            commands.invoke(context)
    except typer.Exit as early:
        return early.exit_code
    except typer.TyperException as error:
        console.error(f"{error.format_message().removesuffix('.')}{_usage_hint(args, error)} (see --help)")
        return error.exit_code
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (SpecraceError, OSError) as error:
        console.error(str(error))
        return 1
    except MemoryError:
        console.error("out of memory; try a shorter prompt, or --weights q4")
        return 1
    return 0
