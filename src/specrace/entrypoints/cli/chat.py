"""`specrace chat`: a conversation.

Every turn sends the whole conversation. The engine recognises the part that it has read before, and reads the rest.
"""

import re
import sys
from collections.abc import Callable, Generator
from functools import partial

import typer

from specrace.entrypoints.cli import notices, output
from specrace.entrypoints.cli.chat_input import user_lines
from specrace.entrypoints.cli.engine_options import EngineOptions, tokenizer_of
from specrace.entrypoints.cli.prompt import typed_text
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.entrypoints.cli.template_options import Message, TemplateOptions
from specrace.errors import SpecraceError
from specrace.outputs import Chunk

_KEYS = "/clear starts again, /exit or Ctrl-D ends the chat, and Ctrl-C stops a reply"
Stream = Callable[[list[Message]], Generator[Chunk, None, None]]


def chat(
    *,
    show_drafts: output.ShowDrafts = False,
    template: TemplateOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Talk with a model, a line at a time."""
    sampling.check_no_details()
    if sampling.prediction is not None:
        raise SpecraceError("--prediction suits only one reply; use `specrace generate`")
    params, variables, opening = sampling.params(), template.variables(), template.opening_messages()
    engine = engine_options.load()
    template.check_against(tokenizer_of(engine))
    stream = partial(engine.stream, params=params, chat_template_kwargs=variables)
    if sys.stdin.isatty():
        notices.say(_KEYS)

    messages, any_failed = list(opening), False
    for line in user_lines():
        command = line.strip()
        if command == "/exit":
            break
        if command == "/clear":
            messages = list(opening)
            notices.say("The chat is cleared")
        elif re.fullmatch(r"/[a-z?]+", command):
            notices.say(_KEYS)
        elif command:
            try:
                messages += _take_turn(stream, messages, line, show_drafts=show_drafts)
            except output.OutputError:
                raise
            except SpecraceError as error:
                notices.error(f"{error}. The chat is as it was before this message; /clear starts again")
                any_failed = True
    if any_failed and not sys.stdin.isatty():  # a person has seen the error, but a script has only the status
        raise typer.Exit(1)


def _take_turn(stream: Stream, earlier: list[Message], line: str, *, show_drafts: bool) -> list[Message]:
    """Print the reply to `line`, and return the messages that the chat gains."""
    question = {"role": "user", "content": typed_text(line, "the message")}
    reply = output.Reply(show_drafts=show_drafts)
    try:
        notices.closing_line(reply.print(stream([*earlier, question])))
    except KeyboardInterrupt:
        notices.say("Stopped")
        if not reply.text:
            return []
    return [question, {"role": "assistant", "content": reply.text}]
