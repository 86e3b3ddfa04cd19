"""Handles Ctrl-C at the times when KeyboardInterrupt is unreliable.

During an import or the interpreter's shutdown, that exception may be printed and ignored, or turned into another.
Nothing needs cleaning up at those times, so the process just ends.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


def exit_now(*_: object) -> NoReturn:
    """Unlike sys.exit, this waits for no thread that is still downloading or loading."""
    os._exit(128 + signal.SIGINT)


def exit_at_once_from_now() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A background job goes on ignoring Ctrl-C.
        signal.signal(signal.SIGINT, exit_now)


@contextmanager
def exiting_at_once() -> Iterator[None]:
    previous = signal.getsignal(signal.SIGINT)
    exit_at_once_from_now()
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
