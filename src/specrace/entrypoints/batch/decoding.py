"""From rows to their results, on one engine. A single process and each of Ray's workers run this same code."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from specrace.entrypoints.batch.defaults import Defaults
from specrace.entrypoints.batch.input_file import Row
from specrace.entrypoints.batch.tasks import Task, plain_failure, plain_task
from specrace.errors import SpecraceError
from specrace.outputs import Chunk

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore
    from specrace.engine.request import Request


class Result(NamedTuple):
    id: int | str
    fields: dict[str, Any]  # of its output row
    num_new_tokens: int = 0


def decode_rows(core: "EngineCore", defaults: Defaults, rows: Iterable[Row]) -> Generator[Result, None, None]:
    """Yield the results in order of finishing. A row is read only when its turn is near."""
    tasks: dict[Request, Task] = {}
    chunks: dict[Request, list[Chunk]] = {}
    unfinished: set[Request] = set()
    results: deque[Result] = deque()

    def requests_for(row: Row) -> Sequence["Request"]:
        try:
            task = _task_for(row, core, defaults)
        except Exception as error:  # Whatever it is, it would stop every later run at the same row.
            results.append(_failure(row, error))
            return []
        for request in task.requests:
            tasks[request], chunks[request] = task, []
        unfinished.update(task.requests)
        return task.requests

    with closing(core.run(map(requests_for, rows))) as steps:
        for outputs in steps:
            for request, new_chunks, is_finished in outputs:
                task = tasks[request]
                chunks[request] += new_chunks
                if is_finished:
                    unfinished.difference_update(task.requests if request.error else [request])
                if unfinished.isdisjoint(task.requests):
                    results.append(_result(task, [chunks.pop(each) for each in task.requests], request.error))
                    for each in task.requests:
                        del tasks[each]
            while results:
                yield results.popleft()


def _task_for(row: Row, core: "EngineCore", defaults: Defaults) -> Task:
    if row.problem is not None:
        raise SpecraceError(row.problem)
    if not row.is_for_api:
        return plain_task(row, core, defaults)
    from specrace.entrypoints.batch.api_requests import api_task

    return api_task(row, core, defaults)


def _result(task: Task, chunks: list[list[Chunk]], error: Exception | None) -> Result:
    return (
        _failure(task.row, error) if error else Result(task.row.id, task.output_fields(chunks), sum(map(len, chunks)))
    )


def _failure(row: Row, error: Exception) -> Result:
    if not row.is_for_api:
        return Result(row.id, plain_failure(row, error))
    from specrace.entrypoints.batch.api_requests import api_failure

    return Result(row.id, api_failure(row, error))
