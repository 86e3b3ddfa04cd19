"""One preallocated store of keys and values, for all of a model's sequences.

A token's keys and values take one *column* of the store. A cache is just a list of columns, so compacting it to the
accepted path, or forking it, moves no data. A column is free whenever no living cache lists it.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Cache

from specrace.backends.transformers.slots import Slots

SPARE_COLUMN = 0  # for rows that only pad a call


class Pool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.caches: weakref.WeakSet[PoolCache] = weakref.WeakSet()
        # By layer, [column, head, dimension]. Each is made on first use, in the shape and on the device of its layer.
        self.stores: dict[int, tuple[torch.Tensor, ...]] = {}

    def free_columns(self, count: int) -> NDArray[np.int64]:
        is_free = np.ones(self.capacity, bool)
        is_free[SPARE_COLUMN] = False
        for cache in list(self.caches):
            is_free[cache.columns] = False
        free = np.flatnonzero(is_free)
        if len(free) < count:
            capacity = max(self.capacity * 3 // 2, self.capacity + count)
            free = np.concatenate([free, np.arange(self.capacity, capacity)])
            self._grow(capacity)
        return free[:count]

    def _grow(self, capacity: int) -> None:
        for layer, stores in self.stores.items():
            pads = [store.new_zeros((max(capacity - len(store), 0), *store.shape[1:])) for store in stores]
            self.stores[layer] = tuple(torch.cat(pair) for pair in zip(stores, pads, strict=True))
        self.capacity = capacity


class PoolCache(Slots):
    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self.columns = np.empty(0, np.int64)  # by slot
        self._pool = pool
        pool.caches.add(self)

    def take_columns(self) -> None:
        """Find room for the slots that were added."""
        self.columns = np.concatenate([self.columns, self._pool.free_columns(len(self) - len(self.columns))])

    def fork(self) -> Self:
        twin = super().fork()
        self._pool.caches.add(twin)
        return twin

    def _retain(self, num_slots: int, branch: Sequence[int]) -> None:
        super()._retain(num_slots, branch)
        self.columns = np.concatenate([self.columns[:num_slots], self.columns[list(branch)]])


class PoolView(Cache):
    """The pool as the model sees it during one call."""

    def __init__(self, pool: Pool, kinds: Sequence[str]) -> None:
        super().__init__(layers=[])
        self.written = torch.empty(0)  # a column for each row of the call
        self.seen: dict[str, torch.Tensor] = {}  # by kind of layer, the columns that its mask is about
        self._pool = pool
        self._kinds = kinds

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        new = key_states[0].transpose(0, 1), value_states[0].transpose(0, 1)
        if layer_idx not in self._pool.stores:
            self._pool.stores[layer_idx] = tuple(each.new_zeros((self._pool.capacity, *each.shape[1:])) for each in new)
        written, seen = self.written.to(key_states.device), self.seen[self._kinds[layer_idx]].to(key_states.device)
        keys, values = (
            store.index_copy_(0, written, rows).index_select(0, seen).transpose(0, 1)[None]
            for store, rows in zip(self._pool.stores[layer_idx], new, strict=True)
        )
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> NoReturn:
        """A forest has no length. A model that asks would go by it, so it must fail here and get chains instead."""
        raise NotImplementedError("it counts positions by the length of its cache")
