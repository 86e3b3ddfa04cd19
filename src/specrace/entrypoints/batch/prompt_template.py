"""The text of --template, which makes a prompt from a row's cells.

`str.format` would make users double every brace of a JSON example, and would let a template reach into objects. Here,
braces around anything but a name are text. Doubled braces are single ones, as in Python, but only if they are a pair.
"""

import difflib
import json
import re
from collections.abc import Collection, Mapping

from specrace.entrypoints.input_files.csv_entries import column_name
from specrace.errors import SpecraceError

_BRACES = re.compile(r"(\{\{|\{[^{}\n]+\}|\}\})")
_NAME = re.compile(r'\s*\w[^":]*')


def possible_columns(text: str) -> frozenset[str]:
    """Return the names by which a table's header can be found. There is always one, so that any header is taken."""
    return frozenset(column_name(part[1:-1]) for part in _BRACES.findall(text)) - {""} or frozenset(["prompt"])


class PromptTemplate:
    def __init__(self, text: str, columns: Collection[str], file: str) -> None:
        by_name = {column_name(column): column for column in columns}
        listed = f"its columns are {', '.join(map(repr, list(columns)[:50]))}"
        self._texts, self._columns, num_open = [""], list[str](), 0
        for part in _BRACES.split(text):
            name = part[1:-1] if _BRACES.fullmatch(part) else ""
            if name and (column := name if name in columns else by_name.get(column_name(name))):
                self._columns.append(column)
                self._texts.append("")
            elif _NAME.fullmatch(name):
                near = [f"{{{by_name[match]}}}, or " for match in difflib.get_close_matches(column_name(name), by_name)]
                remedy = f"write {''.join(near[:1])}{{{part}}} for the text itself"
                raise SpecraceError(f"--template has {part}, and {file} has no such column ({listed}); {remedy}")
            elif part == "{{" or (part == "}}" and num_open):
                num_open += 1 if part == "{{" else -1
                self._texts[-1] += part[0]
            else:
                self._texts[-1] += part
        if not self._columns:
            raise SpecraceError(f"--template names no column of {file} ({listed}); put one in single braces")

    def pieces(self, cells: Mapping[str, object]) -> list[str]:
        """Return the template's own texts, with a cell's between each two of them."""
        pieces = self._texts[:1]
        for column, text in zip(self._columns, self._texts[1:], strict=True):
            if column not in cells:
                raise SpecraceError(f"there is no field {column!r} for --template; add it")
            pieces += [cell_text(cells[column]), text]
        if not "".join(pieces[1::2]).strip():
            raise SpecraceError(f"--template has nothing to fill in; give {self._columns[0]!r} some text")
        return pieces


def cell_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "" if text in ("null", "NaN") and text is not value else text
