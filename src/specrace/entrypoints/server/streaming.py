"""Sends a job's replies, whole or as a stream of events, for as long as the client is there to take them.

One task encodes the replies into a send buffer as the engine writes them, and another sends from it at the client's
pace. So once the engine is done, a slow client holds only bytes, and one limit bounds those of all clients together.
The same limit covers what a response holds while it is being made.
"""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specrace.entrypoints.server.api_errors import JSON_ENCODER, ApiError, api_error_for
from specrace.entrypoints.server.middleware import DrainDeadline
from specrace.entrypoints.server.preparation import PreparedRequest
from specrace.entrypoints.server.protocol import CompletionBody, ScoredBody
from specrace.entrypoints.server.replies import Replies, encode_large
from specrace.entrypoints.server.worker import Job, Worker
from specrace.outputs import Chunk

_PIECE_BYTES = 2**15  # A client must take one piece within the time-out.
_KEEP_ALIVE_S = 10  # A long prompt or tool call can take minutes, and agents give up on a silent stream.
_EVENT_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}

# A response that is being made takes several times the size of its JSON, for the engine's results and their encoding.
# The figures were measured with tracemalloc on SmolLM2.
_TOKEN_BYTES = 300
_ECHOED_TOKEN_BYTES = 30
_LOGPROB_BYTES = 350  # A token has one of these for each alternative, and two for itself.
_CHAT_LOGPROB_BYTES = 700  # A chat lists each alternative as an object, with its bytes.
_TRACED_TOKEN_BYTES = 3000
_SMALL_BYTES = 4 * 2**20  # A response that holds less is encoded in one call, which takes a few milliseconds.


class ReplySize(NamedTuple):
    before_work: int  # The prompts that are echoed or scored take this much.
    per_token: int  # Each new token adds this much.
    least: int  # The response cannot be had with less.


def reply_size(prepared: PreparedRequest) -> ReplySize:
    body, choices = prepared.body, prepared.requests
    params, is_completion = choices[0].params, isinstance(body, CompletionBody)
    entry_bytes = _LOGPROB_BYTES if is_completion else _CHAT_LOGPROB_BYTES
    logprob_bytes = 0 if params.logprobs is None else (params.logprobs + 2) * entry_bytes
    per_token = _TOKEN_BYTES + logprob_bytes + _TRACED_TOKEN_BYTES * body.trace
    echoes = isinstance(body, CompletionBody) and body.echo
    per_prompt_token = echoes * (_ECHOED_TOKEN_BYTES + logprob_bytes)
    per_prompt_token += (body.return_token_ids + body.receipt) * _ECHOED_TOKEN_BYTES
    if isinstance(body, ScoredBody) and body.prompt_logprobs is not None:
        per_prompt_token += ((params.logprobs or 0) + 2) * _CHAT_LOGPROB_BYTES
    before_work = per_prompt_token * sum(choice.stats.prompt_tokens for choice in choices)
    if (receipt := choices[0].receipt) is not None:  # Each choice's has the tools and the grammar.
        before_work += len(choices) * len(JSON_ENCODER.encode(receipt["settings"]))
    # A stream is of use to its client however far it gets, so only a whole response must fit to its end.
    may_stop = not params.ignore_eos or params.stop or params.stop_token_ids or params.response_format or params.tools
    num_certain = sum(min(choice.num_tokens_left, params.min_tokens if may_stop else 2**63) for choice in choices)
    return ReplySize(before_work, per_token, before_work + (0 if body.stream else per_token * num_certain))


class SendBuffers:
    """Counts the memory of all responses. When it exceeds the limit, the largest response is given up."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self.non_empty: set[_SendBuffer] = set()

    @property
    def num_unread(self) -> int:
        return sum(buffer.num_unread for buffer in self.non_empty)

    def check_fits(self, size: ReplySize) -> None:
        """Refuse a response that is known to be too large, before any work is done for it."""
        if size.least > self.max_bytes:
            cause = f"the response would take {size.least / 1e6:.0f} MB, and --buffer-mb is {self.max_bytes / 1e6:.0f}"
            raise ApiError(400, f"{cause}; ask for fewer prompts, tokens or logprobs at once", code="reply_too_large")
        if size.before_work and self.num_bytes + size.before_work > self.max_bytes:
            raise ApiError.busy("other responses have taken the memory that this one needs")


class _SendBuffer:
    """Holds the unsent part of one response."""

    def __init__(self, all_buffers: SendBuffers, on_overflow: Callable[[], None]) -> None:
        """`on_overflow` is called if this response must be given up, and must clear the buffer."""
        self.num_unread = 0
        self.num_held = 0  # The response holds this much beside the buffer, until it has been made.
        self.closed = asyncio.Event()
        self.last_put_s = time.monotonic()
        self._on_overflow = on_overflow
        self._all = all_buffers
        self._pieces = asyncio.Queue[bytes]()

    @property
    def num_bytes(self) -> int:
        return self.num_unread + self.num_held

    def put(self, data: bytes) -> None:
        """Add data, unless the response has ended."""
        if data and not self.closed.is_set():
            self.last_put_s = time.monotonic()
            self._append(data)
            self._keep_within_limit()

    def hold(self, num_bytes: int) -> None:
        """Count more memory for the making of the response, unless it has ended."""
        if not self.closed.is_set():
            self._count(held=num_bytes)
            self._keep_within_limit()

    def release(self) -> None:
        self._count(held=-self.num_held)

    def close(self, last_data: bytes = b"") -> None:
        """End the response. `last_data` is a short ending, which may exceed the limit."""
        self.release()
        self._append(last_data)
        self._pieces.put_nowait(b"")  # The empty piece wakes a sender that has taken all the others.
        self.closed.set()

    def clear(self) -> None:
        while not self._pieces.empty():
            self._pieces.get_nowait()
        self._count(unread=-self.num_unread, held=-self.num_held)

    async def take(self) -> bytes:
        """Wait for the next piece. It is empty if the response has ended."""
        piece = await self._pieces.get()
        self._count(unread=-len(piece))
        return piece

    def _append(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            self._pieces.put_nowait(data[start : start + _PIECE_BYTES])
        self._count(unread=len(data))

    def _keep_within_limit(self) -> None:
        # The largest buffer holds at least what was just added, so giving up one is enough.
        if self._all.num_bytes > self._all.max_bytes:
            max(self._all.non_empty, key=lambda buffer: buffer.num_bytes)._on_overflow()

    def _count(self, *, unread: int = 0, held: int = 0) -> None:
        self.num_unread += unread
        self.num_held += held
        self._all.num_bytes += unread + held
        (self._all.non_empty.add if self.num_bytes else self._all.non_empty.discard)(self)


class StreamingResponse(Response):
    """Runs a job and sends its replies. If the client leaves, the rest of the job is cancelled."""

    def __init__(
        self, worker: Worker, job: Job, replies: Replies, size: ReplySize, buffers: SendBuffers, deadline: DrainDeadline
    ) -> None:
        super().__init__()
        self._worker = worker
        self._unstarted = [(job, replies)]  # The encoding task takes these, so that they are freed when it ends.
        self._size = size
        self._deadline = deadline
        self._buffer = _SendBuffer(buffers, self._overflow)
        self._framing = replies.framing
        self._is_stream = replies.body.stream
        self._is_mid_message = False  # If so, the client has only a part of an event, or of a whole response.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raise ConnectionAbortedError if the response cannot be ended in a way that the client would understand."""
        self._encoding = self._start(*self._unstarted.pop())
        self._sending = asyncio.create_task(self._send(send))
        self._buffer.hold(self._size.before_work)
        # With the body read, the next message is the disconnect. It comes even while nothing is being sent.
        listening = asyncio.ensure_future(receive())
        try:
            async with self._deadline.enforced():
                await asyncio.wait([self._sending, listening], return_when=asyncio.FIRST_COMPLETED)
        except ApiError as error:
            if self._is_mid_message:  # The rest of that message gets a moment to arrive.
                self._encoding.cancel()
                self._end(error)
            else:
                self._cut_short(error)
            await asyncio.wait([self._sending, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (self._encoding, self._sending, listening):
                task.cancel()
            self._buffer.clear()
        if self._sending.cancelled():
            raise ConnectionAbortedError
        if self._sending.done():
            self._sending.result()

    def _start(self, job: Job, replies: Replies) -> asyncio.Task[None]:
        self._worker.submit(job)
        task = asyncio.create_task(self._encode(job, replies))
        task.add_done_callback(lambda _: self._worker.end(job))
        return task

    async def _encode(self, job: Job, replies: Replies) -> None:
        try:
            await (self._encode_stream if self._is_stream else self._encode_whole)(job, replies)
        except Exception as error:
            self._end(api_error_for(error))
        except asyncio.CancelledError:
            pass  # A cancelled task would keep its traceback, and with that the job.
        else:
            self._end(None)

    async def _encode_whole(self, job: Job, replies: Replies) -> None:
        by_choice: list[list[Chunk]] = [[] for _ in job.requests]
        async for index, chunks in job.steps():
            by_choice[index] += chunks
            self._buffer.hold(self._size.per_token * len(chunks))
        encode = (
            encode_large if self._buffer.num_held > _SMALL_BYTES else lambda json: JSON_ENCODER.encode(json).encode()
        )
        data = await asyncio.to_thread(lambda: encode(replies.whole(by_choice)))
        self._buffer.release()
        self._buffer.put(data)

    async def _encode_stream(self, job: Job, replies: Replies) -> None:
        begun = set[int]()
        self._buffer.put(await asyncio.to_thread(replies.opening_events))
        async for index, chunks in job.steps(wake_after_s=1):
            self._buffer.hold(self._size.per_token * len(chunks))
            if not chunks:
                events = b""
            elif index in begun:
                events = replies.events(index, chunks, is_first=False)
            else:  # The first event may echo and score a long prompt.
                begun.add(index)
                events = await asyncio.to_thread(replies.events, index, chunks, is_first=True)
            if events or time.monotonic() - self._buffer.last_put_s >= _KEEP_ALIVE_S:
                self._buffer.put(events or self._framing.keep_alive())
        self._buffer.put(await asyncio.to_thread(replies.closing_events))

    def _end(self, error: ApiError | None) -> None:
        if not self._buffer.closed.is_set():
            self._close(error)

    def _close(self, error: ApiError | None) -> None:
        if self._is_stream:  # The status code has already been sent.
            self._buffer.close((self._framing.failure(error) if error else b"") + self._framing.end_mark)
        elif error is None:
            self._buffer.close()
        else:
            self.status_code = error.status
            self._buffer.close(encode_large(self._framing.error_body(error)))

    def _overflow(self) -> None:
        message = "the server's memory for replies is full, and this was the largest; read faster, or ask for less"
        self._cut_short(ApiError(503, message, code="buffer_full"))

    def _cut_short(self, error: ApiError) -> None:
        """Replace all that is unsent with an error, or give up the connection if it would land inside a message."""
        self._encoding.cancel()
        self._buffer.clear()
        if self._is_mid_message:
            self._buffer.close()
            self._sending.cancel()
        else:
            self._close(error)

    async def _send(self, send: Send) -> None:
        buffer, headers = self._buffer, {"content-type": self._framing.content_type, **_EVENT_HEADERS}
        if not self._is_stream:
            await buffer.closed.wait()
            headers = {"content-type": "application/json", "content-length": str(buffer.num_unread)}
            self._is_mid_message = True
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": self.status_code, "headers": pairs})
        has_more = True
        while has_more:
            piece = await buffer.take()
            self._is_mid_message = not piece.endswith(self._framing.event_end)
            has_more = buffer.num_unread > 0 or not buffer.closed.is_set()
            await send({"type": "http.response.body", "body": piece, "more_body": has_more})
