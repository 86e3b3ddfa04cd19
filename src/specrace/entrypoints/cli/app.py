"""The list of commands, and what each way of failing looks like to the user."""

import re
import signal
from collections.abc import Sequence

import click

from specrace.entrypoints.cli import console
from specrace.entrypoints.cli.commands import batch, bench, devices, generate, models, serve, study, verify
from specrace.errors import SpecraceError
from specrace.utils.extras import release

_COMMANDS = [generate.run, generate.chat, generate.generate, serve.serve, batch.batch, models.models]
_COMMANDS += [verify.verify, devices.devices, bench.bench, study.analyze, study.audit]


def _show_version(context: click.Context, flag: click.Parameter, is_wanted: bool) -> None:
    if not is_wanted:
        return
    from specrace import _native

    console.write(f"specrace {release()} (arithmetic {_native.ARITHMETIC_VERSION})\n")
    context.exit()


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.option("--version", is_flag=True, is_eager=True, callback=_show_version, help="Show the version and exit.")
def specrace(version: None) -> None:
    """Lossless speculative decoding: the drafter changes the speed, never the text.

    \b
    Examples:
      specrace run HuggingFaceTB/SmolLM2-360M-Instruct
      specrace serve model.gguf
    """


def _usage_hint(first: str, message: str) -> str:
    """Return advice for the mistakes that users of other engines make. `first` is the command line's first word."""
    if first in ("pull", "list", "ls", "rm"):
        return f"; try `specrace models {first}`"
    if first.startswith(("-m", "--model")) or (not first.startswith("-") and any(mark in first for mark in "/.:")):
        return "; the command comes first, as in `specrace run MODEL` or `specrace serve --model MODEL`"
    if "unexpected extra argument" in message and first in ("generate", "batch"):
        return "; name the model with --model" + (", and put the prompt in quotes" if first == "generate" else "")
    return "; put the prompt in quotes" if "unexpected extra argument" in message and first == "run" else ""


def run(args: Sequence[str]) -> int:
    """Run a command line and return its exit status. KeyboardInterrupt passes through."""
    try:
        with console.showing_log(), specrace.make_context("specrace", list(args) or ["--help"]) as context:
            specrace.invoke(context)
    except click.exceptions.Exit as early:
        return early.exit_code
    except click.UsageError as error:
        message = error.format_message()
        if hint := _usage_hint(args[0], message):  # It replaces click's guess.
            message = re.sub(r" \(?(Did you mean|Possible options).*", "", message)
        console.error(f"{message.removesuffix('.')}{hint} (see --help)")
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
