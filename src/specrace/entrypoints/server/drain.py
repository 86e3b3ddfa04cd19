"""The deadline that open requests get when the server shuts down."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from specrace.entrypoints.server.errors import ApiError


class DrainDeadline:
    def __init__(self) -> None:
        self._has_passed = False
        self._timeouts: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """When the deadline passes, interrupt the block and raise a ApiError from it."""
        try:
            async with asyncio.timeout(0 if self._has_passed else None) as timeout:
                self._timeouts.add(timeout)
                try:
                    yield
                finally:
                    self._timeouts.remove(timeout)
        except TimeoutError:
            if not timeout.expired():
                raise
            message = "the server shut down before this request was done; send it again"
            raise ApiError(503, message, code="server_shutting_down") from None

    def expire(self) -> None:
        if not self._has_passed:
            self._has_passed = True
            for timeout in self._timeouts:
                timeout.reschedule(0)
