"""The one reader of prompts files: JSON Lines, a JSON array, or plain text with one prompt a line.

Reading broken JSON as plain text would give prompts that nobody meant. So a file is plain text only if neither its
name nor any of its lines claims otherwise.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from specrace.checks import refusal
from specrace.errors import SpecraceError
from specrace.user_files import read_file_lines, read_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OPENS_OBJECT = re.compile(r"""\{\s*(["'\u201c]|(id|question_id|category|prompt|turns)\s*:|\}?$)""")
_OPENS_ARRAY = re.compile(r"""\[\s*([{"]|\]?$)""")
_FORM = 'write each prompt as {"prompt": "..."}'

_Entry = tuple[str, object]  # where it is, and what is there


class NamedPrompt(NamedTuple):
    id: int | str  # its number in the file, if it has none
    category: str
    text: str
    prediction: str | None = None


def read_prompts(path: str | os.PathLike[str]) -> list[NamedPrompt]:
    prompts = []
    for number, (place, value) in enumerate(read_entries(read_text(path), os.fspath(path)), 1):
        try:
            prompts.append(_named_prompt(value, number))
        except SpecraceError as error:
            raise SpecraceError(f"in {place} of {path}, {error}") from None
    if not prompts:
        raise SpecraceError(f"{path} has no prompts; write one on each line, as text or as JSON")
    return prompts


def read_entries(text: str, file: str) -> Iterator[_Entry]:
    # Not splitlines, which also breaks at U+2028 and its like. Joining files leaves byte order marks in the middle.
    stripped = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    lines = {number: line for number, line in enumerate(stripped, 1) if line}
    first = next(iter(lines.values()), "")
    is_json = (
        Path(file).suffix.lower() in _JSON_SUFFIXES
        or _is_meant_as_json(first, _OPENS_ARRAY)
        or any(_is_meant_as_json(line, _OPENS_OBJECT) for line in lines.values())
    )
    if is_json and _opens_document(first):
        yield from _document_entries(text, file)
    else:
        for number, line in lines.items():
            yield f"line {number}", _parse(line, file, first_line=number) if is_json else line


def stream_json_entries(file: str) -> Iterator[_Entry]:
    """For JSON Lines of any length. A line that doesn't parse has its SpecraceError for a value."""
    stripped = (line.lstrip("\ufeff").strip() for line in read_file_lines(file))
    for index, (number, line) in enumerate((number, line) for number, line in enumerate(stripped, 1) if line):
        if index == 0 and _opens_document(line):
            yield from _document_entries(read_text(file), file)
            return
        try:
            value = _parse(line, file, first_line=number)
        except SpecraceError as error:
            value = error
        yield f"line {number}", value


def _opens_document(first_line: str) -> bool:
    return first_line == "{" or bool(_OPENS_ARRAY.match(first_line))


def _document_entries(text: str, file: str) -> Iterator[_Entry]:
    document = _parse(text, file, first_line=1)
    items = document if isinstance(document, list) else [document]
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _is_meant_as_json(line: str, opening: re.Pattern[str]) -> bool:
    if not opening.match(line):
        return False
    try:
        value, end = json.JSONDecoder().raw_decode(line)
    except (ValueError, RecursionError):
        return True
    # Words after a whole value make it a question about some JSON, unless the value holds a prompt itself.
    return not re.match(r"\s*[:-]?\s*\w", line[end:]) or (
        isinstance(value, dict) and bool({"prompt", "turns"} & {*value})
    )


def _parse(text: str, file: str, *, first_line: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line, cause = first_line + error.lineno - 1, f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        line, cause = first_line, "a number is too long, or the nesting too deep"
    raise SpecraceError(f"line {line} of {file} is not valid JSON ({cause}); {_FORM}")


def _named_prompt(value: object, number: int) -> NamedPrompt:
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise refusal("the entry", value, 'a string, or an object such as {"prompt": "..."}')
    fields = {name: field for name, field in value.items() if field is not None}
    prompt_id = fields.get("id", fields.get("question_id", number))
    if isinstance(prompt_id, float) and prompt_id.is_integer():  # as pandas writes a column with gaps
        prompt_id = int(prompt_id)
    category, prediction = fields.get("category", ""), fields.get("prediction")
    for name, label in ("id", prompt_id), ("category", category):
        if not isinstance(label, int | str) or isinstance(label, bool):
            raise refusal(name, label, "a string or a whole number")
    if not isinstance(prediction, str | None):
        raise refusal("prediction", prediction, "a string")
    return NamedPrompt(prompt_id, str(category).strip() or "other", _text(fields), prediction or None)


def _text(fields: dict[str, Any]) -> str:
    if "prompt" in fields:
        text = fields["prompt"]
    elif "turns" not in fields:
        raise SpecraceError(f'there is neither "prompt" nor "turns"; {_FORM}')
    elif isinstance(fields["turns"], list) and fields["turns"]:
        text = fields["turns"][0]
    else:
        raise refusal("turns", fields["turns"], "a list that starts with the prompt")
    if not isinstance(text, str) or not text.strip():
        raise refusal("the prompt", text, "a string with some text in it")
    return text
