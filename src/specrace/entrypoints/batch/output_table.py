"""The table of `--output x.csv`. It is made in one step, once `x.csv.jsonl` has every reply.

That file is the job's state, as for any other job. A hidden file has the hashes of the last two tables, and gets a new
one before that table is in place. So wherever a run is killed, the next can tell our table from one that was edited.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from specrace.entrypoints.batch.input_file import InputFile
from specrace.entrypoints.batch.output_file import OutputFile, replies_in
from specrace.entrypoints.batch.prompt_template import cell_text
from specrace.entrypoints.input_files.csv_entries import column_name
from specrace.errors import SpecraceError
from specrace.utils.temporary_files import replace_file
from specrace.utils.user_files import json_or

# Any other field of a reply gets a column if some row has it.
_WITHOUT_COLUMN = {"text", "content", "token_ids", "seed", "stats"}
_MAX_JSON_COLUMNS = 1000  # Without a schema, each reply may bring new names.
_FORMULA = re.compile(r"[\t\r]|[\s\0-\x1f\ufeff]*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NUMBER = re.compile(r" *[-+][\d.,]*\d([eE][-+]?\d+)?%? *")


class OutputTable:
    def __init__(self, name: str) -> None:
        self.name, self.rows_name = name, f"{name}.jsonl"
        self._path = Path(name).resolve()
        self._hashes = self._path.with_name(f".{self._path.name}.sha256")
        self._own_hash()

    def write(self, source: InputFile, output: OutputFile, response_format: object) -> None:
        """`response_format` is that of the rows that have none of their own."""
        in_json, in_reply, has_choices = dict[str, None](), {"finish_reason": None}, False
        for _, reply, fields in _replies(source, output, response_format):
            in_json |= dict.fromkeys(islice(fields, _MAX_JSON_COLUMNS - len(in_json)))
            in_reply |= {name: None for name, value in reply.items() if value not in (None, [])}
            has_choices |= reply["choice"] > 0
        first = ["choice", "reply"] if has_choices else ["reply"]
        last = [*(name for name in in_reply if name not in {*_WITHOUT_COLUMN, "choice", "reply", "error"}), "error"]

        taken = set(map(column_name, source.titles))
        ours = [_free_name(name, taken) for name in first + last]
        ours[len(first) : len(first)] = [_free_name(name, taken) for name in in_json]
        rows = (
            [*cells, *map(reply.get, first), *map(fields.get, in_json), *map(reply.get, last)]
            for cells, reply, fields in _replies(source, output, response_format)
        )
        texts = (list(map(inert, row)) for row in chain[list[Any]]([source.titles + ours], rows))
        try:
            os.close(replace_file(self._path, self._recorded(source.file.dialect_for(self.name).encode(texts))))
        except OSError as error:
            remedy = "make room, and the same command resumes"
            raise SpecraceError(f"cannot write {self.name} ({error.strerror}); {remedy}") from None

    def _recorded(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        new = hashlib.sha256()
        for line in lines:
            new.update(line)
            yield line
        os.close(replace_file(self._hashes, [f"{self._own_hash()}\n{new.hexdigest()}\n".encode()]))

    def _own_hash(self) -> str:
        """Return the hash of the present table, or refuse a table that holds anything that we cannot make again."""
        if not self._path.exists() or (self._path.is_file() and not self._path.stat().st_size):
            return ""
        if not Path(self.rows_name).exists():
            cause = f"{self.name} exists, and there is no {self.rows_name} with the rows of its job"
            raise SpecraceError(f"{cause}; choose another --output. If it holds those rows itself, rename it so")
        with suppress(OSError), self._path.open("rb") as table:
            if (found := hashlib.file_digest(table, "sha256").hexdigest()).encode() in self._hashes.read_bytes():
                return found
        remedy = f"move it away, and the same command makes it again from {self.rows_name}"
        raise SpecraceError(f"{self.name} is not the table that this job wrote, and may have your edits; {remedy}")


def _replies(
    source: InputFile, output: OutputFile, response_format: object
) -> Iterator[tuple[list[object], dict[str, Any], dict[str, Any]]]:
    """Yield the input's cells, the reply and the fields of its JSON, for each row of the table."""
    for row, cells in source.rows_with_cells():
        stored = output.find(row.id)
        if stored.get("input_digest") != row.digest:
            raise SpecraceError(f"{source.name} was edited during the job; run the same command again")
        for choice, reply in enumerate(replies_in(stored) or [{}]):
            # A row with several replies fails if one is cut short, but the others are whole.
            error = stored.get("error") if reply.get("finish_reason", "length") == "length" else None
            fields = json_fields(row.fields.get("response_format", response_format), reply.get("content", ""))
            yield cells, reply | {"choice": choice, "reply": reply.get("content"), "error": error}, fields


def json_fields(response_format: object, content: str) -> dict[str, Any]:
    match response_format:
        case {"json_schema": {"schema": {"properties": Mapping() as properties}}}:
            fields = dict.fromkeys(properties)
        case {"type": "json_schema" | "json_object"}:
            fields = {}
        case _:
            return {}
    return fields | (value if isinstance(value := json_or(content, None), dict) else {})


def _free_name(name: str, taken: set[str]) -> str:
    while column_name(name) in taken:
        name = f"reply_{name}"
    taken.add(column_name(name))
    return name


def inert(value: object) -> str:
    """An apostrophe makes a spreadsheet take the cell as text. A NUL would make readers take the file for binary."""
    text = cell_text(value).replace("\0", "\ufffd")
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
