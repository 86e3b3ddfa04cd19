"""The one thread that steps the engine's core, and its queues to and from the event loop.

It never waits for a client. It posts a reply's chunks to its job and goes on, so a slow client holds neither a place
in the batch nor any KV cache.
"""

import asyncio
import queue
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress

from specrace.engine.core import EngineCore
from specrace.engine.request import Request
from specrace.engine.scheduler import Caller
from specrace.entrypoints.server.metrics import Metrics
from specrace.outputs import Chunk

Event = tuple[int, list[Chunk]] | Exception  # This is a choice's index with its new chunks, or the job's failure.


class Job:
    """Carries the replies to one HTTP request from the worker to the event loop. Make it in the event loop."""

    def __init__(self, requests: Sequence[Request], account: str, arrived_s: float) -> None:
        self.requests = requests
        self.account = account
        self.arrived_s = arrived_s
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def post(self, event: Event) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def steps(self, wake_after_s: float | None = None) -> AsyncIterator[tuple[int, list[Chunk]]]:
        """Yield a choice's index with its new chunks, until all choices have ended. Raise the job's failure.

        Whenever nothing has come for `wake_after_s`, the list of chunks is empty.
        """
        num_unfinished = len(self.requests)
        while num_unfinished:
            try:
                async with asyncio.timeout(wake_after_s):
                    event = await self._events.get()
            except TimeoutError:
                yield 0, []
                continue
            if isinstance(event, Exception):
                raise event
            num_unfinished -= event[1][-1].completion is not None
            yield event


class Worker(threading.Thread):
    def __init__(self, core: EngineCore, metrics: Metrics) -> None:
        super().__init__(name="specrace-engine", daemon=True)
        self._core = core
        self._metrics = metrics
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[Request, tuple[Job, int]] = {}
        # These count replies by account. Only one thread writes each, so they need no lock.
        self._num_submitted, self._num_retired = Counter[str](), Counter[str]()
        metrics.running.set_function(lambda: len(core.scheduler.running))
        metrics.waiting.set_function(lambda: len(core.scheduler.waiting))

    def load(self, account: str) -> int:
        """Return how many of the account's replies are running or waiting."""
        return self._num_submitted[account] - self._num_retired[account]

    def stop(self) -> None:
        self._inbox.put(None)
        self.join()

    def submit(self, job: Job) -> None:
        self._num_submitted[job.account] += len(job.requests)
        self._inbox.put(lambda: self._add(job))

    def cancel(self, job: Job) -> None:
        """Abort the job's unfinished requests before the next step."""
        if any(request.completion is None for request in job.requests):
            self._inbox.put(lambda: self._drop(job, "cancelled"))

    def run(self) -> None:
        while (task := self._step if self._owners and self._inbox.empty() else self._inbox.get()) is not None:
            try:
                task()
            except Exception as error:  # The engine itself has failed, so no request can be singled out.
                for job in {job for job, _ in self._owners.values()}:
                    with suppress(Exception):
                        self._drop(job, "error")
                    job.post(error)

    def _add(self, job: Job) -> None:
        self._owners |= {request: (job, index) for index, request in enumerate(job.requests)}
        self._core.add(job.requests, Caller(job.account))

    def _step(self) -> None:
        for request, chunks, is_finished in self._core.advance(self._owners):
            job, index = self._owners[request]
            if request.error is not None:
                self._drop(job, "error")
                job.post(request.error)
                continue
            if len(chunks) == request.stats.new_tokens:
                self._metrics.first_token_s.observe(time.monotonic() - job.arrived_s)
            if is_finished and request.completion is not None:
                self._retire(request, request.completion.finish_reason)
            job.post((index, chunks))

    def _drop(self, job: Job, outcome: str) -> None:
        unfinished = [request for request in job.requests if request in self._owners]
        for request in unfinished:
            self._retire(request, outcome)
        self._core.abort(unfinished)

    def _retire(self, request: Request, outcome: str) -> None:
        job, _ = self._owners.pop(request)
        self._num_retired[job.account] += 1
        self._metrics.count(request, outcome, time.monotonic() - job.arrived_s)
