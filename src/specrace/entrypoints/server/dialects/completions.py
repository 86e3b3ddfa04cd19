"""The replies of /v1/chat/completions and /v1/completions. A whole one is made by the same code as a stream's piece.

Among a completion's log-probabilities, a token's `text_offset` is the index of the character that holds its first byte,
so the tokens that share a character share an offset. A token that adds no text, such as EOS, has the offset of whatever
follows it.
"""

import codecs
import secrets
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from specrace.entrypoints.server.dialects.chat import custom_names
from specrace.entrypoints.server.dialects.entries import custom_input
from specrace.entrypoints.server.preparation import PreparedRequest
from specrace.entrypoints.server.protocol import ChatBody, CompletionBody, Json, ScoredBody
from specrace.entrypoints.server.replies import Framing, Replies, finite, receipt_field, server_sent_event
from specrace.entrypoints.server.traces import trace_of
from specrace.outputs import Chunk, Logprob, ToolCall
from specrace.speculation.drafters.prediction import Place, Prediction
from specrace.tokenizer import TextStream, Tokenizer


def _ranked(own: Logprob, num_top: int) -> Json:
    """Return a position of vLLM's `prompt_logprobs`."""
    ranks = {own.token_id: own.rank} | {top.token_id: rank for rank, top in enumerate(own.top, 1)}
    return {
        str(token.token_id): {"logprob": finite(token), "rank": ranks[token.token_id], "decoded_token": token.text}
        for token in (own, *own.top[:num_top])
    }


def _encoded_offsets(text: str, tokenizer: Tokenizer, *, add_special_tokens: bool) -> list[int]:
    """Return the offsets of the tokens that `text` is encoded to. Decoding them need not give the text back."""
    offsets, previous_end = [], 0
    for (start, end), is_inserted in tokenizer.spans(text, add_special_tokens=add_special_tokens):
        # An inserted token such as BOS has no span, and some tokenizers leave leading spaces out of a token's span.
        follows_on = is_inserted or (start > previous_end and not text[previous_end:start].strip(" "))
        offsets.append(previous_end if follows_on else start)
        previous_end = max(previous_end, end)
    return offsets


class _DecodedOffsets:
    """Finds, one token at a time, the offsets of tokens in the text that they decode to after `previous_ids`."""

    def __init__(self, tokenizer: Tokenizer, previous_ids: Sequence[int], start: int, *, skips_special: bool) -> None:
        """The text begins at index `start`."""
        self._vocabulary = tokenizer.vocabulary
        self._stream = TextStream(tokenizer, previous_ids, [], continues_prompt=True, skips_special=skips_special)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._num_chars = start
        self._waiting: list[bytes] = []  # The bytes of each token whose offset depends on later tokens.

    def push(self, token_id: int) -> list[int]:
        """Return the offsets that this token settles: its own and those of waiting tokens, or none yet."""
        token = self._stream.shown_token(token_id)
        data = self._vocabulary.token_bytes(token_id, skip_special=self._stream.skips_special) or b""
        piece = self._stream.push(token_id)
        if token is None or self._vocabulary.fallback_byte(token) is not None:
            self._waiting.append(data)
            return []
        if self._vocabulary.is_byte_level and data.isascii() and len(piece) == len(data):
            num_before = 0  # No character was unfinished, or it would have added one. This case is only for speed.
        elif self._vocabulary.is_byte_level:
            # The token's first byte either completes the last character that it yields, or starts an unfinished one.
            num_complete = len(self._utf8.decode(data[:1]))
            num_before = num_complete if self._utf8.getstate()[0] else num_complete - 1
            self._utf8.decode(data[1:])
        else:
            num_before = max(len(piece) - len(data.decode()), 0)  # The waiting byte tokens' characters.
        offsets = [*self._settle(num_before), self._num_chars + num_before]
        self._num_chars += len(piece)
        return offsets

    def flush(self) -> list[int]:
        """Return the offsets of the tokens that still wait at the end of the text."""
        return self._settle(len(self._stream.flush()))

    def _settle(self, num_chars: int) -> list[int]:
        """Return the offsets of the waiting tokens, which together gave this many characters."""
        run, self._waiting = self._waiting, []
        data = b"".join(run)
        try:
            num_dropped = len(data.decode()) - num_chars  # SentencePiece drops the space that starts a text.
            num_begun = accumulate(int(byte & 0xC0 != 0x80) for byte in data)  # Continuation bytes begin nothing.
            char_of_byte = [max(count - 1 - num_dropped, 0) for count in num_begun]
        except UnicodeDecodeError:  # Each byte of the run then decodes to U+FFFD.
            char_of_byte = list(range(len(data)))
        char_of_byte.append(num_chars)
        starts = list(accumulate(map(len, run), initial=0))[:-1]
        return [self._num_chars + char_of_byte[start] for start in starts]


class _LogprobTable:
    """Builds the `logprobs` of one choice, in parts that add up to the same table however a stream cuts them.

    A token's row waits until the text has reached its offset. Until then, a stop string may still cut the text short.
    """

    def __init__(self, finder: _DecodedOffsets, num_chars: int, name: Callable[[Logprob], str], num_top: int) -> None:
        self._finder, self._name, self._num_top = finder, name, num_top
        self._num_chars = num_chars  # The client has been sent this much text.
        self._rows: deque[tuple[str, Logprob | None]] = deque()
        self._offsets: deque[int] = deque()  # The last rows may have none yet.

    def add_prompt(self, first_token: str, logprobs: Sequence[Logprob], offsets: Sequence[int]) -> None:
        """A text's first token has no probability."""
        self._rows.extend([(first_token, None), *((self._name(logprob), logprob) for logprob in logprobs)])
        self._offsets.extend(offsets)

    def next_part(self, chunks: Sequence[Chunk], *, is_last: bool) -> Json:
        for chunk in chunks:
            assert chunk.logprob is not None
            self._rows.append((self._name(chunk.logprob), chunk.logprob))
            self._offsets.extend(self._finder.push(chunk.token_id))
            self._num_chars += len(chunk.text)
        if is_last:
            self._offsets.extend(self._finder.flush())
        offsets = []
        while self._offsets and (is_last or self._offsets[0] <= self._num_chars):
            offsets.append(min(self._offsets.popleft(), self._num_chars))
        rows = [self._rows.popleft() for _ in offsets]
        return {
            "tokens": [token for token, _ in rows],
            "token_logprobs": [own and finite(own) for _, own in rows],
            # Tokens that are parts of characters have the same text. The likeliest comes last, and so is kept.
            "top_logprobs": [
                own and {self._name(top): finite(top) for top in (own, *own.top[: self._num_top][::-1])}
                for _, own in rows
            ],
            "text_offset": offsets,
        }


class _ChoiceReplies(Replies):
    body: ScoredBody
    _id_prefix: str
    _objects: tuple[str, str]  # The "object" of a whole response, and that of a piece of a stream.

    def __init__(self, prepared: PreparedRequest, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(prepared, tokenizer, Framing(end_mark=b"data: [DONE]\n\n"))
        self._num_streamed = [0] * len(prepared.requests)  # The counts and the tables are by choice.
        self._num_calls = [0] * len(prepared.requests)
        self._tables: dict[int, _LogprobTable] = {}
        self._head: Json = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "object": self._objects[self.body.stream],
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": prepared.fingerprint,
            "seed": prepared.requests[0].params.seed,
        }

    def whole(self, chunks_by_choice: Sequence[Sequence[Chunk]]) -> Json:
        choices = [self._choice(index, chunks, is_first=True) for index, chunks in enumerate(chunks_by_choice)]
        return self._head | {"choices": choices, "usage": self._usage()} | self._beside_choices()

    def events(self, index: int, chunks: Sequence[Chunk], *, is_first: bool) -> bytes:
        options = self.body.stream_options
        piece = self._head | {"choices": [self._choice(index, chunks, is_first=is_first)]}
        if is_first and not any(self._num_streamed):
            piece |= self._beside_choices(index)
        self._num_streamed[index] += len(chunks) if self.body.token_limit != 0 else 0
        if options.include_usage:
            counts = _counts(self._prepared.requests[index].stats.prompt_tokens, self._num_streamed[index])
            piece["usage"] = counts if options.continuous_usage_stats else None
        return server_sent_event(piece, is_large=is_first)

    def closing_events(self) -> bytes:
        if not self.body.stream_options.include_usage:
            return b""
        return server_sent_event(self._head | {"choices": [], "usage": self._usage()})

    def _choice(self, index: int, chunks: Sequence[Chunk], *, is_first: bool) -> Json:
        completion = chunks[-1].completion
        choice: Json = {"index": index, "finish_reason": completion and completion.finish_reason}
        if self.body.return_token_ids:
            choice["token_ids"] = [chunk.token_id for chunk in chunks]
        if self.body.trace:
            request = self._prepared.requests[index]
            choice["trace"] = trace_of(request, chunks, self._num_streamed[index], self._tokenizer)
        return choice | receipt_field(completion) | self._fields(index, chunks, is_first)

    @abstractmethod
    def _fields(self, index: int, chunks: Sequence[Chunk], is_first: bool) -> Json: ...

    def _beside_choices(self, index: int = 0) -> Json:
        """As in vLLM, a chat tells of its prompt once, and a completion does so in each choice."""
        return self._about_prompt(index) if isinstance(self.body, ChatBody) else {}

    def _about_prompt(self, index: int) -> Json:
        request, fields = self._prepared.requests[index], dict[str, object]()
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = request.tokens[: request.stats.prompt_tokens]
        if (num_top := self.body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = [None, *(_ranked(own, num_top) for own in request.prompt_logprobs or ())]
        return fields

    def _name(self, logprob: Logprob) -> str:
        return f"token_id:{logprob.token_id}" if self.body.return_tokens_as_token_ids else logprob.text

    def _usage(self) -> Json:
        _, _, requests, num_predicted, prediction, _ = self._prepared
        firsts = [request.stats for request in requests[:: self.body.n]]  # A prompt counts once.
        num_new = sum(request.stats.new_tokens for request in requests) if self.body.token_limit != 0 else 0
        num_accepted = sum(_num_followed(prediction, request.output) for request in requests if num_predicted)
        return _counts(sum(stats.prompt_tokens for stats in firsts), num_new) | {
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": num_accepted,
                "rejected_prediction_tokens": num_predicted * len(requests) - num_accepted,
            },
        }


class _ChatReplies(_ChoiceReplies):
    _id_prefix, _objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    body: ChatBody

    def _fields(self, index: int, chunks: Sequence[Chunk], is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        content = "".join(chunk.content for chunk in chunks)
        if reasoning := "".join(chunk.reasoning for chunk in chunks):
            message["reasoning_content"] = reasoning
        for call in (call for chunk in chunks for call in chunk.tool_calls):
            entry = {"id": f"call_{secrets.token_hex(12)}"} | self._call(call)
            message.setdefault("tool_calls", []).append(
                entry | ({"index": self._num_calls[index]} if self.body.stream else {})
            )
            self._num_calls[index] += 1
        if content or is_first:
            message["content"] = content or (None if "tool_calls" in message else "")

        num_top = self.body.top_logprobs or 0
        logprobs = [
            self._entry(chunk.logprob) | {"top_logprobs": list(map(self._entry, chunk.logprob.top[:num_top]))}
            for chunk in chunks
            if chunk.logprob is not None and self.body.logprobs
        ]
        return {
            "delta" if self.body.stream else "message": message,
            "logprobs": {"content": logprobs, "refusal": None} if logprobs else None,
        }

    def _call(self, call: ToolCall) -> Json:
        if call.name in custom_names(self.body):
            return {"type": "custom", "custom": {"name": call.name, "input": custom_input(call.arguments)}}
        return {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _entry(self, logprob: Logprob) -> Json:
        return self._logprob_entry(logprob) | {"token": self._name(logprob)}


class _CompletionReplies(_ChoiceReplies):
    _id_prefix, _objects = "cmpl", ("text_completion", "text_completion")
    body: CompletionBody

    def _fields(self, index: int, chunks: Sequence[Chunk], is_first: bool) -> Json:
        fields: Json = {}
        is_last = chunks[-1].completion is not None
        if self.body.token_limit == 0:
            chunks, fields = [], {"finish_reason": "length"} | ({"token_ids": []} if self.body.return_token_ids else {})
        fields |= self._about_prompt(index) if is_first else {}
        echoed = self._prompt_text(index) if is_first and self.body.echo else ""
        text = "".join(chunk.text for chunk in chunks)
        if self.body.logprobs is None:
            return fields | {"text": echoed + text, "logprobs": None}

        if is_first:
            self._tables[index] = self._new_table(index, echoed)
        return fields | {"text": echoed + text, "logprobs": self._tables[index].next_part(chunks, is_last=is_last)}

    def _new_table(self, index: int, echoed: str) -> _LogprobTable:
        prompt, request = self._prepared.prompts[index // self.body.n], self._prepared.requests[index]
        prompt_ids = request.tokens[: request.stats.prompt_tokens]
        new_finder = partial(_DecodedOffsets, self._tokenizer, skips_special=request.params.skip_special_tokens)
        table = _LogprobTable(new_finder(prompt_ids, len(echoed)), len(echoed), self._name, self.body.logprobs or 0)
        if self.body.echo:
            if isinstance(prompt, str):
                offsets = _encoded_offsets(prompt, self._tokenizer, add_special_tokens=self.body.add_special_tokens)
            else:
                finder = new_finder([], 0)
                offsets = [offset for token in prompt_ids for offset in finder.push(token)] + finder.flush()
            first = Logprob(token_id=prompt_ids[0], text=self._tokenizer.token_text(prompt_ids[0]), logprob=0)
            table.add_prompt(self._name(first), request.prompt_logprobs or [], offsets)
        return table

    def _prompt_text(self, index: int) -> str:
        prompt, request = self._prepared.prompts[index // self.body.n], self._prepared.requests[index]
        if isinstance(prompt, str):
            return prompt
        stream = TextStream(
            self._tokenizer, [], [], continues_prompt=False, skips_special=request.params.skip_special_tokens
        )
        return "".join(map(stream.push, request.tokens[: request.stats.prompt_tokens])) + stream.flush()


def replies_for(prepared: PreparedRequest, model_name: str, tokenizer: Tokenizer) -> Replies:
    kind = _ChatReplies if isinstance(prepared.body, ChatBody) else _CompletionReplies
    return kind(prepared, model_name, tokenizer)


def _counts(num_prompt: int, num_new: int) -> Json:
    return {"prompt_tokens": num_prompt, "completion_tokens": num_new, "total_tokens": num_prompt + num_new}


def _num_followed(prediction: Prediction, output: Sequence[int]) -> int:
    """Count the predicted tokens that appear in the output, in runs of two or more, or at its start.

    The count depends on the text alone, so it is as reproducible as the text.
    """
    followed, place = set[int](), Place()
    for end, token in enumerate(output, 1):
        if prediction.next_token(place) == token:
            followed.update(range(max(place.cursor - min(place.run, 8), 0), place.cursor + 1))
        place = prediction.advance(place, tuple(output[max(end - 8, 0) : end]))
    return len(followed)
