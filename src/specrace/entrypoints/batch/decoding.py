"""From rows to their results, on one engine. A single process and each of Ray's workers run this same code."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any, NamedTuple

from specrace.engine.core import EngineCore
from specrace.engine.prompts import encode_within
from specrace.engine.request import Request
from specrace.entrypoints.batch.input_file import Row
from specrace.entrypoints.batch.job_settings import RowDefaults
from specrace.errors import SpecraceError, first_line
from specrace.outputs import Chunk
from specrace.utils.checks import Whole, checked

# Finished rows would fill the whole cache budget, though few are of use again. Starting afresh costs a prefill or two.
_MAX_CACHED_TEXTS = 1000
_NUM_REPLIES = Annotated[int, Whole(1, 128)]
_CUT_SHORT = 'the reply ran out of tokens before its format or tool call was whole; give the row a larger "max_tokens"'


class Result(NamedTuple):
    id: int | str
    fields: dict[str, Any]  # The fields of the output row.
    num_new_tokens: int = 0


class _Task(NamedTuple):
    """A row that is being decoded. It may ask for several replies, and has a request for each."""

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
            if len(core.scheduler.prefix_cache.finished) > _MAX_CACHED_TEXTS:
                core.clear_cache(keep_sources=True)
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
                    yield Result(row.id, fields | _own_fields(row), sum(map(len, chunks.values())))


def _task_for(row: Row, core: EngineCore, defaults: RowDefaults) -> _Task:
    if row.problem is not None:
        raise SpecraceError(row.problem)
    row.check_field_names()
    if row.is_for_api:
        from specrace.entrypoints.batch.openai_rows import api_requests

        requests, output_fields = api_requests(row, core, defaults)
        return _Task(row, {request: [] for request in requests}, output_fields)
    prompt, params, variables = defaults.applied_to(row)
    count = checked(_NUM_REPLIES, row.fields.get("n", defaults.n), "n")
    tokens = _raw_tokens(row.pieces, core) if row.pieces and defaults.raw else None
    requests = core.make_choices(tokens or prompt, params, variables, count)
    return _Task(row, {request: [] for request in requests}, _completion_fields)


def _raw_tokens(pieces: Sequence[str], core: EngineCore) -> list[int] | None:
    """Return the ids of a prompt whose cells spell control tokens, which only the template may write, or else None."""
    tokenizer, limit = core.target.tokenizer, core.target.backend.max_positions
    control = tokenizer.chat_template.control_tokens
    escaped = [control.escape(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
    marked = [piece if index % 2 else control.mark_whole(piece) for index, piece in enumerate(escaped)]
    text = control.escape_pieced_together("".join(escaped), "".join(marked))
    tokens = encode_within(limit, tokenizer.encode_escaped, text)
    if tokens == tokenizer.encode_fragment(plain := "".join(pieces)):
        return None
    start = [is_inserted for _, is_inserted in tokenizer.spans(plain, add_special_tokens=True)].index(False)
    inserted = tokenizer.encode("")  # This is BOS, for most models that have any.
    return inserted[:start] + tokens + inserted[start:]


def _completion_fields(chunks_by_request: list[list[Chunk]]) -> dict[str, Any]:
    choices = [asdict(chunks[-1].completion) for chunks in chunks_by_request if chunks[-1].completion]
    return choices[0] | ({"choices": choices} if len(choices) > 1 else {})


def _own_fields(row: Row) -> dict[str, Any]:
    return {"input": row.own} if row.own else {}


def _failure(row: Row, error: Exception) -> Result:
    crash = f"decoding failed ({type(error).__name__}: {first_line(error)}); try again with --retry-errors"
    message = row.problem or f"in {row.place}, {error if isinstance(error, SpecraceError) else crash}"
    if not row.is_for_api:
        return Result(row.id, {"error": message} | _own_fields(row))
    from specrace.entrypoints.batch.openai_rows import api_failure

    return Result(row.id, api_failure(row, error, message) | _own_fields(row))
