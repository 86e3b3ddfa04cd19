"""A chat at a terminal, with its slash commands. prompt_toolkit brings editing, history and completion."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from specrace.entrypoints.cli import console, result_files
from specrace.entrypoints.cli.conversation import SETTINGS, Conversation
from specrace.errors import SpecraceError, errors_about
from specrace.tokenizer.messages import normalize_messages
from specrace.utils.user_files import json_or, read_json

FENCE = '"""'  # A message that starts with this goes on until it ends with it.
_OTHER_NAMES = {"temp": "temperature", "num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_ENDINGS = ("/bye", "/exit", "/quit")
# A path such as /etc/hosts is no command, but /save/tmp/chat.json is a mistyped one.
_COMMAND = re.compile(r"(/[^\s/]*|/(?:save|load)\S+)(?:\s+(.*))?", re.DOTALL)
_HELP = f"""\
/set NAME VALUE  Change a setting, or reset it with the value default. /set alone shows them all
/system TEXT     Set the system message. /system alone shows it, and /system "" removes it
/save FILE       Save the chat as a JSON list of messages
/load FILE       Go on with a saved chat
/clear           Start again, keeping the system message
/bye             Leave, as Ctrl-D does
Alt-Enter starts a new line, and so does Enter between {FENCE} and {FENCE}. The arrow keys and Ctrl-R recall messages.
Ctrl-C stops a reply, or clears the line. A message that starts with a slash goes between {FENCE} and {FENCE}."""


def chat_at_terminal(chat: Conversation) -> None:
    console.say(f"Model: {chat.core.target.name}")
    console.say(f"Drafter: {chat.core.models.draft_name}")
    chat.show_sampling()
    console.say("/help lists the commands, and /bye or Ctrl-D leaves")
    for text in typed_messages([*_COMMANDS, "/bye"]):
        if (match := _COMMAND.fullmatch(text.strip())) is None:
            if (message := _unfenced(text)).strip():
                chat.answer(message)
        elif (name := match[1].lower()) in (*_ENDINGS, "/clear") and match[2]:
            console.say(f"{name} takes no text, so nothing was done; to send this, put it between {FENCE} and {FENCE}")
        elif name in _ENDINGS:
            return
        elif name not in _COMMANDS:
            hint = _nearest(name, [*_COMMANDS, *_ENDINGS]) or "/help lists the commands"
            console.say(f"There is no command {match[1]}, and nothing was sent; {hint}")
        else:
            try:
                _COMMANDS[name](chat, console.typed_text(match[2] or "", name))
            except SpecraceError as error:
                console.error(str(error))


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


def _unfenced(text: str) -> str:
    inner = text.strip()
    is_fenced = inner.count(FENCE) >= 2 and inner.startswith(FENCE) and inner.endswith(FENCE)
    return inner[len(FENCE) : -len(FENCE)].strip("\n") if is_fenced else text


def _unquoted(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" and text.count(text[0]) == 2
    return text[1:-1] if is_quoted else _unfenced(text)


def _nearest(word: str, known: Iterable[str]) -> str | None:
    return next((f"did you mean {match}?" for match in difflib.get_close_matches(word, list(known), n=1)), None)


def _set(chat: Conversation, argument: str) -> None:
    first, _, rest = argument.removeprefix("parameter ").strip().partition(" ")  # Ollama's users type that word.
    if first == "system":
        return _system(chat, rest.strip())
    if first:
        name, _, text = f"{first.lower().replace('-', '_')} {rest}".replace("=", " ").partition(" ")
        name, text = _OTHER_NAMES.get(name, name), text.strip()
        if name not in SETTINGS:
            hint = _nearest(name, SETTINGS) or f"the settings are {', '.join(SETTINGS)}"
            raise SpecraceError(f"there is no setting {name}; {hint}")
        if not text:
            raise SpecraceError(f"the value is missing; type /set {name} VALUE, or /set {name} default")
        value: Any = None if text == "default" else json_or(re.sub(r"^\.", "0.", text), fallback=text)
        chat.params = replace(chat.params, **{name: value})
    return chat.show_sampling(only_active=False)


def _system(chat: Conversation, argument: str) -> None:
    if argument:
        text = _unquoted(argument)
        chat.messages[: len(chat.opening)] = [{"role": "system", "content": text}] if text else []
    opening = [*chat.opening, *chat.core.target.tokenizer.chat_template.opening]  # An Ollama model has its own.
    system = next((message["content"] for message in opening if message["role"] == "system"), None)
    console.say("There is no system message" if system is None else f"System message: {system}")


def _save(chat: Conversation, argument: str) -> None:
    file = _file(argument, "/save")
    result_files.check("/save", file, result_files.JSON)
    try:
        may_write = not os.path.exists(file) or click.confirm(f"Replace {file}?", err=True)  # noqa: PTH110
    except click.Abort:
        may_write = False
    if may_write:
        result_files.save(file, json.dumps(chat.messages, ensure_ascii=False, indent=2) + "\n")
    console.say(f"Saved {len(chat.messages)} messages in {file}" if may_write else "Nothing was saved")


def _load(chat: Conversation, argument: str) -> None:
    stored = read_json(file := _file(argument, "/load"))
    messages: Any = stored.get("messages") if isinstance(stored, dict) else stored  # A request's body will do too.
    with errors_about(file):
        checked = normalize_messages(messages) if messages != [] else []
    has_system = any(message["role"] == "system" for message in checked[:1])
    # The messages stay as the file has them, so that saving them again does not change their form.
    chat.messages = [*([] if has_system else chat.opening), *messages]
    console.say(f"Loaded {len(messages)} messages from {file}")
    if isinstance(stored, dict) and (others := [name for name in stored if name != "messages"]):
        console.say(f"Its other fields are not used ({', '.join(others)}); /set changes the sampling")


def _file(argument: str, command: str) -> str:
    if not (name := _unquoted(argument)):
        raise SpecraceError(f"the file's name is missing; type {command} FILE")
    return os.path.expanduser(name)  # noqa: PTH111


def _help(chat: Conversation, argument: str) -> None:
    for line in _HELP.splitlines():
        console.say(line)


_COMMANDS: dict[str, Callable[[Conversation, str], None]] = {
    "/help": _help,
    "/?": _help,
    "/set": _set,
    "/system": _system,
    "/save": _save,
    "/load": _load,
    "/clear": lambda chat, argument: chat.clear(),
}
