"""A draft head's decoder layers in PyTorch, with their keys and values in a `KVPool` of their own.

As in trees.py, the inputs are packed into one sequence, and a mask lets each row see only its own text.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specrace.backends.base import CacheSize, ForwardInput
from specrace.backends.transformers.attention import without_cudnn_attention
from specrace.backends.transformers.head_blocks import Attention, LayerWeights, Moe, mlp
from specrace.backends.transformers.kv_pool import KVPool, PoolCache
from specrace.backends.transformers.memory import reporting_out_of_memory, upload
from specrace.backends.transformers.trees import groups_of
from specrace.backends.transformers.wrapped_model import fixed_modes
from specrace.errors import SpecraceError
from specrace.models.shapes import TensorMap
from specrace.models.spec import Activation, AttentionSpec, LayerSpec, ModelSpec

if TYPE_CHECKING:
    from specrace.backends.transformers.torch_kit import TorchKit


class _Layer:
    def __init__(self, weights: LayerWeights, spec: LayerSpec) -> None:
        if not isinstance(spec.mixer, AttentionSpec) or spec.mixer.kv_source is not None:
            raise SpecraceError("its layers have no keys and values of their own, which needs the native back end")
        if weights.spec.activation != Activation():
            raise SpecraceError("its activation is not SiLU, which needs the native back end")
        self.attention_norm, self.attention = weights.norm("attention_norm"), Attention(weights, spec.mixer)
        self.mlp_norm, self.mlp = weights.norm("mlp_norm"), Moe(weights, spec.moe) if spec.moe else mlp(weights)


class _Part(NamedTuple):
    """The slots that one input has added to its cache. `wanted` are the indexes of those whose results are needed."""

    cache: PoolCache
    slots: range
    wanted: Sequence[int]


class TorchLayers:
    def __init__(self, kit: "TorchKit", spec: ModelSpec, tensors: TensorMap) -> None:
        self._layers = [_Layer(LayerWeights(kit, spec, tensors, index), each) for index, each in enumerate(spec.layers)]
        self._device, self._pool = kit.like.device, KVPool()
        sizes = [each.attention.spec.num_kv_heads * each.attention.spec.head_dim for each in self._layers]
        self.cache_size = CacheSize(2 * sum(sizes) * kit.like.itemsize)

    def new_cache(self) -> PoolCache:
        return PoolCache(self._pool)

    def run(self, inputs: Sequence[ForwardInput], hidden: Tensor, attention_inputs: Tensor | None = None) -> Tensor:
        first_inputs, results, end = hidden if attention_inputs is None else attention_inputs, [], 0
        with self._running():
            for group in groups_of(inputs):
                own = slice(end, end := end + sum(len(each.tokens) for each in group))
                results.append(self._run(group, hidden[own], first_inputs[own]))
            return torch.cat(results)

    def store(self, inputs: Sequence[ForwardInput], rows: Tensor) -> None:
        with self._running():
            _, columns, positions = self._append(inputs)
            for index in range(len(self._layers)):
                self._store(index, rows, columns, positions)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with reporting_out_of_memory(), fixed_modes(self._device), without_cudnn_attention:
            yield

    def _run(self, inputs: Sequence[ForwardInput], hidden: Tensor, first_inputs: Tensor) -> Tensor:
        parts, columns, positions = self._append(inputs)
        attended = upload(np.concatenate([part.cache.columns for part in parts]), self._device)
        for index, layer in enumerate(self._layers):
            rows = layer.attention_norm(hidden if index else first_inputs)
            self._store(index, rows, columns, positions)
            if is_last := layer is self._layers[-1]:  # Of its other rows, only the keys and values are needed.
                wanted = self._wanted_rows(parts)
                hidden, rows, positions = hidden[wanted], rows[wanted], positions[wanted]
                if not len(wanted):
                    break
            keys, values = (each[attended] for each in self._pool.tensors[index])
            visible = upload(_mask(parts, layer.attention.spec, only_wanted=is_last), self._device)
            hidden = hidden + layer.attention.attend(rows, positions, keys, values, visible)
            hidden = hidden + layer.mlp(layer.mlp_norm(hidden))
        return hidden

    def _append(self, inputs: Sequence[ForwardInput]) -> tuple[list[_Part], Tensor, Tensor]:
        """Add the inputs' slots to their caches. Return those, and each row's column and position."""
        parts, columns, positions = [], [], []
        for cache, tokens, parents, logits_indices, _ in inputs:
            assert isinstance(cache, PoolCache)
            parts.append(_Part(cache, slots := cache.extend(tokens, parents), logits_indices))
            cache.allocate_columns()
            columns += cache.columns[slots.start :].tolist()
            positions += cache.positions[slots.start :]
        both = upload(np.array([columns, positions], np.int64), self._device)
        return parts, both[0], both[1]

    def _store(self, index: int, rows: Tensor, columns: Tensor, positions: Tensor) -> None:
        new = self._layers[index].attention.keys_and_values(rows, positions)
        if index not in self._pool.tensors:
            self._pool.add_layer(index, new)
        for stored, each in zip(self._pool.tensors[index], new, strict=True):
            stored.index_copy_(0, columns, each)

    def _wanted_rows(self, parts: Sequence[_Part]) -> Tensor:
        starts = np.cumsum([0, *(len(part.slots) for part in parts[:-1])])
        rows = [start + index for start, part in zip(starts, parts, strict=True) for index in part.wanted]
        return upload(np.array(rows, np.int64), self._device)


def _mask(parts: Sequence[_Part], spec: AttentionSpec, *, only_wanted: bool) -> NDArray[np.bool_]:
    """Return which row sees which slot, with the caches' slots side by side. csrc/layers/attention.h has the rules."""
    blocks, start, num_columns = [], 0, sum(len(part.cache) for part in parts)
    for cache, slots, wanted in parts:
        queries = [slots[index] for index in wanted] if only_wanted else list(slots)
        blocks.append(np.zeros((len(queries), num_columns), bool))
        visible = blocks[-1][:, start : (start := start + len(cache))]
        for row, slot in zip(visible, queries, strict=True):
            trunk, branch = cache.path(slots[-1] if spec.sees_whole_block else slot)
            row[:trunk] = row[branch] = True
        if spec.window < len(cache):
            positions = np.array(cache.positions)
            if spec.has_block_window:
                visible &= positions >= positions[slots.start] - spec.window
            else:
                visible &= abs(positions - positions[queries, None]) < spec.window
    return np.concatenate(blocks)
