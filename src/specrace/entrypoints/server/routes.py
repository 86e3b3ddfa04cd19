"""The routes. A request for text is parsed and prepared in a thread, and then becomes a job for the worker."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from specrace.engine.core import EngineCore
from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError, api_error_for
from specrace.entrypoints.server.metrics import Metrics
from specrace.entrypoints.server.middleware import AdmissionMiddleware, DrainDeadline
from specrace.entrypoints.server.preparation import PreparedRequest, prepare, prompts_of
from specrace.entrypoints.server.protocol import Body, ChatBody, CompletionBody, parse_body, parse_json
from specrace.entrypoints.server.replies import replies_for
from specrace.entrypoints.server.streaming import SendBuffers, StreamingResponse
from specrace.entrypoints.server.worker import Job, Worker

_SCHEMAS = "#/components/schemas/{model}"


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    name: str  # Clients call the model by this name.
    api_key: str | None
    origins: Sequence[str]  # Web pages from these origins may call the server.
    max_queue: int
    max_unread_bytes: int
    timeout_s: float  # A client has this long to send a body.


class _Service:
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
        self._card = {"id": self._name, "object": "model", "created": int(time.time()), "owned_by": "specrace"}
        self._card["max_model_len"] = core.max_length

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self._worker.start()
        yield
        await run_in_threadpool(self._worker.stop)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody)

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

    async def _answer(self, request: Request, kind: type[Body]) -> Response:
        arrived_s, data = time.monotonic(), await request.body()
        turn = self._large_body_turn if len(data) > limits.LARGE_BODY_BYTES else nullcontext()
        try:
            async with self._deadline.enforced(), turn:
                body = await run_in_threadpool(lambda: parse_body(kind, parse_json(data)))
                prepared = await self._prepare(body)
        except Exception as error:
            return api_error_for(error).response()
        replies = replies_for(prepared, self._name, self._core.target.tokenizer)
        job = Job(prepared.requests, arrived_s)
        return StreamingResponse(self._worker, job, replies, self._buffers, self._deadline)

    async def _prepare(self, body: Body) -> PreparedRequest:
        self._check_name(body.model or self._name)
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
        if name != self._name:
            raise ApiError(404, f"there is no such model here; use {self._name}", param="model", code="model_not_found")


def make_app(core: EngineCore, config: ServerConfig, deadline: DrainDeadline) -> FastAPI:
    service = _Service(core, config, deadline)
    # FastAPI's pages of documentation would load scripts from elsewhere, and its redirects repeat the Host header.
    app = FastAPI(title="specrace", lifespan=service.lifespan, docs_url=None, redoc_url=None, redirect_slashes=False)
    routes: list[tuple[str, Callable[..., Any], type[BaseModel] | None]] = [
        ("/v1/chat/completions", service.chat, ChatBody),
        ("/v1/completions", service.complete, CompletionBody),
        ("/v1/models", service.models, None),
        ("/health", service.health, None),
        ("/metrics", service.metrics, None),
    ]
    for path, endpoint, body in routes:
        methods = ["POST" if body else "GET"]
        app.add_api_route(path, endpoint, methods=methods, openapi_extra=_request_body(body) if body else None)
        app.add_api_route(f"{path}/", endpoint, methods=methods, include_in_schema=False)
    app.get("/v1/models/{name:path}")(service.model)
    # The routes parse their own bodies, because FastAPI would do it in the event loop. So we add their schemas.
    _, schemas = models_json_schema([(body, "validation") for *_, body in routes if body], ref_template=_SCHEMAS)
    app.openapi()["components"]["schemas"] |= schemas["$defs"]

    for failure in (ApiError, HTTPException):
        app.add_exception_handler(failure, _respond_to)
    app.add_middleware(AdmissionMiddleware, api_key=config.api_key, timeout_s=config.timeout_s, deadline=deadline)
    if config.origins:
        cors: dict[str, Any] = {"allow_origins": config.origins, "allow_methods": ["GET", "POST"]}
        app.add_middleware(CORSMiddleware, **cors, allow_headers=["*"], expose_headers=["Retry-After"])
    return app


def _request_body(body: type[BaseModel]) -> dict[str, Any]:
    schema = {"$ref": _SCHEMAS.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _respond_to(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail, headers=error.headers)
    return api_error_for(error).response()
