"""A job's input file, and its rows. The file is read anew for each use, so that only the ids are held in memory.

Each value is given one spelling, whichever tool wrote it. Converters from CSV write "0.7" and "TRUE". pandas writes
64.0 for 64, and null or NaN for a gap. A value that has no single meaning is left for SamplingParams to refuse.
"""

import difflib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from specrace.entrypoints.batch.fingerprints import digest
from specrace.entrypoints.input_files.prompt_files import PromptFile
from specrace.errors import SpecraceError
from specrace.sampling.params import SAMPLING_FIELDS
from specrace.utils.checks import invalid_value

_PLAIN_FIELDS = ["id", "prompt", "messages", "chat_template_kwargs", *SAMPLING_FIELDS]
_API_FIELDS = ["custom_id", "method", "url", "body"]
_WORDS_OF_SETTINGS = {"system", "temp", "tokens", "penalty", "schema"}
_WHOLE_NUMBER = re.compile(
    r"\s*([+-]?\d{1,30})(\.0)?\s*"
)  # It refuses 1.000, which is a thousand in much of the world.
_FLAGS: dict[object, bool] = {"true": True, "false": False, "1": True, "0": False, 1: True, 0: False}


class Row(NamedTuple):
    id: int | str
    place: str  # This is where it is in the file, such as "line 3".
    fields: dict[str, Any]  # A valid id has been taken out of these.
    digest: str
    problem: str | None  # If the row cannot be read, this says why.
    is_for_api: bool = False  # If so, it is answered in the shape of OpenAI's Batch API.
    has_own_id: bool = False

    def check_field_names(self) -> None:
        """A misspelt field must never be ignored, since that would change the reply."""
        known = _API_FIELDS if self.is_for_api else _PLAIN_FIELDS
        if (id_name := known[0]) in self.fields:
            raise invalid_value(id_name, self.fields[id_name], "a string or a whole number")
        for name in self.fields:
            if name not in known:
                similar = _most_similar(name, known)
                remedy = f"write {similar!r}, or remove it" if similar else "remove it"
                raise SpecraceError(f"there is no such field as {name[:80]!r}; {remedy}")


class RowSummary(NamedTuple):
    place: str
    digest: str


class InputFile:
    def __init__(self, name: str) -> None:
        if name == "-" or (Path(name).exists() and not Path(name).is_file()):
            raise SpecraceError(f"{name} is not a regular file, and a job reads its input twice; save it to a file")
        self.name = name
        self._file = PromptFile(name, prefers_json=True)
        self.unused_columns = _unrelated_columns(self._file.columns)
        self._has_ids = False  # If so, a row's number alone could clash with another row's id.
        self.has_api_rows = False
        self.has_chats = False  # A prompt counts too, as it becomes a chat unless the job is raw.
        for _, value in self._file.entries_and_errors():
            fields = self._fields(value)
            self._has_ids |= _id_name(fields) in fields
            self.has_api_rows |= _is_api_row(fields)
            self.has_chats |= endpoint_of(fields) == "chat" if _is_api_row(fields) else bool(fields)
        self.summaries: dict[str, RowSummary] = {}  # The key is the id as text, as many tools confuse 1 and "1".
        problems = []
        for row in self._rows():
            if (first := self.summaries.get(str(row.id))) is not None:
                clash = f"{row.place} of {name} has the id {row.id!r}, as {first.place} does"
                raise SpecraceError(f"{clash}; give each row its own id")
            self.summaries[str(row.id)] = RowSummary(row.place, row.digest)
            problems += [row.problem] if row.problem else []
        if len(problems) == len(self.summaries):  # Then it is some other kind of file.
            raise SpecraceError(problems[0] if problems else f'{name} has no rows; write {{"prompt": "..."}} in it')

    def rows(self, ids: Collection[str]) -> Iterator[Row]:
        """Yield the rows with these ids, except any that have been edited since the job started."""
        unseen = set(ids)
        for row in self._rows():
            if str(row.id) in unseen and row.digest == self.summaries[str(row.id)].digest:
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
            is_for_api = _is_api_row(fields) or (self.has_api_rows and problem is not None)
            if has_own_id := type(fields.get(id_name)) in (int, str):
                row_id = fields.pop(id_name)
            yield Row(row_id, place, fields, digest(fields), problem, is_for_api, has_own_id)

    def _fields(self, value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            return {"prompt": value} if isinstance(value, str) else {}
        return _normalized({name: field for name, field in value.items() if name not in self.unused_columns})


def _id_name(fields: Mapping[str, Any]) -> str:
    return "custom_id" if _is_api_row(fields) else "id"


def _is_api_row(fields: Mapping[str, Any]) -> bool:
    return "prompt" not in fields and "messages" not in fields and ("custom_id" in fields or "body" in fields)


def endpoint_of(fields: Mapping[str, Any]) -> Literal["chat", "completions"] | None:
    """Only the end of the url counts, since Azure's has no /v1 and some tools write the host too."""
    path = str(fields.get("url")).strip().rstrip("/").lower()
    return "chat" if path.endswith("chat/completions") else "completions" if path.endswith("/completions") else None


def _unrelated_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns of a table that the user keeps for other purposes, such as notes."""
    known = _PLAIN_FIELDS if "prompt" in columns or "messages" in columns else _API_FIELDS
    return [
        name
        for name in columns
        if name == "prompt_id"  # Many data sets have this column, and nobody means it as the prompt.
        or (name != "custom_id" and not _most_similar(name, known) and _WORDS_OF_SETTINGS.isdisjoint(name.split("_")))
    ]


def _most_similar(name: str, known: Sequence[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)), None)


def _normalized(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row without its gaps, with its fields in order, and with one spelling for each value."""
    names = [name for name in sorted(row) if not _is_gap(name, row[name])]
    return {name: normalize(row[name]) if (normalize := _NORMALIZERS.get(name)) else row[name] for name in names}


def _is_gap(name: str, value: object) -> bool:
    is_empty_cell = value == "" and name != "prompt"
    return value is None or is_empty_cell or (isinstance(value, float) and math.isnan(value))


def _without_point(value: Any) -> object:
    is_exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**53  # Above, digits may be lost.
    return int(value) if is_exact else value


def _whole(value: object) -> object:
    match = _WHOLE_NUMBER.fullmatch(value) if isinstance(value, str) else None
    return int(match[1]) if match else _without_point(value)


def _real(value: object) -> object:
    if isinstance(value, str | int) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value)
    return value


def _flag(value: object) -> object:
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower(), value)
    return _FLAGS.get(value, value) if isinstance(value, int | float) else value


def _token_ids(value: object) -> object:
    return [_whole(token) for token in value] if isinstance(value, list) else value


def _bias(value: object) -> object:
    return {_whole(token): _real(value[token]) for token in sorted(value)} if isinstance(value, dict) else value


def _messages(value: object) -> object:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        return value
    # A template would write a padded role into the prompt as it is.
    return [{key: _unpadded(each[key]) if key == "role" else each[key] for key in sorted(each)} for each in value]


def _body(value: object) -> object:
    """Only the order of its fields is normalised. Their values are checked as the server checks them."""
    if not isinstance(value, dict):
        return value
    return {name: _messages(value[name]) if name == "messages" else value[name] for name in sorted(value)}


def _unpadded(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


_BY_TYPE = {int: _whole, int | None: _whole, float: _real, float | None: _real, bool: _flag}
_NORMALIZERS: dict[str, Callable[[object], object] | None] = {
    **{name: _BY_TYPE.get(field.type) for name, field in SAMPLING_FIELDS.items()},
    "id": _without_point,  # "007" stays as it is.
    "custom_id": _without_point,
    "messages": _messages,
    "body": _body,
    "logit_bias": _bias,
    "stop_token_ids": _token_ids,
}
