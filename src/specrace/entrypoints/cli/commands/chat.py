"""`specrace chat`: a conversation, from a keyboard or a pipe.

Every turn sends the whole conversation. The engine finds the earlier turns in its prefix cache, and prefills the rest.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress

import typer

from specrace.entrypoints.cli import console
from specrace.entrypoints.cli.commands.generate import ShowDrafts
from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.entrypoints.cli.prompt_options import Message, TemplateOptions
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import SpecraceError
from specrace.structured.thinking import hides_thinking_tags
from specrace.utils.user_files import read_lines

_MARKER = "> "
_KEYS = "/clear starts again, /exit or Ctrl-D ends the chat, and Ctrl-C stops a reply"


def chat(
    *,
    show_drafts: ShowDrafts = False,
    template: TemplateOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Talk with a model, a line at a time."""
    sampling.check_no_details()
    if sampling.prediction is not None:
        raise SpecraceError("--prediction suits only one reply; use `specrace generate`")
    params, core = sampling.params(), engine_options.load()
    template.check_against(core.target.tokenizer)

    def take_turn(earlier: list[Message], line: str) -> list[Message]:
        """Print the reply to `line`, and return the messages that the chat gains."""
        question = {"role": "user", "content": console.typed_text(line, "the message")}
        reply = console.ReplyPrinter(show_drafts=show_drafts, by_parts=hides_thinking_tags(core.target.tokenizer))
        try:
            request = core.make_request([*earlier, question], params, template.variables())
            console.say_stats(reply.print(core.stream([request])))
        except KeyboardInterrupt:
            console.say("Stopped")
            if not reply.text:
                return []
        return [question, reply.message]

    if sys.stdin.isatty():
        console.say(_KEYS)

    messages, any_failed = template.opening_messages(), False
    for line in _typed_lines() if sys.stdin.isatty() else read_lines(sys.stdin.buffer, console.STDIN):
        command = line.strip()
        if command == "/exit":
            break
        if command == "/clear":
            messages = template.opening_messages()
            console.say("The chat is cleared")
        elif re.fullmatch(r"/[a-z?]+", command):
            console.say(_KEYS)
        elif command:
            try:
                messages += take_turn(messages, line)
            except console.OutputError:
                raise
            except SpecraceError as error:
                console.error(f"{error}. The chat is as it was before this message; /clear starts again")
                any_failed = True
    if any_failed and not sys.stdin.isatty():  # A person has seen the error, but a script has only the status.
        raise typer.Exit(1)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Some builds of Python lack it.
        import readline  # Importing it gives input() editing and history.

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines then make one message.
    with suppress(EOFError):
        while True:
            try:
                yield _ask()
            except (EOFError, KeyboardInterrupt):
                console.say("")  # The shell's prompt then starts on a line of its own.
                raise


def _ask() -> str:
    if sys.stdout.isatty():
        return input(_MARKER)
    # input() would put the marker among the replies.
    print(_MARKER, end="", file=sys.stderr, flush=True)
    return input()
