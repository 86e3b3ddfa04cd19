"""The routes, and the app that holds them."""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import compile_path

from specrace.engine.core import EngineCore
from specrace.entrypoints.server import middleware, retrieval, tokenizing
from specrace.entrypoints.server.api_errors import ApiError, api_error_for
from specrace.entrypoints.server.catalog import Catalog
from specrace.entrypoints.server.defaults import RequestDefaults
from specrace.entrypoints.server.dialects import infill, messages, ollama, responses
from specrace.entrypoints.server.dialects.completions import replies_for
from specrace.entrypoints.server.dialects.responses_store import ResponseStore
from specrace.entrypoints.server.middleware import ACCOUNT_KEY, Access, DrainDeadline
from specrace.entrypoints.server.model_card import model_list
from specrace.entrypoints.server.pool import ModelPool
from specrace.entrypoints.server.preparation import prompt_tokens
from specrace.entrypoints.server.protocol import ChatBody, CompletionBody, Json
from specrace.entrypoints.server.replies import Translation
from specrace.entrypoints.server.service import Route, Service, errors_in_words_of
from specrace.utils.checks import JsonObject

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
    access: Access
    max_queue: int
    max_reply_bytes: int
    timeout_s: float  # A client has this long to send a body.
    log: Callable[[str], None]  # The function gets a line for each request, and must not block.


class _Endpoints:
    """OpenAI's and Anthropic's routes, and the operator's."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._stores = defaultdict[str, ResponseStore](ResponseStore)  # Each account has its own.

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/chat/completions", self.chat, ChatBody),
            Route("POST", "/v1/completions", self.complete, CompletionBody),
            Route("POST", "/v1/responses", self.respond, responses.ResponsesBody),
            Route("GET", "/v1/responses/{response_id}", self.stored_response),
            Route("DELETE", "/v1/responses/{response_id}", self.delete_response),
            Route("POST", "/v1/messages", self.message, messages.MessagesBody),
            Route("POST", "/v1/messages/count_tokens", self.count_tokens, messages.MessagesBody),
            Route("POST", "/tokenize", self.tokenize, tokenizing.TokenizeBody),
            Route("POST", "/detokenize", self.detokenize, tokenizing.DetokenizeBody),
            Route("GET", "/tokenizer_info", self.tokenizer_info),
            Route("GET", "/v1/models", self.models),
            Route("GET", "/v1/models/{name:path}", self.model),
            Route("GET", "/health", self.health),
            Route("GET", "/metrics", self.metrics),
        ]

    async def chat(self, request: Request) -> Response:
        return await self._service.generate(request, ChatBody, lambda body: Translation(body, replies_for))

    async def complete(self, request: Request) -> Response:
        return await self._service.generate(request, CompletionBody, lambda body: Translation(body, replies_for))

    async def respond(self, request: Request) -> Response:
        translate = partial(responses.translate, store=self._stores[request.scope[ACCOUNT_KEY]])
        return await self._service.generate(request, responses.ResponsesBody, translate)

    async def stored_response(self, request: Request, response_id: str, cache_salt: str | None = None) -> Response:
        stored = self._stores[request.scope[ACCOUNT_KEY]].response(cache_salt, response_id)
        return Response(stored, media_type="application/json")

    async def delete_response(self, request: Request, response_id: str, cache_salt: str | None = None) -> Json:
        self._stores[request.scope[ACCOUNT_KEY]].delete(cache_salt, response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    async def message(self, request: Request) -> Response:
        return await self._service.generate(request, messages.MessagesBody, messages.translate)

    async def count_tokens(self, request: Request) -> Response:
        def count(body: messages.MessagesBody, core: EngineCore, defaults: RequestDefaults) -> Json:
            translation = messages.translate(body)
            assert isinstance(translation.body, ChatBody)
            with errors_in_words_of(translation):
                return {"input_tokens": len(prompt_tokens(translation.body, core, defaults))}

        return await self._service.compute(request, messages.MessagesBody, count)

    async def tokenize(self, request: Request) -> Response:
        return await self._service.compute(request, tokenizing.TokenizeBody, tokenizing.tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._service.compute(request, tokenizing.DetokenizeBody, tokenizing.detokenize)

    async def tokenizer_info(self, request: Request) -> Json:
        tokenizing.check_one_tokenizer(await run_in_threadpool(self._service.catalog.entries))
        async with self._service.using(request, None, "text") as core:
            return tokenizing.tokenizer_info(core)

    async def models(self) -> Json:
        entries = await run_in_threadpool(self._service.catalog.entries)
        return model_list([await self._service.card(entry, may_read=False) for entry in entries])

    async def model(self, name: str) -> Json:
        return await self._service.card(await self._service.find(name))

    async def health(self) -> dict[str, str]:
        if not self._service.worker.is_alive():
            raise ApiError(503, "the engine has stopped; restart the server")
        models = (model for _, model in self._service.pool.loaded().values())
        if any(isinstance(model, EngineCore) and model.has_device_failed for model in models):
            raise ApiError(503, "a GPU has failed; restart the server")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self._service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def make_app(catalog: Catalog, pool: ModelPool, config: ServerConfig, deadline: DrainDeadline) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.worker.start()
        yield
        await run_in_threadpool(service.worker.stop)

    service = Service(catalog, pool, deadline, max_queue=config.max_queue, max_reply_bytes=config.max_reply_bytes)
    routes = [*_Endpoints(service).routes(), *infill.routes(service), *retrieval.routes(service)]
    routes, page = [*routes, *ollama.routes(service)], _page_endpoints()
    # FastAPI's pages of documentation would load scripts from elsewhere, and its redirects repeat the Host header.
    app = FastAPI(title="specrace", lifespan=lifespan, docs_url=None, redoc_url=None, redirect_slashes=False)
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
