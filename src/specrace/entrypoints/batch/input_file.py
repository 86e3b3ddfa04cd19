"""A job's input file, and its rows. The file is read anew for each use, so that no row stays in memory.

Each value is given one spelling, whichever tool wrote it. Converters from CSV write "0.7" and "TRUE". pandas writes
64.0 for 64, and null or NaN for a gap. A value that has no single meaning is left for SamplingParams to refuse.
"""

import difflib
import functools
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

from specrace.entrypoints.batch.disk_dict import DiskDict
from specrace.entrypoints.batch.fingerprints import digest
from specrace.entrypoints.batch.prompt_template import PromptTemplate, possible_columns
from specrace.entrypoints.input_files.csv_entries import column_name
from specrace.entrypoints.input_files.prompt_files import PromptFile
from specrace.errors import SpecraceError
from specrace.sampling.params import SAMPLING_FIELDS
from specrace.utils.checks import invalid_value

_log = logging.getLogger("specrace")
_PLAIN_FIELDS = ("id", "prompt", "messages", "chat_template_kwargs", "n", *SAMPLING_FIELDS)
_API_FIELDS = ("custom_id", "method", "url", "body")
# A job that an earlier release began took any column that was not like one of these for the user's own.
_RELEASED_FIELDS = (
    *("prompt", "messages", "chat_template_kwargs", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "logit_bias", "seed", "max_tokens", "min_tokens", "stop", "ignore_eos"),
    *("stop_token_ids", "logprobs", "prompt_logprobs", "prediction", "trace", "response_format", "tools"),
    *("tool_choice", "parallel_tool_calls", "id"),
)
# Other engines have these settings. A row that has one expects it to change the reply.
_OTHERS_SETTINGS = ("best_of", "do_sample", "n_predict", "num_beams", "guided_json", "reasoning_effort", "extra_body")
_WORDS_OF_SETTINGS = {"system", "temp", "tokens", "penalty", "schema"}
# The pattern refuses 1.000, which is a thousand in much of the world.
_WHOLE_NUMBER = re.compile(r"\s*([+-]?\d{1,30})(\.0)?\s*")
_FLAGS: dict[object, bool] = {"true": True, "false": False, "1": True, "0": False, 1: True, 0: False}
_KINDS_OF_TYPES = {int: "whole", int | None: "whole", float: "real", float | None: "real", bool: "flag"}
_KINDS = {name: _KINDS_OF_TYPES.get(field.type, name) for name, field in SAMPLING_FIELDS.items()}
_KINDS |= {"n": "whole", "id": "id", "custom_id": "id", "messages": "messages", "body": "body"}


class Row(NamedTuple):
    id: int | str
    place: str  # This is where it is in the file, such as "line 3".
    fields: dict[str, Any]  # A valid id has been taken out of these.
    digest: str
    problem: str | None  # If the row cannot be read, this says why.
    is_for_api: bool = False  # If so, it is answered in the shape of OpenAI's Batch API.
    has_own_id: bool = False
    own: Mapping[str, Any] = {}  # These are the user's own fields, such as a label, which come back with the reply.
    pieces: Sequence[str] = ()  # If a template made the prompt, these are `PromptTemplate.pieces`.

    def check_field_names(self) -> None:
        """A misspelt field must never be ignored, since that would change the reply."""
        known = _API_FIELDS if self.is_for_api else _PLAIN_FIELDS
        if (id_name := known[0]) in self.fields:
            raise invalid_value(id_name, self.fields[id_name], "a string or a whole number")
        for name in self.fields:
            if name not in known:
                similar = _most_similar(name, known)
                remedy = f"write {similar!r}, or " if similar else ""
                remedy += "give it a name that is unlike a setting's"
                raise SpecraceError(f"there is no such field as {name[:80]!r}; {remedy}")


class InputFile:
    """With a `template`, every field is the user's own. `as_released` reads a table as earlier releases did."""

    def __init__(self, name: str, template: str | None = None, *, as_released: bool = False) -> None:
        if name == "-" or (Path(name).exists() and not Path(name).is_file()):
            raise SpecraceError(f"{name} is not a regular file, and a job reads its input twice; save it to a file")
        self.name, self._has_template = name, template is not None
        wanted = frozenset() if template is None else possible_columns(template)
        self.file = PromptFile(name, prefers_json=True, wanted=wanted)
        self._settings = _RELEASED_FIELDS if as_released else _PLAIN_FIELDS
        self._has_ids = False  # If so, a row's number alone could clash with another row's id.
        self._uses_ids = True
        self.has_api_rows = False
        self.has_chats = self._has_template  # A prompt counts too, as it becomes a chat unless the job is raw.
        self.own_names: dict[str, None] = {}
        names: dict[str, None] = {}
        for _, value, cells in self.file.records():
            fields, own, given = self._split(value, cells)
            names |= dict.fromkeys(given)
            self.own_names |= dict.fromkeys(own)
            self._has_ids |= _id_name(fields) in fields
            self.has_api_rows |= _is_api_row(fields)
            self.has_chats |= endpoint_of(fields) == "chat" if _is_api_row(fields) else bool(fields)
        self.titles = self.file.header.titles if self.file.header else list(names)
        self._template = PromptTemplate(template, names, name) if template is not None and names else None
        if (clash := self._index()) and self._has_template:
            _log.info("The rows are known by their numbers, since %s", clash)
            self._has_ids = self._uses_ids = False
            clash = self._index()
        if clash:
            raise SpecraceError(f"{clash}; give each row its own id")

    @property
    def has_newer_settings(self) -> bool:
        """Whether earlier releases would have taken one of the table's settings for the user's own column."""
        names = self.file.header.names if self.file.header and not self._has_template else []
        return any(_is_own(name, _RELEASED_FIELDS) and not _is_own(name, self._settings) for name in names)

    def summary(self, row_id: int | str) -> tuple[str, str]:
        """Return the place and the digest that the row had when the job started. Both are empty for an unknown id."""
        place, row_digest = self._summaries.get(row_id) or ("", "")
        return place, row_digest

    def rows(self) -> Iterator[Row]:
        return (row for row, _ in self.rows_with_cells())

    def rows_with_cells(self) -> Iterator[tuple[Row, list[object]]]:
        """Each row has a cell for each of the `titles`."""
        for number, (place, value, cells) in enumerate(self.file.records(), 1):
            (fields, own, given), row_id = self._split(value, cells), f"row-{number}" if self._has_ids else number
            problem, id_name, pieces = None, _id_name(fields), []
            # A row that cannot be read is answered in the shape that the reader of the other rows expects.
            is_for_api = _is_api_row(fields) or (self.has_api_rows and not isinstance(value, dict | str))
            if has_own_id := type(fields.get(id_name)) in (int, str) and self._uses_ids:
                row_id = fields.pop(id_name)
            try:
                if not isinstance(value, dict | str):
                    raise invalid_value("the row", value, 'an object such as {"prompt": "..."}')
                if self._template:
                    fields = {"prompt": "".join(pieces := self._template.pieces(given))}
            except SpecraceError as error:
                problem = str(value) if isinstance(value, SpecraceError) else f"in {place} of {self.name}, {error}"
            row = Row(row_id, place, fields, digest(fields), problem, is_for_api, has_own_id, own, pieces)
            yield row, self._fitted(cells) if self.file.header else list(map(given.get, self.titles))

    def _index(self) -> str | None:
        """Summarise the rows. If two have one id, stop and say which."""
        self._summaries, self.num_rows = DiskDict(), 0
        first_problem, has_good_row = None, False
        for row in self.rows():
            if first_place := self.summary(row.id)[0]:
                return f"{row.place} of {self.name} has the id {row.id!r}, as {first_place} does"
            self._summaries[row.id] = row.place, row.digest
            self.num_rows += 1
            first_problem, has_good_row = first_problem or row.problem, has_good_row or not row.problem
        if not has_good_row:  # Then it is some other kind of file.
            raise SpecraceError(first_problem or f'{self.name} has no rows; write {{"prompt": "..."}} in it')
        return None

    def _fitted(self, cells: list[str]) -> list[object]:
        """The last column takes any text that lies beyond the header."""
        last = len(self.titles) - 1
        cells = cells + [""] * (last - len(cells))
        return [*cells[:last], ",".join(filter(None, cells[last:]))]

    def _split(self, value: object, cells: list[str]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """Return our fields, the user's own, and all as they are written. Ours are in order, and have no gaps."""
        given = named = value if isinstance(value, dict) else {"prompt": value} if isinstance(value, str) else {}
        if header := self.file.header:
            columns = zip_longest(header.names, header.titles, cells, fillvalue="")
            given = {title.strip(): cell for name, title, cell in columns if name}
            is_for_api = "prompt" not in header.names and "messages" not in header.names
            known = _API_FIELDS if is_for_api else self._settings
        else:
            known = _API_FIELDS + self._settings if _is_api_row(named) else self._settings
        own = {key: given[key] for key in given if self._has_template or _is_own(key, known)}
        names = named.keys() & {"id"} if self._has_template else [name for name in named if not _is_own(name, known)]
        fields = {name: named[name] for name in sorted(names) if not _is_gap(name, named[name])}
        return {name: _respelt(_KINDS.get(name), fields[name]) for name in fields}, own, given


def _id_name(fields: Mapping[str, Any]) -> str:
    return "custom_id" if _is_api_row(fields) else "id"


def _is_api_row(fields: Mapping[str, Any]) -> bool:
    return "prompt" not in fields and "messages" not in fields and ("custom_id" in fields or "body" in fields)


def endpoint_of(fields: Mapping[str, Any]) -> Literal["chat", "completions"] | None:
    """Only the end of the url counts, since Azure's has no /v1 and some tools write the host too."""
    path = str(fields.get("url")).strip().rstrip("/").lower()
    return "chat" if path.endswith("chat/completions") else "completions" if path.endswith("/completions") else None


@functools.lru_cache(maxsize=4096)
def _is_own(written: str, known: tuple[str, ...]) -> bool:
    """Return whether the user keeps this field for another purpose. One that is like a setting may be a mistake."""
    name, settings = column_name(written), [setting for setting in known if setting != "id"]
    if name in known or name == "custom_id" or (name in _OTHERS_SETTINGS and "n" in known):
        return False
    # Many data sets have a prompt_id, and nobody means it as the prompt.
    return name == "prompt_id" or (not _most_similar(name, settings) and _WORDS_OF_SETTINGS.isdisjoint(name.split("_")))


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
