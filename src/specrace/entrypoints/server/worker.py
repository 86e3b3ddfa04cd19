"""The one thread that steps the engines, its queues to and from the event loop, and the metrics that it keeps.

It never waits for a client. It posts a reply's chunks to its job and goes on, so a slow client holds neither a place
in the batch nor any KV cache.

Of several busy engines, the one that has had the least time takes the next step. So they never compete for the cores,
and a small model gets many steps for each of a large one's.
"""

import asyncio
import queue
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import partial

import prometheus_client as prometheus

from specrace.engine.core import EngineCore
from specrace.engine.request import Request
from specrace.engine.scheduler import Caller
from specrace.outputs import Chunk

Event = tuple[int, list[Chunk]] | Exception  # A choice's index with its new chunks, or the job's failure.
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_GAINS = (1, 2, 3, 4, 6, 8, 12, 16)
_DEEPEST = 16  # Deeper guesses are not counted, which bounds the number of labels.


class Metrics:
    """What /metrics reports. A reply is one choice of a request, and is counted when it ends."""

    def __init__(self) -> None:
        registry = self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        counter = partial(prometheus.Counter, namespace="specrace", registry=registry)
        gauge = partial(prometheus.Gauge, namespace="specrace", registry=registry)
        histogram = partial(prometheus.Histogram, namespace="specrace", registry=registry, buckets=_SECONDS)

        self.running = gauge("replies_running", "Replies in the batch.")
        self.waiting = gauge("replies_waiting", "Replies in the queue.")
        self.unread = gauge("unread_bytes", "Bytes of replies that wait for their readers.")
        self.models_loaded = gauge("models_loaded", "Models in memory.")
        self.turned_away = counter("requests_turned_away", "Requests that met a full queue.")
        self.first_token_s = histogram("first_token_seconds", "From a request's arrival to a reply's first token.")
        self._reply_s = histogram("reply_seconds", "From a request's arrival to a reply's end.")
        self._per_call = histogram("tokens_per_target_call", "A reply's gain from a call.", buckets=_GAINS)
        self._replies = counter("replies", "Replies, by how they ended.", ["outcome"])
        self._tokens = counter("tokens", "Tokens of prompts, those of them that were cached, and new ones.", ["kind"])
        self._guessed = counter("rounds_guessed", "Rounds whose tree had a guess at this depth.", ["depth"])
        self._accepted = counter("rounds_accepted", "Rounds that accepted a guess at this depth.", ["depth"])

    def count(self, request: Request, outcome: str, elapsed_s: float) -> None:
        stats = request.stats
        self._replies.labels(outcome).inc()
        if request.completion is not None:
            self._reply_s.observe(elapsed_s)
        for kind, count in ("prompt", stats.prompt_tokens), ("cached", stats.cached_tokens), ("new", stats.new_tokens):
            self._tokens.labels(kind).inc(count)
        for (tree_depth, num_tokens), num_rounds in request.rounds.items():
            for _ in range(num_rounds):
                self._per_call.observe(num_tokens)
            for depth in range(1, min(tree_depth, _DEEPEST) + 1):
                self._guessed.labels(depth).inc(num_rounds)
                self._accepted.labels(depth).inc(num_rounds * (num_tokens > depth))


class Job:
    """Carries the replies to one HTTP request from the worker to the event loop. Make it in the event loop."""

    def __init__(
        self,
        core: EngineCore,
        requests: Sequence[Request],
        account: str,
        arrived_s: float,
        on_growth: Callable[[int], object],
        on_end: Callable[[], None],
    ) -> None:
        """In the event loop, `on_growth` gets each new length of a text, and `on_end` is called at the end."""
        self.core = core
        self._on_growth, self._on_end = on_growth, on_end
        self.requests = requests
        self.account = account
        self.arrived_s = arrived_s
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def post(self, event: Event) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def end(self) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._on_end)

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
            self._on_growth(len(self.requests[event[0]].tokens))
            num_unfinished -= event[1][-1].completion is not None
            yield event


class Worker(threading.Thread):
    def __init__(self, metrics: Metrics) -> None:
        super().__init__(name="specrace-engine", daemon=True)
        self._metrics = metrics
        self._inbox: queue.SimpleQueue[tuple[Callable[[Job], None], Job] | None] = queue.SimpleQueue()
        self._owners: dict[Request, tuple[Job, int]] = {}
        self._num_unfinished = Counter[EngineCore]()
        self._spent_s: dict[EngineCore, float] = {}  # Only the busy engines are here.
        # The counts of replies are by account. Only one thread writes each, so they need no lock.
        self._num_submitted, self._num_retired = Counter[str](), Counter[str]()
        metrics.running.set_function(lambda: sum(len(core.scheduler.running) for core in list(self._spent_s)))
        metrics.waiting.set_function(lambda: sum(len(core.scheduler.waiting) for core in list(self._spent_s)))

    def load(self, account: str) -> int:
        """Return how many of the account's replies are running or waiting."""
        return self._num_submitted[account] - self._num_retired[account]

    def stop(self) -> None:
        self._inbox.put(None)
        self.join()

    def submit(self, job: Job) -> None:
        self._num_submitted[job.account] += len(job.requests)
        self._inbox.put((self._add, job))

    def end(self, job: Job) -> None:
        """Abort any unfinished requests of the job before the next step. Every job must be ended."""
        self._inbox.put((self._end, job))

    def run(self) -> None:
        while self._work():  # An idle thread then holds nothing of its last job.
            pass

    def _work(self) -> bool:
        if self._spent_s and self._inbox.empty():
            task = partial(self._step, core := min(self._spent_s, key=self._spent_s.__getitem__))
        elif (message := self._inbox.get()) is not None:
            handle, job = message
            task, core = partial(handle, job), job.core
        else:
            return False
        try:
            task()
        except Exception as error:  # The engine itself has failed, so no request can be singled out.
            for job in {job for job, _ in self._owners.values() if job.core is core}:
                with suppress(Exception):
                    self._drop(job, "error")
                job.post(error)
        return True

    def _add(self, job: Job) -> None:
        self._owners |= {request: (job, index) for index, request in enumerate(job.requests)}
        self._num_unfinished[job.core] += len(job.requests)
        self._spent_s.setdefault(job.core, min(self._spent_s.values(), default=0))  # Idle time earns nothing.
        job.core.add(job.requests, Caller(job.account))

    def _end(self, job: Job) -> None:
        try:
            self._drop(job, "cancelled")
        finally:
            job.end()

    def _step(self, core: EngineCore) -> None:
        started_s = time.monotonic()
        outputs = core.advance(self._owners)
        self._spent_s[core] += time.monotonic() - started_s
        for request, chunks, is_finished in outputs:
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
        if unfinished := [request for request in job.requests if request in self._owners]:
            for request in unfinished:
                self._retire(request, outcome)
            job.core.abort(unfinished)

    def _retire(self, request: Request, outcome: str) -> None:
        job, _ = self._owners.pop(request)
        self._num_retired[job.account] += 1
        self._num_unfinished[job.core] -= 1
        if not self._num_unfinished[job.core]:
            del self._num_unfinished[job.core], self._spent_s[job.core]
        self._metrics.count(request, outcome, time.monotonic() - job.arrived_s)
