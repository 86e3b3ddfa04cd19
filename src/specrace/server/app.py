"""The routes. A request passes `guard`, becomes an order in a thread, and then a job that `delivery` sees through."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from specrace.engine import Engine
from specrace.server.bodies import Body, ChatBody, CompletionBody
from specrace.server.delivery import Delivery
from specrace.server.errors import Refusal, refusal_for
from specrace.server.guard import Guard
from specrace.server.metrics import Metrics
from specrace.server.orders import order_for, prompts_of
from specrace.server.replies import ChatReplies, CompletionReplies, Replies
from specrace.server.worker import Job, Worker


class _Service:
    def __init__(self, engine: Engine, name: str, max_queue: int) -> None:
        self._engine = engine
        self._name = name
        self._metrics = Metrics()
        self._worker = Worker(engine, self._metrics)
        self._max_load = engine._max_batch + max_queue
        self._num_preparing = 0
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "specrace"}
        self._card["max_model_len"] = min(engine._pair.target.backend.max_positions, engine._max_length or 2**63)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self._worker.start()
        yield
        await run_in_threadpool(self._worker.stop)

    async def chat(self, body: ChatBody) -> Response:
        return await self._answer(body, ChatReplies)

    async def complete(self, body: CompletionBody) -> Response:
        return await self._answer(body, CompletionReplies)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self._card]}

    async def model(self, name: str) -> dict[str, Any]:
        self._check_name(name)
        return self._card

    async def health(self) -> dict[str, str]:
        if not self._worker.is_alive:
            raise Refusal(503, "the engine has stopped; restart the server")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _answer(self, body: Body, kind: type[Replies]) -> Response:
        arrived_s = time.monotonic()
        self._check_name(self._name if body.model is None else body.model)
        size, load = len(prompts_of(body)) * body.n, self._worker.load + self._num_preparing
        if load and load + size > self._max_load:  # an idle server takes any request, or a large one would never run
            self._metrics.turned_away.inc()
            raise Refusal(429, "the queue is full; try again shortly", code="queue_full", headers={"Retry-After": "1"})
        self._num_preparing += size
        try:
            order = await run_in_threadpool(order_for, body, self._engine)
        except Exception as error:
            raise refusal_for(error) from None
        finally:
            self._num_preparing -= size
        replies = kind(body, order, self._name, self._engine._pair.target.tokenizer)
        return Delivery(self._worker, Job(order.requests, arrived_s), replies)

    def _check_name(self, name: str) -> None:
        """It is only ever compared, so a request cannot make the server open anything."""
        if name != self._name:
            raise Refusal(404, f"there is no such model here; use {self._name}", param="model", code="model_not_found")


def make_app(engine: Engine, name: str, *, max_queue: int, api_key: str | None, origins: Sequence[str]) -> FastAPI:
    service = _Service(engine, name, max_queue)
    # FastAPI's pages of documentation would load scripts from elsewhere.
    app = FastAPI(title="specrace", lifespan=service.lifespan, docs_url=None, redoc_url=None)
    app.post("/v1/chat/completions")(service.chat)
    app.post("/v1/completions")(service.complete)
    app.get("/v1/models")(service.models)
    app.get("/v1/models/{name:path}")(service.model)
    app.get("/health")(service.health)
    app.get("/metrics")(service.metrics)
    for failure in (Refusal, HTTPException, RequestValidationError):
        app.add_exception_handler(failure, _respond_to)
    app.add_middleware(Guard, api_key=api_key)
    if origins:
        cors: dict[str, Any] = {
            "allow_methods": ["GET", "POST"],
            "allow_headers": ["*"],
            "expose_headers": ["Retry-After"],
        }
        app.add_middleware(CORSMiddleware, allow_origins=origins, **cors)
    return app


async def _respond_to(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, RequestValidationError):
        error = _first_fault(error.errors())
    return refusal_for(error).response()


def _first_fault(faults: Sequence[Any]) -> Refusal:
    if faults[0]["type"] == "json_invalid":
        return Refusal(400, f"the body is not JSON ({faults[0]['ctx']['error']} at character {faults[0]['loc'][-1]})")
    name = str(faults[0]["loc"][1])[:100] if len(faults[0]["loc"]) > 1 else None
    if faults[0]["type"] == "extra_forbidden":
        field = ".".join(map(str, faults[0]["loc"][1:]))[:100]
        return Refusal(400, f"{field} is not supported; drop it", param=name, code="unsupported_parameter")
    # Where several types would do, the one that the value has gives the telling complaint.
    own = [fault for fault in faults if fault["loc"][:2] == faults[0]["loc"][:2]]
    fault = next((fault for fault in own if not fault["type"].endswith("_type")), own[0])
    return Refusal(400, f"{name or 'the body'} is not valid: {fault['msg']}", param=name)
