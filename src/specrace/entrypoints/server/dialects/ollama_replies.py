"""The engine's chunks as Ollama's replies. A stream is one JSON object a line, and a whole reply has the same form."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from specrace.entrypoints.server.api_errors import JSON_ENCODER, ApiError
from specrace.entrypoints.server.dialects.entries import arguments_object
from specrace.entrypoints.server.preparation import PreparedRequest
from specrace.entrypoints.server.protocol import Json
from specrace.entrypoints.server.replies import Framing, Replies
from specrace.outputs import Chunk, Logprob
from specrace.tokenizer import Tokenizer


@dataclass(kw_only=True)
class Lines(Framing):
    content_type = "application/x-ndjson"
    event_end = b"\n"

    model_name: str
    is_chat: bool

    def line(self, text: str = "", **parts: object) -> Json:
        """Return a line that is not the last. Clients expect the text in every line, and other parts only if any."""
        parts = {name: part for name, part in parts.items() if part}
        said = (
            {"message": {"role": "assistant", "content": text} | parts} if self.is_chat else {"response": text} | parts
        )
        return {"model": self.model_name, "created_at": datetime.now(UTC).isoformat(), **said, "done": False}

    def encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(JSON_ENCODER.encode(event).encode() + self.event_end for event in events)

    def error_body(self, error: ApiError) -> Json:
        return error.ollama_body

    def keep_alive(self) -> bytes:
        return self.encode([self.line()])  # Ollama's own clients fail on a blank line.


class OllamaReplies(Replies):
    framing: Lines

    def __init__(
        self, prepared: PreparedRequest, model_name: str, tokenizer: Tokenizer, *, is_chat: bool, arrived_s: float
    ) -> None:
        super().__init__(prepared, tokenizer, Lines(model_name=model_name, is_chat=is_chat))
        self._arrived_s, self._load_s = arrived_s, time.monotonic() - arrived_s
        self._chunks: list[Chunk] = []
        self._num_calls = 0

    def whole(self, chunks_by_choice: Sequence[Sequence[Chunk]]) -> Json:
        return self._take(chunks_by_choice[0]) | self._ending()

    def events(self, index: int, chunks: Sequence[Chunk], *, is_first: bool) -> bytes:
        has_news = any(chunk.content or chunk.reasoning or chunk.tool_calls or chunk.logprob for chunk in chunks)
        line = self._take(chunks)
        return self.framing.encode([line] if has_news else [])

    def closing_events(self) -> bytes:
        return self.framing.encode([self.framing.line() | self._ending()])

    def _take(self, chunks: Sequence[Chunk]) -> Json:
        self._chunks += chunks
        calls = [
            {"function": {"index": index, "name": call.name, "arguments": arguments_object(call.arguments)}}
            for index, call in enumerate((call for chunk in chunks for call in chunk.tool_calls), self._num_calls)
        ]
        self._num_calls += len(calls)
        text, thinking = "".join(chunk.content for chunk in chunks), "".join(chunk.reasoning for chunk in chunks)
        logprobs = [self._logprob(chunk.logprob) for chunk in chunks if chunk.logprob]
        return self.framing.line(text, thinking=thinking, tool_calls=calls) | (
            {"logprobs": logprobs} if logprobs else {}
        )

    def _logprob(self, logprob: Logprob) -> Json:
        entry = self._logprob_entry(logprob)
        return entry | ({"top_logprobs": list(map(self._logprob, logprob.top))} if logprob.top else {})

    def _ending(self) -> Json:
        completion = self._chunks[-1].completion
        assert completion is not None
        stats = completion.stats
        times_s = {"total": time.monotonic() - self._arrived_s, "load": self._load_s}
        times_s |= {"prompt_eval": stats.prefill_s, "eval": stats.decode_s}
        ending: Json = {"done": True, "done_reason": "length" if completion.finish_reason == "length" else "stop"}
        ending |= {"prompt_eval_count": stats.prompt_tokens, "eval_count": stats.new_tokens, "seed": completion.seed}
        # The times are in nanoseconds, and clients divide by them.
        ending |= {f"{name}_duration": max(round(time_s * 1e9), 1) for name, time_s in times_s.items()}
        return ending | self._records(self._chunks)
