"""Where a prompt comes from: an argument, a file or standard input."""

import os
import select
import sys

from specrace.errors import SpecraceError
from specrace.user_files import decode_text, read_text

STDIN = "standard input"
_HOW_TO_GIVE_ONE = "give it as an argument, in --prompt-file FILE, or through a pipe"


def read_prompt(argument: str | None, file: str | None, *, raw: bool) -> str:
    if argument is not None and file is not None:
        raise SpecraceError("there is both a prompt argument and a --prompt-file; drop one of them")
    if argument is None and file is None and sys.stdin.isatty():
        raise SpecraceError(f"there is no prompt; {_HOW_TO_GIVE_ONE}")

    if argument in (None, "-") and file in (None, "-", "/dev/stdin"):
        source, text = STDIN, _read_stdin()
    elif _input_is_waiting():
        raise SpecraceError(f"there is both a prompt and text on {STDIN}; drop one, or add </dev/null to ignore that")
    elif file is not None:
        source, text = file, read_text(file)
    else:
        source, text = "the argument", typed_text(argument or "", "the prompt")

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
    """This never waits, since scripts often inherit a pipe that nobody writes to."""
    try:
        ready, _, _ = select.select([sys.stdin], [], [], 0)
        return bool(ready) and not sys.stdin.isatty() and bool(os.read(sys.stdin.fileno(), 1))
    except OSError:
        return False
