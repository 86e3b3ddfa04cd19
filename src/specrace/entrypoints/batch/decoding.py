"""From rows to their results, on one engine. A single process and each of Ray's workers run this same code."""

from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from specrace.entrypoints.batch.defaults import Defaults
from specrace.entrypoints.batch.input_file import Row
from specrace.entrypoints.batch.tasks import Task, plain_failure, plain_task
from specrace.errors import SpecraceError

if TYPE_CHECKING:
    from specrace.engine.api import Engine
    from specrace.engine.request import Request


class Result(NamedTuple):
    id: int | str
    fields: dict[str, Any]  # of its output row
    num_new_tokens: int = 0


def decode_rows(engine: "Engine", defaults: Defaults, rows: Iterable[Row]) -> Generator[Result, None, None]:
    """In order of finishing. A row is read only when its turn is near."""
    scheduler, unread = engine._scheduler(isolates=True), iter(rows)
    task_of: dict[Request, Task] = {}
    try:
        while True:
            # Every running request may end in one step, so a whole batch waits to take their places.
            while len(scheduler.waiting) < engine._max_batch and (row := next(unread, None)) is not None:
                try:
                    task = _task_for(row, engine, defaults)
                except Exception as error:  # whatever it is, it would stop every later run at the same row
                    yield _failure(row, error)
                    continue
                for request in task.requests:
                    task_of[request] = task
                    scheduler.add(request)
            if not scheduler:
                return
            with engine._lock:
                stepped = scheduler.step()
            for request in stepped:
                if request in task_of and (result := _result_if_done(task_of[request])) is not None:
                    with engine._lock:
                        for each in task_of[request].requests:  # after an error, its other choices are still there
                            del task_of[each]
                            scheduler.remove(each)
                    yield result
    finally:
        with engine._lock:
            scheduler.clear()


def _task_for(row: Row, engine: "Engine", defaults: Defaults) -> Task:
    if row.problem is not None:
        raise SpecraceError(row.problem)
    if not row.is_for_api:
        return plain_task(row, engine, defaults)
    from specrace.entrypoints.batch.api_requests import api_task

    return api_task(row, engine, defaults)


def _result_if_done(task: Task) -> Result | None:
    for request in task.requests:
        if request.error is not None:
            return _failure(task.row, request.error)
    if any(request.completion is None for request in task.requests):
        return None
    chunks = [list(request.chunks) for request in task.requests]
    return Result(task.row.id, task.output_fields(chunks), sum(map(len, chunks)))


def _failure(row: Row, error: Exception) -> Result:
    if not row.is_for_api:
        return Result(row.id, plain_failure(row, error))
    from specrace.entrypoints.batch.api_requests import api_failure

    return Result(row.id, api_failure(row, error))
