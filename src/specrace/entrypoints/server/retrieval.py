"""Embeddings, in OpenAI's and Ollama's shapes, and reranking, in the shape that Cohere, Jina, vLLM and llama.cpp share.

A request is cut into small batches, between which other requests get their turns. No batch mixes requests, since its
shape changes the rounding. Results stay in an array of float32, and become JSON only as the client reads them.
"""

import asyncio
import base64
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from specrace.checkpoints.downloads import Task
from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import JSON_ENCODER, ApiError
from specrace.entrypoints.server.encoders import Encoder
from specrace.entrypoints.server.middleware import ACCOUNT_KEY
from specrace.entrypoints.server.protocol import Count, Json
from specrace.entrypoints.server.service import Route, Service
from specrace.errors import MachineError
from specrace.utils.checks import JsonObject

_MAX_INPUTS = 2048  # OpenAI's limit is the same.
_ALL_RESULTS_BYTES = 256 * 2**20  # The results of all open requests together.
_COUNTED_AT_ONCE = 32
_BATCH_TOKENS = 512  # The padding counts too. A longer input is a batch of its own.

_Text = Annotated[str, Field(min_length=0)]  # With a constraint, pydantic also refuses a lone surrogate.
_LIST = Field(fail_fast=True, max_length=_MAX_INPUTS)


def _refuse_token_ids(value: object) -> object:
    """The ids would be those of OpenAI's tokenizer, and would mean other words to this model."""
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "be text and not token ids; give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False"
        )
    return value


class _Body(JsonObject):
    hints = ("user", "priority", "request_id")

    model: str | None = None
    truncate_prompt_tokens: Count | Literal[-1] | None = None  # As in vLLM, -1 stands for the model's maximum.


class EmbeddingsBody(_Body):
    input: Annotated[_Text | Annotated[list[_Text], _LIST, Field(min_length=1)], BeforeValidator(_refuse_token_ids)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


class Document(JsonObject):
    text: _Text


class RerankBody(_Body):
    query: _Text
    documents: Annotated[list[_Text | Document], _LIST]
    top_n: Annotated[int, Field(ge=0)] = 0  # As in vLLM, 0 stands for all.
    return_documents: bool = True


class OllamaEmbedBody(JsonObject):
    hints = ("keep_alive", "options")

    model: str | None = None
    input: _Text | Annotated[list[_Text], _LIST] = ""
    truncate: bool = False
    dimensions: Annotated[int, Field(ge=0)] = 0


class OllamaEmbeddingsBody(JsonObject):
    hints = OllamaEmbedBody.hints

    model: str | None = None
    prompt: _Text = ""


class _Work(NamedTuple):
    field: str  # The texts came in this field of the body.
    texts: Sequence[str]
    truncate_to: int | None = None
    remedy: str = "shorten it, or set truncate_prompt_tokens to -1"
    dimensions: int | None = None
    query: str | None = None  # With a query, the texts are documents to rerank.


class _Results(NamedTuple):
    model: str
    rows: NDArray[np.float32]  # [text][number]
    num_tokens: int

    @property
    def head(self) -> Json:
        usage = {"prompt_tokens": self.num_tokens, "total_tokens": self.num_tokens}
        return {"object": "list", "model": self.model, "usage": usage}


class _Retrieval:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._held_bytes: dict[asyncio.Task[Any], int] = {}  # A request's task ends when its response has been sent.

    async def embeddings(self, request: Request) -> Response:
        body = await self._service.parse(request, EmbeddingsBody)
        texts = [body.input] if isinstance(body.input, str) else body.input
        work = _Work("input", texts, body.truncate_prompt_tokens, dimensions=body.dimensions)
        results = await self._run(request, body.model, work)
        is_float = body.encoding_format == "float"
        vectors = (row.tolist() if is_float else base64.b64encode(row.astype("<f4")).decode() for row in results.rows)
        data = ({"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors))
        return _response(results.head, "data", data)

    async def rerank(self, request: Request) -> Response:
        body = await self._service.parse(request, RerankBody)
        texts = [document if isinstance(document, str) else document.text for document in body.documents]
        work = _Work("documents", texts, body.truncate_prompt_tokens, query=body.query)
        results = await self._run(request, body.model, work)
        scores = results.rows[:, 0].tolist()
        ranked = (
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
        )
        return _response({"id": f"rerank-{uuid.uuid4().hex}"} | results.head, "results", ranked)

    async def ollama_embed(self, request: Request) -> Response:
        started_ns, body = time.monotonic_ns(), await self._service.parse(request, OllamaEmbedBody)
        texts = [body.input] if isinstance(body.input, str) and body.input else body.input
        work = _Work("input", texts, -1 if body.truncate else None, "shorten it, or set truncate", body.dimensions)
        results = await self._run(request, body.model, work)
        head = {"model": body.model or results.model, "prompt_eval_count": results.num_tokens}
        head["total_duration"] = time.monotonic_ns() - started_ns
        return _response(head, "embeddings", (_unit(row).tolist() for row in results.rows))

    async def ollama_embeddings(self, request: Request) -> Response:
        body = await self._service.parse(request, OllamaEmbeddingsBody)
        work = _Work("prompt", [body.prompt] if body.prompt else [], remedy="shorten it, or use /api/embed")
        results = await self._run(request, body.model, work)
        return Response(
            JSON_ENCODER.encode({"embedding": results.rows.ravel().tolist()}), media_type="application/json"
        )

    async def _run(self, request: Request, name: str | None, work: _Work) -> _Results:
        task: Task = "embedding" if work.query is None else "reranking"
        name = (await self._service.find(name, task)).name
        async with self._service.using(request, name, task) as encoder:
            if (width := work.dimensions or encoder.width) > encoder.width:
                message = f"dimensions is {width}; it must be at most {encoder.width}, which is what this model gives"
                raise ApiError(400, message, param="dimensions")
            self._hold(4 * width * len(work.texts))
            inputs, lengths, max_length = await _measured(request, encoder, work)
            rows = np.empty((len(inputs), width), np.float32)
            for batch in _batches(lengths):
                computed = await _call(request, encoder, "encode", [inputs[index] for index in batch], max_length)
                if not np.isfinite(computed).all():
                    raise MachineError("the model gave NaN or infinity, so its weights are damaged or overflow")
                rows[batch] = computed if width == encoder.width else _unit(computed[:, :width])
        return _Results(name, rows, sum(lengths))

    def _hold(self, num_bytes: int) -> None:
        if sum(self._held_bytes.values()) + num_bytes > _ALL_RESULTS_BYTES:
            raise ApiError.busy("the results of open requests have reached the server's memory limit")
        task = asyncio.current_task()
        assert task is not None
        self._held_bytes[task] = num_bytes
        task.add_done_callback(self._held_bytes.pop)


async def _measured(request: Request, encoder: Encoder, work: _Work) -> tuple[list[Any], list[int], int]:
    """Return the model's inputs, the tokens of each, and the length to cut them to. Refuse any that may not be cut."""
    limit = encoder.max_length
    max_chars = limits.CHARS_PER_POSITION * limit
    if work.truncate_to and work.truncate_to > 0 and (limit := min(limit, work.truncate_to)) <= encoder.min_length:
        message = f"truncate_prompt_tokens must be above {encoder.min_length}, as the model adds that many to a text"
        raise ApiError(400, message, param="truncate_prompt_tokens")

    def check(sizes: Iterable[int], most: int, unit: str) -> None:
        for index, size in enumerate(sizes):
            if size > most and work.truncate_to is None:
                subject = f"{work.field}[{index}]{'' if work.query is None else ' with the query'} has {size} {unit}"
                message = f"{subject}, but this model's maximum context length is {limit} tokens; {work.remedy}"
                raise ApiError(400, message, param=work.field, code="context_length_exceeded")

    query = work.query or ""
    check((len(query) + len(text) for text in work.texts), max_chars, "characters")
    query, texts = query[:max_chars], [text[:max_chars] for text in work.texts]
    inputs: list[Any] = texts if work.query is None else [(query, text) for text in texts]
    lengths: list[int] = []
    for start in range(0, len(inputs), _COUNTED_AT_ONCE):
        lengths += await _call(request, encoder, "count", inputs[start : start + _COUNTED_AT_ONCE])
    check(lengths, limit, "tokens")
    return inputs, [min(length, limit) for length in lengths], limit


async def _call(request: Request, encoder: Encoder, method: Literal["count", "encode"], *arguments: object) -> Any:
    if await request.is_disconnected():
        raise ApiError(499, "the client has left")
    return await encoder.call(request.scope[ACCOUNT_KEY], method, *arguments)


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """Yield the indices of inputs of like lengths, so that little is padding."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while order:
        size = max(1, _BATCH_TOKENS // max(1, lengths[order[0]]))
        yield order[:size]
        del order[:size]


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    unit: NDArray[np.float32] = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return unit


def _response(head: Json, name: str, items: Iterable[object]) -> Response:
    """Return the object `head` with one more field, a list whose items are encoded as they are sent."""

    def pieces() -> Iterator[str]:
        yield JSON_ENCODER.encode(head | {name: []}).removesuffix("]}")
        yield from ("," * (index > 0) + JSON_ENCODER.encode(item) for index, item in enumerate(items))
        yield "]}"

    return StreamingResponse(pieces(), media_type="application/json")


def routes(service: Service) -> list[Route]:
    retrieval = _Retrieval(service)
    return [
        Route("POST", "/v1/embeddings", retrieval.embeddings, EmbeddingsBody),
        Route("POST", "/v1/rerank", retrieval.rerank, RerankBody),
        Route("POST", "/api/embed", retrieval.ollama_embed, OllamaEmbedBody),
        Route("POST", "/api/embeddings", retrieval.ollama_embeddings, OllamaEmbeddingsBody),
    ]
