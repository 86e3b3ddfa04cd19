"""Sending a job's replies, whole or as server-sent events, for as long as the client is there to take them."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specrace.results import Chunk
from specrace.server import limits
from specrace.server.errors import encoded, refusal_for
from specrace.server.replies import Replies
from specrace.server.worker import Job, Worker

_EVENT_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_PIECE_BYTES = 2**16


class Delivery(Response):
    def __init__(self, worker: Worker, job: Job, replies: Replies) -> None:
        super().__init__()
        self._worker = worker
        self._job = job
        self._replies = replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._worker.submit(self._job)
        sending = asyncio.create_task((self._stream if self._replies.body.stream else self._send_whole)(send))
        # With the body read, the next message is the disconnect. It comes even while nothing is being sent.
        listening = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._worker.cancel(self._job)
            sending.cancel()
            listening.cancel()
        if sending.done():
            with suppress(OSError):  # the client has left, or has stopped reading
                sending.result()

    async def _send_whole(self, send: Send) -> None:
        by_choice: list[list[Chunk]] = [[] for _ in self._job.requests]

        def body() -> bytes:
            return encoded(self._replies.whole(by_choice))

        try:
            async for index, chunks in self._steps():
                by_choice[index] += chunks
            status, data = 200, await run_in_threadpool(body)  # with log-probabilities, it may run to megabytes
        except Exception as error:
            refusal = refusal_for(error)
            status, data = refusal.status, encoded(refusal.body)
        await _start(send, status, {"content-type": "application/json", "content-length": str(len(data))})
        await _write(send, data, is_last=True)

    async def _stream(self, send: Send) -> None:
        await _start(send, 200, _EVENT_HEADERS)
        async for data in self._events():
            await _write(send, b"data: " + data + b"\n\n")
        await _write(send, b"data: [DONE]\n\n", is_last=True)

    async def _events(self) -> AsyncIterator[bytes]:
        begun = set[int]()
        try:
            async for index, chunks in self._steps():
                yield encoded(
                    self._replies.response([self._replies.choice(index, chunks, is_first=index not in begun)])
                )
                begun.add(index)
            if self._replies.body.stream_options.include_usage:
                yield encoded(await run_in_threadpool(self._replies.response, [], is_last=True))
        except Exception as error:  # too late for a status code
            yield encoded(refusal_for(error).body)

    async def _steps(self) -> AsyncIterator[tuple[int, list[Chunk]]]:
        num_unfinished = len(self._job.requests)
        while num_unfinished:
            event = await self._job.events.get()
            if isinstance(event, Exception):
                raise event
            num_unfinished -= event[1][-1].completion is not None
            yield event


async def _start(send: Send, status: int, headers: Mapping[str, str]) -> None:
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": pairs})


async def _write(send: Send, data: bytes, *, is_last: bool = False) -> None:
    for start in range(0, len(data), _PIECE_BYTES):
        has_more = not is_last or start + _PIECE_BYTES < len(data)
        async with asyncio.timeout(limits.SILENCE_S):
            await send(
                {"type": "http.response.body", "body": data[start : start + _PIECE_BYTES], "more_body": has_more}
            )
