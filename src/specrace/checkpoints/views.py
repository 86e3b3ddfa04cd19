"""Tensors that are made from stored ones as they are read: some of their rows, a transpose, or two parts joined.

A stack is a tensor whose first dimension counts experts. Views read it as one long matrix, the result of `unstacked`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrace.checkpoints.gguf.blocks import QuantizedRows, mxfp4_rows
from specrace.checkpoints.tensors import StoredTensor, to_floats
from specrace.errors import SpecraceError

RowReader = Callable[[int, int], NDArray[Any]]


@dataclass(frozen=True)
class View(StoredTensor):
    """A subclass gives its rows through `row_reader`."""

    source: StoredTensor

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        return self.row_reader()(start, stop)

    def read_floats(self) -> NDArray[np.float32]:
        return to_floats(self.read_rows(0, self.shape[0]))

    def reshaped(self, shape: tuple[int, ...]) -> StoredTensor:
        """This suits a view that changes only values."""
        return replace(self, shape=shape, source=self.source.reshaped(shape))


def like(source: StoredTensor, **changes: Any) -> dict[str, Any]:
    """Return the arguments for a view of `source`, which has its name, dtype and shape unless they are changed."""
    return {field.name: getattr(source, field.name) for field in fields(StoredTensor)} | {"source": source} | changes


@dataclass(frozen=True)
class _Rows(View):
    rows: range | NDArray[np.intp]

    def row_reader(self) -> RowReader:
        read = self.source.row_reader()

        def read_rows(start: int, stop: int) -> NDArray[Any]:
            first, end, wanted = self._span(start, stop)
            return np.ascontiguousarray(read(first, end)[wanted])

        return read_rows

    def read_quantized(self, start: int, stop: int) -> QuantizedRows:
        first, end, wanted = self._span(start, stop)
        parts: list[NDArray[Any]] = list(self.source.read_quantized(first, end))
        by_row = [part.reshape(end - first, part.size // (end - first)) for part in parts]
        return QuantizedRows._make(np.ascontiguousarray(part[wanted]) for part in by_row)

    def _span(self, start: int, stop: int) -> tuple[int, int, slice | NDArray[np.intp]]:
        """Return the range of the source's rows that holds these, and where they lie within it."""
        rows = self.rows[start:stop]
        if isinstance(rows, range):
            return rows[0], rows[-1] + 1, slice(None, None, rows.step)
        return int(rows.min()), int(rows.max()) + 1, rows - rows.min()


def rows_of(tensor: StoredTensor, rows: range | NDArray[np.intp]) -> StoredTensor:
    return _Rows(**like(tensor, shape=(len(rows), *tensor.shape[1:])), rows=rows)


@dataclass(frozen=True)
class _Shuffled(View):
    rows: NDArray[np.intp]

    def row_reader(self) -> RowReader:
        whole = self.source.read_rows(0, self.source.shape[0])
        return lambda start, stop: whole[self.rows[start:stop]]


def shuffled_rows(tensor: StoredTensor, rows: NDArray[np.intp]) -> StoredTensor:
    """This is `rows_of` for floats whose wanted rows lie far apart, so that the tensor is best read whole."""
    return _Shuffled(**like(tensor, shape=(len(rows), *tensor.shape[1:])), rows=rows)


def unstacked(stack: StoredTensor) -> StoredTensor:
    return stack.reshaped((stack.shape[0] * stack.shape[1], *stack.shape[2:]))


@dataclass(frozen=True)
class _Stack(View):
    """A stack that can be read only once it is unstacked again."""

    def reshaped(self, shape: tuple[int, ...]) -> StoredTensor:
        assert shape == self.source.shape
        return self.source


def _stacked(matrix: StoredTensor, count: int) -> StoredTensor:
    return _Stack(**like(matrix, shape=(count, matrix.shape[0] // count, *matrix.shape[1:])))


def every_other_row(stack: StoredTensor, first: int) -> StoredTensor:
    """Return a stack with the even or the odd rows of each expert."""
    _require(
        stack, len(stack.shape) > 1 and all(stack.shape) and stack.shape[1] % 2 == 0, "pairs of rows for each expert"
    )
    matrix = unstacked(stack)
    return _stacked(rows_of(matrix, range(first, matrix.shape[0], 2)), stack.shape[0])


@dataclass(frozen=True)
class _Transposed(View):
    def row_reader(self) -> RowReader:
        num_rows = self.source.shape[2]
        matrix_of = functools.lru_cache(1)(lambda expert: self.source.read_rows(expert, expert + 1)[0].T)

        def read_rows(start: int, stop: int) -> NDArray[Any]:
            expert, first = divmod(start, num_rows)  # No read goes past the end of one expert.
            return np.ascontiguousarray(matrix_of(expert)[first : first + stop - start])

        return read_rows


def transposed_stack(stack: StoredTensor) -> StoredTensor:
    _require(stack, len(stack.shape) == 3 and all(stack.shape), "a matrix for each expert")
    count, num_columns, num_rows = stack.shape
    return _stacked(_Transposed(**like(stack, shape=(count * num_rows, num_columns))), count)


@dataclass(frozen=True)
class Mxfp4Tensor(View):
    """In safetensors, an MXFP4 block is 16 bytes of two codes each, and a scale in another tensor."""

    scales: StoredTensor

    @classmethod
    def of(cls, blocks: StoredTensor, scales: StoredTensor | None) -> StoredTensor:
        """Return a stack, given `blocks` as [expert, row, block, 16] and their `scales`."""
        is_whole = len(blocks.shape) == 4 and all(blocks.shape) and scales and blocks.shape == (*scales.shape, 16)
        _require(blocks, bool(is_whole and scales and blocks.dtype == scales.dtype == "U8"), "MXFP4 blocks with scales")
        assert scales is not None
        codes = unstacked(blocks)
        shape = (codes.shape[0], 32 * codes.shape[1])
        return _stacked(cls(**like(codes, dtype="MXFP4", shape=shape), scales=unstacked(scales)), blocks.shape[0])

    def read_quantized(self, start: int, stop: int) -> QuantizedRows:
        pairs, scales = self.source.read_bytes(start, stop), self.scales.read_bytes(start, stop)
        codes = np.stack([pairs & np.uint8(15), pairs >> np.uint8(4)], axis=-1)
        return mxfp4_rows(codes.reshape(len(pairs), -1), scales.reshape(-1, 1))


def _require(tensor: StoredTensor, condition: bool, expected: str) -> None:
    if not condition:
        found = f"{tensor.dtype} of the shape {list(tensor.shape)}"
        raise SpecraceError(f"{tensor.name} in {tensor.path} is {found}, and not {expected}; download the model again")
