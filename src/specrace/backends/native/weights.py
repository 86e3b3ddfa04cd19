"""Chooses a weight format for each matrix, counts their memory, and reads them into the kernels' layout.

Matrices are read and converted a few rows at a time, so loading needs hardly more memory than the result.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from specrace import _native
from specrace._native import Format
from specrace.checkpoints import StoredTensor
from specrace.checkpoints.tensors import bytes_of
from specrace.models.spec import EMBEDDING, LM_HEAD, PER_LAYER_EMBEDDING, ModelSpec, Place, TensorMap, matrix_sizes

FLOAT_FORMATS = {"F32": Format.f32, "F16": Format.f16, "BF16": Format.bf16}
EXACT_FORMATS = {format.name.upper(): format for format in Format}  # Each keeps every value of its dtype.

_WORTHWHILE_SHARE = 0.85  # Quantising a second time adds error, so it must shrink a matrix to this share or less.
# Routers are small, and rounding their inputs could change a token's experts. So they always run in fp32.
_ROUTERS = ("router", "shared_weight")
# Four bits in these would cost far more quality than they save memory.
_SENSITIVE_ROLES = (EMBEDDING.role, LM_HEAD.role, PER_LAYER_EMBEDDING.role, "delta_beta", "delta_decay")

Formats = dict[Place, Format]
_PANEL_ROWS = 32
_SLICE_WEIGHTS = 2**18  # A slice of this size stays in the L2 cache between reading and packing.


def stored_formats(spec: ModelSpec, found: TensorMap) -> Formats:
    """Return formats that keep every stored value, but for the GGUF types that the kernels lack."""
    return {
        place: _common_format({tensor.loaded_dtype for tensor in found.get(place, found[EMBEDDING])})
        for place in matrix_sizes(spec)
    }


def estimated_formats(spec: ModelSpec, config: Mapping[str, Any]) -> Formats:
    """Return the formats that a config implies, for weights that have not been downloaded."""
    usual = Format.f32 if config.get("dtype", config.get("torch_dtype")) == "float32" else Format.bf16
    experts = Format.mxfp4 if config.get("quantization_config") else usual  # No other quantised model runs natively.
    return {place: experts if place.role.startswith("expert_") else usual for place in matrix_sizes(spec)}


def choose_formats(stored: Formats, weights: str) -> Formats:
    """Return the formats to run in, given the stored ones and the `weights` option."""
    return {
        place: Format.f32
        if place.role in _ROUTERS
        else shrunk(format, weights, is_sensitive=place.role in _SENSITIVE_ROLES)
        for place, format in stored.items()
    }


def shrunk(stored: Format, weights: str, *, is_sensitive: bool) -> Format:
    """Return the format that the `weights` option asks for, unless the stored one is about as small."""
    if weights == "stored":
        return stored
    wanted = Format.q8_0 if is_sensitive else Format[f"{weights}_0"]
    return wanted if _native.block_bytes(wanted) <= _WORTHWHILE_SHARE * _native.block_bytes(stored) else stored


def matrix_bytes(spec: ModelSpec, formats: Formats, bf16_share: float = 1) -> dict[Place, int]:
    """How far bf16 compresses is known only once it has been loaded."""
    return {
        place: round(bytes_of(size, formats[place]) * (bf16_share if formats[place] == Format.bf16 else 1))
        for place, size in matrix_sizes(spec).items()
    }


def has_tied_embeddings(spec: ModelSpec, tensors: TensorMap) -> bool:
    """Some tied checkpoints store a copy as the output layer, and some fine-tunes store a different matrix."""
    if not spec.ties_embeddings or LM_HEAD not in tensors:
        return spec.ties_embeddings
    read_head, read_embedding = tensors[LM_HEAD][0].row_reader(), tensors[EMBEDDING][0].row_reader()
    return all(
        np.array_equal(read_head(row, row + 1024), read_embedding(row, row + 1024))
        for row in range(0, spec.vocab_size, 1024)
    )


def _common_format(dtypes: set[str]) -> Format:
    return EXACT_FORMATS[dtypes.pop()] if len(dtypes) == 1 else Format.f32


class _Task(NamedTuple):
    matrix: _native.Matrix
    format: Format
    tensor: StoredTensor
    rows: range  # The range has the first row of each slice.

    @property
    def num_weights(self) -> int:
        return (self.rows.stop - self.rows.start) * self.tensor.shape[1]


class WeightLoader:
    """`matrix` only sets memory aside. `fill` then does the slow part, and no matrix may be used before that."""

    def __init__(self, *, compresses_bf16: bool = False, slices_per_task: int = 128) -> None:
        """Several threads share a matrix of more slices, or the embeddings would leave all but one idle."""
        self.bf16_share = 1.0  # After `fill`, the bf16 matrices take this share of their plain size.
        self._compresses_bf16, self._slices_per_task = compresses_bf16, slices_per_task
        self._arena = _native.Arena()
        self._tasks: list[_Task] = []

    def matrix(self, tensor: StoredTensor, format: Format, bias: list[float]) -> _native.Matrix:
        num_rows, num_columns = tensor.shape
        is_compressed = self._compresses_bf16 and format == Format.bf16
        matrix = _native.Matrix(self._arena, format, num_rows, num_columns, bias, is_compressed)
        step = max(1, _SLICE_WEIGHTS // num_columns // _PANEL_ROWS) * _PANEL_ROWS
        for first in range(0, num_rows, step * self._slices_per_task):
            rows = range(first, min(first + step * self._slices_per_task, num_rows), step)
            self._tasks.append(_Task(matrix, format, tensor, rows))
        return matrix

    @property
    def num_unfilled_bytes(self) -> int:
        return sum(bytes_of(task.num_weights, task.format) for task in self._tasks)

    def fill(self, isa: str, num_threads: int, progress: Callable[[float], None]) -> None:
        """Read and pack every matrix. `progress` is called on this thread with the share that is done."""
        done, total = 0, sum(task.num_weights for task in self._tasks)
        threads = ThreadPoolExecutor(num_threads)
        try:
            for num_weights in threads.map(lambda task: _fill(task, isa), self._tasks):
                done += num_weights
                progress(done / total)
            if self._compresses_bf16 and (tasks := [task for task in self._tasks if task.format == Format.bf16]):
                num_bytes = sum(matrix.num_bytes for matrix in {task.matrix for task in tasks})
                self.bf16_share = num_bytes / (2 * sum(task.num_weights for task in tasks))
        finally:
            threads.shutdown(cancel_futures=True)
            self._tasks = []


def _fill(task: _Task, isa: str) -> int:
    matrix, format, tensor, rows = task
    read_rows = tensor.row_reader()
    for row in rows:
        if tensor.dtype not in FLOAT_FORMATS and format == EXACT_FORMATS.get(tensor.dtype):
            matrix.fill_quantized(row, *tensor.read_quantized(row, row + rows.step))
        else:
            matrix.fill(isa, row, FLOAT_FORMATS.get(tensor.dtype, Format.f32), read_rows(row, row + rows.step))
    return task.num_weights
