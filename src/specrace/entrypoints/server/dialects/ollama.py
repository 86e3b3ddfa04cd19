"""The routes of Ollama's API. Those for embeddings are in `retrieval.py`."""

import re
import time
from functools import partial

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool

from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects import ollama_models
from specrace.entrypoints.server.dialects.ollama_replies import Lines, OllamaReplies
from specrace.entrypoints.server.dialects.ollama_requests import FIELD_NAMES, OllamaChatBody, OllamaGenerateBody
from specrace.entrypoints.server.model_card import unloaded_card
from specrace.entrypoints.server.protocol import Json
from specrace.entrypoints.server.replies import Translation
from specrace.entrypoints.server.service import Route, Service
from specrace.utils.checks import JsonObject

_VERSION = "0.24.0"  # Clients choose their features by Ollama's version, and some refuse a low one.
_NO_TIME = re.compile(r"[-+]?0[0.a-zµ]*")  # A keep_alive of zero, as a number or as a duration such as "0s".


class OllamaShowBody(JsonObject):
    hints = ("verbose", "system", "template", "options")

    model: str = ""
    name: str = ""  # The older name of `model`.


def routes(service: Service) -> list[Route]:
    async def chat(request: Request) -> Response:
        return await _answer(service, request, OllamaChatBody)

    async def generate(request: Request) -> Response:
        return await _answer(service, request, OllamaGenerateBody)

    async def tags() -> Json:
        loaded = service.pool.loaded()
        return {"models": await run_in_threadpool(ollama_models.all_models, service.catalog, loaded)}

    async def ps() -> Json:
        return {"models": await run_in_threadpool(ollama_models.running_models, service.pool.loaded())}

    async def show(request: Request) -> Json:
        body = await service.parse(request, OllamaShowBody)
        entry = await service.find(body.model or body.name)
        if entry.task != "text":
            return await run_in_threadpool(ollama_models.encoder_description, entry)
        info = await service.info(entry)
        card = await service.card(entry, may_read=False)
        if not card["is_loaded"]:
            card = await run_in_threadpool(unloaded_card, entry, info)
        return await run_in_threadpool(ollama_models.description, entry, info, card)

    async def version() -> Json:
        return {"version": _VERSION}

    async def change_models() -> None:
        remedy = "on its machine, run specrace models pull MODEL, and specrace serve with that model or with none"
        raise ApiError(403, f"a request cannot download, make or delete this server's models; {remedy}")

    return [
        Route("POST", "/api/chat", chat, OllamaChatBody),
        Route("POST", "/api/generate", generate, OllamaGenerateBody),
        Route("GET", "/api/tags", tags),
        Route("GET", "/api/ps", ps),
        Route("POST", "/api/show", show, OllamaShowBody),
        Route("GET", "/api/version", version),
        Route("HEAD", "/api/version", version),
        Route("HEAD", "/api/tags", version),
        *(Route("POST", f"/api/{action}", change_models) for action in ("pull", "push", "create", "copy")),
        Route("DELETE", "/api/delete", change_models),
    ]


async def _answer(service: Service, request: Request, kind: type[OllamaChatBody | OllamaGenerateBody]) -> Response:
    """A request with nothing to reply to loads its model or, with a keep_alive of zero, closes it."""
    arrived_s, is_chat = time.monotonic(), kind is OllamaChatBody
    body = await service.parse(request, kind)
    if not body.is_empty:
        replies = partial(OllamaReplies, is_chat=is_chat, arrived_s=arrived_s)
        del body  # The request may wait long, and only its bytes count against a limit.
        return await service.generate(
            request, kind, lambda body: Translation(body.translated(), replies, FIELD_NAMES, strict_by_default=True)
        )
    entry = await service.find(body.model)
    if _NO_TIME.fullmatch(str(body.keep_alive)):
        await service.pool.unload(entry)
        reason = "unload"
    else:
        async with service.using(request, body.model, None):
            reason = "load"
    lines = Lines(model_name=entry.name, is_chat=is_chat)
    return Response(lines.encode([lines.line() | {"done": True, "done_reason": reason}]), media_type="application/json")
