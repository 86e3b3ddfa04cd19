"""The engine's chunks as a message of Anthropic's API, or as its stream of events."""

import json
import secrets
from collections.abc import Iterator

from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects.blocks import Block, BlockReplies, NamedEvents
from specrace.entrypoints.server.preparation import PreparedRequest
from specrace.entrypoints.server.replies import Json
from specrace.tokenizer import Tokenizer
from specrace.utils.user_files import to_strict_json

_DELTAS = {"text": ("text_delta", "text"), "reasoning": ("thinking_delta", "thinking")}
_DELTAS["call"] = ("input_json_delta", "partial_json")
_SIGNATURE = "unsigned"  # Some clients drop thinking from the history unless it has a signature. None is ever checked.


class _MessageFraming(NamedEvents):
    def error_body(self, error: ApiError) -> Json:
        return error.anthropic_body

    def keep_alive(self) -> bytes:
        return self.encode([{"type": "ping"}])


class MessageReplies(BlockReplies):
    def __init__(self, prepared: PreparedRequest, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(prepared, tokenizer, _MessageFraming())
        self._unique = secrets.token_hex(12)
        self._head: Json = {"id": f"msg_{self._unique}", "type": "message", "role": "assistant", "model": model_name}
        self._head["seed"] = self._request.params.seed

    def opening_events(self) -> bytes:
        usage = {"input_tokens": self._request.stats.prompt_tokens, "output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return self.framing.encode([{"type": "message_start", "message": message}])

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def _delta(self, block: Block, text: str) -> Iterator[Json]:
        kind, name = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}

    def _close(self, block: Block, *, is_cut_off: bool) -> Iterator[Json]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def _finish(self) -> Json:
        stats = self._completion.stats
        usage = {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,  # Anthropic counts the cached ones apart.
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": stats.new_tokens,
        }
        ending = {"stop_reason": self._stop_reason(), "stop_sequence": self._request.stop_string, "usage": usage}
        return self._head | {"content": list(map(self._content, self._blocks))} | ending | self._trace_field()

    def _last_events(self, response: Json) -> list[Json]:
        delta = {name: response[name] for name in ("stop_reason", "stop_sequence")}
        last = {name: response[name] for name in ("usage", "trace") if name in response}
        return [{"type": "message_delta", "delta": delta} | last, {"type": "message_stop"}]

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
        arguments = json.loads(to_strict_json(json.loads(block.text or "{}")))  # A model may write 1e999.
        call_id = f"toolu_{self._unique}_{block.index}"
        return {"type": "tool_use", "id": call_id, "name": block.function, "input": arguments}

    def _stop_reason(self) -> str:
        completion = self._completion
        if completion.finish_reason == "length":
            is_at_limit = completion.stats.new_tokens == self.body.token_limit
            return "max_tokens" if is_at_limit else "model_context_window_exceeded"
        if self._request.stop_string:
            return "stop_sequence"
        return "tool_use" if completion.tool_calls else "end_turn"
