"""Reads a CSV or TSV file of prompts. Each row becomes the object that JSON Lines would hold for it.

The header is the first row near the top that clearly has column names that we know, and the separator is the one that
splits it into those names. Guessing the separator from the other rows, as csv.Sniffer does, fails because prompts are
full of commas.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import Literal, NamedTuple

from specrace.errors import SpecraceError
from specrace.sampling.params import SAMPLING_FIELDS
from specrace.utils.checks import invalid_value
from specrace.utils.user_files import json_or

_MAX_LINES_TO_HEADER = 100
_SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"  # A table of one column uses this, so that its commas need no quotes.
DECLARED_SEPARATOR = re.compile(r'"?sep=([^"])"?[,;\t ]*\n?', re.IGNORECASE)  # Excel reads such a first line.
_NAME = re.compile(r"[\w#/ .?%&'-]{0,40}(\([\w ]*\))?")

_PROMPT_COLUMNS = {"prompt", "messages", "turns"}
# These mark a header too, so that a table without a prompt column is refused instead of being read as plain text.
_USUAL_COLUMNS = {"id", "question_id", "custom_id", "category", "prompts", "question", "text", "input", "instruction"}
_KNOWN_COLUMNS = _PROMPT_COLUMNS | _USUAL_COLUMNS | SAMPLING_FIELDS.keys()

_TEXT_COLUMNS = {"prompt", "prediction", "stop"}  # The spaces around their cells are kept.
_LABEL_COLUMNS = {"id", "question_id", "custom_id", "category"}
_JSON_COLUMNS = {"messages", "turns", "body", "chat_template_kwargs", "logit_bias", "response_format"}
_JSON_COLUMNS |= {"stop_token_ids", "tools", "tool_choice"}
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
# This takes 7.0, which pandas writes for 7, but neither 007 nor a number so long that a reader of JSON would round it.
_PLAIN_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")
_QUOTING = 'put the whole cell in quotes, and write each quote inside it as ""'

Verdict = Literal["header", "either", "prompt"]


class Header(NamedTuple):
    names: list[str]  # They are in lower case, with underscores for spaces. A column without a name has "".
    titles: list[str]  # These are the names as they are written.
    separator: str
    is_padded: bool  # It has spaces after its separators.
    first_line: int
    last_line: int
    num_title_rows: int
    is_ambiguous: bool  # It might be a line of plain text.
    is_in_quotes: bool  # An odd number of quotes precede it, so it may be a line within a cell.

    @property
    def has_prompt_column(self) -> bool:
        return not _PROMPT_COLUMNS.isdisjoint(self.names) or {"custom_id", "body"}.issubset(self.names)


class Dialect(NamedTuple):
    separator: str
    quotes_all: bool = False
    encoding: str = "utf-8"
    opening: str = ""  # This has any byte order mark, and any line that declares the separator.
    newline: str = "\n"

    def encode(self, rows: Iterable[Sequence[str]]) -> Iterator[bytes]:
        """`csv.writer` would leave a cell with a lone CR or LF without quotes, unless `newline` has it."""
        # A spreadsheet may split at other separators too, which must not uncover a formula.
        special = re.compile("" if self.quotes_all else rf'["\r\n{re.escape(self.separator)}]|^ |[,;\t]\s*[-+=@]')
        yield self.opening.encode(self.encoding)
        for row in rows:
            cells = ('"' + cell.replace('"', '""') + '"' if special.search(cell) else cell for cell in row)
            yield (self.separator.join(cells) + self.newline).encode(self.encoding, "replace")


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    last_line: int


def column_name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip().casefold())
    return "" if re.fullmatch(r"unnamed:_\d+", name) else name  # This is pandas' name for an unnamed column.


def _is_header_row(cells: Sequence[str]) -> bool:
    """Return whether the cells are the prompt column's name and other names that we know, and nothing else."""
    names = set(map(column_name, cells)) - {""}
    return names <= _KNOWN_COLUMNS and not _PROMPT_COLUMNS.isdisjoint(names) and len(names) > 1


def find_header(lines: Iterable[str], wanted: frozenset[str], *, is_named_as_table: bool) -> Header | None:
    """If any columns are `wanted`, they take the place of the prompt's."""
    head, separators = list(islice(lines, _MAX_LINES_TO_HEADER)), _SEPARATORS
    if declared := DECLARED_SEPARATOR.fullmatch(next(filter(str.strip, head), "")):
        head[head.index(declared[0])], separators, is_named_as_table = "\n", declared[1], True
    csv.field_size_limit(2**31 - 1)  # The default, 131,072 characters, is less than a long prompt.
    candidates = (header for each in separators for header in _candidates(head, each, wanted, is_named_as_table))
    return max(candidates, key=lambda header: _rank(header, wanted), default=None)


def _rank(header: Header, wanted: frozenset[str]) -> tuple[int, bool, int, int, int]:
    """A clear header beats a title such as "Prompt" above it, but no prompt below a header may take its place."""
    num_known = len((_KNOWN_COLUMNS | wanted).intersection(header.names))
    may_be_prose = header.is_padded and not _KNOWN_COLUMNS.issuperset(filter(None, header.names))
    is_clear = num_known > 1 and not may_be_prose and not header.is_in_quotes
    num_wanted = len(wanted.intersection(header.names)) if wanted else header.has_prompt_column
    return num_wanted, is_clear, -header.first_line, num_known, len(header.names)


def _candidates(
    head: Sequence[str], separator: str, wanted: frozenset[str], is_named_as_table: bool
) -> Iterator[Header]:
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    rows, first_line = [], 1
    for cells in reader:
        if any(map(str.strip, cells)):
            rows.append(_Row(cells, first_line, reader.line_num))
        first_line = reader.line_num + 1

    for index, row in enumerate(rows):
        names = [column_name(cell) for cell in row.cells]
        is_last_resort = wanted and is_named_as_table and index == 0  # An error can then list its columns.
        if (_PROMPT_COLUMNS | _USUAL_COLUMNS | wanted).isdisjoint(names) and not is_last_resort:
            continue
        is_padded = separator + " " in head[row.first_line - 1]
        verdict = "header" if is_named_as_table else _verdict(rows, index, is_padded=is_padded)
        if verdict != "prompt":
            own_separator = separator if len(names) > 1 else NO_SEPARATOR
            is_in_quotes = sum(line.count('"') for line in head[: row.first_line - 1]) % 2 == 1
            lines = row.first_line, row.last_line
            yield Header(names, row.cells, own_separator, is_padded, *lines, index, verdict == "either", is_in_quotes)


def _verdict(rows: Sequence[_Row], index: int, *, is_padded: bool) -> Verdict:
    """Decide what a row with a known name is, in a file that may be plain text such as "Define token, prompt, seed"."""
    cells = [cell.strip() for cell in rows[index].cells]
    names, widths_below = {column_name(cell) for cell in cells}, {len(row.cells) for row in rows[index + 1 :]}
    if len(cells) == 1:
        return "prompt" if names != {"prompt"} or not widths_below else "header" if index == 0 else "either"
    if _is_header_row(cells):
        return "header"
    if len(cells) not in widths_below or not all(map(_NAME.fullmatch, cells)):
        return "prompt"
    if not is_padded:  # Prose has a space after each comma.
        return "header"
    is_regular = len(widths_below) == 1 and all(len(cell.split()) <= 2 for cell in cells)
    return "either" if is_regular and ("prompt" in names or "id" in names) else "prompt"


def csv_rows(lines: Iterable[str], file: str, header: Header) -> Iterator[tuple[str, list[str] | SpecraceError]]:
    """Yield the place and the cells of each row below the header. A broken row has its error in their place."""
    below = islice(lines, header.last_line, None)
    reader = csv.reader(below, delimiter=header.separator, skipinitialspace=header.is_padded, strict=True)
    while True:
        line = header.last_line + reader.line_num + 1
        try:
            cells = next(reader, None)
            if cells is None:
                return
            if _is_filler(cells, header):
                continue
            if _is_another_header(cells, header):
                break
            yield f"line {line}", cells
        except csv.Error:
            cause = f"in line {line} of {file}, a cell starts with a quote and does not end with one; {_QUOTING}"
            if header.last_line + reader.line_num > line:  # The start of the next row is unknown.
                raise SpecraceError(cause) from None
            yield f"line {line}", SpecraceError(cause)
    raise SpecraceError(f"line {line} of {file} is a second header with other columns; give each table its own file")


def _is_filler(cells: Sequence[str], header: Header) -> bool:
    """Return whether the row is empty, a repeated header from joined files, or Markdown's rule or fence."""
    return (
        not any(map(str.strip, cells))
        or all(column_name(cell) == name for cell, name in zip_longest(cells, header.names, fillvalue=""))
        or cells == ["```"]
        or (header.separator == "|" and not "".join(cells).strip("-:+ "))
    )


def _is_another_header(cells: Sequence[str], header: Header) -> bool:
    """Such a row must not be skipped, as the cells below it would be read under the wrong names."""
    names = sorted(filter(None, map(column_name, cells)))
    return _is_header_row(cells) or names == sorted(filter(None, header.names))


def fields_of(cells: Sequence[str], header: Header, *, only_id: bool) -> dict[str, object]:
    """With `only_id`, the other cells are data, whatever their columns are called."""
    fields = {}
    for number, (name, cell) in enumerate(zip_longest(header.names, cells, fillvalue=""), 1):
        if only_id and name != "id" and any(header.names[number - 1 :]):
            continue
        if name and (cell if name == "stop" else cell.strip()):
            fields[name] = _value(name, cell)
        # Data frames write their row numbers before the first named column.
        elif cell.strip() and (any(header.names[:number]) or not cell.strip().isdigit()):
            raise SpecraceError(
                f"cell {number} has text, but its column has no name in the header; "
                f"if a cell has {header.separator!r} in it, put that cell in quotes"
            )
    if "prompt" in header.names and fields.keys().isdisjoint(("prompt", "messages", "turns", "body")):
        fields["prompt"] = ""  # The error is then about the empty cell.
    return fields


def _value(name: str, cell: str) -> object:
    """Numbers and flags stay text here. `batch` converts them as it does in JSON, where they may be quoted too."""
    text = cell.strip()
    is_list_of_stops = name == "stop" and re.match(r"""\[\s*["'\]]""", text)
    if is_list_of_stops or (name in _JSON_COLUMNS and text.startswith(("[", "{"))):
        if (value := json_or(text, None)) is None:
            raise invalid_value(name, text, "valid JSON, with double quotes around its strings")
        return value
    if name in _TEXT_COLUMNS:
        return cell
    if name in _LABEL_COLUMNS:
        number = _PLAIN_INTEGER.fullmatch(text) if name in ("id", "question_id") else None
        return int(number[1]) if number else text
    return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
