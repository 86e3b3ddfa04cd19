"""From rows to their results, on one engine. A single process and each of Ray's workers run this same code."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any, NamedTuple

from specrace.engine.core import EngineCore
from specrace.engine.request import Request
from specrace.entrypoints.batch.input_file import Row
from specrace.entrypoints.batch.job_settings import RowDefaults
from specrace.errors import SpecraceError, first_line
from specrace.outputs import Chunk

_CUT_SHORT = 'the reply ran out of tokens before its JSON or tool call was whole; give the row a larger "max_tokens"'


class Result(NamedTuple):
    id: int | str
    fields: dict[str, Any]  # The fields of the output row.
    num_new_tokens: int = 0


class _Task(NamedTuple):
    """A row that is being decoded. A Batch API row may ask for several replies, and has a request for each."""

    row: Row
    chunks: dict[Request, list[Chunk]]
    output_fields: Callable[[list[list[Chunk]]], dict[str, Any]]  # Its argument has the chunks of each request.


def decode_rows(core: EngineCore, defaults: RowDefaults, rows: Iterable[Row]) -> Generator[Result, None, None]:
    """Yield the results in order of finishing. A row is read only when its turn is near."""
    unfinished: dict[Request, _Task] = {}
    refused: deque[Result] = deque()

    def requests_for(row: Row) -> Sequence[Request]:
        try:
            task = _task_for(row, core, defaults)
        except Exception as error:  # Whatever it is, it would stop every later run at the same row.
            refused.append(_failure(row, error))
            return []
        unfinished.update(dict.fromkeys(task.chunks, task))
        return list(task.chunks)

    with closing(core.run(map(requests_for, rows))) as steps:
        for outputs in steps:
            while refused:
                yield refused.popleft()
            for request, new_chunks, is_finished in outputs:
                row, chunks, output_fields = unfinished[request]
                chunks[request] += new_chunks
                for ended in request.group if request.error else [request] if is_finished else []:
                    unfinished.pop(ended, None)
                if request.error:
                    yield _failure(row, request.error)
                elif unfinished.keys().isdisjoint(chunks):
                    fields = output_fields(list(chunks.values()))
                    if any(choice.is_cut_short for choice in chunks):
                        partial = fields["response"]["body"] if row.is_for_api else fields
                        fields = _failure(row, SpecraceError(_CUT_SHORT)).fields | {"partial": partial}
                    yield Result(row.id, fields, sum(map(len, chunks.values())))


def _task_for(row: Row, core: EngineCore, defaults: RowDefaults) -> _Task:
    if row.problem is not None:
        raise SpecraceError(row.problem)
    row.check_field_names()
    if row.is_for_api:
        from specrace.entrypoints.batch.openai_rows import api_requests

        requests, output_fields = api_requests(row, core, defaults)
        return _Task(row, {request: [] for request in requests}, output_fields)
    return _Task(row, {core.make_request(*defaults.applied_to(row)): []}, _completion_fields)


def _completion_fields(chunks_by_request: list[list[Chunk]]) -> dict[str, Any]:
    completion = chunks_by_request[0][-1].completion
    assert completion is not None
    return asdict(completion)


def _failure(row: Row, error: Exception) -> Result:
    crash = f"decoding failed ({type(error).__name__}: {first_line(error)}); try again with --retry-errors"
    message = row.problem or f"in {row.place}, {error if isinstance(error, SpecraceError) else crash}"
    if not row.is_for_api:
        return Result(row.id, {"error": message})
    from specrace.entrypoints.batch.openai_rows import api_failure

    return Result(row.id, api_failure(row, error, message))
