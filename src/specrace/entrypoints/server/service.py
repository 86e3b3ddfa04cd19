"""What each route does. A request for text is parsed and prepared in a thread, and then is a job for the worker."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool

from specrace.engine.core import EngineCore
from specrace.entrypoints.server import limits, tokenizing
from specrace.entrypoints.server.access_log import STATS_KEY
from specrace.entrypoints.server.api_errors import ApiError, api_error_for
from specrace.entrypoints.server.dialects import messages_request, responses_request
from specrace.entrypoints.server.dialects.completions import replies_for
from specrace.entrypoints.server.dialects.messages_request import MessagesBody
from specrace.entrypoints.server.dialects.responses_request import ResponsesBody, not_stored
from specrace.entrypoints.server.dialects.responses_store import ResponseStore
from specrace.entrypoints.server.metrics import Metrics
from specrace.entrypoints.server.middleware import DrainDeadline
from specrace.entrypoints.server.model_card import model_card
from specrace.entrypoints.server.parsing import Strict, parse_body, parse_json
from specrace.entrypoints.server.preparation import PreparedRequest, prepare, prompt_tokens, prompts_of
from specrace.entrypoints.server.protocol import Body, ChatBody, CompletionBody
from specrace.entrypoints.server.replies import Json, Translation, encode_large
from specrace.entrypoints.server.streaming import SendBuffers, StreamingResponse
from specrace.entrypoints.server.tokenizing import DetokenizeBody, TokenizeBody
from specrace.entrypoints.server.worker import Job, Worker
from specrace.errors import SpecraceError
from specrace.utils.hub_urls import without_hub_url

_Kind = TypeVar("_Kind", bound=Strict)


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    name: str  # Clients call the model by this name.
    api_key: str | None
    origins: Sequence[str]  # Web pages from these origins may call the server.
    max_queue: int
    max_unread_bytes: int
    timeout_s: float  # A client has this long to send a body.
    log: Callable[[str], None]  # It gets a line for each request, and must not block.


class Service:
    def __init__(self, core: EngineCore, config: ServerConfig, deadline: DrainDeadline) -> None:
        self._core = core
        self._name = config.name
        self._deadline = deadline
        self._metrics = Metrics()
        self._worker = Worker(core, self._metrics)
        self._buffers = SendBuffers(config.max_unread_bytes)
        self._metrics.unread.set_function(lambda: self._buffers.num_bytes)
        self._max_load = core.config.max_batch + config.max_queue
        self._num_preparing = 0
        self._large_body_turn = asyncio.Lock()  # Tokenising a few megabytes takes a hundred times as much memory.
        self._responses = ResponseStore()
        self._card = model_card(self._name, core)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self._worker.start()
        yield
        await run_in_threadpool(self._worker.stop)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, lambda body: Translation(body, replies_for))

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, lambda body: Translation(body, replies_for))

    async def respond(self, request: Request) -> Response:
        store = self._responses
        return await self._generate(request, ResponsesBody, lambda body: responses_request.translate(body, store))

    async def stored_response(self, response_id: str) -> Response:
        if (response := self._responses.response(response_id)) is None:
            raise not_stored("the response")
        return Response(response, media_type="application/json")

    async def delete_response(self, response_id: str) -> dict[str, Any]:
        if not self._responses.delete(response_id):
            raise not_stored("the response")
        return {"id": response_id, "object": "response", "deleted": True}

    async def message(self, request: Request) -> Response:
        return await self._generate(request, MessagesBody, messages_request.translate)

    async def count_tokens(self, request: Request) -> Response:
        def count(body: MessagesBody, core: EngineCore) -> Json:
            translation = messages_request.translate(body)
            assert isinstance(translation.body, ChatBody)
            with _errors_in_words_of(translation):
                return {"input_tokens": len(prompt_tokens(translation.body, core))}

        return await self._compute(request, MessagesBody, count)

    async def tokenize(self, request: Request) -> Response:
        return await self._compute(request, TokenizeBody, tokenizing.tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._compute(request, DetokenizeBody, tokenizing.detokenize)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self._card]}

    async def model(self, name: str) -> dict[str, Any]:
        self._check_name(name)
        return self._card

    async def health(self) -> dict[str, str]:
        if not self._worker.is_alive():
            raise ApiError(503, "the engine has stopped; restart the server")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _generate(
        self, request: Request, kind: type[_Kind], translate: Callable[[_Kind], Translation]
    ) -> Response:
        arrived_s = time.monotonic()
        async with self._parsed(request, kind) as body:
            translation = await run_in_threadpool(translate, body)
            with _errors_in_words_of(translation):
                prepared = await self._prepare(translation.body)
        for each in prepared.requests:
            each.is_speculative, each.scope = prepared.body.speculative, "" if prepared.body.reuse else None
        request.scope[STATS_KEY] = [each.stats for each in prepared.requests]
        replies = translation.make_replies(prepared, self._name, self._core.target.tokenizer)
        job = Job(prepared.requests, arrived_s)
        return StreamingResponse(self._worker, job, replies, self._buffers, self._deadline)

    async def _compute(
        self, request: Request, kind: type[_Kind], compute: Callable[[_Kind, EngineCore], Json]
    ) -> Response:
        """Answer a request that needs only the tokenizer."""
        async with self._parsed(request, kind) as body:
            data = await run_in_threadpool(lambda: encode_large(compute(body, self._core)))
        return Response(data, media_type="application/json")

    @asynccontextmanager
    async def _parsed(self, request: Request, kind: type[_Kind]) -> AsyncIterator[_Kind]:
        """Give the block the checked body, within the deadline. Whatever fails becomes an ApiError."""
        data = await request.body()
        turn = self._large_body_turn if len(data) > limits.LARGE_BODY_BYTES else nullcontext()
        try:
            async with self._deadline.enforced(), turn:
                body = await run_in_threadpool(lambda: parse_body(kind, parse_json(data)))
                self._check_name(getattr(body, "model", None) or self._name)
                yield body
        except Exception as error:
            raise api_error_for(error) from None

    async def _prepare(self, body: Body) -> PreparedRequest:
        size, load = len(prompts_of(body)) * body.n, self._worker.load + self._num_preparing
        if load and load + size > self._max_load:  # An idle server takes any request, or a large one would never run.
            self._metrics.turned_away.inc()
            raise ApiError.busy("the queue is full")
        self._num_preparing += size
        try:
            return await run_in_threadpool(prepare, body, self._core)
        finally:
            self._num_preparing -= size

    def _check_name(self, name: str) -> None:
        """The name is only ever compared, so a request cannot make the server open anything."""
        if self._name not in (name, without_hub_url(name)):
            raise ApiError(404, f"there is no such model here; use {self._name}", param="model", code="model_not_found")


@contextmanager
def _errors_in_words_of(translation: Translation) -> Iterator[None]:
    try:
        yield
    except SpecraceError as error:
        raise api_error_for(error).renamed(translation.field_names) from None
