"""A job's input. It is read anew for each use, so that only its ids are held."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from specrace.entrypoints.batch.api_rows import endpoint_of, is_api_row
from specrace.entrypoints.batch.digests import digest
from specrace.entrypoints.batch.field_names import unrelated_columns
from specrace.entrypoints.batch.values import tidied
from specrace.entrypoints.input_files.prompt_files import PromptFile
from specrace.errors import SpecraceError
from specrace.utils.checks import invalid_value


class Row(NamedTuple):
    id: int | str
    place: str  # such as "line 3"
    fields: dict[str, Any]  # all but the id
    digest: str
    problem: str | None  # why it can't be read
    is_for_api: bool = False  # it is answered in the shape of OpenAI's Batch API
    has_own_id: bool = False


class Listing(NamedTuple):
    place: str
    digest: str


class InputFile:
    def __init__(self, name: str) -> None:
        if name == "-" or (Path(name).exists() and not Path(name).is_file()):
            raise SpecraceError(f"{name} is not a regular file, and a job reads its input twice; save it to a file")
        self.name = name
        self._file = PromptFile(name, prefers_json=True)
        self.unused_columns = unrelated_columns(self._file.columns)
        self._has_ids = False  # then a row's bare number could be one of those
        self.has_api_rows = False
        self.has_chats = False  # or prompts, which are chats unless the job is raw
        for _, value in self._file.entries_and_errors():
            fields = self._fields(value)
            self._has_ids |= _id_name(fields) in fields
            self.has_api_rows |= is_api_row(fields)
            self.has_chats |= endpoint_of(fields) == "chat" if is_api_row(fields) else bool(fields)
        self.listings: dict[str, Listing] = {}  # by id, as text: many tools would not tell 1 from "1"
        problems = []
        for row in self._rows():
            if (first := self.listings.get(str(row.id))) is not None:
                raise SpecraceError(
                    f"{row.place} of {name} has the id {row.id!r}, as {first.place} does; give each row its own id"
                )
            self.listings[str(row.id)] = Listing(row.place, row.digest)
            problems += [row.problem] if row.problem else []
        if len(problems) == len(self.listings):  # then it is some other kind of file
            raise SpecraceError(problems[0] if problems else f'{name} has no rows; write {{"prompt": "..."}} in it')

    def rows(self, ids: Collection[str]) -> Iterator[Row]:
        """Those that are still as they were listed."""
        unseen = set(ids)
        for row in self._rows():
            if str(row.id) in unseen and row.digest == self.listings[str(row.id)].digest:
                unseen.remove(str(row.id))
                yield row

    def _rows(self) -> Iterator[Row]:
        for number, (place, value) in enumerate(self._file.entries_and_errors(), 1):
            fields, row_id = self._fields(value), f"row-{number}" if self._has_ids else number
            problem, id_name = None, _id_name(fields)
            if isinstance(value, SpecraceError):
                problem = str(value)
            elif not isinstance(value, dict | str):
                expected = 'an object such as {"prompt": "..."}'
                problem = f"in {place} of {self.name}, {invalid_value('the row', value, expected)}"
            # A row that cannot be read is answered in the shape that the reader of the other rows expects.
            is_for_api = is_api_row(fields) or (self.has_api_rows and problem is not None)
            if has_own_id := type(fields.get(id_name)) in (int, str):
                row_id = fields.pop(id_name)
            yield Row(row_id, place, fields, digest(fields), problem, is_for_api, has_own_id)

    def _fields(self, value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            return {"prompt": value} if isinstance(value, str) else {}
        return tidied({name: field for name, field in value.items() if name not in self.unused_columns})


def _id_name(fields: Mapping[str, Any]) -> str:
    return "custom_id" if is_api_row(fields) else "id"
