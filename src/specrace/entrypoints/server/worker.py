"""The one thread that steps the engine, and its mailboxes to and from the event loop.

It never waits for a client. It posts a reply's chunks to its job and goes on, so a slow reader holds neither a place
in the batch nor keys and values.
"""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress

from specrace.engine.api import Engine
from specrace.engine.request import Request
from specrace.entrypoints.server.metrics import Metrics
from specrace.outputs import Chunk

Event = tuple[int, list[Chunk]] | Exception  # a choice's index with a step's chunks, or the job's failure


class Job:
    """The replies to one HTTP request. Make it in the event loop."""

    def __init__(self, requests: Sequence[Request], arrived_s: float) -> None:
        self.requests = requests
        self.arrived_s = arrived_s
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def post(self, event: Event) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def steps(self) -> AsyncIterator[tuple[int, list[Chunk]]]:
        """Yield a choice's index with its new chunks, until all choices have ended. Raises the job's failure."""
        num_unfinished = len(self.requests)
        while num_unfinished:
            event = await self._events.get()
            if isinstance(event, Exception):
                raise event
            num_unfinished -= event[1][-1].completion is not None
            yield event


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine = engine
        self._metrics = metrics
        self._scheduler = engine._scheduler(isolates=True)
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[Request, tuple[Job, int]] = {}
        self._num_submitted = self._num_retired = 0  # each has one thread that writes it
        self._thread = threading.Thread(target=self._work, name="specrace-engine", daemon=True)
        metrics.running.set_function(lambda: len(self._scheduler.running))
        metrics.waiting.set_function(lambda: len(self._scheduler.waiting))

    @property
    def load(self) -> int:
        """The replies that are being written or waiting."""
        return self._num_submitted - self._num_retired

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def submit(self, job: Job) -> None:
        self._num_submitted += len(job.requests)
        self._inbox.put(lambda: self._add(job))

    def cancel(self, job: Job) -> None:
        """What is left of it takes no part in the next step."""
        if any(request.completion is None for request in job.requests):
            self._inbox.put(lambda: self._drop(job, "cancelled"))

    def _work(self) -> None:
        while True:
            is_idle = not self._scheduler
            task = self._inbox.get() if is_idle or not self._inbox.empty() else self._step
            if task is None:
                return
            with self._engine._lock:
                try:
                    task()
                except Exception as error:  # in the scheduler's own bookkeeping, so nobody can be singled out
                    for job in {job for job, _ in self._owners.values()}:
                        job.post(error)
                    self._num_retired += len(self._owners)
                    self._owners.clear()
                    with suppress(Exception):
                        self._scheduler.clear()

    def _add(self, job: Job) -> None:
        for index, request in enumerate(job.requests):
            self._owners[request] = job, index
            self._scheduler.add(request)

    def _step(self) -> None:
        for request in self._scheduler.step():
            if request not in self._owners:
                continue  # another choice of its job has just failed
            job, index = self._owners[request]
            if request.error is not None:
                self._drop(job, "error")
                job.post(request.error)
            elif chunks := list(request.chunks):
                request.chunks.clear()
                if len(chunks) == request.stats.new_tokens:
                    self._metrics.first_token_s.observe(time.monotonic() - job.arrived_s)
                if request.completion is not None:
                    self._retire(request, request.completion.finish_reason)
                job.post((index, chunks))

    def _drop(self, job: Job, outcome: str) -> None:
        for request in job.requests:
            if request in self._owners:
                self._retire(request, outcome)

    def _retire(self, request: Request, outcome: str) -> None:
        job, _ = self._owners.pop(request)
        self._num_retired += 1
        self._scheduler.remove(request)
        self._metrics.count(request, outcome, time.monotonic() - job.arrived_s)
