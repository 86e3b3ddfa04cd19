"""The engine's chunks in OpenAI's shapes. A whole reply is made by the same code as a piece of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from specrace.results import Chunk, Logprob
from specrace.server.bodies import Body, ChatBody, CompletionBody
from specrace.server.orders import Order
from specrace.server.predictions import num_followed
from specrace.text import TextStream, Tokenizer

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Replies(ABC):
    _id_prefix: str
    _objects: tuple[str, str]  # of a whole response, and of a piece

    def __init__(self, body: Body, order: Order, model_name: str, tokenizer: Tokenizer) -> None:
        self.body = body
        self._order = order
        self._tokenizer = tokenizer
        self._head = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "object": self._objects[body.stream],
            "created": int(time.time()),
            "model": model_name,
            "seed": order.seed,
        }

    def whole(self, chunks_by_choice: Sequence[Sequence[Chunk]]) -> Json:
        """The response to a body without `stream`, from all the chunks of each of the order's requests."""
        choices = [self.choice(index, chunks, is_first=True) for index, chunks in enumerate(chunks_by_choice)]
        return self.response(choices, is_last=True)

    def response(self, choices: list[Json], *, is_last: bool = False) -> Json:
        has_usage = not self.body.stream or self.body.stream_options.include_usage
        return self._head | {"choices": choices} | ({"usage": self._usage() if is_last else None} if has_usage else {})

    def choice(self, index: int, chunks: Sequence[Chunk], *, is_first: bool) -> Json:
        """The next chunks of one choice."""
        completion = chunks[-1].completion
        choice = {"index": index, "finish_reason": completion and completion.finish_reason}
        if self.body.return_token_ids:
            choice["token_ids"] = [chunk.token_id for chunk in chunks]  # type: ignore[assignment]
        return choice | self._fields(index, chunks, is_first)

    @abstractmethod
    def _fields(self, index: int, chunks: Sequence[Chunk], is_first: bool) -> Json: ...

    def _num_written(self) -> int:
        return sum(request.stats.new_tokens for request in self._order.requests)

    def _usage(self) -> Json:
        requests, num_predicted = self._order.requests, self._order.num_predicted
        firsts = [request.stats for request in requests[:: self.body.n]]  # a prompt counts once
        num_read, num_written = sum(stats.prompt_tokens for stats in firsts), self._num_written()
        num_accepted = sum(num_followed(self._order.prediction, each.output) for each in requests if num_predicted)
        return {
            "prompt_tokens": num_read,
            "completion_tokens": num_written,
            "total_tokens": num_read + num_written,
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
        return {"token": logprob.text, "logprob": _finite(logprob), "bytes": list(data)}


class CompletionReplies(Replies):
    _id_prefix, _objects = "cmpl", ("text_completion", "text_completion")
    body: CompletionBody

    def __init__(self, body: CompletionBody, order: Order, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, order, model_name, tokenizer)
        self._offsets = [0] * len(order.requests)

    def _fields(self, index: int, chunks: Sequence[Chunk], is_first: bool) -> Json:
        fields: Json = {}
        if self.body.max_tokens == 0:
            chunks, fields = [], {"finish_reason": "length"} | ({"token_ids": []} if self.body.return_token_ids else {})
        text, logprobs = "".join(chunk.text for chunk in chunks), [chunk.logprob for chunk in chunks]
        request = self._order.requests[index]
        if is_first and self.body.echo:
            text = self._prompt_text(index) + text
            logprobs = [None, *(request.prompt_logprobs or []), *logprobs]
        if self.body.logprobs is None:
            return fields | {"text": text, "logprobs": None}

        # A text's first token has no probability.
        tokens = [self._tokenizer.token_text(request.tokens[0]) if each is None else each.text for each in logprobs]
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        table = {
            "tokens": tokens,
            "token_logprobs": [each and _finite(each) for each in logprobs],
            # Parts of characters all read alike. The likeliest of them comes last, and so stays.
            "top_logprobs": [each and {top.text: _finite(top) for top in (each, *each.top[::-1])} for each in logprobs],
            "text_offset": offsets,
        }
        return fields | {"text": text, "logprobs": table}

    def _num_written(self) -> int:
        return super()._num_written() if self.body.max_tokens else 0

    def _prompt_text(self, index: int) -> str:
        prompt, request = self._order.prompts[index], self._order.requests[index]
        if isinstance(prompt, str):
            return prompt
        stream = TextStream(self._tokenizer, [], [], continues_prompt=False)
        return "".join(map(stream.push, request.tokens[: request.stats.prompt_tokens])) + stream.flush()


def _finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _LEAST_LOGPROB)
