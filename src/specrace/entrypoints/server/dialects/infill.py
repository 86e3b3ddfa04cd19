"""llama.cpp's /infill, which llama.vim and llama.vscode speak. A request becomes a completion with a suffix."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import Field

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.preparation import InfillCompletion, PreparedRequest
from specrace.entrypoints.server.protocol import Body, Json, ShortText
from specrace.entrypoints.server.replies import Framing, Replies, Translation, receipt_field
from specrace.entrypoints.server.service import Route, Service
from specrace.entrypoints.server.traces import trace_of
from specrace.outputs import Chunk, Stats
from specrace.sampling.params import MODEL_SET_FIELDS
from specrace.tokenizer import Tokenizer
from specrace.utils.checks import JsonObject

# The other samplers are off, since `Body` takes only their neutral settings.
_Sampler = Literal[
    "penalties", "top_k", "top_p", "min_p", "temperature", "infill", "dry", "top_n_sigma", "typ_p", "xtc"
]
_OFF: dict[str, tuple[str, float]] = {"penalties": ("repeat_last_n", 0), "temperature": ("temperature", 1.0)}
_OFF |= {"top_k": ("top_k", 0), "top_p": ("top_p", 1.0), "min_p": ("min_p", 0.0)}
_INFILL_MIN_P = 0.5  # Of two candidates, llama.cpp's infill sampler keeps the second if it is half as likely.


class _File(JsonObject):
    hints = ("time",)

    filename: str = "tmp"
    text: str


class InfillBody(Body):
    neutral_values = {
        name: values for name, values in Body.neutral_values.items() if name not in ("n_indent", "t_max_predict_ms")
    }

    input_prefix: str
    input_suffix: str
    prompt: str = ""  # The cursor's line so far, which follows the prefix.
    input_extra: Annotated[list[_File], Field(max_length=limits.MESSAGES)] = []
    n_cmpl: Annotated[int, Field(ge=1, le=limits.CHOICES)] | None = None
    n_indent: Annotated[int, Field(ge=0, le=2**16)] = 0  # The reply ends before a line that is indented less.
    samplers: Annotated[list[_Sampler], Field(max_length=limits.STOPS)] | None = None
    response_fields: Annotated[list[ShortText], Field(max_length=limits.STOPS)] = []
    t_max_prompt_ms: float = 0  # The time limits have no effect, since the clock must not change a text.
    t_max_predict_ms: float = 0


def _translate(body: InfillBody) -> Translation:
    fields: dict[str, Any] = {name: getattr(body, name) for name in Body.model_fields}
    if body.samplers is not None:
        fields |= dict(off for sampler, off in _OFF.items() if sampler not in body.samplers)
        if "infill" in body.samplers:
            fields["min_p"] = max(fields["min_p"] or 0, _INFILL_MIN_P)
        if body.temperature == 0:  # A client that asks for greedy decoding gets it, whatever its list.
            fields["temperature"] = 0
    if body.token_limit is None:
        fields["n_predict"] = -1
    fields |= {"n": body.n_cmpl or body.n, "prompt": body.input_prefix + body.prompt, "suffix": body.input_suffix}
    fields["files"] = [(file.filename, file.text) for file in body.input_extra]
    if body.n_indent:  # The reply is cut afterwards, and at an empty line at the latest. So the engine stops there.
        fields["stop"] = [*([body.stop] if isinstance(body.stop, str) else body.stop), "\n\n"]
    return Translation(InfillCompletion.model_construct(**fields), partial(_InfillReplies, body))


class _InfillReplies(Replies):
    def __init__(self, given: InfillBody, prepared: PreparedRequest, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(prepared, tokenizer, Framing())
        self._given, self._model_name = given, model_name
        self._tails: list[str | None] = [""] * len(prepared.requests)  # Each text's end, or None once it is cut.
        self._num_sent = [0] * len(prepared.requests)

    def whole(self, chunks_by_choice: Sequence[Sequence[Chunk]]) -> Any:
        results = [self._result(index, self._piece(index, chunks)) for index, chunks in enumerate(chunks_by_choice)]
        return results if len(results) > 1 else results[0]

    def events(self, index: int, chunks: Sequence[Chunk], *, is_first: bool) -> bytes:
        piece = self._piece(index, chunks)
        last = [self._result(index, {"content": "", "tokens": []})] if chunks[-1].completion else []
        return self.framing.encode([piece, *last])

    def closing_events(self) -> bytes:
        return b""

    def _piece(self, index: int, chunks: Sequence[Chunk]) -> Json:
        piece: Json = {"content": "", "tokens": []}
        if self.body.trace:
            piece["trace"] = trace_of(self._prepared.requests[index], chunks, self._num_sent[index], self._tokenizer)
        if self.body.token_limit != 0:
            self._num_sent[index] += len(chunks)
            piece["content"] = self._within_indent(index, "".join(chunk.text for chunk in chunks))
            piece["tokens"] = [chunk.token_id for chunk in chunks]
        return piece | self._progress(index) | {"stop": False}

    def _progress(self, index: int) -> Json:
        num_prompt = self._prepared.requests[index].stats.prompt_tokens
        return {"index": index, "tokens_predicted": self._num_sent[index], "tokens_evaluated": num_prompt}

    def _within_indent(self, index: int, text: str) -> str:
        """Return the part of a choice's new text that precedes any line's first character with too little indent."""
        tail, n_indent = self._tails[index], self._given.n_indent
        if tail is None or not n_indent:
            return "" if tail is None else text
        shallow = re.search(rf"\n[ \t]{{0,{n_indent - 1}}}(?=[^ \t])", tail + text)
        self._tails[index] = None if shallow else (tail + text)[-n_indent:]
        return text[: shallow.end() - len(tail)] if shallow else text

    def _result(self, index: int, piece: Json) -> Json:
        request, given = self._prepared.requests[index], self._given
        assert request.completion is not None
        is_cut = self._tails[index] is None or (given.n_indent and request.stop_string == "\n\n")
        is_limit = is_cut or request.completion.finish_reason == "length" or self.body.token_limit == 0
        word = "" if is_limit else request.stop_string or ""
        groups = {
            "generation_settings": {name: getattr(request.params, name) for name in ("seed", *MODEL_SET_FIELDS)},
            "timings": _timings(request.stats, self._num_sent[index]),
        }
        result = piece | self._progress(index) | groups | {"model": self._model_name, "truncated": False, "stop": True}
        result |= {"stop_type": "limit" if is_limit else "word" if word else "eos", "stopping_word": word}
        result["tokens_cached"] = len(request.tokens) - 1  # To llama.cpp this is what the cache holds afterwards.
        result |= receipt_field(request.completion)
        if not given.response_fields:
            return result
        result |= {f"{group}/{name}": value for group, fields in groups.items() for name, value in fields.items()}
        return {path: result[path] for path in given.response_fields if path in result}


def _timings(stats: Stats, num_predicted: int) -> Json:
    timings: Json = {"cache_n": stats.cached_tokens, "draft_n": stats.drafted_tokens}
    timings["draft_n_accepted"] = stats.accepted_tokens
    num_read = stats.prompt_tokens - stats.cached_tokens
    for name, count, time_s in (("prompt", num_read, stats.prefill_s), ("predicted", num_predicted, stats.decode_s)):
        timings |= {f"{name}_n": count, f"{name}_ms": 1000 * time_s, f"{name}_per_second": time_s and count / time_s}
        timings[f"{name}_per_token_ms"] = count and 1000 * time_s / count
    return timings


def routes(service: Service) -> list[Route]:
    async def infill(request: Request) -> Response:
        return await service.generate(request, InfillBody, _translate)

    return [Route("POST", "/infill", infill, InfillBody)]
