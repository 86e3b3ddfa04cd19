"""The callers of an engine, and the order in which they get places in the batch and memory for their caches.

A caller is one call of the library, or one request to the server, however many replies it asks for. The callers of one
account, such as an API key, share what that account gets.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from specrace.engine.request import Request


@dataclass(eq=False)
class Caller:
    account: str = ""
    requests: dict[Request, None] = field(default_factory=dict)  # The unfinished ones are in order of arrival.


class Callers:
    """Callers and accounts wait in line for places. A newcomer goes to the back, and so does whoever is served."""

    def __init__(self) -> None:
        self.caller_of: dict[Request, Caller] = {}
        self._lines = OrderedDict[str, OrderedDict[Caller, None]]()  # Each account has a line of its own.
        self._by_seniority: dict[Caller, None] = {}  # The caller that has gone longest without a result comes first.

    def add(self, request: Request, caller: Caller) -> None:
        self.caller_of[request] = caller
        caller.requests[request] = self._by_seniority[caller] = None
        self._lines.setdefault(caller.account, OrderedDict())[caller] = None

    def remove(self, request: Request) -> None:
        if (caller := self.caller_of.pop(request, None)) is None:
            return
        del caller.requests[request], self._by_seniority[caller]
        if caller.requests:
            self._by_seniority[caller] = None
            return
        del self._lines[caller.account][caller]
        if not self._lines[caller.account]:
            del self._lines[caller.account]

    def in_turns(self, may_run: Callable[[Request], bool]) -> Iterator[Request]:
        """Yield a request of each caller in line, then a second of each, and so on.

        `may_run` is asked about a request only when its turn has come. If it says no, that caller has no more turns.
        """
        accounts = ((takewhile(may_run, caller.requests) for caller in line) for line in self._lines.values())
        return _round_robin(map(_round_robin, accounts))

    def mark_served(self, request: Request) -> None:
        caller = self.caller_of[request]
        self._lines[caller.account].move_to_end(caller)
        self._lines.move_to_end(caller.account)

    def memory_ranks(self) -> dict[Request, tuple[int, int]]:
        """Rank the first request of each caller, by seniority within its account and then among the accounts."""
        ranks, num_senior = {}, Counter[str]()
        for seniority, caller in enumerate(self._by_seniority):
            ranks[next(iter(caller.requests))] = num_senior[caller.account], seniority
            num_senior[caller.account] += 1
        return ranks


def _round_robin(queues: Iterable[Iterator[Request]]) -> Iterator[Request]:
    remaining = deque(queues)
    while remaining:
        if (request := next(queue := remaining.popleft(), None)) is not None:
            yield request
            remaining.append(queue)
