"""The engine's chunks in OpenAI's shapes. A whole reply is made by the same code as a piece of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from specrace.entrypoints.server.bodies import Body, ChatBody, CompletionBody
from specrace.entrypoints.server.encoding import encoded, encoded_in_steps
from specrace.entrypoints.server.errors import ApiError
from specrace.entrypoints.server.logprobs import LogprobTable, finite
from specrace.entrypoints.server.offsets import DecodedOffsets, encoded_offsets
from specrace.entrypoints.server.orders import Order
from specrace.entrypoints.server.predictions import num_followed
from specrace.outputs import Chunk, Logprob
from specrace.tokenizer import TextStream, Tokenizer

Json = dict[str, Any]


class Replies(ABC):
    _id_prefix: str
    _objects: tuple[str, str]  # of a whole response, and of a piece

    def __init__(self, body: Body, order: Order, model_name: str, tokenizer: Tokenizer) -> None:
        self.body = body
        self._order = order
        self._tokenizer = tokenizer
        self._num_streamed = [0] * len(order.requests)  # tokens, by choice
        self._head: Json = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "object": self._objects[body.stream],
            "created": int(time.time()),
            "model": model_name,
            "seed": order.seed,
        }

    def whole(self, chunks_by_choice: Sequence[Sequence[Chunk]]) -> Json:
        """The response to a body without `stream`, from all the chunks of each of the order's requests."""
        choices = [self.choice(index, chunks, is_first=True) for index, chunks in enumerate(chunks_by_choice)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def events(self, index: int, chunks: Sequence[Chunk], *, is_first: bool) -> bytes:
        """The server-sent events for the next chunks of one choice."""
        options = self.body.stream_options
        piece = self._head | {"choices": [self.choice(index, chunks, is_first=is_first)]}
        self._num_streamed[index] += len(chunks) if self.body.token_limit != 0 else 0
        if options.include_usage:
            counts = _counts(self._order.requests[index].stats.prompt_tokens, self._num_streamed[index])
            piece["usage"] = counts if options.continuous_usage_stats else None
        return _event(encoded_in_steps(piece) if is_first else encoded(piece))

    def closing_events(self) -> bytes:
        """The events that follow when all choices have ended."""
        if not self.body.stream_options.include_usage:
            return b""
        return _event(encoded(self._head | {"choices": [], "usage": self._usage()}))

    @staticmethod
    def stream_ending(refusal: ApiError | None) -> bytes:
        """The last bytes of a stream, with the error if it failed."""
        return (_event(encoded(refusal.body)) if refusal else b"") + _event(b"[DONE]")

    def choice(self, index: int, chunks: Sequence[Chunk], *, is_first: bool) -> Json:
        """The next chunks of one choice."""
        completion = chunks[-1].completion
        choice = {"index": index, "finish_reason": completion and completion.finish_reason}
        if self.body.return_token_ids:
            choice["token_ids"] = [chunk.token_id for chunk in chunks]  # type: ignore[assignment]
        return choice | self._fields(index, chunks, is_first)

    @abstractmethod
    def _fields(self, index: int, chunks: Sequence[Chunk], is_first: bool) -> Json: ...

    def _usage(self) -> Json:
        requests, num_predicted = self._order.requests, self._order.num_predicted
        firsts = [request.stats for request in requests[:: self.body.n]]  # a prompt counts once
        num_written = sum(request.stats.new_tokens for request in requests) if self.body.token_limit != 0 else 0
        num_accepted = sum(num_followed(self._order.prediction, each.output) for each in requests if num_predicted)
        return _counts(sum(stats.prompt_tokens for stats in firsts), num_written) | {
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": num_accepted,
                "rejected_prediction_tokens": num_predicted * len(requests) - num_accepted,
            },
        }


class ChatReplies(Replies):
    _id_prefix, _objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: ChatBody, order: Order, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, order, model_name, tokenizer)
        self._num_calls = [0] * len(order.requests)

    def _fields(self, index: int, chunks: Sequence[Chunk], is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        content = "".join(chunk.content for chunk in chunks)
        if reasoning := "".join(chunk.reasoning for chunk in chunks):
            message["reasoning_content"] = reasoning
        for call in (call for chunk in chunks for call in chunk.tool_calls):
            function = {"name": call.name, "arguments": call.arguments}
            entry: Json = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(
                entry | ({"index": self._num_calls[index]} if self.body.stream else {})
            )
            self._num_calls[index] += 1
        if content or is_first:
            message["content"] = content or (None if "tool_calls" in message else "")

        logprobs = [
            self._entry(chunk.logprob) | {"top_logprobs": [self._entry(each) for each in chunk.logprob.top]}
            for chunk in chunks
            if chunk.logprob is not None
        ]
        return {
            "delta" if self.body.stream else "message": message,
            "logprobs": {"content": logprobs, "refusal": None} if logprobs else None,
        }

    def _entry(self, logprob: Logprob) -> Json:
        data = self._tokenizer.vocabulary.token_bytes(logprob.token_id) or logprob.text.encode()
        return {"token": logprob.text, "logprob": finite(logprob), "bytes": list(data)}


class CompletionReplies(Replies):
    _id_prefix, _objects = "cmpl", ("text_completion", "text_completion")
    body: CompletionBody

    def __init__(self, body: CompletionBody, order: Order, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, order, model_name, tokenizer)
        self._tables: dict[int, LogprobTable] = {}

    def _fields(self, index: int, chunks: Sequence[Chunk], is_first: bool) -> Json:
        fields: Json = {}
        is_last = chunks[-1].completion is not None
        if self.body.token_limit == 0:
            chunks, fields = [], {"finish_reason": "length"} | ({"token_ids": []} if self.body.return_token_ids else {})
        echoed = self._prompt_text(index) if is_first and self.body.echo else ""
        text = "".join(chunk.text for chunk in chunks)
        if self.body.logprobs is None:
            return fields | {"text": echoed + text, "logprobs": None}

        if is_first:
            self._tables[index] = self._new_table(index, echoed)
        return fields | {"text": echoed + text, "logprobs": self._tables[index].next_part(chunks, is_last=is_last)}

    def _new_table(self, index: int, echoed: str) -> LogprobTable:
        prompt, request = self._order.prompts[index], self._order.requests[index]
        prompt_ids = request.tokens[: request.stats.prompt_tokens]
        table = LogprobTable(DecodedOffsets(self._tokenizer, prompt_ids, len(echoed)), len(echoed))
        if self.body.echo:
            if isinstance(prompt, str):
                offsets = encoded_offsets(prompt, self._tokenizer, add_special_tokens=self.body.add_special_tokens)
            else:
                finder = DecodedOffsets(self._tokenizer, [], 0)
                offsets = [offset for token in prompt_ids for offset in finder.push(token)] + finder.flush()
            table.add_prompt(self._tokenizer.token_text(prompt_ids[0]), request.prompt_logprobs or [], offsets)
        return table

    def _prompt_text(self, index: int) -> str:
        prompt, request = self._order.prompts[index], self._order.requests[index]
        if isinstance(prompt, str):
            return prompt
        stream = TextStream(self._tokenizer, [], [], continues_prompt=False)
        return "".join(map(stream.push, request.tokens[: request.stats.prompt_tokens])) + stream.flush()


def _counts(num_read: int, num_written: int) -> Json:
    return {"prompt_tokens": num_read, "completion_tokens": num_written, "total_tokens": num_read + num_written}


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
