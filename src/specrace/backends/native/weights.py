"""From a checkpoint's tensors to packed matrices.

Tensors are read and converted a few rows at a time, so loading needs hardly more memory than the result.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from specrace import _native
from specrace._native import Format
from specrace.backends.native.architecture import Architecture
from specrace.checkpoints import StoredTensor
from specrace.errors import SpecraceError

WEIGHT_CHOICES = ("stored", "q8", "q4")
_STORED_FORMATS = {"F32": Format.f32, "F16": Format.f16, "BF16": Format.bf16}
_PANEL_ROWS = 32
_SLICE_WEIGHTS = 2**18  # stays in the L2 cache between reading and packing


class Formats(NamedTuple):
    layers: Format
    embeddings: Format  # and the output layer

    @classmethod
    def choose(cls, weights: str, stored: Format) -> "Formats":
        if weights == "stored":
            return cls(stored, stored)
        return cls(Format[weights], Format.q8)  # four bits there would cost far more quality than they save memory

    def num_bytes(self, architecture: Architecture) -> int:
        layers = architecture.num_layer_weights * _native.block_bytes(self.layers)
        embeddings = architecture.num_embedding_weights * _native.block_bytes(self.embeddings)
        return (layers + embeddings) // _PANEL_ROWS**2


def stored_format(tensors: Mapping[str, StoredTensor]) -> Format:
    """The format of the matrices. If they differ, fp32 holds them all exactly."""
    dtypes = {tensor.dtype for tensor in tensors.values() if len(tensor.shape) == 2} & set(_STORED_FORMATS)
    return _STORED_FORMATS[dtypes.pop()] if len(dtypes) == 1 else Format.f32


class Loader:
    """`assemble` checks every tensor and sets memory aside. `fill` then does the slow part."""

    def __init__(self, name: str, architecture: Architecture, tensors: Mapping[str, StoredTensor]) -> None:
        self._name = name
        self._architecture = architecture
        self._tensors = tensors
        self._arena = _native.Arena()
        self._unfilled: list[tuple[_native.Matrix, StoredTensor]] = []

    def assemble(self, formats: Formats) -> _native.Model:
        architecture = self._architecture
        layers = [self._layer(index, formats.layers) for index in range(len(architecture.windows))]
        if any(name.startswith(f"model.layers.{len(layers)}.") for name in self._tensors):
            raise self._damaged(f"it has more than the {len(layers)} layers of its config.json")
        shape = architecture.vocab_size, architecture.width
        embedding = self._matrix("model.embed_tokens", shape, formats.embeddings)
        return _native.Model(
            embedding=embedding,
            layers=layers,
            final_norm=self._vector("model.norm.weight", architecture.width),
            head=embedding if self._is_tied() else self._matrix("lm_head", shape, formats.embeddings),
            frequencies=architecture.rotary.frequencies,
            rotary_scale=architecture.rotary.scale,
            norm_epsilon=architecture.norm_epsilon,
        )

    def fill(self, isa: str, num_threads: int, progress: Callable[[float], None]) -> None:
        def fill_one(matrix: _native.Matrix, tensor: StoredTensor) -> int:
            num_rows, num_columns = tensor.shape
            step = max(1, _SLICE_WEIGHTS // num_columns // _PANEL_ROWS) * _PANEL_ROWS
            for row in range(0, num_rows, step):
                matrix.fill(isa, row, _STORED_FORMATS[tensor.dtype], tensor.read_rows(row, row + step))
            return num_rows * num_columns

        done, total = 0, sum(tensor.shape[0] * tensor.shape[1] for _, tensor in self._unfilled)
        threads = ThreadPoolExecutor(min(num_threads, 8))
        try:
            for num_weights in threads.map(fill_one, *zip(*self._unfilled, strict=True)):
                done += num_weights
                progress(done / total)
        finally:
            threads.shutdown(cancel_futures=True)

    def _layer(self, index: int, format: Format) -> _native.Layer:
        architecture, prefix = self._architecture, f"model.layers.{index}."
        query, key, value, output, gate, up, down = (
            self._matrix(prefix + name, shape, format, biased=name in architecture.biased)
            for name, shape in architecture.layer_shapes.items()
        )

        def head_norm(name: str) -> list[float]:
            return self._vector(prefix + name, architecture.head_dim) if architecture.normalizes_heads else []

        return _native.Layer(
            attention_norm=self._vector(prefix + "input_layernorm.weight", architecture.width),
            query=query,
            key=key,
            value=value,
            query_norm=head_norm("self_attn.q_norm.weight"),
            key_norm=head_norm("self_attn.k_norm.weight"),
            output=output,
            network_norm=self._vector(prefix + "post_attention_layernorm.weight", architecture.width),
            gate=gate,
            up=up,
            down=down,
            window=architecture.windows[index],
        )

    def _is_tied(self) -> bool:
        """Some tied checkpoints store a copy as the output layer, and some fine-tunes store a different matrix."""
        head, embedding = self._tensors.get("lm_head.weight"), self._tensors["model.embed_tokens.weight"]
        if not self._architecture.ties_embeddings or head is None:
            return self._architecture.ties_embeddings
        return head.shape == embedding.shape and all(
            np.array_equal(head.read_rows(row, row + 1024), embedding.read_rows(row, row + 1024))
            for row in range(0, head.shape[0], 1024)
        )

    def _matrix(self, name: str, shape: tuple[int, int], format: Format, *, biased: bool = False) -> _native.Matrix:
        tensor = self._tensor(name + ".weight", shape)
        matrix = _native.Matrix(self._arena, format, *shape, self._vector(name + ".bias", shape[0]) if biased else [])
        self._unfilled.append((matrix, tensor))
        return matrix

    def _vector(self, name: str, size: int) -> list[float]:
        values: list[float] = self._tensor(name, (size,)).read_floats().tolist()
        return values

    def _tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise self._damaged(f"it lacks the tensor {name}")
        if tensor.shape != shape:
            raise self._damaged(f"{name} has the shape {list(tensor.shape)}, where config.json implies {list(shape)}")
        if tensor.dtype not in _STORED_FORMATS:
            raise SpecraceError(f"{self._name} stores {name} as {tensor.dtype}; use a bf16, fp16 or fp32 copy")
        return tensor

    def _damaged(self, cause: str) -> SpecraceError:
        return SpecraceError(f"cannot load {self._name}: {cause}; use weights and a config.json of the same model")
