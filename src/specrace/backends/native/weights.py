"""Reads a checkpoint's matrices into the kernels' memory.

They are read and converted a few rows at a time, so loading needs hardly more memory than the result.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from specrace import _native
from specrace._native import Format
from specrace.backends.native.formats import EXACT_FORMATS, FLOAT_FORMATS
from specrace.checkpoints import StoredTensor

WEIGHT_CHOICES = ("stored", "q8", "q4")
WORKING_BYTES = 200 * 2**20  # This is set aside for activations and the start of a cache.
_PANEL_ROWS = 32
_SLICE_WEIGHTS = 2**18  # A slice of this size stays in the L2 cache between reading and packing.
_SLICES_PER_TASK = 128  # Several threads share a larger matrix, or the embeddings would leave all but one idle.


class _Task(NamedTuple):
    matrix: _native.Matrix
    format: Format
    tensor: StoredTensor
    rows: range  # These are the first rows of its slices.

    @property
    def num_weights(self) -> int:
        return (self.rows.stop - self.rows.start) * self.tensor.shape[1]


class WeightLoader:
    """`matrix` only sets memory aside. `fill` then does the slow part, and no matrix may be used before that."""

    def __init__(self, *, compresses_bf16: bool = False) -> None:
        self.bf16_share = 1.0  # After `fill`, the bf16 matrices take this share of their plain size.
        self._compresses_bf16 = compresses_bf16
        self._arena = _native.Arena()
        self._tasks: list[_Task] = []

    def matrix(self, tensor: StoredTensor, format: Format, bias: list[float]) -> _native.Matrix:
        num_rows, num_columns = tensor.shape
        is_compressed = self._compresses_bf16 and format == Format.bf16
        matrix = _native.Matrix(self._arena, format, num_rows, num_columns, bias, is_compressed)
        step = max(1, _SLICE_WEIGHTS // num_columns // _PANEL_ROWS) * _PANEL_ROWS
        for first in range(0, num_rows, step * _SLICES_PER_TASK):
            rows = range(first, min(first + step * _SLICES_PER_TASK, num_rows), step)
            self._tasks.append(_Task(matrix, format, tensor, rows))
        return matrix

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
        if tensor.dtype not in FLOAT_FORMATS and format == EXACT_FORMATS[tensor.dtype]:
            matrix.fill_quantized(row, *tensor.read_quantized(row, row + rows.step))
        else:
            matrix.fill(isa, row, FLOAT_FORMATS.get(tensor.dtype, Format.f32), read_rows(row, row + rows.step))
    return task.num_weights
