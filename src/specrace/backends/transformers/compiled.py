"""The tree reader under torch.compile, so that a small model on a GPU is not bound by launching its kernels.

There is one compiled program, for calls of any shape. On CUDA, torch records a graph for each shape that it meets,
which would stall a reply, and the planner would take the stall for that shape's cost. So a fixed list of shapes is
recorded at load, and each call is padded to one of them. A call that fits none, such as a chunk of a long prompt, is
too large to be bound by launches, and runs uncompiled.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch._inductor.config

from specrace.backends.transformers.attention import taking_tree_masks
from specrace.backends.transformers.forest import Forest, lay_out
from specrace.backends.transformers.graph_store import GraphStore
from specrace.backends.transformers.pool import PoolView
from specrace.backends.transformers.trees import TreeReader
from specrace.backends.transformers.wrapped import WrappedModel

_ROW_COUNTS = (2, 8, 16, 32, 64)  # one row would get a program of its own
_COLUMN_COUNTS = (256, 512, 1024, 2048, 4096, 8192)


class _Shape(NamedTuple):
    num_rows: int
    num_columns: Mapping[str, int]  # by kind of layer

    def holds(self, forest: Forest) -> bool:
        """Padding takes one column more."""
        has_columns = all(len(sight.columns) < self.num_columns[kind] for kind, sight in forest.sights.items())
        return has_columns and len(forest.tokens) <= self.num_rows


def _shapes(windows: Mapping[str, int | None]) -> list[_Shape]:
    """From the smallest up. For a single text, a layer with a window needs no more columns than cover that window."""
    sizes: list[dict[str, int]] = []
    for count in _COLUMN_COUNTS:
        full = dict.fromkeys(windows, count)
        covering = {
            kind: min(count, max(_COLUMN_COUNTS[0], 1 << (window + _ROW_COUNTS[-1]).bit_length()))
            for kind, window in windows.items()
            if window is not None
        }
        for size in (full | covering, full):
            if size not in sizes:
                sizes.append(size)
    return [_Shape(num_rows, size) for num_rows in _ROW_COUNTS for size in sizes]


class CompiledTreeReader(TreeReader):
    def __init__(self, model: WrappedModel) -> None:
        """This compiles the model and records every shape, so it takes long, and may fail in any way."""
        super().__init__(model)
        self._shapes = _shapes(self._windows)
        options: dict[str, Any] = {"fullgraph": True, "mode": "reduce-overhead", "isolate_recompiles": True}
        self._compiled: Callable[..., torch.Tensor] = torch.compile(self._forward, **options)

        cache = self.new_cache()
        slots = cache.extend([0], [-1])
        cache.take_columns()
        forest = lay_out([(cache, slots)], self._windows)
        many_graphs_are_meant = torch._inductor.config.patch({"triton.cudagraph_dynamic_shape_warn_limit": None})
        with model.inferring(), taking_tree_masks(model.module, model.config), many_graphs_are_meant:
            super()._logits(forest, [0])  # the first call allocates the pool's stores
            self._store = GraphStore(self._pool, _COLUMN_COUNTS[-1])
            self._store_view = PoolView(self._store.copies, self._kinds)
            for shape in self._shapes * 2:  # torch records a shape on its second call
                self._replay(forest, shape)

    def _logits(self, forest: Forest, wanted: Sequence[int]) -> torch.Tensor:
        shape = next((shape for shape in self._shapes if shape.holds(forest)), None)
        if shape is None:
            self._store.flush()
            return super()._logits(forest, wanted)
        return self._replay(forest, shape)[wanted]  # a copy, as the next replay overwrites the output

    def _replay(self, forest: Forest, shape: _Shape) -> torch.Tensor:
        view = self._store_view
        tokens, positions, masks = self._to_device(view, self._store.load(forest).padded(*shape))
        for tensor in (tokens, positions, view.written, *view.seen.values(), *masks.values()):
            torch._dynamo.mark_dynamic(tensor, [2, 3] if tensor.ndim == 4 else tensor.ndim - 1)
        torch.compiler.cudagraph_mark_step_begin()
        return self._compiled(view, tokens, positions, masks)
