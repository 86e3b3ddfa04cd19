"""Reads messages from a terminal with prompt_toolkit, which brings editing, history and completion."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from specrace.entrypoints.cli import console

FENCE = '"""'  # A message that starts with this goes on until it ends with it.


def typed_messages(commands: Sequence[str]) -> Iterator[str]:
    """Yield each message until Ctrl-D. Ctrl-C clears a half-typed one, and twice on an empty line it is raised."""
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation=". ",
        history=_history(),
        key_bindings=_keys(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=create_output(always_prefer_tty=True),  # If stdout is a file, it gets only the replies.
    )
    was_warned = False
    while True:
        try:
            text = session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            is_empty = not session.default_buffer.text
            if is_empty and was_warned:
                raise
            if was_warned := is_empty:
                console.say("To leave, press Ctrl-C again or Ctrl-D, or type /bye")
        else:
            was_warned = False
            yield text


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send_unless_fenced(event: KeyPressEvent) -> None:
        text = event.current_buffer.text.strip()
        if text.count(FENCE) == 1 and text.startswith((FENCE, f"/system {FENCE}")):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def start_a_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _history() -> History:
    """The history lasts across chats, in a file that only its owner can read."""
    folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    path = Path(os.environ.get("SPECRACE_HISTORY") or Path(folder, "specrace", "chat_history"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        console.say(f"The history is not saved, because {path} cannot be written ({error.strerror})")
        return InMemoryHistory()
    return FileHistory(path)
