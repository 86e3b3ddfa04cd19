"""`specrace chat`: a conversation, from a keyboard or a pipe."""

import re
import sys

import typer

from specrace.entrypoints.cli import console, interrupts
from specrace.entrypoints.cli.chatting.conversation import Conversation
from specrace.entrypoints.cli.commands.generate import ShowDrafts
from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.entrypoints.cli.prompt_options import TemplateOptions
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import SpecraceError
from specrace.utils.user_files import read_lines

_KEYS = "/clear starts again, /exit or Ctrl-D ends the chat, and Ctrl-C stops a reply"


def chat(
    *,
    show_drafts: ShowDrafts = False,
    template: TemplateOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Chat with a model. From a pipe, each line is a message."""
    sampling.check_no_details()
    if sampling.prediction is not None:
        raise SpecraceError("--prediction suits only one reply; use `specrace generate`")
    params, core = sampling.params(), engine_options.load()
    template.check_against(core.target.tokenizer)
    messages, variables = template.opening_messages(), template.variables()
    conversation = Conversation(
        core=core, params=params, variables=variables, messages=messages, show_drafts=show_drafts
    )
    if not sys.stdin.isatty():
        return _chat_from_pipe(conversation)
    with interrupts.exiting_at_once():
        from specrace.entrypoints.cli.chatting.slash_commands import chat_at_terminal
    return chat_at_terminal(conversation)


def _chat_from_pipe(conversation: Conversation) -> None:
    """The lines may be anybody's text, so no command here reads or writes a file."""
    conversation.show_sampling()
    any_failed = False
    for line in read_lines(sys.stdin.buffer, console.STDIN):
        command = line.strip()
        if command == "/exit":
            break
        if command == "/clear":
            conversation.clear()
        elif re.fullmatch(r"/[a-z?]+", command):
            console.say(f"{command} was not sent; {_KEYS}")
        elif command:
            any_failed |= not conversation.answer(line)
    if any_failed:  # A person would have seen the error, but a script has only the status.
        raise typer.Exit(1)
