"""From a checkpoint's tensors to packed matrices.

Tensors are read and converted a few rows at a time, so loading needs hardly more memory than the result.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, cast

import numpy as np

from specrace import _native
from specrace._native import Format
from specrace.backends.native.formats import EMBEDDING, EXACT_FORMATS, FLOAT_FORMATS, Formats
from specrace.checkpoints import StoredTensor
from specrace.checkpoints.unused import refuse_unused
from specrace.errors import SpecraceError
from specrace.models.spec import Architecture

if TYPE_CHECKING:
    from specrace.checkpoints.gguf.tensors import GgufTensor

WEIGHT_CHOICES = ("stored", "q8", "q4")
_PANEL_ROWS = 32
_SLICE_WEIGHTS = 2**18  # stays in the L2 cache between reading and packing


class Loader:
    """`assemble` checks every tensor and sets memory aside. `fill` then does the slow part."""

    def __init__(
        self,
        name: str,
        config_name: str,
        architecture: Architecture,
        tensors: Mapping[str, StoredTensor],
        formats: Formats,
        *,
        declares_biases: bool,
    ) -> None:
        """A config.json declares its model's biases. In a GGUF file, any matrix may have one."""
        self._declares_biases = declares_biases
        self._unused = set(tensors)
        self._name = name
        self._config_name = config_name
        self._formats = formats
        self._architecture = architecture
        self._tensors = tensors
        self._arena = _native.Arena()
        self._unfilled: list[tuple[_native.Matrix, Format, StoredTensor]] = []

    def assemble(self) -> _native.Model:
        architecture = self._architecture
        layers = [self._layer(index) for index in range(len(architecture.windows))]
        if any(name.startswith(f"model.layers.{len(layers)}.") for name in self._tensors):
            raise self._damaged(f"it has more than the {len(layers)} layers of its {self._config_name}")
        shape = architecture.vocab_size, architecture.width
        embedding = self._matrix("model.embed_tokens", shape)
        model = _native.Model(
            embedding=embedding,
            layers=layers,
            final_norm=self._vector("model.norm.weight", architecture.width),
            head=embedding if self._is_tied() else self._matrix("lm_head", shape),
            frequencies=architecture.rotary.frequencies,
            rotary_scale=architecture.rotary.scale,
            norm_epsilon=architecture.norm_epsilon,
        )
        refuse_unused(self._unused - {"lm_head.weight"}, self._name, self._config_name)  # that may be a tied copy
        return model

    def fill(self, isa: str, num_threads: int, progress: Callable[[float], None]) -> None:
        def fill_one(matrix: _native.Matrix, format: Format, tensor: StoredTensor) -> int:
            num_rows, num_columns = tensor.shape
            step = max(1, _SLICE_WEIGHTS // num_columns // _PANEL_ROWS) * _PANEL_ROWS
            read_rows = tensor.row_reader()
            for row in range(0, num_rows, step):
                if tensor.dtype not in FLOAT_FORMATS and format == EXACT_FORMATS[tensor.dtype]:
                    matrix.fill_quantized(row, *cast("GgufTensor", tensor).read_parts(row, row + step))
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
        architecture, prefix = self._architecture, f"model.layers.{index}."
        query, key, value, output, gate, up, down = (
            self._matrix(prefix + name, shape, biased=name in architecture.biased)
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
            mlp_norm=self._vector(prefix + "post_attention_layernorm.weight", architecture.width),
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
        read_head, read_embedding = head.row_reader(), embedding.row_reader()
        return head.shape == embedding.shape and all(
            np.array_equal(read_head(row, row + 1024), read_embedding(row, row + 1024))
            for row in range(0, head.shape[0], 1024)
        )

    def _matrix(self, name: str, shape: tuple[int, int], *, biased: bool = False) -> _native.Matrix:
        tensor, format = self._tensor(name + ".weight", shape), self._formats[name]
        biased = biased or (not self._declares_biases and name != EMBEDDING and name + ".bias" in self._tensors)
        matrix = _native.Matrix(self._arena, format, *shape, self._vector(name + ".bias", shape[0]) if biased else [])
        self._unfilled.append((matrix, format, tensor))
        return matrix

    def _vector(self, name: str, size: int) -> list[float]:
        values: list[float] = self._tensor(name, (size,)).read_floats().tolist()
        return values

    def _tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise self._damaged(f"it lacks the tensor {name}")
        if tensor.shape != shape:
            implied = f"{self._config_name} implies {list(shape)}"
            raise self._damaged(f"{name} has the shape {list(tensor.shape)}, where {implied}")
        if tensor.dtype not in EXACT_FORMATS:
            raise SpecraceError(f"{self._name} stores {name} as {tensor.dtype}; use a bf16, fp16 or fp32 copy")
        self._unused.discard(name)
        return tensor

    def _damaged(self, cause: str) -> SpecraceError:
        return SpecraceError(
            f"cannot load {self._name}: {cause}; use weights and a {self._config_name} of the same model"
        )
