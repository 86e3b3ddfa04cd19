"""What every route shares: parsing a body, finding and holding its model, and the queue of each API key."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool

from specrace.backends.loader import ModelInfo
from specrace.checkpoints.downloads import Task
from specrace.engine.core import EngineCore
from specrace.entrypoints.server import limits, model_card
from specrace.entrypoints.server.api_errors import ApiError, api_error_for
from specrace.entrypoints.server.catalog import Catalog, ModelEntry
from specrace.entrypoints.server.defaults import RequestDefaults
from specrace.entrypoints.server.encoders import Encoder
from specrace.entrypoints.server.middleware import ACCOUNT_KEY, BODY_KEY, STATS_KEY, DrainDeadline
from specrace.entrypoints.server.pool import ModelPool, load_error
from specrace.entrypoints.server.preparation import PreparedRequest, prepare, prompts_of
from specrace.entrypoints.server.protocol import Json, parse_body, parse_json
from specrace.entrypoints.server.replies import Translation, encode_large
from specrace.entrypoints.server.streaming import SendBuffers, StreamingResponse, reply_size
from specrace.entrypoints.server.worker import Job, Metrics, Worker
from specrace.errors import SpecraceError
from specrace.utils.checks import JsonObject

_Kind = TypeVar("_Kind", bound=JsonObject)


class Route(NamedTuple):
    method: str
    path: str
    endpoint: Callable[..., Any]
    body: type[JsonObject] | None = None


class Service:
    def __init__(
        self, catalog: Catalog, pool: ModelPool, deadline: DrainDeadline, *, max_queue: int, max_reply_bytes: int
    ) -> None:
        self.catalog, self.pool, self.metrics = catalog, pool, Metrics()
        self.worker = Worker(self.metrics)
        self._deadline = deadline
        self._buffers = SendBuffers(max_reply_bytes)
        self.metrics.unread.set_function(lambda: self._buffers.num_unread)
        self.metrics.models_loaded.set_function(lambda: len(pool.loaded()))
        self._max_queue = max_queue
        self._cards: dict[str, Json] = {}
        self._num_waiting = Counter[str]()  # Each account's replies that the worker does not have yet.
        self._large_body_turn = asyncio.Lock()  # Tokenising a few megabytes takes a hundred times as much memory.
        self._reading_turn = asyncio.Lock()  # So does reading a tokenizer.

    async def generate(
        self, request: Request, kind: type[_Kind], translate: Callable[[_Kind], Translation]
    ) -> Response:
        """Answer a request for text. It is prepared in a thread, and then is a job for the worker."""
        arrived_s, account = time.monotonic(), request.scope[ACCOUNT_KEY]
        with ExitStack() as lease:
            async with self._parsed(request, kind) as (body, entry, get_core):
                translation = await run_in_threadpool(translate, body)
                with self._queued(account, entry, len(prompts_of(translation.body)) * translation.body.n):
                    core = await get_core(lease)
                    with errors_in_words_of(translation):
                        make = partial(prepare, strict_by_default=translation.strict_by_default)
                        prepared = await run_in_threadpool(make, translation.body, core, account, entry.defaults)
            async with self._guarded():
                with self._queued(account, entry, len(prepared.requests)):
                    await self._make_room_for_prompts(request, entry, prepared)
            request.scope[STATS_KEY] = [choice.stats for choice in prepared.requests]
            replies = translation.make_replies(prepared, entry.name, core.target.tokenizer)
            self._buffers.check_fits(size := reply_size(prepared))
            on_growth = partial(self.pool.make_room_for_text, entry)
            job = Job(core, prepared.requests, account, arrived_s, on_growth, on_end=lease.pop_all().close)
        return StreamingResponse(self.worker, job, replies, size, self._buffers, self._deadline)

    async def compute(
        self, request: Request, kind: type[_Kind], compute: Callable[[_Kind, EngineCore, RequestDefaults], Json]
    ) -> Response:
        """Answer a request that needs only the tokenizer."""
        with ExitStack() as lease:
            async with self._parsed(request, kind) as (body, entry, get_core):
                is_loaded = entry.name in self.pool.loaded()
                with nullcontext() if is_loaded else self._queued(request.scope[ACCOUNT_KEY], entry):
                    core = await get_core(lease)
                data = await run_in_threadpool(lambda: encode_large(compute(body, core, entry.defaults)))
        return Response(data, media_type="application/json")

    async def parse(self, request: Request, kind: type[_Kind]) -> _Kind:
        async with self._guarded(), self._turn_for(request):
            return await run_in_threadpool(_body_of, request, kind)

    @asynccontextmanager
    async def using(self, request: Request, name: str | None, task: Task | None) -> AsyncIterator[Any]:
        """Give the block a loaded `EngineCore` or `Encoder`, and a place in its key's queue, within the deadline."""
        entry = await self.find(name, task)
        async with self._guarded(entry):
            with self._queued(request.scope[ACCOUNT_KEY], entry), ExitStack() as lease:
                yield await self._wait_for(request, entry, lease)

    async def find(self, name: str | None, task: Task | None = None, default_names: str | None = None) -> ModelEntry:
        found = self.catalog.find_listed(name, task)
        return found or await run_in_threadpool(self.catalog.find, name, task, default_names)

    async def card(self, entry: ModelEntry, *, may_read: bool = True) -> Json:
        """Describe a model without loading it. Of one that is not loaded, the details come from its small files."""
        _, model = self.pool.loaded().get(entry.name, (None, None))
        if isinstance(model, EngineCore):
            return model_card.loaded_card(entry, model)
        if entry.task == "text" and may_read:
            return await run_in_threadpool(model_card.unloaded_card, entry, await self.info(entry))
        # Agents learn the context from the list of models, so the operator's models are read for it, once.
        if entry.task == "text" and entry in self.catalog.listed and entry.name not in self._cards:
            self._cards[entry.name] = {}
            with suppress(ApiError):
                self._cards[entry.name] = await self.card(entry)
        known = {"max_model_len": model.max_length} if isinstance(model, Encoder) else self._cards.get(entry.name, {})
        return known | model_card.short_card(entry, is_loaded=model is not None)

    async def info(self, entry: ModelEntry) -> ModelInfo:
        """Read a text model's small files."""
        try:
            async with self._reading_turn:
                return await run_in_threadpool(model_card.read_info, entry)
        except Exception as error:
            raise load_error(entry, error) from None

    @asynccontextmanager
    async def _parsed(self, request: Request, kind: type[_Kind]) -> AsyncIterator[tuple[_Kind, ModelEntry, Any]]:
        """Give the block the checked body, its model's entry, and a function that waits for that model."""

        async def get_core(lease: ExitStack) -> Any:
            if entry.name in self.pool.loaded():
                return await self.pool.use(entry, lease)
            await turn.aclose()  # Others' large bodies must not wait for this load.
            core = await self._wait_for(request, entry, lease)
            await turn.enter_async_context(self._turn_for(request))
            return core

        async with AsyncExitStack() as turn:
            async with self._guarded():
                await turn.enter_async_context(self._turn_for(request))
                body = await run_in_threadpool(_body_of, request, kind)
                entry = await self.find(getattr(body, "model", None), "text", getattr(kind, "default_names", None))
            async with self._guarded(entry):
                yield body, entry, get_core

    def _turn_for(self, request: Request) -> AbstractAsyncContextManager[None]:
        return self._large_body_turn if len(request.scope[BODY_KEY]) > limits.LARGE_BODY_BYTES else nullcontext()

    @asynccontextmanager
    async def _guarded(self, entry: ModelEntry | None = None) -> AsyncIterator[None]:
        """Run the block within the deadline. Whatever fails becomes an ApiError, with no path of the model's."""
        try:
            async with self._deadline.enforced():
                yield
        except Exception as error:
            told = api_error_for(error)
            raise (told if entry is None else replace(told, message=entry.without_folders(str(told)))) from None

    @contextmanager
    def _queued(self, account: str, entry: ModelEntry, size: int = 1) -> Iterator[None]:
        """Each account has one queue for all models, so that none can fill another's."""
        load = self.worker.load(account) + self._num_waiting[account]
        # An idle server takes any request, or a large one would never run.
        if load and load + size > entry.config.max_batch + self._max_queue:
            self.metrics.turned_away.inc()
            raise ApiError.busy("the queue is full")
        self._num_waiting[account] += size
        try:
            yield
        finally:
            self._num_waiting[account] -= size

    async def _wait_for(self, request: Request, entry: ModelEntry, lease: ExitStack) -> Any:
        if entry.name in self.pool.loaded():
            return await self.pool.use(entry, lease)
        return await _unless_client_leaves(request, self.pool.use(entry, lease))

    async def _make_room_for_prompts(self, request: Request, entry: ModelEntry, prepared: PreparedRequest) -> None:
        length = max(len(choice.tokens) for choice in prepared.requests) + 1
        if (closing := self.pool.make_room_for_text(entry, length)) is not None:
            await _unless_client_leaves(request, asyncio.shield(closing))
            if self.pool.make_room_for_text(entry, length):
                raise ApiError.busy("other models have the memory that this prompt needs")


async def _unless_client_leaves(request: Request, wait: Awaitable[Any]) -> Any:
    """No model is loaded or closed for a client that has left. With the body read, its next message says so."""
    tasks = asyncio.ensure_future(wait), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not tasks[0].done():
            raise ApiError(499, "the client has left")
        return tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()


def _body_of(request: Request, kind: type[_Kind]) -> _Kind:
    return parse_body(kind, parse_json(request.scope[BODY_KEY]))


@contextmanager
def errors_in_words_of(translation: Translation) -> Iterator[None]:
    try:
        yield
    except SpecraceError as error:
        raise api_error_for(error).renamed(translation.field_names) from None
