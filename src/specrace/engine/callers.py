"""The callers of an engine, and the order in which they take turns.

A caller is one call of the library, or one request to the server, however many replies it asks for.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from specrace.engine.request import Request


@dataclass(eq=False)
class Caller:
    account: str = ""  # The callers of one account, such as an API key, share that account's turns.
    requests: dict[Request, None] = field(default_factory=dict)  # The unfinished ones are in order of arrival.
    last_step: int = 0  # This is the latest step in which it had a place in the batch.
    last_prefill_step: int = 0  # This is the latest step in which it was first in line to prefill.


def in_turns(callers: Iterable[Caller], may_run: Callable[[Request], bool]) -> Iterator[Request]:
    """Yield a request of each caller, then a second of each, and so on. Those that have waited longest go first.

    `may_run` is asked about a request only when its turn has come. If it says no, that caller has no more turns.
    """
    by_account: dict[str, list[Iterator[Request]]] = {}
    for caller in sorted(callers, key=lambda caller: caller.last_step):
        by_account.setdefault(caller.account, []).append(takewhile(may_run, caller.requests))
    return _round_robin(map(_round_robin, by_account.values()))


def _round_robin(queues: Iterable[Iterator[Request]]) -> Iterator[Request]:
    remaining = deque(queues)
    while remaining:
        if (request := next(queue := remaining.popleft(), None)) is not None:
            yield request
            remaining.append(queue)
