"""The one reader of prompts files: JSON, a table with a header, or plain text with one prompt a line.

Reading broken JSON or a table as plain text would give prompts that nobody meant. So a file is plain text only if
neither its name nor its lines claim otherwise, and a file that could be either is refused.
"""

import io
import logging
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from specrace.analysis import NamedPrompt
from specrace.entrypoints.input_files.csv_entries import (
    DECLARED_SEPARATOR,
    NO_SEPARATOR,
    Dialect,
    Header,
    csv_rows,
    fields_of,
    find_header,
)
from specrace.entrypoints.input_files.json_entries import json_entries, looks_like_json
from specrace.errors import SpecraceError
from specrace.utils.checks import MustBe, checked, without_nulls
from specrace.utils.user_files import json_or, read_file_lines, read_text

_log = logging.getLogger("specrace")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_SENTENCE = re.compile(r"""[^,;|\t"]*([.?!\u3002\uff1f]|( [^,;|\t" ]+){3})""")  # No separator, and no quote.


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError
    return text


_LABEL = Annotated[int | str, MustBe("a string or a whole number")]
SOME_TEXT = Annotated[str, AfterValidator(_not_blank), MustBe("a string with some text in it")]
_OBJECT = Annotated[dict[Any, Any], MustBe('a string, or an object such as {"prompt": "..."}')]
Entry = tuple[str, object]  # A place, such as "line 3", and the value that is there.


class PromptFile:
    """A file whose form has been recognised. Its entries can be read any number of times, without holding them all."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        text: str | None = None,
        *,
        prefers_json: bool = False,
        wanted: frozenset[str] = frozenset(),
    ) -> None:
        """If `text` is given, it is the file's content.

        A file whose every line is in quotes is plain text and JSON Lines alike, and `prefers_json` says which it is.
        With `wanted`, a table is known by those columns, and the values of its entries have only their ids.
        """
        self._name, self._suffix = os.fspath(path), Path(path).suffix.lower()
        if self._suffix in _WORKBOOK_SUFFIXES:
            raise SpecraceError(f'{path} is a workbook; save its sheet as "CSV UTF-8"')
        if text is None and not Path(path).is_file():  # A pipe can be read only once.
            text = read_text(path)
        self._text, self._wanted = text, wanted
        self.header: Header | None = None
        self._read = self._choose_reader(prefers_json)

    def records(self) -> Iterator[tuple[str, object, list[str]]]:
        """Yield each entry with its cells, if it has any. One that cannot be read has its SpecraceError for a value."""
        for place, value in self._read(self._lines(), self._name):
            cells = []
            if self.header and isinstance(value, list):
                try:
                    value = fields_of(cells := value, self.header, only_id=bool(self._wanted))
                except SpecraceError as error:
                    value = SpecraceError(f"in {place} of {self._name}, {error}")
            yield place, value, cells

    def entries(self) -> Iterator[Entry]:
        for place, value, _ in self.records():
            if isinstance(value, SpecraceError):
                raise value
            yield place, value

    def dialect_for(self, name: str) -> Dialect:
        """Return this table's dialect, but with another separator if the name of the new table calls for one."""
        suffix, header = Path(name).suffix.lower(), self.header
        separator = "," if suffix == ".csv" else "\t"
        if header is None:
            return Dialect(separator)
        if suffix == ".csv" and self._suffix not in (".tsv", ".tab") and header.separator != NO_SEPARATOR:
            separator = header.separator
        lines = [line.removesuffix("\n") for line in islice(self._lines(), header.first_line)]
        quotes_all = lines[-1].startswith('"') and lines[-1].count('"') >= 2 * len(header.names)
        with Path(self._name).open("rb") as file:
            start = file.read(4 * len(lines[0]) + 12)
        encodings = "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8"
        for encoding, mark, newline in product(encodings, ("\ufeff", ""), ("\r\n", "\n", "\r")):
            if start.startswith((mark + lines[0] + newline).encode(encoding)):
                declaration = f"sep={separator}{newline}" if DECLARED_SEPARATOR.fullmatch(lines[0]) else ""
                return Dialect(separator, quotes_all, encoding, mark + declaration, newline)
        return Dialect(separator, quotes_all)

    def _lines(self) -> Iterator[str]:
        return read_file_lines(self._name) if self._text is None else io.StringIO(self._text)

    def _stripped_lines(self) -> Iterator[str]:
        return filter(None, map(str.strip, self._lines()))

    def _choose_reader(self, prefers_json: bool) -> Callable[[Iterable[str], str], Iterator[Entry]]:
        first, is_named_as_table = next(self._stripped_lines(), ""), self._suffix in TABLE_SUFFIXES
        if self._suffix in _JSON_SUFFIXES or looks_like_json(first):
            return json_entries
        if header := find_header(self._lines(), self._wanted, is_named_as_table=is_named_as_table):
            self.header = header
            self._check(header)
            return partial(csv_rows, header=header)
        if any(line == "[" or (line.startswith("{") and looks_like_json(line)) for line in self._stripped_lines()):
            return json_entries
        if not is_named_as_table:
            is_json = prefers_json and all(isinstance(json_or(line, None), str) for line in self._stripped_lines())
            return json_entries if is_json else _text_entries
        if all(map(_SENTENCE.fullmatch, self._stripped_lines())):
            return _text_entries
        raise SpecraceError(
            f'{self._name} has no header with a column named "prompt" (it starts with {reprlib.repr(first)}); '
            "add one, or name the file .txt if each line is a prompt"
        )

    def _check(self, header: Header) -> None:
        where, names = f"line {header.first_line} of {self._name}", list(filter(None, header.names))
        if header.is_ambiguous:
            raise SpecraceError(
                f"{where} could be a table's header or a prompt; "
                "name the file .csv if it is a table, and otherwise write the prompts as JSON Lines"
            )
        if not header.has_prompt_column and not self._wanted:
            raise SpecraceError(
                f'the header in {where} has no column named "prompt", only {reprlib.repr(names)}; '
                "rename one, or give `specrace batch` a --template"
            )
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise SpecraceError(f"the header in {where} has two columns named {repeated!r}; rename or remove one")
        if header.num_title_rows:
            _log.info("The header is in %s; the text above it is taken for a title", where)


def _text_entries(lines: Iterable[str], file: str) -> Iterator[Entry]:
    return ((f"line {number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def read_prompts(path: str | os.PathLike[str]) -> list[NamedPrompt]:
    prompts = []
    for number, (place, value) in enumerate(PromptFile(path).entries(), 1):
        try:
            prompts.append(_named_prompt(value, number))
        except SpecraceError as error:
            raise SpecraceError(f"in {place} of {path}, {error}") from None
    if not prompts:
        raise SpecraceError(f"{path} has no prompts; write one on each line, as text, as JSON or below a header")
    return prompts


def _named_prompt(value: object, number: int) -> NamedPrompt:
    fields = {"prompt": value} if isinstance(value, str) else without_nulls(checked(_OBJECT, value, "the entry"))
    prompt_id = fields.get("id", fields.get("question_id", number))
    if isinstance(prompt_id, float) and prompt_id.is_integer():  # pandas writes 7.0 for 7 in a column with gaps.
        prompt_id = int(prompt_id)
    prompt_id, category = checked(_LABEL, prompt_id, "id"), checked(_LABEL, fields.get("category", ""), "category")
    prediction = checked(str, fields.get("prediction", ""), "prediction")
    text, *later_turns = _turns(fields)
    return NamedPrompt(prompt_id, str(category).strip() or "other", text, prediction or None, tuple(later_turns))


def _turns(fields: dict[str, Any]) -> list[str]:
    if "prompt" in fields:
        return [checked(SOME_TEXT, fields["prompt"], "the prompt")]
    if "turns" not in fields:
        is_for_batch = "messages" in fields or "body" in fields
        remedy = "only `specrace batch` takes chats and API requests" if is_for_batch else 'give the text as "prompt"'
        raise SpecraceError(f'there is neither "prompt" nor "turns"; {remedy}')
    return list(checked(Annotated[list[SOME_TEXT], Field(min_length=1)], fields["turns"], "turns"))
