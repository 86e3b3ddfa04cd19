"""Progress on stderr: a bar on a terminal, and otherwise a line for each model or step, or now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from specrace.entrypoints.cli import notices
from specrace.entrypoints.cli.streams import harmless

_LINE_INTERVAL_S = 10


@contextmanager
def load_progress() -> Iterator[Callable[[str, float], None]]:
    """Gives the callback that Engine takes as `progress`."""
    console = Console(stderr=True)
    display = _Bar(console) if _can_draw(console) else _Lines()
    try:
        yield display.update
    finally:
        display.close()


@contextmanager
def step_progress(num_steps: int) -> Iterator[Callable[..., None]]:
    """Gives a callback to tell of finished steps: their outcome and, unless it is one, their number."""
    console, num_done = Console(stderr=True), 0

    def say(outcome: str, count: int = 1) -> None:
        nonlocal num_done
        num_done += count
        notices.say(f"[{num_done}/{num_steps}] {outcome}")

    if not _can_draw(console):
        yield say
        return
    # Long text must give way to the bar and the count.
    text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = BarColumn(12), MofNCompleteColumn(), text
    # A thread that redraws the bar would take time from steps that are being timed.
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, auto_refresh=False, expand=True
    ) as bar:
        task = bar.add_task("", total=num_steps)
        yield lambda outcome, count=1: bar.update(
            task, advance=count, description=harmless(" ".join(outcome.split())), refresh=True
        )


@contextmanager
def row_progress(num_rows: int, num_done: int) -> Iterator[Callable[[str], None]]:
    """Gives a callback to tell of each finished row, with a remark. Rows are too many to get a line each."""
    console, next_line_at = Console(stderr=True), time.monotonic()

    def say(remark: str) -> None:
        nonlocal num_done, next_line_at
        num_done += 1
        if time.monotonic() >= next_line_at:
            next_line_at = time.monotonic() + _LINE_INTERVAL_S
            notices.say(f"[{num_done}/{num_rows}] {remark}")

    if not _can_draw(console):
        yield say
        return
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task("", total=num_rows, completed=num_done)
        yield lambda remark: bar.update(task, advance=1, description=remark)


def _can_draw(console: Console) -> bool:
    return sys.stderr.isatty() and console.is_interactive


class _Lines:
    def __init__(self) -> None:
        self._name: str | None = None

    def update(self, name: str, share: float) -> None:
        if name != self._name:
            self._name = name
            notices.say(f"Loading {name}")

    def close(self) -> None:
        pass


class _Bar:
    """It is up only while a model loads, since a download may come next, and draws bars of its own."""

    def __init__(self, console: Console) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        self._progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._task = self._progress.add_task("", total=1)

    def update(self, name: str, share: float) -> None:
        self._progress.update(self._task, description=f"Loading {harmless(name)}", completed=share)
        if share < 1:
            self._progress.start()
        else:
            self.close()

    def close(self) -> None:
        self._progress.stop()
