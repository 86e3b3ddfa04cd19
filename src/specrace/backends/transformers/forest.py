"""Any number of trees, of any number of sequences, laid out as the one sequence that a model expects.

Each row gets the position that it has in its own text, and a mask lets it see only its ancestors and itself. A mask
of ours replaces the model's, so it must draw the sliding windows too.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.backends.transformers.pool import SPARE_COLUMN, PoolCache

Integers = NDArray[np.int64]
SLIDING, CHUNKED = "sliding_attention", "chunked_attention"


class Sight(NamedTuple):
    columns: Integers
    visible: NDArray[np.bool_]  # [row, index into `columns`]


class Forest(NamedTuple):
    tokens: Integers
    positions: Integers
    columns: Integers  # where each row's keys and values go
    sights: dict[str, Sight]  # by kind of layer

    def padded(self, num_rows: int, num_columns: Mapping[str, int], position: int = 0) -> "Forest":
        """The added rows lie at `position`, and see only one another's spare column. It takes one column more."""
        extra, sights = num_rows - len(self.tokens), {}
        for kind, (columns, visible) in self.sights.items():
            more = (0, num_columns[kind] - len(columns))
            sights[kind] = Sight(
                np.pad(columns, more, constant_values=SPARE_COLUMN), np.pad(visible, [(0, extra), more])
            )
            sights[kind].visible[len(self.tokens) :, -1] = True
        positions = np.pad(self.positions, (0, extra), constant_values=position)
        columns = np.pad(self.columns, (0, extra), constant_values=SPARE_COLUMN)
        return Forest(np.pad(self.tokens, (0, extra)), positions, columns, sights)


def lay_out(parts: Sequence[tuple[PoolCache, range]], windows: Mapping[str, int | None]) -> Forest:
    """`parts` are caches with their new slots, and `windows` are by kind of layer."""
    all_columns = np.concatenate([cache.columns for cache, _ in parts])
    all_positions = np.concatenate([cache.positions for cache, _ in parts])
    visible = np.zeros((sum(len(slots) for _, slots in parts), len(all_columns)), bool)
    tokens, own, start = [], list[int](), 0  # `own` has each row's index into `all_columns`
    for cache, slots in parts:
        for slot in slots:
            row, (trunk, branch) = visible[len(own), start:], cache.path(slot)
            row[:trunk] = row[branch] = True
            own.append(start + slot)
        tokens += cache.tokens[slots.start :]
        start += len(cache)

    positions, sights = all_positions[own], {}
    for kind, window in windows.items():
        within = visible
        if window is not None:
            first = positions // window * window if kind == CHUNKED else positions - window + 1
            within = visible & (all_positions >= first[:, None])
        is_seen = within.any(axis=0)
        sights[kind] = Sight(all_columns[is_seen], within[:, is_seen])
    return Forest(np.array(tokens, np.int64), positions, all_columns[own], sights)
