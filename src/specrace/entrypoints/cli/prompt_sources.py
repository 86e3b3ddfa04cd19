"""Reads one prompt from an argument, files and standard input.

`run` joins all that it is given. `generate` takes one source, since its standard input may belong to a script's loop.
"""

import errno
import select
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

from specrace.entrypoints.cli.console import STDIN, say, typed_text
from specrace.errors import SpecraceError
from specrace.utils.user_files import decode_text, read_text

_STDIN_PATHS = ("/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")
_HOW_TO_GIVE_ONE = "give it as an argument, in --prompt-file FILE, or through a pipe"
_QUIET_WAIT_S = 2.0  # After this long without input, the user is told what we are waiting for.


def single_prompt(argument: str | None, files: Sequence[str], *, raw: bool) -> str:
    """Standard input is read only if it is named, or if there is no other source."""
    if len(files) + (argument is not None) > 1:
        given = "is both a prompt argument and a --prompt-file" if argument is not None else "are several prompt files"
        raise SpecraceError(f"there {given}; drop one of them, or use `specrace run`, which joins them")
    if argument is None and not files and sys.stdin.isatty():
        raise SpecraceError(f"there is no prompt; {_HOW_TO_GIVE_ONE}")
    return _joined(_texts("-" if argument is None and not files else argument, files), raw=raw)


def joined_prompt(argument: str | None, files: Sequence[str], other_files: Iterable[object], *, raw: bool) -> str:
    """Standard input comes last, unless it is a terminal or one of `other_files`, which other flags name."""
    texts = _texts(argument, files)
    is_taken = any(name == STDIN for name, _ in texts) or any(file in _STDIN_PATHS for file in other_files)
    if not is_taken and not sys.stdin.isatty():
        with suppress(OSError):  # A stream without a descriptor never keeps us waiting.
            if texts and not select.select([sys.stdin], [], [], _QUIET_WAIT_S)[0]:
                say(f"Waiting for the rest of the prompt on {STDIN}; if there is none, add < /dev/null")
        texts.append((STDIN, _read_stdin()))
    return _joined(texts, raw=raw)


def _texts(argument: str | None, files: Sequence[str]) -> list[tuple[str, str]]:
    """Return each source's name and text."""
    texts = []
    if argument is not None:
        texts.append(
            (STDIN, _read_stdin()) if argument == "-" else ("the argument", typed_text(argument, "the prompt"))
        )
    for file in files:
        texts.append((STDIN, _read_stdin()) if file in ("-", *_STDIN_PATHS) else (file, read_text(file)))
    return texts


def _joined(texts: Sequence[tuple[str, str]], *, raw: bool) -> str:
    if raw:
        prompt = "".join(text for _, text in texts)
    else:  # Editors and `echo` end the last line, which should not change the reply.
        prompt = "\n\n".join(text.rstrip("\n") for _, text in texts if text.strip())
    if not prompt:
        sources = " and ".join(name for name, _ in texts) or STDIN
        raise SpecraceError(f"the prompt in {sources} is empty; {_HOW_TO_GIVE_ONE}")
    return prompt


def _read_stdin() -> str:
    try:
        return decode_text(sys.stdin.buffer.read(), STDIN)
    except OSError as error:
        if error.errno in (errno.EBADF, None):  # The stream is not open for reading, as under nohup.
            return ""
        raise SpecraceError(f"cannot read a prompt from {STDIN} ({error.strerror}); {_HOW_TO_GIVE_ONE}") from None
