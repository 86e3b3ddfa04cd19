"""The rows of a CSV or TSV file of prompts, each as the object that JSON Lines would hold for it."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice, zip_longest

from specrace.entrypoints.input_files.table_headers import Header, column_name, is_header_row
from specrace.errors import SpecraceError
from specrace.utils.checks import invalid_value

_TEXT_COLUMNS = {"prompt", "prediction", "stop"}  # spaces around their cells count
_LABEL_COLUMNS = {"id", "question_id", "custom_id", "category"}
_JSON_COLUMNS = {"messages", "turns", "body", "chat_template_kwargs", "logit_bias", "response_format"}
_JSON_COLUMNS |= {"stop_token_ids", "tools", "tool_choice"}
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
# This takes 7.0, which pandas writes for 7, but neither 007 nor a number so long that a reader of JSON would round it.
_PLAIN_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")
_QUOTING = 'put the whole cell in quotes, and write each quote inside it as ""'


def table_entries(lines: Iterable[str], file: str, header: Header) -> Iterator[tuple[str, object]]:
    """Yield the place and the value of each row below the header. A broken row has its SpecraceError for a value."""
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
            yield f"line {line}", _fields(cells, header)
        except SpecraceError as error:
            yield f"line {line}", SpecraceError(f"in line {line} of {file}, {error}")
        except csv.Error:
            cause = f"in line {line} of {file}, a cell starts with a quote and does not end with one; {_QUOTING}"
            if header.last_line + reader.line_num > line:  # nobody can tell where the next row starts
                raise SpecraceError(cause) from None
            yield f"line {line}", SpecraceError(cause)
    raise SpecraceError(f"line {line} of {file} is a second header with other columns; give each table its own file")


def _is_filler(cells: Sequence[str], header: Header) -> bool:
    """Whether the row is empty, the header again as joined files have it, or Markdown's rule or closing fence."""
    return (
        not any(map(str.strip, cells))
        or all(column_name(cell) == name for cell, name in zip_longest(cells, header.names, fillvalue=""))
        or cells == ["```"]
        or (header.separator == "|" and not "".join(cells).strip("-:+ "))
    )


def _is_another_header(cells: Sequence[str], header: Header) -> bool:
    """Below it, the cells would be read under the wrong names."""
    names = sorted(filter(None, map(column_name, cells)))
    return is_header_row(cells) or names == sorted(filter(None, header.names))


def _fields(cells: Sequence[str], header: Header) -> dict[str, object]:
    fields = {}
    for number, (name, cell) in zip(count(1), zip_longest(header.names, cells, fillvalue="")):
        if name and (cell if name == "stop" else cell.strip()):
            fields[name] = _value(name, cell)
        # Data frames write their row numbers before the first named column.
        elif cell.strip() and (any(header.names[:number]) or not cell.strip().isdigit()):
            raise SpecraceError(
                f"cell {number} has text, but its column has no name in the header; "
                f"if a cell has {header.separator!r} in it, put that cell in quotes"
            )
    if "prompt" in header.names and fields.keys().isdisjoint(("prompt", "messages", "turns", "body")):
        fields["prompt"] = ""  # so that the error is about the empty cell
    return fields


def _value(name: str, cell: str) -> object:
    """Numbers and flags stay text here. `batch` converts them as it does in JSON, where they may be quoted too."""
    text = cell.strip()
    if (name in _JSON_COLUMNS and text.startswith(("[", "{"))) or (
        name == "stop" and re.match(r"""\[\s*["'\]]""", text)
    ):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise invalid_value(name, text, "valid JSON, with double quotes around its strings") from None
    if name in _TEXT_COLUMNS:
        return cell
    if name in _LABEL_COLUMNS:
        number = _PLAIN_INTEGER.fullmatch(text) if name in ("id", "question_id") else None
        return int(number[1]) if number else text
    return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
