"""Finding the header of a CSV or TSV file of prompts.

It is the first row near the top that clearly has column names that we know, and the separator is the one that splits it
into those names. Guessing the separator from the other rows, as csv.Sniffer does, fails because prompts are full of
commas.
"""

import csv
import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from specrace.sampling.params import SamplingParams

_MAX_LINES_TO_HEADER = 100
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas need no quotes
_DECLARED_SEPARATOR = re.compile(r'"?sep=([^"])"?[,;\t ]*\n?', re.IGNORECASE)  # Excel's convention for the first line
_NAME = re.compile(r"[\w#/ .?%&'-]{0,40}(\([\w ]*\))?")

_PROMPT_COLUMNS = {"prompt", "messages", "turns"}
# These mark a header too, so that a table without a prompt column is refused instead of being read as plain text.
_USUAL_COLUMNS = {"id", "question_id", "custom_id", "category", "prompts", "question", "text", "input", "instruction"}
_KNOWN_COLUMNS = _PROMPT_COLUMNS | _USUAL_COLUMNS | {field.name for field in dataclasses.fields(SamplingParams)}

Verdict = Literal["header", "either", "prompt"]


class Header(NamedTuple):
    names: list[str]  # in lower case, with underscores for spaces; "" for a column without a name
    separator: str
    is_padded: bool  # it has spaces after its separators
    first_line: int
    last_line: int
    num_title_rows: int
    is_ambiguous: bool  # it might be a line of plain text
    is_in_quotes: bool  # an odd number of quotes precede it, so it may be a line within a cell

    @property
    def has_prompt_column(self) -> bool:
        return not _PROMPT_COLUMNS.isdisjoint(self.names) or {"custom_id", "body"}.issubset(self.names)


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    last_line: int


def column_name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip().casefold())
    return "" if re.fullmatch(r"unnamed:_\d+", name) else name  # pandas calls a column without a name so


def is_header_row(cells: Sequence[str]) -> bool:
    """Whether the cells are the prompt column's name and other names that we know, and nothing else."""
    names = set(map(column_name, cells)) - {""}
    return names <= _KNOWN_COLUMNS and not _PROMPT_COLUMNS.isdisjoint(names) and len(names) > 1


def find_header(lines: Iterable[str], *, is_named_as_table: bool) -> Header | None:
    head, separators = list(islice(lines, _MAX_LINES_TO_HEADER)), _SEPARATORS
    if declared := _DECLARED_SEPARATOR.fullmatch(next(filter(str.strip, head), "")):
        head[head.index(declared[0])], separators, is_named_as_table = "\n", declared[1], True
    csv.field_size_limit(2**31 - 1)  # the default, 131,072 characters, is less than a long prompt
    candidates = (header for each in separators for header in _candidates(head, each, is_named_as_table))
    return max(candidates, key=_rank, default=None)


def _rank(header: Header) -> tuple[bool, bool, int, int, int]:
    """A clear header beats a title such as "Prompt" above it, but no prompt below a header may take its place."""
    num_known = len(_KNOWN_COLUMNS.intersection(header.names))
    may_be_prose = header.is_padded and not _KNOWN_COLUMNS.issuperset(filter(None, header.names))
    is_clear = num_known > 1 and not may_be_prose and not header.is_in_quotes
    return header.has_prompt_column, is_clear, -header.first_line, num_known, len(header.names)


def _candidates(head: Sequence[str], separator: str, is_named_as_table: bool) -> Iterator[Header]:
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    rows, first_line = [], 1
    for cells in reader:
        if any(map(str.strip, cells)):
            rows.append(_Row(cells, first_line, reader.line_num))
        first_line = reader.line_num + 1

    for index, row in enumerate(rows):
        names = [column_name(cell) for cell in row.cells]
        if (_PROMPT_COLUMNS | _USUAL_COLUMNS).isdisjoint(names):
            continue
        is_padded = separator + " " in head[row.first_line - 1]
        verdict = "header" if is_named_as_table else _verdict(rows, index, is_padded=is_padded)
        if verdict != "prompt":
            own_separator = separator if len(names) > 1 else _NO_SEPARATOR
            is_in_quotes = sum(line.count('"') for line in head[: row.first_line - 1]) % 2 == 1
            yield Header(
                names, own_separator, is_padded, row.first_line, row.last_line, index, verdict == "either", is_in_quotes
            )


def _verdict(rows: Sequence[_Row], index: int, *, is_padded: bool) -> Verdict:
    """Decide what a row with a known name is, in a file that may be plain text such as "Define token, prompt, seed"."""
    cells = [cell.strip() for cell in rows[index].cells]
    names, widths_below = {column_name(cell) for cell in cells}, {len(row.cells) for row in rows[index + 1 :]}
    if len(cells) == 1:
        return "prompt" if names != {"prompt"} or not widths_below else "header" if index == 0 else "either"
    if is_header_row(cells):
        return "header"
    if len(cells) not in widths_below or not all(map(_NAME.fullmatch, cells)):
        return "prompt"
    if not is_padded:  # prose has a space after each comma
        return "header"
    is_regular = len(widths_below) == 1 and all(len(cell.split()) <= 2 for cell in cells)
    return "either" if is_regular and ("prompt" in names or "id" in names) else "prompt"
