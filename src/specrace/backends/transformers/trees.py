"""Runs the trees of all requests in one call, for models whose only state is keys and values.

All trees are packed into the one sequence that a model expects. Each row gets the position that it has in its own text,
and a mask lets it attend only to its ancestors and itself. Our mask replaces the model's, so it must apply the sliding
windows too.

One preallocated pool holds the keys and values of all sequences. A token's take one *column* of the pool, which becomes
a column of the attention mask. A cache is just a list of columns, so compacting it to the accepted path, or forking it,
moves no data. A column is free whenever no living cache lists it.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from specrace.backends.base import ForwardInput, RunnerOutput
from specrace.backends.long_rope import LongRope
from specrace.backends.slot_table import SlotTable
from specrace.backends.transformers.wrapped_model import WrappedModel

PADDING_COLUMN = 0  # Rows that only pad a call write their keys and values here.
Integers = NDArray[np.int64]
SLIDING, CHUNKED = "sliding_attention", "chunked_attention"
# Every row is compared with every column, if only to be masked. Beyond this many columns, a second call is cheaper.
_MAX_COLUMNS = 8192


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
        self.tensors[layer] = tuple(tensor.new_zeros((self.capacity, *tensor.shape[1:])) for tensor in like)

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
                self.tensors[layer] = tuple(pad(old, (0, 0, 0, 0, 0, capacity - len(old))) for old in tensors)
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


class PoolView(transformers.Cache):
    """The pool as the model sees it during one call."""

    def __init__(self, pool: KVPool, layer_types: Sequence[str]) -> None:
        super().__init__(layers=[])
        self.written = torch.empty(0)  # Each row of the call writes to one of these columns.
        self.attended: dict[str, torch.Tensor] = {}  # Each layer type's mask has its own columns.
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


class TreeMask(NamedTuple):
    """The pool's columns that any row attends to, and which row sees which, as [row, index into `columns`]."""

    columns: Integers
    visible: NDArray[np.bool_]


class PackedBatch(NamedTuple):
    """The rows of one call of the model, with a mask for each layer type. `columns` receive their keys and values."""

    tokens: Integers
    positions: Integers
    columns: Integers
    masks: dict[str, TreeMask]

    def padded(self, num_rows: int, num_columns: Mapping[str, int], position: int = 0) -> "PackedBatch":
        """Return a batch of this shape, which must have at least one more column in each mask.

        The added rows lie at `position`, and attend only to the padding column.
        """
        extra, masks = num_rows - len(self.tokens), {}
        for layer_type, (columns, visible) in self.masks.items():
            more = (0, num_columns[layer_type] - len(columns))
            visible = np.pad(visible, [(0, extra), more])
            visible[len(self.tokens) :, -1] = True
            masks[layer_type] = TreeMask(np.pad(columns, more, constant_values=PADDING_COLUMN), visible)
        positions = np.pad(self.positions, (0, extra), constant_values=position)
        columns = np.pad(self.columns, (0, extra), constant_values=PADDING_COLUMN)
        return PackedBatch(np.pad(self.tokens, (0, extra)), positions, columns, masks)


class NewRows:
    """Making one appends the inputs to their caches. Each new slot is a row of one call of the model.

    The rows attend to the slots of all those caches, which lie side by side.
    """

    def __init__(self, inputs: Sequence[ForwardInput]) -> None:
        self.parts: list[tuple[PoolCache, range]] = []  # Each cache has its new slots.
        self.wanted: list[int] = []  # The rows whose results are needed.
        tokens, positions, columns = list[int](), list[int](), list[int]()
        for given in inputs:
            cache = given.cache
            assert isinstance(cache, PoolCache)
            self.parts.append((cache, slots := cache.extend(given.tokens, given.parents)))
            cache.allocate_columns()
            self.wanted += [len(tokens) + index for index in given.logits_indices]
            tokens += given.tokens
            positions += cache.positions[slots.start :]
            columns += cache.columns[slots.start :].tolist()
        self.tokens, self.positions, self.columns = np.array([tokens, positions, columns], np.int64)

    def slot_columns(self) -> Integers:
        return np.concatenate([cache.columns for cache, _ in self.parts])

    def slot_positions(self) -> Integers:
        return np.concatenate([cache.positions for cache, _ in self.parts])

    def visible(self, *, sees_whole_block: bool = False) -> NDArray[np.bool_]:
        """Return which row sees which slot. A row sees its own path, or else that of its input's last row."""
        visible = np.zeros((len(self.tokens), sum(len(cache) for cache, _ in self.parts)), bool)
        rows, start = iter(visible), 0
        for cache, slots in self.parts:
            for slot in slots:
                row, (trunk, branch) = next(rows)[start:], cache.path(slots[-1] if sees_whole_block else slot)
                row[:trunk] = row[branch] = True
            start += len(cache)
        return visible

    def packed(self, windows: Mapping[str, int | None]) -> PackedBatch:
        """`windows` has the window of each layer type, or None for full attention."""
        visible, columns, positions, masks = self.visible(), self.slot_columns(), self.positions, {}
        for layer_type, window in windows.items():
            within = visible
            if window is not None:
                first = positions // window * window if layer_type == CHUNKED else positions - window + 1
                within = visible & (self.slot_positions() >= first[:, None])
            is_attended = within.any(axis=0)
            masks[layer_type] = TreeMask(columns[is_attended], within[:, is_attended])
        return PackedBatch(self.tokens, positions, self.columns, masks)


class TreeRunner:
    def __init__(self, model: WrappedModel) -> None:
        self._model = model
        self._pool = KVPool()
        self._view = PoolView(self._pool, model.layer_types)

    def new_cache(self) -> PoolCache:
        return PoolCache(self._pool)

    def forward(self, inputs: Sequence[ForwardInput], taps: Sequence[int] = ()) -> list[RunnerOutput]:
        with self._model.inference_mode(), self._model.tree_attention():
            return [output for group in groups_of(inputs) for output in self._forward_together(group, taps)]

    def _forward_together(self, inputs: Sequence[ForwardInput], taps: Sequence[int]) -> Iterator[RunnerOutput]:
        new = NewRows(inputs)
        num_rows = len(new.tokens)
        logits, hidden = self._run(new.packed(self._model.windows), new.wanted or [num_rows - 1], taps)
        all_logits = logits[: len(new.wanted)].split_with_sizes([len(part.logits_indices) for part in inputs])
        if hidden is None:
            return map(RunnerOutput, all_logits)
        return map(RunnerOutput, all_logits, hidden[:num_rows].split_with_sizes([len(part.tokens) for part in inputs]))

    def _run(self, batch: PackedBatch, rows: Sequence[int], taps: Sequence[int]) -> RunnerOutput:
        """Return the logits of these rows of the batch, and the hidden states of all its rows.

        We ask the model for a number of last rows, and not for a tensor of indexes. accelerate would move that tensor
        to the first device, from where it cannot index the hidden states on the last.
        """
        num_rows = len(batch.tokens)
        options = self._model.supported(logits_to_keep=num_rows - min(rows)) | self._model.asking_for(taps)
        output = self._call_model(self._view, *self._upload(self._view, batch), **options)
        logits = output.logits[0, [row - num_rows for row in rows]]
        return RunnerOutput(logits, self._model.hidden_states(output, taps, num_rows))

    def _upload(self, view: PoolView, batch: PackedBatch) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Point the view at the batch's columns. Return the tokens, the positions and the masks, on the device.

        The masks are floats to add to the scores. Eager attention would add a boolean one too, and be silently wrong.
        """

        def moved(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(self._model.device)

        view.written, dtype, masks = moved(batch.columns), self._model.dtype, {}
        for layer_type, (columns, visible) in batch.masks.items():
            view.attended[layer_type] = moved(columns)
            masks[layer_type] = moved(~visible[None, None]).to(dtype).mul_(torch.finfo(dtype).min)
        return moved(batch.tokens[None]), moved(batch.positions[None]), masks

    def _call_model(
        self, view: PoolView, tokens: Tensor, positions: Tensor, masks: dict[str, Tensor], **options: Any
    ) -> Any:
        mask = dict(masks) if len(masks) > 1 else next(iter(masks.values()))
        return self._model.module(
            input_ids=tokens, position_ids=positions, attention_mask=mask, cache=view, use_cache=True, **options
        )


def groups_of(inputs: Sequence[ForwardInput]) -> list[list[ForwardInput]]:
    """Split the inputs into calls of at most `_MAX_COLUMNS` columns. A larger input gets a call of its own."""
    groups, num_columns = list[list[ForwardInput]](), 0
    for part in inputs:
        size = len(part.cache) + len(part.tokens)
        if not groups or num_columns + size > _MAX_COLUMNS:
            groups.append([])
            num_columns = 0
        groups[-1].append(part)
        num_columns += size
    return groups


class _OneSide(TreeRunner):
    """Makes the model use LongRoPE's short or its long frequencies, whatever the positions in a call."""

    def __init__(self, model: WrappedModel, threshold: int, *, is_long: bool) -> None:
        super().__init__(model)
        self._threshold = threshold
        self._is_long = is_long

    def _run(self, batch: PackedBatch, rows: Sequence[int], taps: Sequence[int]) -> RunnerOutput:
        if self._is_long:  # One padding row beyond the threshold is enough to switch the frequencies.
            sizes = {layer_type: len(mask.columns) + 1 for layer_type, mask in batch.masks.items()}
            return super()._run(batch.padded(len(batch.tokens) + 1, sizes, self._threshold), rows, taps)
        # Rows beyond the threshold come out wrong here, but no row before it attends to them.
        return super()._run(batch._replace(positions=np.minimum(batch.positions, self._threshold - 1)), rows, taps)


def long_rope_runner(model: WrappedModel, threshold: int) -> LongRope:
    return LongRope(_OneSide(model, threshold, is_long=False), _OneSide(model, threshold, is_long=True), threshold)
