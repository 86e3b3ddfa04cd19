"""One preallocated pool of keys and values, for all of a model's sequences.

A token's keys and values take one *column* of the pool, which becomes a column of the attention mask. A cache is just a
list of columns, so compacting it to the accepted path, or forking it, moves no data. A column is free whenever no
living cache lists it.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad
from transformers import Cache

from specrace.backends.slot_table import SlotTable

PADDING_COLUMN = 0  # Rows that only pad a call write their keys and values here.


class KVPool:
    """`tensors` has each layer's keys and values, as [column, head, dimension].

    They are made on first use, in the shape and on the device of their layer.
    """

    def __init__(self, capacity: int = 512) -> None:
        self.capacity = capacity
        self.caches: weakref.WeakSet[PoolCache] = weakref.WeakSet()
        self.tensors: dict[int, tuple[torch.Tensor, ...]] = {}
        self._free = np.empty(0, np.int64)  # Other columns may have become free since these were found.

    def add_layer(self, layer: int, like: Sequence[torch.Tensor]) -> None:
        """Allocate a layer's keys and values, with the heads, the dtype and the device of the tensors in `like`."""
        self.tensors[layer] = tuple(each.new_zeros((self.capacity, *each.shape[1:])) for each in like)

    def free_columns(self, count: int) -> NDArray[np.int64]:
        """Return that many columns that no cache lists, for one cache to take."""
        if len(self._free) < count:
            self._free = self._find_free_columns(count)
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def _find_free_columns(self, count: int) -> NDArray[np.int64]:
        """Walk every cache. The pool grows unless it has columns to spare, so that few calls need the walk."""
        is_free = np.ones(self.capacity, bool)
        is_free[PADDING_COLUMN] = False
        for cache in list(self.caches):
            is_free[cache.columns] = False
        free = np.flatnonzero(is_free)
        if len(free) < count + self.capacity // 16:
            capacity = max(self.capacity * 3 // 2, self.capacity + count)
            for layer, tensors in self.tensors.items():
                self.tensors[layer] = tuple(pad(each, (0, 0, 0, 0, 0, capacity - len(each))) for each in tensors)
            free, self.capacity = np.concatenate([free, np.arange(self.capacity, capacity)]), capacity
        return free


class PoolCache(SlotTable):
    def __init__(self, pool: KVPool) -> None:
        super().__init__()
        self.columns = np.empty(0, np.int64)  # Each slot has one column.
        self._pool = pool
        pool.caches.add(self)

    def allocate_columns(self) -> None:
        """Give a column to each slot that has been added."""
        self.columns = np.concatenate([self.columns, self._pool.free_columns(len(self) - len(self.columns))])

    def fork(self) -> Self:
        clone = super().fork()
        self._pool.caches.add(clone)
        return clone

    def _retain(self, num_slots: int, branch: Sequence[int]) -> None:
        super()._retain(num_slots, branch)
        self.columns = np.concatenate([self.columns[:num_slots], self.columns[list(branch)]])


class PoolView(Cache):
    """The pool as the model sees it during one call."""

    def __init__(self, pool: KVPool, layer_types: Sequence[str]) -> None:
        super().__init__(layers=[])
        self.written = torch.empty(0)  # Each row of the call writes to one of these columns.
        self.attended: dict[str, torch.Tensor] = {}  # These are the columns of each layer type's mask.
        self._pool = pool
        self._layer_types = layer_types

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        new = key_states[0].transpose(0, 1), value_states[0].transpose(0, 1)
        if layer_idx not in self._pool.tensors:
            self._pool.add_layer(layer_idx, new)
        written = self.written.to(key_states.device)
        attended = self.attended[self._layer_types[layer_idx]].to(key_states.device)
        keys, values = (
            tensor.index_copy_(0, written, rows).index_select(0, attended).transpose(0, 1)[None]
            for tensor, rows in zip(self._pool.tensors[layer_idx], new, strict=True)
        )
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> NoReturn:
        """Fail, so that the model gets chains. It would derive positions from a length, which a tree does not have."""
        raise NotImplementedError("it counts positions by the length of its cache")
