"""A row that is being decoded."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

from specrace.entrypoints.batch.defaults import Defaults
from specrace.entrypoints.batch.input_file import Row
from specrace.errors import SpecraceError, first_line
from specrace.outputs import Chunk

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore
    from specrace.engine.request import Request


class Task(NamedTuple):
    row: Row
    requests: Sequence["Request"]  # one for each reply; a Batch API row may ask for several
    output_fields: Callable[[Sequence[Sequence[Chunk]]], dict[str, Any]]  # from all the chunks of each request


def plain_task(row: Row, core: "EngineCore", defaults: Defaults) -> Task:
    return Task(row, [core.make_request(*defaults.applied_to(row))], _completion_fields)


def plain_failure(row: Row, error: Exception) -> dict[str, Any]:
    return {"error": described(row, error)}


def described(row: Row, error: Exception) -> str:
    if row.problem is not None:
        return row.problem
    if isinstance(error, SpecraceError):
        return f"in {row.place}, {error}"
    cause = f"{type(error).__name__}: {first_line(error)}"
    return f"in {row.place}, decoding failed ({cause}); try again with --retry-errors"


def _completion_fields(chunks_by_request: Sequence[Sequence[Chunk]]) -> dict[str, Any]:
    completion = chunks_by_request[0][-1].completion
    assert completion is not None
    return asdict(completion)
