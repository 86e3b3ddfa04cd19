"""A job's input file, and its rows. The file is read anew for each use, so that only the ids are held in memory.

Each value is given one spelling, whichever tool wrote it. Converters from CSV write "0.7" and "TRUE". pandas writes
64.0 for 64, and null or NaN for a gap. A value that has no single meaning is left for SamplingParams to refuse.
"""

import difflib
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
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
# The pattern refuses 1.000, which is a thousand in much of the world.
_WHOLE_NUMBER = re.compile(r"\s*([+-]?\d{1,30})(\.0)?\s*")
_FLAGS: dict[object, bool] = {"true": True, "false": False, "1": True, "0": False, 1: True, 0: False}
_KINDS_OF_TYPES = {int: "whole", int | None: "whole", float: "real", float | None: "real", bool: "flag"}
_KINDS = {name: _KINDS_OF_TYPES.get(field.type, name) for name, field in SAMPLING_FIELDS.items()}
_KINDS |= {"id": "id", "custom_id": "id", "messages": "messages", "body": "body"}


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
        """Return the row without its gaps, with its fields in order, and with one spelling for each value."""
        if not isinstance(value, dict):
            return {"prompt": value} if isinstance(value, str) else {}
        names = [name for name in sorted(value) if name not in self.unused_columns and not _is_gap(name, value[name])]
        return {name: _respelt(_KINDS.get(name), value[name]) for name in names}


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


def _is_gap(name: str, value: object) -> bool:
    is_empty_cell = value == "" and name != "prompt"
    return value is None or is_empty_cell or (isinstance(value, float) and math.isnan(value))


def _respelt(kind: str | None, value: object) -> object:
    """Return the one spelling of a value of this kind. A value that no case fits, such as the id "007", stays."""
    match kind, value:
        case "whole", str(text) if number := _WHOLE_NUMBER.fullmatch(text):
            return int(number[1])
        case "whole" | "id", float(real) if real.is_integer() and abs(real) < 2**53:  # Above, digits may be lost.
            return int(real)
        case "real", str() | int() as given if not isinstance(given, bool):
            with suppress(ValueError, OverflowError):
                return float(given)
        case "flag", str() | int() | float():
            return _FLAGS.get(value.strip().lower() if isinstance(value, str) else value, value)
        case "stop_token_ids", list(tokens):
            return [_respelt("whole", token) for token in tokens]
        case "logit_bias", dict(biases):
            return {_respelt("whole", token): _respelt("real", biases[token]) for token in sorted(biases)}
        case "body", dict(body):  # The server's code checks the other values of a body, as they were written.
            return {key: _respelt(key, body[key]) if key == "messages" else body[key] for key in sorted(body)}
        case "messages", list(chat) if all(isinstance(message, dict) for message in chat):
            return [_respelt("message", message) for message in chat]
        case "message", dict(message):
            return {key: _respelt(key, message[key]) if key == "role" else message[key] for key in sorted(message)}
        case "role", str(role):  # A template would write a padded role into the prompt as it is.
            return role.strip()
    return value
