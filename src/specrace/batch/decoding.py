"""From rows to their results, on one engine. A single process and each of Ray's workers run this same code."""

from collections.abc import Generator, Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

from specrace.batch.defaults import Defaults
from specrace.batch.input_file import Row
from specrace.errors import SpecraceError, first_line

if TYPE_CHECKING:
    from specrace.engine import Engine
    from specrace.request import Request


class Result(NamedTuple):
    id: int | str
    fields: dict[str, Any]  # those of a Completion, or "error"


def decode_rows(engine: "Engine", defaults: Defaults, rows: Iterable[Row]) -> Generator[Result, None, None]:
    """In order of finishing. A row is read only when its turn is near."""
    scheduler, unread = engine._scheduler(isolates=True), iter(rows)
    row_of: dict[Request, Row] = {}
    try:
        while True:
            # Every running request may end in one step, so a whole batch waits to take their places.
            while len(scheduler.waiting) < engine._max_batch and (row := next(unread, None)) is not None:
                if row.problem is not None:
                    yield Result(row.id, {"error": row.problem})
                    continue
                try:
                    request = engine._request(*defaults.applied_to(row))
                except Exception as error:  # whatever it is, it would stop every later run at the same row
                    yield _failure(row, error)
                else:
                    row_of[request] = row
                    scheduler.add(request)
            if not scheduler:
                return
            with engine._lock:
                stepped = scheduler.step()
            for request in stepped:
                request.chunks.clear()
                if request.error is not None:
                    yield _failure(row_of.pop(request), request.error)
                elif request.completion is not None:
                    yield Result(row_of.pop(request).id, asdict(request.completion))
    finally:
        with engine._lock:
            scheduler.clear()


def _failure(row: Row, error: Exception) -> Result:
    cause = str(error)
    if not isinstance(error, SpecraceError):
        cause = f"decoding failed ({type(error).__name__}: {first_line(error)}); try again with --retry-errors"
    return Result(row.id, {"error": f"in {row.place}, {cause}"})
