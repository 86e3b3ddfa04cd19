"""The bytes of responses that their clients have not yet taken, and the one bound on all of them."""

import asyncio
from collections import deque
from collections.abc import Callable

PIECE_BYTES = 2**15  # a client must take one piece within the time-out


class Outbox:
    """The unsent part of one response."""

    def __init__(self, backlog: "Backlog", on_overflow: Callable[[], None]) -> None:
        """`on_overflow` is called after the backlog has emptied this outbox to keep its bound."""
        self.on_overflow = on_overflow
        self.num_bytes = 0
        self.is_closed = False
        self._backlog = backlog
        self._pieces: deque[bytes] = deque()
        self._has_changed = asyncio.Event()

    def put(self, data: bytes) -> None:
        self._append(data)
        self._backlog.enforce_bound()

    def close(self, last_data: bytes = b"") -> None:
        """End the response. `last_data` is a short ending, which may exceed the bound."""
        self._append(last_data)
        self.is_closed = True

    def clear(self) -> None:
        self._pieces.clear()
        self._count(-self.num_bytes)

    async def wait_until_closed(self) -> None:
        while not self.is_closed:
            await self._next_change()

    async def take(self) -> bytes:
        """Wait for the next piece. It is empty if the response has ended."""
        while not self._pieces and not self.is_closed:
            await self._next_change()
        piece = self._pieces.popleft() if self._pieces else b""
        self._count(-len(piece))
        return piece

    async def _next_change(self) -> None:
        self._has_changed.clear()
        await self._has_changed.wait()

    def _append(self, data: bytes) -> None:
        self._pieces.extend(data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))
        self._count(len(data))
        self._has_changed.set()

    def _count(self, change: int) -> None:
        self.num_bytes += change
        self._backlog.num_bytes += change
        (self._backlog.outboxes.add if self.num_bytes else self._backlog.outboxes.discard)(self)


class Backlog:
    """All outboxes that hold something. When they outgrow the bound together, the largest is given up."""

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self.outboxes: set[Outbox] = set()
        self._max_bytes = max_bytes

    def enforce_bound(self) -> None:
        """Call this after each addition. The largest outbox holds at least what was added, so one is enough."""
        if self.num_bytes > self._max_bytes:
            largest = max(self.outboxes, key=lambda outbox: outbox.num_bytes)
            largest.clear()
            largest.on_overflow()
