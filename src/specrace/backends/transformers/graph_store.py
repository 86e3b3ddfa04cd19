"""A store of keys and values that never moves, for CUDA graphs.

A CUDA graph replays fixed addresses, but the pool moves whenever it grows. So compiled calls work on copies of the
columns that they need, in a store of a fixed size. It is a write-back cache of the pool: while the same requests go on
decoding, their columns are there already, and nothing is copied.
"""

import numpy as np
import torch

from specrace.backends.transformers.forest import Forest, Integers, Sight
from specrace.backends.transformers.pool import SPARE_COLUMN, Pool


class GraphStore:
    """A column's index in this store is called its *place*. The spare column has the same index in both."""

    def __init__(self, pool: Pool, capacity: int) -> None:
        """The pool must have its stores already, since they give the shapes and the devices."""
        self.copies = Pool(capacity)
        for layer, stores in pool.stores.items():
            self.copies.stores[layer] = tuple(store.new_zeros((capacity, *store.shape[1:])) for store in stores)
            for store in self.copies.stores[layer]:
                torch._dynamo.mark_static_address(store, guard=False)
        self._pool = pool
        self._columns = np.array([SPARE_COLUMN])  # by place
        self._is_dirty = np.zeros(capacity, bool)  # by place, whether the pool lacks what was written there

    def load(self, forest: Forest) -> Forest:
        """Copy in the columns that a call sees, which must fit. Return its forest with places instead of columns."""
        is_missing = np.zeros(self._pool.capacity, bool)
        for sight in forest.sights.values():
            is_missing[sight.columns] = True
        needed = np.flatnonzero(is_missing)
        is_missing[self._columns] = False
        missing = np.flatnonzero(is_missing)
        if len(self._columns) + len(missing) > self.copies.capacity:
            self.flush()
            missing = needed

        columns = np.concatenate([self._columns, missing])
        places = np.empty(self._pool.capacity, np.int64)  # by column
        places[columns] = np.arange(len(columns))
        computed = np.setdiff1d(missing, forest.columns)  # the call itself fills the others
        _copy(self._pool, computed, self.copies, places[computed])
        self._columns = columns
        self._is_dirty[places[forest.columns]] = True
        sights = {kind: Sight(places[sight.columns], sight.visible) for kind, sight in forest.sights.items()}
        return forest._replace(columns=places[forest.columns], sights=sights)

    def flush(self) -> None:
        """Bring the pool up to date, and forget the copies. This must come before any call that uses the pool."""
        places = np.flatnonzero(self._is_dirty)
        _copy(self.copies, places, self._pool, self._columns[places])
        self._columns = self._columns[:1]
        self._is_dirty[:] = False


def _copy(source: Pool, source_columns: Integers, target: Pool, target_columns: Integers) -> None:
    if not len(source_columns):
        return
    indexes = torch.from_numpy(np.stack([source_columns, target_columns]))
    for layer, stores in source.stores.items():
        indexes = indexes.to(stores[0].device)
        for from_store, to_store in zip(stores, target.stores[layer], strict=True):
            to_store.index_copy_(0, indexes[1], from_store.index_select(0, indexes[0]))
