"""Sending a job's replies, whole or as server-sent events, for as long as the client is there to take them.

One task encodes the replies into an outbox as the engine writes them, and another sends from it at the client's pace.
So once the engine is done, all that a slow reader holds is bytes, which are counted.
"""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specrace.entrypoints.server.drain import DrainDeadline
from specrace.entrypoints.server.encoding import encoded, encoded_in_steps
from specrace.entrypoints.server.errors import ApiError, api_error_for
from specrace.entrypoints.server.outbox import Backlog, Outbox
from specrace.entrypoints.server.replies import Replies
from specrace.entrypoints.server.worker import Job, Worker
from specrace.outputs import Chunk

_EVENT_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


class Delivery(Response):
    def __init__(self, worker: Worker, job: Job, replies: Replies, backlog: Backlog, deadline: DrainDeadline) -> None:
        super().__init__()
        self._worker = worker
        self._unstarted = [(job, replies)]  # handed over to the encoding task, so that they are freed when it ends
        self._deadline = deadline
        self._outbox = Outbox(backlog, self._overflow)
        self._is_stream = replies.body.stream
        self._stream_ending = replies.stream_ending
        self._is_mid_message = False  # whether the client has a part of an event, or of a whole response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises ConnectionAbortedError if the response cannot be ended in a way that the client would understand."""
        self._encoding = self._start(*self._unstarted.pop())
        self._sending = asyncio.create_task(self._send(send))
        # With the body read, the next message is the disconnect. It comes even while nothing is being sent.
        listening = asyncio.ensure_future(receive())
        try:
            async with self._deadline.enforced():
                await asyncio.wait([self._sending, listening], return_when=asyncio.FIRST_COMPLETED)
        except ApiError as refusal:
            if self._is_mid_message:  # what has been begun gets a moment to arrive
                self._encoding.cancel()
                self._end(refusal)
            else:
                self._cut_short(refusal)
            await asyncio.wait([self._sending, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (self._encoding, self._sending, listening):
                task.cancel()
            self._outbox.clear()
        if self._sending.cancelled():
            raise ConnectionAbortedError
        if self._sending.done():
            self._sending.result()

    def _start(self, job: Job, replies: Replies) -> asyncio.Task[None]:
        self._worker.submit(job)
        task = asyncio.create_task(self._encode(job, replies))
        task.add_done_callback(lambda _: self._worker.cancel(job))
        return task

    async def _encode(self, job: Job, replies: Replies) -> None:
        try:
            await (self._encode_stream if self._is_stream else self._encode_whole)(job, replies)
        except Exception as error:
            self._end(api_error_for(error))
        except asyncio.CancelledError:
            pass  # a cancelled task would keep its traceback, and with that the job
        else:
            self._end(None)

    async def _encode_whole(self, job: Job, replies: Replies) -> None:
        by_choice: list[list[Chunk]] = [[] for _ in job.requests]
        async for index, chunks in job.steps():
            by_choice[index] += chunks
        self._put(await asyncio.to_thread(lambda: encoded_in_steps(replies.whole(by_choice))))

    async def _encode_stream(self, job: Job, replies: Replies) -> None:
        begun = set[int]()
        async for index, chunks in job.steps():
            if index in begun:
                self._put(replies.events(index, chunks, is_first=False))
            else:  # the first event may echo and score a long prompt
                self._put(await asyncio.to_thread(replies.events, index, chunks, is_first=True))
            begun.add(index)
        self._put(await asyncio.to_thread(replies.closing_events))

    def _put(self, data: bytes) -> None:
        if not self._outbox.is_closed:
            self._outbox.put(data)

    def _end(self, refusal: ApiError | None) -> None:
        if not self._outbox.is_closed:
            self._close(refusal)

    def _close(self, refusal: ApiError | None) -> None:
        if self._is_stream:  # it is too late for a status code
            self._outbox.close(self._stream_ending(refusal))
        elif refusal is None:
            self._outbox.close()
        else:
            self.status_code = refusal.status
            self._outbox.close(encoded(refusal.body))

    def _overflow(self) -> None:
        message = "unread replies fill the server's buffer, and this was the largest; read faster, or ask for less"
        self._cut_short(ApiError(503, message, code="buffer_full"))

    def _cut_short(self, refusal: ApiError) -> None:
        """Replace all that is unsent with an error, or give up the connection if it would land inside a message."""
        self._encoding.cancel()
        self._outbox.clear()
        if self._is_mid_message:
            self._outbox.close()
            self._sending.cancel()
        else:
            self._close(refusal)

    async def _send(self, send: Send) -> None:
        outbox, headers = self._outbox, _EVENT_HEADERS
        if not self._is_stream:
            await outbox.wait_until_closed()
            headers = {"content-type": "application/json", "content-length": str(outbox.num_bytes)}
            self._is_mid_message = True
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": self.status_code, "headers": pairs})
        has_more = True
        while has_more:
            piece = await outbox.take()
            self._is_mid_message = not piece.endswith(b"\n\n")
            has_more = outbox.num_bytes > 0 or not outbox.is_closed
            await send({"type": "http.response.body", "body": piece, "more_body": has_more})
