"""What each route does. A request for text is parsed and prepared in a thread, and then is a job for the worker."""

import asyncio
import os
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool

from specrace.engine.core import EngineCore
from specrace.entrypoints.server import limits, tokenizing
from specrace.entrypoints.server.access import ACCOUNT_KEY, Access
from specrace.entrypoints.server.access_log import STATS_KEY
from specrace.entrypoints.server.api_errors import ApiError, api_error_for
from specrace.entrypoints.server.dialects import messages_request, responses_request
from specrace.entrypoints.server.dialects.completions import replies_for
from specrace.entrypoints.server.dialects.messages_request import MessagesBody
from specrace.entrypoints.server.dialects.responses_request import ResponsesBody, not_stored
from specrace.entrypoints.server.dialects.responses_store import ResponseMemory, ResponseStore
from specrace.entrypoints.server.metrics import Metrics
from specrace.entrypoints.server.middleware import DrainDeadline
from specrace.entrypoints.server.model_card import model_card, model_list
from specrace.entrypoints.server.parsing import parse_body, parse_json
from specrace.entrypoints.server.preparation import PreparedRequest, prepare, prompt_tokens, prompts_of
from specrace.entrypoints.server.protocol import ChatBody, CompletionBody
from specrace.entrypoints.server.replies import Json, Translation, encode_large
from specrace.entrypoints.server.reply_sizes import reply_size
from specrace.entrypoints.server.streaming import SendBuffers, StreamingResponse
from specrace.entrypoints.server.tokenizing import DetokenizeBody, TokenizeBody
from specrace.entrypoints.server.worker import Job, Worker
from specrace.errors import SpecraceError
from specrace.utils.checks import JsonObject
from specrace.utils.hub_urls import without_hub_url

_Kind = TypeVar("_Kind", bound=JsonObject)


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    name: str  # Clients call the model by this name.
    other_name: str | None  # They may also use this one, which is never shown to them.
    access: Access
    max_queue: int
    max_reply_bytes: int
    timeout_s: float  # A client has this long to send a body.
    log: Callable[[str], None]  # It gets a line for each request, and must not block.


class Service:
    def __init__(self, core: EngineCore, config: ServerConfig, deadline: DrainDeadline) -> None:
        self._core = core
        self._name = config.name
        self._other_name = config.other_name
        # Errors call the model by the name that it was loaded with, which may be a path.
        self._paths = {name for name in (core.target.name, core.target.tokenizer.name) if os.sep in name}
        self._deadline = deadline
        self._metrics = Metrics()
        self._worker = Worker(core, self._metrics)
        self._buffers = SendBuffers(config.max_reply_bytes)
        self._metrics.unread.set_function(lambda: self._buffers.num_unread)
        self._max_load = core.config.max_batch + config.max_queue
        self._num_preparing = Counter[str]()
        self._large_body_turn = asyncio.Lock()  # Tokenising a few megabytes takes a hundred times as much memory.
        self._responses: defaultdict[str, ResponseMemory] = defaultdict(ResponseMemory)
        self._card = model_card(self._name, core)
        self._listing = model_list(self._card, core)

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
        memory = self._responses[request.scope[ACCOUNT_KEY]]

        def translate(body: ResponsesBody) -> Translation:
            return responses_request.translate(body, ResponseStore(memory, body.cache_salt))

        return await self._generate(request, ResponsesBody, translate)

    async def stored_response(self, request: Request, response_id: str, cache_salt: str | None = None) -> Response:
        store = ResponseStore(self._responses[request.scope[ACCOUNT_KEY]], cache_salt)
        if (response := store.response(response_id)) is None:
            raise not_stored("the response")
        return Response(response, media_type="application/json")

    async def delete_response(self, request: Request, response_id: str, cache_salt: str | None = None) -> Json:
        if not ResponseStore(self._responses[request.scope[ACCOUNT_KEY]], cache_salt).delete(response_id):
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
        return self._listing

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
        arrived_s, account = time.monotonic(), request.scope[ACCOUNT_KEY]
        async with self._parsed(request, kind) as body:
            translation = await run_in_threadpool(translate, body)
            with _errors_in_words_of(translation):
                prepared = await self._prepare(translation, account)
        for choice in prepared.requests:
            choice.traces_private_guesses = False
            if choice.scope is not None:
                choice.scope = account + choice.scope  # All accounts are of one length, so no two scopes coincide.
        request.scope[STATS_KEY] = [each.stats for each in prepared.requests]
        replies = translation.make_replies(prepared, self._name, self._core.target.tokenizer)
        self._buffers.check_fits(size := reply_size(prepared))
        job = Job(prepared.requests, account, arrived_s)
        return StreamingResponse(self._worker, job, replies, size, self._buffers, self._deadline)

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
            raise api_error_for(error).without(self._paths, self._name) from None

    async def _prepare(self, translation: Translation, account: str) -> PreparedRequest:
        """Each account has a queue of its own, so that none can fill another's."""
        body = translation.body
        size, load = len(prompts_of(body)) * body.n, self._worker.load(account) + self._num_preparing[account]
        if load and load + size > self._max_load:  # An idle server takes any request, or a large one would never run.
            self._metrics.turned_away.inc()
            raise ApiError.busy("the queue is full")
        self._num_preparing[account] += size
        try:
            return await run_in_threadpool(prepare, body, self._core, strict_by_default=translation.strict_by_default)
        finally:
            self._num_preparing[account] -= size

    def _check_name(self, name: str) -> None:
        """The name is only ever compared, so a request cannot make the server open anything."""
        if {self._name, self._other_name}.isdisjoint([name, without_hub_url(name)]):
            raise ApiError(404, f"there is no such model here; use {self._name}", param="model", code="model_not_found")


@contextmanager
def _errors_in_words_of(translation: Translation) -> Iterator[None]:
    try:
        yield
    except SpecraceError as error:
        raise api_error_for(error).renamed(translation.field_names) from None
