"""Tables and paragraphs as plain text, at most 100 columns wide."""

import io
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from specrace.entrypoints.cli.console import escape_controls

WIDTH = 100


def page(*parts: Table | str) -> str:
    """Render the parts, with a blank line between them."""
    file = io.StringIO()
    console = Console(file=file, width=WIDTH, color_system=None, force_terminal=False)
    for part in parts:
        console.print(_literal(part) if isinstance(part, str) else part)
        console.print()
    return "".join(line.rstrip() + "\n" for line in file.getvalue().splitlines()[:-1])


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], name_width: int | None = None) -> Table:
    names = Column(headers[0], max_width=name_width, overflow="fold")
    lines = [Text("\n").join(map(_literal, header.split("\n"))) for header in headers[1:]]
    figures = [Column(header, justify="right", overflow="fold") for header in lines]
    result = Table(names, *figures, box=None, pad_edge=False)
    for row in rows:
        result.add_row(*map(_literal, row))
    return result


def grid(by_name: Mapping[str, str]) -> Table:
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, fact in by_name.items():
        grid.add_row(name, _literal(fact))
    return grid


def _literal(text: str) -> Text:
    """Rich would read a string as markup."""
    return Text(escape_controls(" ".join(text.split())))
