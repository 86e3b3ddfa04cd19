"""A job's output file, and the format of its rows. Later releases must go on reading every version of that format.

The file is locked for one run, and stays valid wherever that run is killed. Rows are appended without buffering, so a
failure leaves at worst the start of one row at the end. To change stored rows, a whole copy replaces the file.
"""

import functools
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields as fields_of
from pathlib import Path
from typing import Any, NamedTuple

from specrace.entrypoints.batch.disk_dict import DiskDict
from specrace.errors import SpecraceError
from specrace.outputs import Completion
from specrace.utils.temporary_files import remove_abandoned_files, replace_file, try_to_lock
from specrace.utils.user_files import json_or, to_strict_json

FORMAT_VERSION = 1
_OPENING = b'{"format_version": %d, "id": ' % FORMAT_VERSION
_COMPLETION_FIELDS = [field.name for field in fields_of(Completion)]
UNSTATED = 0  # This stands for the `arithmetic_version` that the rows of releases 0.1.0 and 0.2.0 lack.


class StoredRow(NamedTuple):
    """What resuming needs to know about a row of the output."""

    id: int | str
    input_digest: str
    settings: dict[str, Any]
    error: str | None
    num_tokens: int  # This counts the prompt and the reply together.
    arithmetic_version: int | None


class OutputFile:
    def __init__(self, name: str) -> None:
        if name == "-" or (Path(name).exists() and not Path(name).is_file()):
            raise SpecraceError(f"--output is {name}, from which no job could resume; name a regular file")
        self.name = name
        self._path = Path(name).resolve()  # A copy must replace a link's target, and not the link.
        try:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise SpecraceError(f"cannot open {name} ({error.strerror}); name a file that you can write") from None
        # Between our opening and our locking, another run may have put a copy in its place.
        if not try_to_lock(self._descriptor) or not os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
            os.close(self._descriptor)
            raise SpecraceError(f"another run is writing to {name}; wait for it to end, or choose another --output")
        remove_abandoned_files(self._path.parent)

    def rows(self) -> Iterator[tuple[int, StoredRow]]:
        """Yield the rows with their line numbers. Refuse any other line, unless it is blank or half-written."""
        for number, line in self._lines():
            if line.strip() and not _is_half_written(line):
                yield number, _decode_row(line, f"line {number} of {self.name}")

    def find(self, row_id: int | str) -> dict[str, Any]:
        """Return the whole row with this id, or an empty one. Call this only once nothing more will be written."""
        span = self._spans.get(row_id)
        return json.loads(os.pread(self._descriptor, *span)) if span else {}

    @functools.cached_property
    def _spans(self) -> DiskDict:
        spans, offset = DiskDict(), 0
        for _, line in self._lines():
            if line.strip():
                spans[json.loads(line)["id"]] = len(line), offset
            offset += len(line)
        return spans

    def repair(self, unwanted_lines: Collection[int]) -> None:
        """Remove these lines and any half-written one. Call this only once `rows` has shown that the file is ours."""
        with self._writing():
            if unwanted_lines:
                self._replace(line for number, line in self._lines() if number not in unwanted_lines)
            size = os.fstat(self._descriptor).st_size
            if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
                last = next(line for _, line in self._lines() if not line.endswith(b"\n"))
                if _is_half_written(last):
                    os.ftruncate(self._descriptor, size - len(last))
                else:
                    os.write(self._descriptor, b"\n")

    def state_arithmetic(self, version: int | None) -> None:
        """Give the version to the rows that lack one, or raise OSError and change nothing. Call it after `repair`."""

        def stated(line: bytes) -> bytes:
            row = json_or(line, None)
            if row is None or "arithmetic_version" in row:
                return line
            return line.rstrip().removesuffix(b"}") + b', "arithmetic_version": %s}\n' % json.dumps(version).encode()

        self._replace(stated(line) for _, line in self._lines())

    def append(self, line: bytes) -> None:
        with self._writing():
            size = os.fstat(self._descriptor).st_size
            try:
                while line:
                    line = line[os.write(self._descriptor, line) :]
            except OSError:
                with suppress(OSError):  # The next run would repair it too, but other readers may come first.
                    os.ftruncate(self._descriptor, size)
                raise

    def sync(self) -> None:
        """Some file systems report a full disk only now."""
        with self._writing():
            os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)

    def _replace(self, lines: Iterable[bytes]) -> None:
        replaced, self._descriptor = self._descriptor, replace_file(self._path, lines)
        os.close(replaced)

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with os.fdopen(self._descriptor, "rb", closefd=False) as stream:
            stream.seek(0)
            yield from enumerate(stream, 1)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "make room, and the same command resumes"
            raise SpecraceError(f"cannot write {self.name} ({error.strerror}); {remedy}") from None


def encode_row(row_id: int | str, fields: Mapping[str, Any], input_digest: str, settings: Mapping[str, Any]) -> bytes:
    row = {"format_version": FORMAT_VERSION, "id": row_id, **fields, "input_digest": input_digest, "settings": settings}
    return to_strict_json(row).encode() + b"\n"


def _decode_row(line: bytes, where: str) -> StoredRow:
    match json_or(line, None):
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise SpecraceError(
                f"{where} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade specrace, or choose another --output"
            )
        case {"format_version": 1, "id": int() | str(), "input_digest": str(), "settings": dict()} as row:
            row_id = row.get("custom_id", row["id"])  # In the Batch API's shape, "id" is the response's own.
            if isinstance(made_by := row.get("arithmetic_version", UNSTATED), int | None):
                return StoredRow(row_id, row["input_digest"], row["settings"], error_in(row), _num_tokens(row), made_by)
    raise SpecraceError(f"{where} is not a row that specrace batch wrote; choose another --output")


def error_in(fields: Mapping[str, Any]) -> str | None:
    error = fields.get("error")
    return error.get("message") if isinstance(error, dict) else error


def replies_in(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the fields of each `Completion` in a row that is not in the Batch API's shape, even one cut short."""
    row = row.get("partial", row)
    return row.get("choices") or ([{name: row.get(name) for name in _COMPLETION_FIELDS}] if "text" in row else [])


def _num_tokens(row: Mapping[str, Any]) -> int:
    match row:
        case {"choices": [_, *_] as choices}:
            return max(map(_num_tokens, choices))
        case {"stats": {"prompt_tokens": int(num_prompt_tokens), "new_tokens": int(num_new_tokens)}}:
            return num_prompt_tokens + num_new_tokens
        case {"response": {"body": {"usage": {"total_tokens": int(num_tokens)}}}}:
            return num_tokens  # This counts all its choices, so no single one is longer.
    return 0


def _is_half_written(line: bytes) -> bool:
    """Return whether the line is only the start of one of our rows, as a failure during a write leaves it."""
    return not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]) and json_or(line, None) is None
