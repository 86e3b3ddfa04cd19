"""Progress on stderr: a bar on a terminal, and otherwise a line for each model or step, or now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from specrace.entrypoints.cli.console import escape_controls, say

_ROW_INTERVAL_S = 10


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


def step_progress(num_steps: int) -> AbstractContextManager[Callable[..., None]]:
    """Report the steps of a measurement. No thread redraws the bar, as it would take time from what is being timed."""
    # Long text must give way to the bar and the count.
    text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    return _counting(_bar(BarColumn(12), MofNCompleteColumn(), text, auto_refresh=False, expand=True), num_steps, 0, 0)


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
