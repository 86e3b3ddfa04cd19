"""The pages of the caches on one device. csrc/cache/ keeps their books, exactly as it does for the CPU.

Each layer has a buffer for each pool that it uses, and a page's number is the same in all of them. So no buffer is too
large for a device, and growing one needs little spare memory.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.gpu import programs
from specrace.backends.gpu.recording import Gpu, Growable, Recording
from specrace.backends.gpu.runtime import Launch
from specrace.backends.token_cache import PAGE_TOKENS
from specrace.errors import DeviceError
from specrace.utils.interrupts import deferring_interrupts

LayerPages = Mapping[str, Growable]  # One layer's buffers, by pool.
SLOTS_PER_PAGE = {"full": PAGE_TOKENS, "sliding": PAGE_TOKENS, "states": 1, "records": 1}
_FIRST_BYTES = 2**24


class Slot(NamedTuple):
    num_bytes: int
    key_bytes: int = 0


class Pool:
    """`slots` has what a slot takes in each layer that uses the pool."""

    def __init__(self, gpu: Gpu, slots_per_page: int, slots: Mapping[int, Slot]) -> None:
        self.slot_bytes = sum(slot.num_bytes for slot in slots.values())
        self.buffers = {layer: Growable(gpu.runtime) for layer in slots}
        self.gpu, self._moves = gpu, Growable(gpu.runtime)
        self.parts = [(self.buffers[layer], slots_per_page * slot.num_bytes) for layer, slot in slots.items()]
        self.numbers = _native.DevicePool(slots_per_page, functools.partial(_grow, gpu, self.parts))
        program, launches = programs.rows(gpu.tuning.threads), []
        for layer, (num_bytes, key_bytes) in slots.items():
            groups = math.ceil(num_bytes / 16 / program.threads), 1, 1
            arguments = self._moves, self.buffers[layer], slots_per_page, num_bytes // 16, key_bytes // 16
            launches.append(Launch(program, "move_slots", groups, arguments))
        self._mover, self._is_spoilt = Recording(gpu.runtime, launches), False

    def make_moves(self) -> None:
        """Catch up with the books. Other texts share these pages, so no move may be lost or made twice."""
        if self._is_spoilt:
            raise DeviceError(f"{self.gpu.runtime.info.name} failed while it copied the cache; load the model again")
        if moves := self.numbers.moves:
            self._moves.write(np.array([len(moves) // 2, *moves], np.int32))
            self._mover.prepare()
            with deferring_interrupts():
                self._is_spoilt = True  # A failure here would leave only some layers with their moves made.
                self._mover.replay()
                self.numbers.forget_moves(len(moves))
                self._is_spoilt = False


def _grow(gpu: Gpu, parts: list[tuple[Growable, int]]) -> int:
    """Add half as many pages again, or as many as fit. Each buffer is held twice while it is copied."""
    with gpu.lock:
        num_pages = min(memory.num_bytes // part_bytes for memory, part_bytes in parts)
        page_bytes, largest_part = sum(size for _, size in parts), max(size for _, size in parts)
        fitting = (gpu.runtime.free_bytes() - num_pages * largest_part) // (page_bytes + largest_part)
        fitting = min(fitting // 2, gpu.runtime.info.max_buffer_bytes // largest_part - num_pages)
        num_pages += max(1, min(max(num_pages // 2, min(_FIRST_BYTES // page_bytes, 64)), fitting))
        for memory, part_bytes in parts:
            memory.reserve(num_pages * part_bytes, keeps_contents=True)
        return num_pages


class PageCopy:
    """A page for the disk cache. `page` keeps its number taken."""

    def __init__(self, pool: Pool, page: _native.Buffer) -> None:
        self.num_bytes = sum(part_bytes for _, part_bytes in pool.parts)
        self._pool, self._page = pool, page

    def read(self) -> NDArray[np.uint8]:
        return self._copy(np.empty(self.num_bytes, np.uint8), is_upload=False)

    @contextmanager
    def filling(self) -> Iterator[NDArray[np.uint8]]:
        yield (array := np.empty(self.num_bytes, np.uint8))
        self._copy(array, is_upload=True)

    def _copy(self, array: NDArray[np.uint8], *, is_upload: bool) -> NDArray[np.uint8]:
        runtime, number, start = self._pool.gpu.runtime, int(self._page.array.view(np.int32)[0]), 0
        with self._pool.gpu.lock:
            self._pool.make_moves()
            for memory, size in self._pool.parts:
                (runtime.write if is_upload else runtime.read)(
                    memory.buffer, array[start : start + size], number * size
                )
                start += size
            runtime.wait()
        return array
