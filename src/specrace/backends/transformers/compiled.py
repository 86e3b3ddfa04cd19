"""The tree runner under torch.compile, so that a small model on a GPU is not bound by launching its kernels.

There is one compiled program, for calls of any shape. On CUDA, torch records a graph for each shape that it meets,
which would stall a reply, and the planner would take the stall for that shape's cost. So a fixed list of shapes is
recorded at load, and each call is padded to one of them. A call that fits none, such as a chunk of a long prompt, is
too large to be bound by launches, and runs uncompiled. Calls that ask for hidden states need a second program,
which `prepare` makes once the drafter's taps are known.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch._inductor.config

from specrace.backends.base import ForwardInput, RunnerOutput
from specrace.backends.transformers.trees import (
    PADDING_COLUMN,
    Integers,
    KVPool,
    NewRows,
    PackedBatch,
    PoolView,
    TreeMask,
    TreeRunner,
)
from specrace.backends.transformers.wrapped_model import WrappedModel

_ROW_COUNTS = (2, 8, 16, 32, 64)  # A single row would get a program of its own.
_COLUMN_COUNTS = (256, 512, 1024, 2048, 4096, 8192)


class _Shape(NamedTuple):
    num_rows: int
    num_columns: Mapping[str, int]  # Each layer type has its own count.

    def holds(self, batch: PackedBatch) -> bool:
        """Return whether the batch fits, with one column left for padding."""
        has_columns = all(len(mask.columns) < self.num_columns[layer_type] for layer_type, mask in batch.masks.items())
        return has_columns and len(batch.tokens) <= self.num_rows


def _shapes(windows: Mapping[str, int | None]) -> list[_Shape]:
    """Return the shapes, the smallest first. For a single text, a sliding layer needs only enough for its window."""
    sizes: list[dict[str, int]] = []
    for count in _COLUMN_COUNTS:
        full = dict.fromkeys(windows, count)
        covering = {
            layer_type: min(count, max(_COLUMN_COUNTS[0], 1 << (window + _ROW_COUNTS[-1]).bit_length()))
            for layer_type, window in windows.items()
            if window is not None
        }
        sizes += [full] if full | covering == full else [full | covering, full]
    return [_Shape(num_rows, size) for num_rows in _ROW_COUNTS for size in sizes]


class CompiledTreeRunner(TreeRunner):
    def __init__(self, model: WrappedModel) -> None:
        """Compile the model and record every shape. That takes long, and may fail in any way."""
        super().__init__(model)
        self._shapes = _shapes(model.windows)
        options: dict[str, Any] = {"fullgraph": True, "mode": "reduce-overhead", "isolate_recompiles": True}
        self._compiled: Callable[..., RunnerOutput] = torch.compile(self._logits, **options)
        self._prepared: set[tuple[int, ...]] = set()
        with model.inference_mode(), model.tree_attention():
            super()._run(self._one_token(), [0], ())  # The first call allocates the pool's tensors.
            self._static_pool = _StaticPool(self._pool, _COLUMN_COUNTS[-1])
        self._static_view = PoolView(self._static_pool, model.layer_types)
        self.prepare(())

    def prepare(self, taps: tuple[int, ...]) -> None:
        """Compile and record the calls that ask for these hidden states."""
        if taps in self._prepared:
            return
        no_warning_of_many_graphs = torch._inductor.config.patch({"triton.cudagraph_dynamic_shape_warn_limit": None})
        with self._model.inference_mode(), self._model.tree_attention(), no_warning_of_many_graphs:
            batch = self._one_token()
            if taps:  # transformers installs its hooks in the first such call, which cannot be compiled.
                self._run(batch, [0], taps)
            for shape in self._shapes * 2:  # torch records a shape on its second call.
                self._replay(batch, shape, taps)
        self._prepared.add(taps)

    def _one_token(self) -> PackedBatch:
        return NewRows([ForwardInput(self.new_cache(), [0], [-1], [0])]).packed(self._model.windows)

    def _run(self, batch: PackedBatch, rows: Sequence[int], taps: Sequence[int]) -> RunnerOutput:
        shape = next((shape for shape in self._shapes if shape.holds(batch)), None)
        if shape is None or tuple(taps) not in self._prepared:
            self._static_pool.flush()
            return super()._run(batch, rows, taps)
        logits, hidden = self._replay(batch, shape, tuple(taps))  # The next replay will overwrite both.
        return RunnerOutput(logits[rows], None if hidden is None else hidden.clone())

    def _replay(self, batch: PackedBatch, shape: _Shape, taps: tuple[int, ...]) -> RunnerOutput:
        view = self._static_view
        tokens, positions, masks = self._upload(view, self._static_pool.load(batch).padded(*shape))
        for tensor in (tokens, positions, view.written, *view.attended.values(), *masks.values()):
            torch._dynamo.mark_dynamic(tensor, [2, 3] if tensor.ndim == 4 else tensor.ndim - 1)
        torch.compiler.cudagraph_mark_step_begin()
        return self._compiled(view, taps, tokens, positions, masks)

    def _logits(self, view: PoolView, taps: tuple[int, ...], tokens: torch.Tensor, *inputs: Any) -> RunnerOutput:
        output = self._call_model(view, tokens, *inputs, **self._model.asking_for(taps))
        return RunnerOutput(torch.squeeze(output.logits, 0), self._model.hidden_states(output, taps, tokens.shape[1]))


class _StaticPool(KVPool):
    """A pool of keys and values that never moves, for CUDA graphs.

    A CUDA graph replays fixed addresses, but the main pool moves whenever it grows. So compiled calls work on copies of
    the columns that they need. This is a write-back cache of the main pool: while the same requests go on decoding,
    their columns are here already, and nothing is copied. The padding column has the same index in both pools.
    """

    def __init__(self, main: KVPool, capacity: int) -> None:
        """The main pool must have its tensors already, since they give the shapes and the devices."""
        super().__init__(capacity)
        for layer, tensors in main.tensors.items():
            self.add_layer(layer, tensors)
            for tensor in self.tensors[layer]:
                torch._dynamo.mark_static_address(tensor, guard=False)
        self._main = main
        self._originals = np.array([PADDING_COLUMN])  # Each column in use is a copy of this one of the main pool.
        self._is_dirty = np.zeros(capacity, bool)  # The main pool lacks what was written to a dirty column.

    def load(self, batch: PackedBatch) -> PackedBatch:
        """Copy in the columns that a batch attends to, which must fit. Return the batch in this pool's columns."""
        is_missing = np.zeros(self._main.capacity, bool)
        for mask in batch.masks.values():
            is_missing[mask.columns] = True
        needed = np.flatnonzero(is_missing)
        is_missing[self._originals] = False
        missing = np.flatnonzero(is_missing)
        if len(self._originals) + len(missing) > self.capacity:
            self.flush()
            missing = needed

        originals = np.concatenate([self._originals, missing])
        copies = np.empty(self._main.capacity, np.int64)  # Each column of the main pool has its copy here.
        copies[originals] = np.arange(len(originals))
        computed = np.setdiff1d(missing, batch.columns)  # The call itself fills the others.
        _copy(self._main, computed, self, copies[computed])
        self._originals = originals
        self._is_dirty[copies[batch.columns]] = True
        masks = {layer_type: TreeMask(copies[mask.columns], mask.visible) for layer_type, mask in batch.masks.items()}
        return batch._replace(columns=copies[batch.columns], masks=masks)

    def flush(self) -> None:
        """Bring the main pool up to date, and forget the copies. This must come before any call that uses that pool."""
        dirty = np.flatnonzero(self._is_dirty)
        _copy(self, dirty, self._main, self._originals[dirty])
        self._originals = self._originals[:1]
        self._is_dirty[:] = False


def _copy(source: KVPool, source_columns: Integers, target: KVPool, target_columns: Integers) -> None:
    if not len(source_columns):
        return
    indexes = torch.from_numpy(np.stack([source_columns, target_columns]))
    for layer, tensors in source.tensors.items():
        indexes = indexes.to(tensors[0].device)
        for from_tensor, to_tensor in zip(tensors, target.tensors[layer], strict=True):
            to_tensor.index_copy_(0, indexes[1], from_tensor.index_select(0, indexes[0]))
