"""The standard streams, which may be closed, full, or unable to spell the text."""

import io
import os
import sys

_CONTROL_CODES = [*range(0x20), *range(0x7F, 0xA0)]
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROL_CODES if chr(code) not in "\t\n"}


def harmless(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal shows them instead of obeying them."""
    return text.translate(_ESCAPES)


def prepare() -> None:
    # Python leaves a stream at None if the shell closed it. As stdout, a read-only file makes each write an error.
    sys.stdin = sys.stdin or os.fdopen(os.open(os.devnull, os.O_RDONLY))
    sys.stdout = sys.stdout or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    sys.stderr = sys.stderr or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def drop_unwritable() -> None:
    """Python flushes once more at exit, and would complain of output that had nowhere to go."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
