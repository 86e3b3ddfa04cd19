"""Builds the decoder's blocks from a checkpoint's tensors.

Tensors are read and converted a few rows at a time, so loading needs hardly more memory than the result.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, cast

import numpy as np

from specrace import _native
from specrace._native import Format
from specrace.backends.native.formats import EXACT_FORMATS, FLOAT_FORMATS, Formats
from specrace.checkpoints import Checkpoint, StoredTensor
from specrace.checkpoints.unused import refuse_unused
from specrace.errors import SpecraceError
from specrace.models.spec import ModelSpec

if TYPE_CHECKING:
    from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint
    from specrace.checkpoints.gguf.gguf_file import GgufTensor

WEIGHT_CHOICES = ("stored", "q8", "q4")
_PANEL_ROWS = 32
_SLICE_WEIGHTS = 2**18  # A slice of this size stays in the L2 cache between reading and packing.


class WeightLoader:
    """`assemble` checks every tensor and sets memory aside. `fill` then does the slow part."""

    def __init__(
        self,
        checkpoint: "Checkpoint | GgufCheckpoint",
        spec: ModelSpec,
        tensors: Mapping[str, StoredTensor],
        formats: Formats,
    ) -> None:
        self._name, self._config_name = checkpoint.name, checkpoint.config_name
        self._declares_biases = isinstance(checkpoint, Checkpoint)  # In a GGUF file, any matrix may have a bias.
        self._spec, self._tensors, self._formats = spec, tensors, formats
        self._unused = set(tensors)
        self._arena = _native.Arena()
        self._unfilled: list[tuple[_native.Matrix, Format, StoredTensor]] = []

    def assemble(self) -> _native.Model:
        """Return the model, whose matrices must not be used until `fill` has finished."""
        spec = self._spec
        layers = [self._layer(index) for index in range(len(spec.layers))]
        if spec.name("attention_norm", len(layers)) + ".weight" in self._tensors:
            raise self._mismatch(f"it has more than the {len(layers)} layers of its {self._config_name}")
        shape, head = (spec.vocab_size, spec.hidden_size), spec.name("lm_head")
        embedding = self._matrix(spec.name("embedding"), shape)
        final_norm = self._norm(spec.name("final_norm"), spec.hidden_size)
        lm_head = embedding if self._is_tied() else self._matrix(head, shape)
        refuse_unused(self._unused - {head + ".weight"}, self._name, self._config_name)  # It may be a tied copy.
        return _native.Model(embedding, layers, final_norm, lm_head)

    def fill(self, isa: str, num_threads: int, progress: Callable[[float], None]) -> None:
        """Read and pack every matrix. `progress` is called on this thread with the share that is done."""

        def fill_one(matrix: _native.Matrix, format: Format, tensor: StoredTensor) -> int:
            num_rows, num_columns = tensor.shape
            step = max(1, _SLICE_WEIGHTS // num_columns // _PANEL_ROWS) * _PANEL_ROWS
            read_rows = tensor.row_reader()
            for row in range(0, num_rows, step):
                if tensor.dtype not in FLOAT_FORMATS and format == EXACT_FORMATS[tensor.dtype]:
                    matrix.fill_quantized(row, *cast("GgufTensor", tensor).read_quantized(row, row + step))
                else:
                    read_as = FLOAT_FORMATS.get(tensor.dtype, Format.f32)
                    matrix.fill(isa, row, read_as, read_rows(row, row + step))
            return num_rows * num_columns

        done, total = 0, sum(tensor.shape[0] * tensor.shape[1] for *_, tensor in self._unfilled)
        threads = ThreadPoolExecutor(min(num_threads, 8))
        try:
            for num_weights in threads.map(fill_one, *zip(*self._unfilled, strict=True)):
                done += num_weights
                progress(done / total)
        finally:
            threads.shutdown(cancel_futures=True)

    def _layer(self, index: int) -> _native.Layer:
        spec, (attention, _, biased) = self._spec, self._spec.layers[index]
        query, key, value, output, gate, up, down = (
            self._matrix(spec.name(role, index), shape, biased=role in biased)
            for role, shape in spec.layer_shapes(index).items()
        )
        query_norm, key_norm = (
            self._norm(spec.name(role, index), attention.head_dim) if attention.qk_norm else _native.RmsNorm([], 0)
            for role in ("query_norm", "key_norm")
        )
        options = _native.Rope(*attention.rope), attention.head_dim, attention.window, attention.scale
        return _native.Layer(
            self._norm(spec.name("attention_norm", index), spec.hidden_size),
            _native.Attention(query, key, value, output, query_norm, key_norm, *options),
            self._norm(spec.name("mlp_norm", index), spec.hidden_size),
            _native.Mlp(gate, up, down),
        )

    def _is_tied(self) -> bool:
        """Some tied checkpoints store a copy as the output layer, and some fine-tunes store a different matrix."""
        head = self._tensors.get(self._spec.name("lm_head") + ".weight")
        if not self._spec.ties_embeddings or head is None:
            return self._spec.ties_embeddings
        embedding = self._tensors[self._spec.name("embedding") + ".weight"]
        read_head, read_embedding = head.row_reader(), embedding.row_reader()
        return head.shape == embedding.shape and all(
            np.array_equal(read_head(row, row + 1024), read_embedding(row, row + 1024))
            for row in range(0, head.shape[0], 1024)
        )

    def _matrix(self, name: str, shape: tuple[int, int], *, biased: bool = False) -> _native.Matrix:
        tensor, format = self._tensor(name + ".weight", shape), self._formats[name]
        if not self._declares_biases:
            biased |= name + ".bias" in self._tensors and name != self._spec.name("embedding")
        matrix = _native.Matrix(self._arena, format, *shape, self._vector(name + ".bias", shape[0]) if biased else [])
        self._unfilled.append((matrix, format, tensor))
        return matrix

    def _norm(self, name: str, size: int) -> _native.RmsNorm:
        return _native.RmsNorm(self._vector(name + ".weight", size), self._spec.norm_epsilon)

    def _vector(self, name: str, size: int) -> list[float]:
        return cast(list[float], self._tensor(name, (size,)).read_floats().tolist())

    def _tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise self._mismatch(f"it lacks the tensor {name}")
        if tensor.shape != shape:
            implied = f"{self._config_name} implies {list(shape)}"
            raise self._mismatch(f"{name} has the shape {list(tensor.shape)}, where {implied}")
        if tensor.dtype not in EXACT_FORMATS:
            raise SpecraceError(f"{self._name} stores {name} as {tensor.dtype}; use a bf16, fp16 or fp32 copy")
        self._unused.discard(name)
        return tensor

    def _mismatch(self, cause: str) -> SpecraceError:
        return SpecraceError(
            f"cannot load {self._name}: {cause}; use weights and a {self._config_name} of the same model"
        )
