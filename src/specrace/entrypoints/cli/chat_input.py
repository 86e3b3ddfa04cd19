"""The user's side of a chat, from a keyboard or a pipe."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from specrace.entrypoints.cli import notices
from specrace.entrypoints.cli.prompt import STDIN
from specrace.utils.user_files import read_lines

_MARKER = "> "


def user_lines() -> Iterator[str]:
    return _typed_lines() if sys.stdin.isatty() else read_lines(sys.stdin.buffer, STDIN)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # some builds of Python lack it
        import readline  # importing it is what gives input() editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
    with suppress(EOFError):
        while True:
            try:
                yield _ask()
            except (EOFError, KeyboardInterrupt):
                notices.say("")  # so that the shell's prompt starts on a line of its own
                raise


def _ask() -> str:
    if sys.stdout.isatty():
        return input(_MARKER)
    # input() would put the marker among the replies.
    print(_MARKER, end="", file=sys.stderr, flush=True)
    return input()
