"""A job's input. It is read twice, so that only its ids are held: once to check them, and once for the work."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from specrace.batch.digests import digest
from specrace.batch.values import tidied
from specrace.checks import refusal
from specrace.errors import SpecraceError
from specrace.prompt_files import stream_json_entries


class Row(NamedTuple):
    id: int | str
    place: str  # such as "line 3"
    fields: dict[str, Any]  # all but the id
    digest: str
    problem: str | None  # why it can't be read


class Listing(NamedTuple):
    place: str
    digest: str


class InputFile:
    def __init__(self, name: str) -> None:
        if name == "-" or (Path(name).exists() and not Path(name).is_file()):
            raise SpecraceError(f"{name} is not a regular file, and a job reads its input twice; save it to a file")
        self.name = name
        # Beside rows that have ids, a row's bare number could be one of those.
        self._has_ids = any("id" in _fields(value) for _, value in stream_json_entries(name))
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
        for number, (place, value) in enumerate(stream_json_entries(self.name), 1):
            fields, row_id = _fields(value), f"row-{number}" if self._has_ids else number
            problem = None
            if isinstance(value, SpecraceError):
                problem = str(value)
            elif not isinstance(value, dict | str):
                expected = 'an object such as {"prompt": "..."}'
                problem = f"in {place} of {self.name}, {refusal('the row', value, expected)}"
            elif type(fields.get("id")) in (int, str):
                row_id = fields.pop("id")
            yield Row(row_id, place, fields, digest(fields), problem)


def _fields(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        return {"prompt": value}
    return tidied(value) if isinstance(value, dict) else {}
