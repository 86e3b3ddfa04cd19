"""The engine's chunks as a response of OpenAI's Responses API, or as its stream of events."""

import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects.entries import custom_input
from specrace.entrypoints.server.preparation import PreparedRequest
from specrace.entrypoints.server.protocol import Json
from specrace.entrypoints.server.replies import Block, BlockReplies, Framing
from specrace.tokenizer import Tokenizer
from specrace.utils.user_files import to_strict_json

_PARTS = {"text": "output_text", "reasoning": "reasoning_text"}
# The name of an item's text events, and the field that has it at the end. A search for tools has no such events.
_EVENTS = {"message": ("output_text", "text"), "reasoning": ("reasoning_text", "text")}
_EVENTS |= {"function_call": ("function_call_arguments", "arguments")}
_EVENTS |= {"custom_tool_call": ("custom_tool_call_input", "input")}
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_ID_PREFIXES |= {"custom_tool_call": "ctc", "tool_search_call": "tsc"}


class _ResponseFraming(Framing):
    def __init__(self, unfinished: Json) -> None:
        self._unfinished = unfinished  # The response before it has any output.
        self._numbers = itertools.count()

    def encode(self, events: Iterable[Json]) -> bytes:
        return super().encode(event | {"sequence_number": next(self._numbers)} for event in events)

    def keep_alive(self) -> bytes:
        return self.encode([{"type": "response.in_progress", "response": self._unfinished}])

    def failure(self, error: ApiError) -> bytes:
        """Some clients heed only the first of these events, and some only the second."""
        failed = self._unfinished | {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        details = {"type": "error", "code": error.code, "message": str(error), "param": error.param}
        return self.encode([details | error.body, {"type": "response.failed", "response": failed}])


class ResponseReplies(BlockReplies):
    def __init__(
        self,
        prepared: PreparedRequest,
        model_name: str,
        tokenizer: Tokenizer,
        *,
        echoed: Json,
        calls: Mapping[str, Json],
        keep: Callable[[Json], None] | None,
    ) -> None:
        """`calls` has the fields that each function's calls share. `keep` stores the finished response."""
        params, self._unique = prepared.requests[0].params, secrets.token_hex(16)
        self._unfinished: Json = echoed | {
            "id": f"resp_{self._unique}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "seed": params.seed,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "truncation": "disabled",
            "status": "in_progress",
            "output": [],
        }
        self._unfinished |= dict.fromkeys(["error", "incomplete_details", "usage"])
        super().__init__(prepared, tokenizer, _ResponseFraming(self._unfinished))
        self._calls, self._keep = calls, keep
        self._output: list[Json] = []

    def opening_events(self) -> bytes:
        created = {"type": "response.created", "response": self._unfinished}
        return self.framing.encode([created]) + self.framing.keep_alive()

    def _open(self, block: Block) -> Iterator[Json]:
        item: Json = self._item(block, "in_progress") | ({} if block.kind == "call" else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event("content_part.added", block) | {"part": _part(block)}

    def _delta(self, block: Block, text: str) -> Iterator[Json]:
        if self._type_of(block) in _EVENTS:  # A call is passed on only once it is whole.
            yield self._text_event("delta", block) | {"delta": self._text_of(block) if block.kind == "call" else text}

    def _close(self, block: Block, *, is_cut_off: bool) -> Iterator[Json]:
        if (kind := self._type_of(block)) in _EVENTS:
            name = {"name": self._calls[block.function]["name"]} if kind == "function_call" else {}
            yield self._text_event("done", block) | {_EVENTS[kind][1]: self._text_of(block)} | name
        if block.kind != "call":
            yield self._event("content_part.done", block) | {"part": _part(block)}
        self._output.append(self._item(block, "incomplete" if is_cut_off and block.kind != "call" else "completed"))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._output[-1]}

    def _finish(self) -> Json:
        stats = self._completion.stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.new_tokens,
            "output_tokens_details": {"reasoning_tokens": sum(bool(chunk.reasoning) for chunk in self._chunks)},
            "total_tokens": stats.prompt_tokens + stats.new_tokens,
        }
        response = self._unfinished | {"status": "completed", "output": self._output, "usage": usage}
        if self._completion.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if self._keep is not None:
            self._keep(response)
        return response | self._records(self._chunks)

    def _last_events(self, response: Json) -> list[Json]:
        return [{"type": f"response.{response['status']}", "response": response}]

    def _item(self, block: Block, status: str) -> Json:
        kind = self._type_of(block)
        item = {"id": self._item_id(block), "type": kind, "status": status}
        if block.kind == "text":
            return item | {"role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            return item | {"summary": [], "content": [_part(block)]}
        item |= self._calls[block.function] | {"call_id": f"call_{self._unique[:24]}_{block.index}"}
        if kind == "tool_search_call":
            return item | {"arguments": json.loads(to_strict_json(json.loads(block.text or "{}")))}
        return item | {_EVENTS[kind][1]: self._text_of(block)}

    def _type_of(self, block: Block) -> str:
        if block.kind == "call":
            return str(self._calls[block.function]["type"])
        return "message" if block.kind == "text" else "reasoning"

    def _text_of(self, block: Block) -> str:
        return custom_input(block.text) if self._type_of(block) == "custom_tool_call" else block.text

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._type_of(block)]}_{self._unique}_{block.index}"

    def _event(self, name: str, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return {"type": f"response.{name}"} | place | ({} if block.kind == "call" else {"content_index": 0})

    def _text_event(self, stage: str, block: Block) -> Json:
        name, _ = _EVENTS[self._type_of(block)]
        return self._event(f"{name}.{stage}", block) | ({"logprobs": []} if block.kind == "text" else {})


def _part(block: Block) -> Json:
    part: Json = {"type": _PARTS[block.kind], "text": block.text}
    return part | ({"annotations": [], "logprobs": []} if block.kind == "text" else {})
