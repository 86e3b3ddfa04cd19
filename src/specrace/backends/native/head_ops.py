"""The `HeadOps` of the native back end. Its rows are fp32 NumPy arrays, and every result is batch-invariant."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace.backends.base import Cache, CacheSize, ForwardInput, Logits
from specrace.backends.head_ops import PANEL_SIZE, HeadLayers, Linear, Sublayer
from specrace.backends.loader import WORKING_BYTES
from specrace.backends.native.assembly import Blocks
from specrace.backends.native.calls import MAX_ROWS, reporting_out_of_memory, whole_inputs_in_calls
from specrace.backends.native.weights import EXACT_FORMATS, Formats, WeightLoader, choose_formats, shrunk
from specrace.backends.resources import HOST, free_bytes
from specrace.checkpoints import StoredTensor
from specrace.models.spec import AttentionSpec, ModelSpec, TensorMap
from specrace.sampling.host_logits import HostLogits
from specrace.utils.isa import sampler_kernels

Rows = NDArray[np.float32]
A_HEAD = "its weights; try --draft-weights q4, or another draft"


class NativeHeadOps:
    def __init__(
        self,
        spec: ModelSpec,
        embedding: _native.Matrix,
        lm_head: _native.Matrix,
        decoder: _native.Decoder | None,
        isa: str,
        pool: _native.ThreadPool,
        weights: str,
    ) -> None:
        self.target_spec: ModelSpec | None = spec
        self._decoder, self._isa, self._pool, self._weights = decoder, isa, pool, weights
        self._operations = _native.RowOperations(isa, pool, spec.hidden_size)
        self._sampler = sampler_kernels(isa)
        self._loader = WeightLoader()
        self.embedding: Linear = HostLinear(embedding, self._operations)
        self.output_layer: Linear = HostLinear(lm_head, self._operations)
        self.weight_bytes = 0

    @reporting_out_of_memory(A_HEAD)
    def linear(self, weight: StoredTensor, bias: StoredTensor | None = None, *, is_output: bool = False) -> Linear:
        format = shrunk(EXACT_FORMATS[weight.loaded_dtype], self._weights, is_sensitive=is_output)
        matrix = self._loader.matrix(weight, format, [] if bias is None else bias.read_floats().tolist())
        self._fill(self._loader)
        return self._linear(matrix)

    def norm(self, weights: NDArray[np.float32], epsilon: float) -> Callable[[Rows], Rows]:
        return host_norm(_native.RmsNorm(weights.tolist(), epsilon), self._operations)

    @reporting_out_of_memory(A_HEAD)
    def layers(self, spec: ModelSpec, tensors: TensorMap) -> HeadLayers:
        blocks = functools.partial(Blocks, spec, tensors, self._formats(tensors), self._loader)
        layers = [blocks(index).layer(keeps_pages=True) for index in range(len(spec.layers))]
        self._fill(self._loader)
        target = self._decoder if kv_sources(spec) else None
        stack = _native.HeadLayers(layers, spec.hidden_size, self._isa, self._pool, target)
        return _Layers(stack, CacheSize(0 if target else stack.cache_layout.full_bytes))

    def join(self, parts: Sequence[Rows], axis: int = 0) -> Rows:
        return np.concatenate(parts, axis)

    def silu(self, rows: Rows) -> Rows:
        padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % PANEL_SIZE)])
        self._operations.apply_silu(padded)
        return padded[:, : rows.shape[1]]

    def from_host(self, values: NDArray[np.float32]) -> Rows:
        return values

    def to_host(self, rows: Rows) -> NDArray[np.float32]:
        return rows

    def logits(self, scores: Rows, token_ids: NDArray[np.intp] | None) -> Logits:
        if token_ids is None:
            return HostLogits(scores, self._sampler)
        return HostLogits(scattered(scores, token_ids, self.output_layer.num_outputs), self._sampler)

    def _linear(self, matrix: _native.Matrix) -> Linear:
        return HostLinear(matrix, self._operations)

    def _formats(self, tensors: TensorMap) -> Formats:
        stored = {
            place: EXACT_FORMATS[first.loaded_dtype] for place, (first, *_) in tensors.items() if len(first.shape) == 2
        }
        return choose_formats(stored, self._weights)

    def _fill(self, loader: WeightLoader) -> None:
        """Memory is only taken when it is written to, and the system would then kill the process."""
        num_bytes, room = loader.num_unfilled_bytes, free_bytes(HOST)
        if room is not None and num_bytes + WORKING_BYTES > room:
            raise MemoryError
        loader.fill(self._isa, self._pool.size, lambda share: None)
        self.weight_bytes += num_bytes


def scattered(scores: Rows, token_ids: NDArray[np.intp], vocab_size: int) -> Rows:
    """Return logits over the vocabulary. Each column scores one of `token_ids`, and the rest get -inf."""
    rows = np.full((len(scores), vocab_size), -np.inf, np.float32)
    for row, values in zip(rows, scores, strict=True):  # NumPy is far slower with two indices at once.
        row[token_ids] = values
    return rows


def kv_sources(spec: ModelSpec) -> set[int]:
    """Return the target's layers whose caches a head's layers read."""
    attentions = (layer.mixer for layer in spec.layers if isinstance(layer.mixer, AttentionSpec))
    return {attention.kv_source for attention in attentions if attention.kv_source is not None}


def host_norm(norm: _native.RmsNorm, operations: _native.RowOperations) -> Callable[[Rows], Rows]:
    def normalize(rows: Rows) -> Rows:
        operations.normalize(norm, rows, result := np.empty(rows.shape, np.float32))
        return result

    return normalize


class HostLinear:
    def __init__(self, matrix: _native.Matrix, operations: _native.RowOperations) -> None:
        self.num_outputs = matrix.num_outputs
        self._matrix, self._operations = matrix, operations
        self._all_panels = np.arange(math.ceil(self.num_outputs / PANEL_SIZE), dtype=np.int32)

    def __call__(self, rows: Rows, panels: NDArray[np.int32] | None = None, scale: float = 1, cap: float = 0) -> Rows:
        panels = self._all_panels if panels is None else panels
        result = np.empty((len(rows), len(panels) * PANEL_SIZE), np.float32)
        for first in range(0, len(rows), MAX_ROWS):
            part = slice(first, first + MAX_ROWS)
            self._operations.multiply(self._matrix, rows[part], panels, scale, cap, result[part])
        padding = max(0, (int(panels[-1]) + 1) * PANEL_SIZE - self.num_outputs)
        return result[:, : result.shape[1] - padding]

    def look_up(self, indices: Sequence[int]) -> Rows:
        size = self._matrix.num_inputs
        result = np.empty((len(indices), size + -size % PANEL_SIZE), np.float32)
        self._operations.look_up(self._matrix, indices, 1, result)
        return result[:, :size]


@dataclass
class _Layers:
    _stack: _native.HeadLayers
    cache_size: CacheSize

    def new_cache(self) -> Cache:
        return self._stack.new_cache()

    @reporting_out_of_memory()
    def run(self, inputs: Sequence[ForwardInput], hidden: Rows, attention_inputs: Rows | None = None) -> Rows:
        results = []
        for call, part in whole_inputs_in_calls(inputs):
            results.append(np.empty((sum(len(entry.logits_indices) for entry in call), hidden.shape[1]), np.float32))
            self._stack.run(
                call, hidden[part], None if attention_inputs is None else attention_inputs[part], results[-1]
            )
        return np.concatenate(results)

    @reporting_out_of_memory()
    def run_sublayer(self, inputs: Sequence[ForwardInput], sublayer: Sublayer, rows: Rows) -> Rows:
        result = np.empty(rows.shape, np.float32)
        for call, part in whole_inputs_in_calls(inputs):
            self._stack.run_sublayer(call, *sublayer, rows[part], result[part])
        return result

    @reporting_out_of_memory()
    def store(self, inputs: Sequence[ForwardInput], rows: Rows) -> None:
        for call, part in whole_inputs_in_calls(inputs):
            self._stack.store(call, rows[part])
