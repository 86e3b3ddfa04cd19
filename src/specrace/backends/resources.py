"""What all the engines of one process share: thread pools, and one account of each device's memory.

The system reports only memory that has been written to. The account adds what has been promised: weights that are about
to be read. Nothing here takes a lock, so a fork or the garbage collector may come at any time.
"""

import math
import os
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from specrace.utils.machine import return_freed_memory, total_memory_bytes, usable_memory_bytes

_T = TypeVar("_T")


@dataclass(frozen=True)
class Device:
    """A memory that holds weights and caches. Its sizes are None if unknown, and its name alone identifies it."""

    name: str
    free_bytes: Callable[[], int | None] = field(compare=False)
    total_bytes: Callable[[], int | None] = field(default=lambda: None, compare=False)
    empty_cache: Callable[[], None] = field(default=lambda: None, compare=False)  # Returns what an allocator kept.


HOST = Device("cpu", lambda: usable_memory_bytes(), total_memory_bytes, return_freed_memory)


@dataclass(eq=False)
class Reservation:
    device: Device
    promised_bytes: float = 0
    used_bytes: float = 0


class Resources:
    def __init__(self) -> None:
        self._shared = weakref.WeakValueDictionary[Hashable, Any]()
        self._reservations: dict[Reservation, None] = {}

    def shared(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Return the object of this key, which lasts while anybody uses it. A forked child makes its own."""
        key = os.getpid(), key
        found: _T = self._shared.get(key) or self._shared.setdefault(key, make())
        return found

    def reserve(self, reservation: Reservation, owner: object) -> Callable[[], object]:
        """Enter a reservation until its owner is collected, or the returned function is called."""
        self._reservations[reservation] = None
        return weakref.finalize(owner, self._reservations.pop, reservation)

    def reservations(self, device: Device) -> list[Reservation]:
        """Return those on one device, the oldest first."""
        return [reservation for reservation in self._reservations.copy() if reservation.device == device]


RESOURCES = Resources()


def free_bytes(device: Device) -> float | None:
    """Return the bytes that are neither in use nor promised, or None if the device does not tell."""
    if (room := device.free_bytes()) is None:
        return None
    promised = sum(reservation.promised_bytes for reservation in RESOURCES.reservations(device))
    used = sum(reservation.used_bytes for reservation in RESOURCES.reservations(device))
    # The second bound matters on macOS, where the free memory does not fall by what is in use.
    return max(0, min(room, (device.total_bytes() or math.inf) - used) - promised)
