"""Runs the trees of all requests in one call, for models whose only state is keys and values.

All trees are packed into the one sequence that a model expects. Each row gets the position that it has in its own text,
and a mask lets it attend only to its ancestors and itself. Our mask replaces the model's, so it must apply the sliding
windows too.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specrace.backends.base import ForwardInput
from specrace.backends.transformers.kv_pool import PADDING_COLUMN, KVPool, PoolCache, PoolView
from specrace.backends.transformers.model_runner import RunnerOutput
from specrace.backends.transformers.wrapped_model import WrappedModel

Integers = NDArray[np.int64]
SLIDING, CHUNKED = "sliding_attention", "chunked_attention"
# Every row is compared with every column, if only to be masked. Beyond this many columns, a second call is cheaper.
_MAX_COLUMNS = 8192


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


def pack(parts: Sequence[tuple[PoolCache, range]], windows: Mapping[str, int | None]) -> PackedBatch:
    """Pack the new slots of each cache. `windows` has the window of each layer type, or None for full attention."""
    all_columns = np.concatenate([cache.columns for cache, _ in parts])
    all_positions = np.concatenate([cache.positions for cache, _ in parts])
    visible = np.zeros((sum(len(slots) for _, slots in parts), len(all_columns)), bool)
    tokens, own, start = [], list[int](), 0  # `own` has each row's index into `all_columns`.
    for cache, slots in parts:
        for slot in slots:
            row, (trunk, branch) = visible[len(own), start:], cache.path(slot)
            row[:trunk] = row[branch] = True
            own.append(start + slot)
        tokens += cache.tokens[slots.start :]
        start += len(cache)

    positions, masks = all_positions[own], {}
    for layer_type, window in windows.items():
        within = visible
        if window is not None:
            first = positions // window * window if layer_type == CHUNKED else positions - window + 1
            within = visible & (all_positions >= first[:, None])
        is_attended = within.any(axis=0)
        masks[layer_type] = TreeMask(all_columns[is_attended], within[:, is_attended])
    return PackedBatch(np.array(tokens, np.int64), positions, all_columns[own], masks)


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
        parts, rows, num_rows = [], list[int](), 0
        for cache, tokens, parents, logits_indices, _ in inputs:
            assert isinstance(cache, PoolCache)
            parts.append((cache, cache.extend(tokens, parents)))
            cache.allocate_columns()
            rows += [num_rows + index for index in logits_indices]
            num_rows += len(tokens)
        logits, hidden = self._run(pack(parts, self._model.windows), rows or [num_rows - 1], taps)
        all_logits = logits[: len(rows)].split_with_sizes([len(each.logits_indices) for each in inputs])
        if hidden is None:
            return map(RunnerOutput, all_logits)
        return map(RunnerOutput, all_logits, hidden[:num_rows].split_with_sizes([len(each.tokens) for each in inputs]))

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
    for each in inputs:
        size = len(each.cache) + len(each.tokens)
        if not groups or num_columns + size > _MAX_COLUMNS:
            groups.append([])
            num_columns = 0
        groups[-1].append(each)
        num_columns += size
    return groups
