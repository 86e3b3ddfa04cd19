"""The table of routes, and the app that is made from it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import compile_path

from specrace.engine.core import EngineCore
from specrace.entrypoints.server.access_log import AccessLogMiddleware
from specrace.entrypoints.server.api_errors import ApiError, api_error_for
from specrace.entrypoints.server.dialects.messages_request import MessagesBody
from specrace.entrypoints.server.dialects.responses_request import ResponsesBody
from specrace.entrypoints.server.middleware import AdmissionMiddleware, DrainDeadline
from specrace.entrypoints.server.page_files import page_endpoints
from specrace.entrypoints.server.protocol import ChatBody, CompletionBody
from specrace.entrypoints.server.service import ServerConfig, Service
from specrace.entrypoints.server.tokenizing import DetokenizeBody, TokenizeBody

_SCHEMAS = "#/components/schemas/{model}"


class _Route(NamedTuple):
    method: str
    path: str
    endpoint: Callable[..., Any]
    body: type[BaseModel] | None = None


def _routes(service: Service) -> list[_Route]:
    return [
        _Route("POST", "/v1/chat/completions", service.chat, ChatBody),
        _Route("POST", "/v1/completions", service.complete, CompletionBody),
        _Route("POST", "/v1/responses", service.respond, ResponsesBody),
        _Route("GET", "/v1/responses/{response_id}", service.stored_response),
        _Route("DELETE", "/v1/responses/{response_id}", service.delete_response),
        _Route("POST", "/v1/messages", service.message, MessagesBody),
        _Route("POST", "/v1/messages/count_tokens", service.count_tokens, MessagesBody),
        _Route("POST", "/tokenize", service.tokenize, TokenizeBody),
        _Route("POST", "/detokenize", service.detokenize, DetokenizeBody),
        _Route("GET", "/v1/models", service.models),
        _Route("GET", "/v1/models/{name:path}", service.model),
        _Route("GET", "/health", service.health),
        _Route("GET", "/metrics", service.metrics),
    ]


def make_app(core: EngineCore, config: ServerConfig, deadline: DrainDeadline) -> FastAPI:
    service = Service(core, config, deadline)
    routes, page = _routes(service), page_endpoints()
    # FastAPI's pages of documentation would load scripts from elsewhere, and its redirects repeat the Host header.
    app = FastAPI(title="specrace", lifespan=service.lifespan, docs_url=None, redoc_url=None, redirect_slashes=False)
    for method, path, endpoint, body in routes:
        app.add_api_route(path, endpoint, methods=[method], openapi_extra=_request_body(body) if body else None)
        app.add_api_route(f"{path}/", endpoint, methods=[method], include_in_schema=False)
    for path, send_file in page.items():
        app.add_route(path, send_file, include_in_schema=False)
    # The routes parse their own bodies, because FastAPI would do it in the event loop. So we add their schemas.
    bodies = dict.fromkeys(route.body for route in routes if route.body)
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_SCHEMAS)
    app.openapi()["components"]["schemas"] |= schemas["$defs"]

    listed = [("GET", "/"), *((route.method, route.path) for route in routes), ("GET", "/openapi.json")]
    for failure in (ApiError, HTTPException):
        app.add_exception_handler(failure, partial(_respond_to, routes=listed))
    admission: dict[str, Any] = {"access": config.access, "timeout_s": config.timeout_s, "deadline": deadline}
    app.add_middleware(AdmissionMiddleware, open_paths={"/health", *page}, **admission)  # The page asks for the key.
    if config.access.origins:
        cors: dict[str, Any] = {"allow_origins": config.access.origins, "allow_methods": ["GET", "POST", "DELETE"]}
        app.add_middleware(CORSMiddleware, **cors, allow_headers=["*"], expose_headers=["Retry-After"])
    app.add_middleware(AccessLogMiddleware, write=config.log)
    return app


def _request_body(body: type[BaseModel]) -> dict[str, Any]:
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
