"""A line of a job's output. Later releases must go on reading every version."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from specrace.errors import SpecraceError

FORMAT_VERSION = 1
_OPENING = b'{"format_version": %d, "id": ' % FORMAT_VERSION


class StoredRow(NamedTuple):
    """What resuming needs to know of it."""

    id: int | str
    input_digest: str
    settings: dict[str, Any]
    error: str | None
    num_tokens: int  # of the prompt and the reply together


def encode_row(row_id: int | str, fields: Mapping[str, Any], input_digest: str, settings: Mapping[str, Any]) -> bytes:
    row = {"format_version": FORMAT_VERSION, "id": row_id, **fields, "input_digest": input_digest, "settings": settings}
    strict = json.loads(json.dumps(row), parse_constant=lambda _: None)  # JSON has no infinity
    return json.dumps(strict).encode() + b"\n"


def decode_row(line: bytes, where: str) -> StoredRow:
    match _parsed(line):
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise SpecraceError(
                f"{where} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade specrace, or choose another --output"
            )
        case {"format_version": 1, "id": int() | str(), "input_digest": str(), "settings": dict()} as row:
            row_id = row.get("custom_id", row["id"])  # in the Batch API's shape, "id" is the response's own
            return StoredRow(row_id, row["input_digest"], row["settings"], error_in(row), _num_tokens(row))
    raise SpecraceError(f"{where} is not a row that specrace batch wrote; choose another --output")


def error_in(fields: Mapping[str, Any]) -> str | None:
    error = fields.get("error")
    return error.get("message") if isinstance(error, dict) else error


def _num_tokens(row: Mapping[str, Any]) -> int:
    match row:
        case {"stats": {"prompt_tokens": int(num_prompt_tokens), "new_tokens": int(num_new_tokens)}}:
            return num_prompt_tokens + num_new_tokens
        case {"response": {"body": {"usage": {"total_tokens": int(num_tokens)}}}}:
            return num_tokens  # of all its choices, so no single one is longer
    return 0


def is_torn(line: bytes) -> bool:
    """Whether it is the start of one of our rows, as a failure in mid-write leaves it."""
    return not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]) and _parsed(line) is None


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
