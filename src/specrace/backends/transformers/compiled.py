"""The tree reader under torch.compile, so that a small model on a GPU is not bound by launching its kernels.

There is one graph, of any size. A CUDA graph is recorded for each size that occurs, so calls are padded to few sizes,
and the pool is allocated beforehand so that its addresses hold. Prompts are too long to be bound by launches, and are
read without it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from specrace.backends.contract import Feed
from specrace.backends.transformers.forest import Forest
from specrace.backends.transformers.trees import TreeReader
from specrace.backends.transformers.wrapped import WrappedModel

_ROW_COUNTS = (2, 8, 16, 32, 64)  # one row would get a graph of its own
_LEAST_COLUMNS = 256


class CompiledTreeReader(TreeReader):
    first_capacity = 8192

    def __init__(self, model: WrappedModel) -> None:
        super().__init__(model)
        options: dict[str, Any] = {"fullgraph": True, "mode": "reduce-overhead", "isolate_recompiles": True}
        self._compiled: Callable[..., torch.Tensor] = torch.compile(self._forward, **options)
        self._compiled_capacity = 0

    def warm_up(self) -> None:
        """A CUDA graph is recorded on a size's second call. Later, the planner would take that for its cost."""
        for num_rows in _ROW_COUNTS * 2:
            self.read([Feed(self.new_cache(), [0] * num_rows, range(-1, num_rows - 1), [0])])

    def _logits(self, forest: Forest, wanted: Sequence[int]) -> torch.Tensor:
        num_rows = next((count for count in _ROW_COUNTS if count >= len(forest.tokens)), None)
        if num_rows is None or not self._pool.stores:  # the first call allocates the pool
            return super()._logits(forest, wanted)
        if self._compiled_capacity != self._pool.capacity:
            self._compiled_capacity = self._pool.capacity
            for stores in self._pool.stores.values():
                for store in stores:
                    torch._dynamo.mark_static_address(store, guard=False)
                    torch._dynamo.mark_dynamic(store, 0)

        sizes = {kind: max(_LEAST_COLUMNS, 1 << len(each.columns).bit_length()) for kind, each in forest.sights.items()}
        tokens, positions, masks = self._to_device(forest.padded(num_rows, sizes))
        for tensor in (tokens, positions, self._view.written, *self._view.seen.values(), *masks.values()):
            torch._dynamo.mark_dynamic(tensor, [2, 3] if tensor.ndim == 4 else tensor.ndim - 1)
        torch.compiler.cudagraph_mark_step_begin()
        return self._compiled(tokens, positions, masks)[wanted]  # a copy, as the next replay overwrites the output
