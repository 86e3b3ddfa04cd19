"""The routes, and what each does. A request for text is prepared in a thread, and then is a job for the worker."""

import asyncio
import os
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import compile_path

from specrace.engine.core import EngineCore
from specrace.entrypoints.server import limits, middleware, tokenizing
from specrace.entrypoints.server.api_errors import ApiError, api_error_for
from specrace.entrypoints.server.dialects import messages, responses
from specrace.entrypoints.server.dialects.completions import replies_for
from specrace.entrypoints.server.dialects.responses_store import ResponseStore
from specrace.entrypoints.server.middleware import ACCOUNT_KEY, BODY_KEY, STATS_KEY, Access, DrainDeadline
from specrace.entrypoints.server.model_card import model_card, model_list
from specrace.entrypoints.server.preparation import PreparedRequest, prepare, prompt_tokens, prompts_of
from specrace.entrypoints.server.protocol import ChatBody, CompletionBody, Json, parse_body, parse_json
from specrace.entrypoints.server.replies import Translation, encode_large
from specrace.entrypoints.server.streaming import SendBuffers, StreamingResponse, reply_size
from specrace.entrypoints.server.worker import Job, Metrics, Worker
from specrace.errors import SpecraceError
from specrace.utils.checks import JsonObject
from specrace.utils.hub_urls import without_hub_url

_Kind = TypeVar("_Kind", bound=JsonObject)
_SCHEMAS = "#/components/schemas/{model}"
_PAGE_FOLDER = Path(__file__).parent / "page"
_PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types dompurify"
)
_PAGE_HEADERS = {
    "content-security-policy": _PAGE_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    name: str  # Clients call the model by this name.
    other_name: str | None  # They may also use this one, which is never shown to them.
    access: Access
    max_queue: int
    max_reply_bytes: int
    timeout_s: float  # A client has this long to send a body.
    log: Callable[[str], None]  # The function gets a line for each request, and must not block.


class _Service:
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
        self._stores = defaultdict[str, ResponseStore](ResponseStore)  # Each account has its own.
        self._card = model_card(self._name, core)
        self._listing = model_list(self._card, core)
        self._replies_for = partial(replies_for, fingerprint=core.fingerprint)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self._worker.start()
        yield
        await run_in_threadpool(self._worker.stop)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, lambda body: Translation(body, self._replies_for))

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, lambda body: Translation(body, self._replies_for))

    async def respond(self, request: Request) -> Response:
        store = self._stores[request.scope[ACCOUNT_KEY]]
        return await self._generate(request, responses.ResponsesBody, partial(responses.translate, store=store))

    async def stored_response(self, request: Request, response_id: str, cache_salt: str | None = None) -> Response:
        stored = self._stores[request.scope[ACCOUNT_KEY]].response(cache_salt, response_id)
        return Response(stored, media_type="application/json")

    async def delete_response(self, request: Request, response_id: str, cache_salt: str | None = None) -> Json:
        self._stores[request.scope[ACCOUNT_KEY]].delete(cache_salt, response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    async def message(self, request: Request) -> Response:
        return await self._generate(request, messages.MessagesBody, messages.translate)

    async def count_tokens(self, request: Request) -> Response:
        def count(body: messages.MessagesBody, core: EngineCore) -> Json:
            translation = messages.translate(body)
            assert isinstance(translation.body, ChatBody)
            with _errors_in_words_of(translation):
                return {"input_tokens": len(prompt_tokens(translation.body, core))}

        return await self._compute(request, messages.MessagesBody, count)

    async def tokenize(self, request: Request) -> Response:
        return await self._compute(request, tokenizing.TokenizeBody, tokenizing.tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._compute(request, tokenizing.DetokenizeBody, tokenizing.detokenize)

    async def models(self) -> dict[str, Any]:
        return self._listing

    async def model(self, name: str) -> dict[str, Any]:
        self._check_name(name)
        return self._card

    async def health(self) -> dict[str, str]:
        if not self._worker.is_alive():
            raise ApiError(503, "the engine has stopped; restart the server")
        if self._core.has_device_failed:
            raise ApiError(503, "a GPU has failed; restart the server")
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
        request.scope[STATS_KEY] = [choice.stats for choice in prepared.requests]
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
        data = request.scope[BODY_KEY]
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
            is_strict = translation.strict_by_default
            return await run_in_threadpool(prepare, body, self._core, account, strict_by_default=is_strict)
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


def make_app(core: EngineCore, config: ServerConfig, deadline: DrainDeadline) -> FastAPI:
    service, page = _Service(core, config, deadline), _page_endpoints()
    routes: list[tuple[str, str, Callable[..., Any], type[JsonObject] | None]] = [
        ("POST", "/v1/chat/completions", service.chat, ChatBody),
        ("POST", "/v1/completions", service.complete, CompletionBody),
        ("POST", "/v1/responses", service.respond, responses.ResponsesBody),
        ("GET", "/v1/responses/{response_id}", service.stored_response, None),
        ("DELETE", "/v1/responses/{response_id}", service.delete_response, None),
        ("POST", "/v1/messages", service.message, messages.MessagesBody),
        ("POST", "/v1/messages/count_tokens", service.count_tokens, messages.MessagesBody),
        ("POST", "/tokenize", service.tokenize, tokenizing.TokenizeBody),
        ("POST", "/detokenize", service.detokenize, tokenizing.DetokenizeBody),
        ("GET", "/v1/models", service.models, None),
        ("GET", "/v1/models/{name:path}", service.model, None),
        ("GET", "/health", service.health, None),
        ("GET", "/metrics", service.metrics, None),
    ]
    # FastAPI's pages of documentation would load scripts from elsewhere, and its redirects repeat the Host header.
    app = FastAPI(title="specrace", lifespan=service.lifespan, docs_url=None, redoc_url=None, redirect_slashes=False)
    for method, path, endpoint, body in routes:
        app.add_api_route(path, endpoint, methods=[method], openapi_extra=_request_body(body) if body else None)
        app.add_api_route(f"{path}/", endpoint, methods=[method], include_in_schema=False)
    for path, send_file in page.items():
        app.add_route(path, send_file, include_in_schema=False)
    # The routes parse their own bodies, because FastAPI would do it in the event loop. So we add their schemas.
    bodies = dict.fromkeys(body for *_, body in routes if body)
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_SCHEMAS)
    app.openapi()["components"]["schemas"] |= schemas["$defs"]

    listed = [("GET", "/"), *((method, path) for method, path, *_ in routes), ("GET", "/openapi.json")]
    for failure in (ApiError, HTTPException):
        app.add_exception_handler(failure, partial(_respond_to, routes=listed))
    open_paths = {"/health", *page}  # The page asks for the key.
    app.add_middleware(middleware.AdmissionMiddleware, config.access, open_paths, config.timeout_s, deadline)
    if config.access.origins:
        cors: dict[str, Any] = {"allow_origins": config.access.origins, "allow_methods": ["GET", "POST", "DELETE"]}
        app.add_middleware(CORSMiddleware, **cors, allow_headers=["*"], expose_headers=["Retry-After"])
    app.add_middleware(middleware.AccessLogMiddleware, write=config.log)
    return app


def _request_body(body: type[JsonObject]) -> dict[str, Any]:
    schema = {"$ref": _SCHEMAS.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _respond_to(request: Request, error: Exception, routes: list[tuple[str, str]]) -> Response:
    if isinstance(error, HTTPException) and request.headers.get("upgrade", "").lower() == "websocket":
        error = ApiError(426, "this server has no WebSockets; use HTTP")  # With this status, Codex falls back at once.
    elif isinstance(error, HTTPException):  # The router raises it for a path or a method that it does not know.
        path = request.scope["path"]
        allowed = [method for method, pattern in routes if compile_path(pattern)[0].match(path.rstrip("/") or "/")]
        listing = ", ".join(f"{method} {compile_path(pattern)[1]}" for method, pattern in routes)
        asked = f"{request.method[:20]} {quote(path[:100], errors='replace')}"
        headers = {"Allow": ", ".join(allowed)} if error.status_code == 405 and allowed else error.headers
        message = f"there is no route {asked}; the routes are {listing}"
        error = ApiError(error.status_code, message, code="unknown_route", headers=headers)
    return api_error_for(error).response(request.scope)


def _page_endpoints() -> dict[str, Callable[[Request], Awaitable[Response]]]:
    """Return the endpoint for each path of the chat page. Its files are read now, so no request's path reaches them."""

    async def send_file(data: bytes, suffix: str, request: Request) -> Response:
        return Response(data, headers=_PAGE_HEADERS, media_type=_PAGE_TYPES.get(suffix, "text/plain"))

    files = {f"/page/{file.relative_to(_PAGE_FOLDER).as_posix()}": file for file in _PAGE_FOLDER.rglob("*.*")}
    files["/"] = files.pop("/page/index.html")
    return {path: partial(send_file, file.read_bytes(), file.suffix) for path, file in files.items()}
