"""Continuous batching: which requests take part in the next step.

They join in order of arrival, as far as the batch and the budget for keys and values allow, and leave when they end.
A reply's length is unknown, so the running ones may outgrow the budget. The newest then gives up its cache and waits.
It reads its text again later, which changes none of it.
"""

from collections import deque
from contextlib import ExitStack

from specrace.backends.token_cache import PAGE_TOKENS
from specrace.engine.request import Request
from specrace.engine.step import Loop

SPARE_TOKENS = 64 + PAGE_TOKENS  # beside its text, a request holds a round's guesses and a part of a page


class Scheduler:
    """Not safe for several threads at once."""

    def __init__(self, loop: Loop, max_batch: int, max_cached_tokens: int, *, isolates: bool) -> None:
        """If it `isolates`, a step that raises costs only the request that caused it."""
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._loop = loop
        self._max_batch = max_batch
        self._max_cached_tokens = max_cached_tokens
        self._isolates = isolates
        self._suspects: set[Request] = set()  # were in a step that failed

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        self._suspects.discard(request)
        if request in self.running:
            self.running.remove(request)
            self._loop.release(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def clear(self) -> None:
        with ExitStack() as removals:  # all are removed, even if a drafter's `finish` raises
            for request in [*self.running, *self.waiting]:
                removals.callback(self.remove, request)

    def step(self) -> list[Request]:
        """The requests that took part. Those that have a `completion` or an `error` are done with."""
        self._choose()
        stepped = [request for request in self.running if request in self._suspects][:1] or list(self.running)
        num_calls = stepped[0].stats.target_calls
        try:
            self._loop.step(stepped)
        except Exception as error:
            if not self._isolates:
                raise
            if len(stepped) > 1:  # any of them may be the cause, so each must get through a round alone
                self._suspects.update(stepped)
                for request in reversed(stepped):
                    self._put_back(request)
                return []
            stepped[0].error = error
        if stepped[0].stats.target_calls > num_calls:
            self._suspects.discard(stepped[0])
        for request in stepped:
            if request.completion is not None or request.error is not None:
                self.remove(request)
        return stepped

    def _choose(self) -> None:
        room = self._max_cached_tokens - sum(map(_size, self.running))
        while room < 0 and len(self.running) > 1:
            room += _size(self.running[-1])
            self._put_back(self.running[-1])
        # A newcomer leaves the others room to grow, or it would soon be put back.
        while self.waiting and len(self.running) < self._max_batch:
            if self.running and _size(self.waiting[0]) + PAGE_TOKENS * len(self.running) > room:
                break
            self.running.append(self.waiting.popleft())
            room -= _size(self.running[-1])
        self._loop.limit_prefix_cache(min(room, self._max_cached_tokens // 2))

    def _put_back(self, request: Request) -> None:
        self.running.remove(request)
        self.waiting.appendleft(request)
        self._loop.release(request)


def _size(request: Request) -> int:
    return len(request.tokens) + SPARE_TOKENS
