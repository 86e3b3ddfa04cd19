"""Where a prompt comes from: an argument, a file or standard input."""

import fcntl
import os
import sys
import termios

from specrace.entrypoints.cli import notices
from specrace.errors import SpecraceError
from specrace.utils.user_files import decode_text, read_text

STDIN = "standard input"
_HOW_TO_GIVE_ONE = "give it as an argument, in --prompt-file FILE, or through a pipe"


def read_prompt(argument: str | None, file: str | None, *, raw: bool) -> str:
    if argument is not None and file is not None:
        raise SpecraceError("there is both a prompt argument and a --prompt-file; drop one of them")
    if argument is None and file is None and sys.stdin.isatty():
        raise SpecraceError(f"there is no prompt; {_HOW_TO_GIVE_ONE}")

    if argument in (None, "-") and file in (None, "-", "/dev/stdin"):
        source, text = STDIN, _read_stdin()
    elif file is not None:
        source, text = file, read_text(file)
    else:
        source, text = "the argument", typed_text(argument or "", "the prompt")

    if source != STDIN and _input_is_waiting():
        notices.say(f"The text on {STDIN} is not read, because the prompt comes from {source}")
    if not raw:
        text = text.rstrip("\n")  # editors and `echo` end the last line, which should not change the reply
    if not (text if raw else text.strip()):
        raise SpecraceError(f"the prompt in {source} is empty; {_HOW_TO_GIVE_ONE}")
    return text


def typed_text(text: str, where: str) -> str:
    """Text from the command line or the keyboard. Python keeps the bytes that it can't decode there as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return decode_text(os.fsencode(text), where)
    return text


def _read_stdin() -> str:
    try:
        return decode_text(sys.stdin.buffer.read(), STDIN)
    except OSError as error:  # as under nohup
        raise SpecraceError(f"cannot read a prompt from {STDIN} ({error.strerror}); {_HOW_TO_GIVE_ONE}") from None


def _input_is_waiting() -> bool:
    """This neither waits nor reads: the input may be meant for the script that called us."""
    try:
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin.fileno(), termios.FIONREAD, bytes(4)))
    except OSError:
        return False
