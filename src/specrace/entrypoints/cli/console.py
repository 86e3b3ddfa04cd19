"""The standard streams. stdout gets the model's text or one JSON object, and stderr gets all else, a line at a time.

Any of them may be closed or full, or have an encoding that lacks some characters. Progress is a bar on a
terminal, and otherwise a line for each model or step, or now and then.
"""

import fcntl
import io
import logging
import os
import select
import sys
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from specrace.errors import SpecraceError
from specrace.utils.user_files import decode_text, to_strict_json

STDIN = "standard input"
_ROW_INTERVAL_S = 10
_CONTROL_CODES = [*range(0x20), *range(0x7F, 0xA0)]
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROL_CODES if chr(code) not in "\t\n"}


def escape_controls(text: str) -> str:
    """Spell out the control characters, so that a terminal shows them instead of obeying them."""
    return text.translate(_ESCAPES)


def prepare_streams() -> None:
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


def typed_text(text: str, where: str) -> str:
    """Check text from the command line or the keyboard, where Python keeps undecodable bytes as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return decode_text(os.fsencode(text), where)
    return text


def input_is_waiting() -> bool:
    """The check neither waits nor reads: the input may be meant for the script that called us."""
    try:
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin.fileno(), termios.FIONREAD, bytes(4)))
    except OSError:
        return False


class OutputError(SpecraceError):
    """Standard output cannot be written. Unlike other errors, that ends a chat."""


def write(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # The reader has seen enough, which needs no message.
    except OSError as error:
        raise OutputError(f"cannot write to standard output ({error.strerror}); send it somewhere else") from None


def write_json(value: object) -> None:
    write(to_strict_json(value) + "\n")


_may_block = True


def say(message: str) -> None:
    with suppress(OSError, ValueError):  # The reply is still worth having if stderr cannot be written.
        if _may_block or select.select([], [sys.stderr], [], 0)[1]:
            print(escape_controls(" ".join(message.splitlines())), file=sys.stderr, flush=True)


@contextmanager
def never_blocking() -> Iterator[None]:
    """Drop messages while stderr is a pipe that nobody reads, since waiting for it would stop a server."""
    global _may_block
    _may_block = False
    try:
        yield
    finally:
        _may_block = True


def error(message: str) -> None:
    say(f"specrace: {message}")


class _Handler(logging.Handler):
    held: list[str] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.held is None:
            say(record.getMessage())
        else:
            self.held.append(record.getMessage())


_handler = _Handler()


@contextmanager
def showing_log() -> Iterator[None]:
    """Show the library's log messages, such as which draft it picked."""
    logger = logging.getLogger("specrace")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(_handler)
    try:
        yield
    finally:
        logger.removeHandler(_handler)
        logger.setLevel(level)


@contextmanager
def holding_log() -> Iterator[None]:
    """Keep the library's log messages until afterwards. On a terminal they would land in the middle of the text."""
    held = _handler.held = list[str]()
    try:
        yield
    finally:
        _handler.held = None
        for message in held:
            say(message)


@contextmanager
def load_progress() -> Iterator[Callable[[str, float], None]]:
    """Yield the `progress` callback for loading an engine."""
    bar = _bar(TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    task, last_name = bar.add_task("", total=1), None

    def update(name: str, share: float) -> None:
        nonlocal last_name
        if not bar.disable:
            bar.update(task, description=f"Loading {escape_controls(name)}", completed=share)
            # The bar is up only while a model loads, since a download may come next, and draws bars of its own.
            (bar.start if share < 1 else bar.stop)()
        elif name != last_name:
            last_name = name
            say(f"Loading {name}")

    try:
        yield update
    finally:
        bar.live.stop()


@contextmanager
def step_progress(num_steps: int) -> Iterator[Callable[..., None]]:
    """Report the steps of a measurement. No thread redraws the bar, as it would take time from what is being timed."""
    # Long text must give way to the bar and the count.
    text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    bar = _bar(BarColumn(12), MofNCompleteColumn(), text, auto_refresh=False, expand=True)
    with holding_log(), _counting(bar, num_steps, 0, 0) as advance:
        yield advance


def row_progress(num_rows: int, num_done: int) -> AbstractContextManager[Callable[..., None]]:
    """Report the rows of a batch job, which are too many to get a line each."""
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    bar = _bar(*columns, refresh_per_second=2, speed_estimate_period=600)
    return _counting(bar, num_rows, num_done, _ROW_INTERVAL_S)


@contextmanager
def _counting(bar: Progress, total: int, num_done: int, interval_s: float) -> Iterator[Callable[..., None]]:
    """Yield a callback that takes a remark on what has just finished and, unless it is one, its count."""
    task, next_line_at = bar.add_task("", total=total, completed=num_done), time.monotonic()

    def advance(remark: str, count: int = 1) -> None:
        nonlocal num_done, next_line_at
        num_done += count
        if not bar.disable:
            description = escape_controls(" ".join(remark.split()))
            bar.update(task, advance=count, description=description, refresh=not bar.live.auto_refresh)
        elif time.monotonic() >= next_line_at:
            next_line_at = time.monotonic() + interval_s
            say(f"[{num_done}/{total}] {remark}")

    try:
        bar.start()
        yield advance
    finally:
        bar.live.stop()


def _bar(*columns: Any, **settings: Any) -> Progress:
    """Return a bar that is disabled unless stderr is a terminal.

    Stop it with `bar.live.stop()`, because in some versions of rich `bar.stop()` prints a blank line even then.
    """
    stderr = Console(stderr=True)
    disable = not (sys.stderr.isatty() and stderr.is_interactive)
    return Progress(*columns, console=stderr, transient=True, redirect_stdout=False, disable=disable, **settings)
