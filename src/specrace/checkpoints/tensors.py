"""Stored tensors, which are read a few rows at a time.

A safetensors file is an 8-byte length, a JSON header of that length, then the tensors' bytes. The safetensors library
checks it, but can't hand bfloat16 to NumPy, so we take the offsets from the header ourselves. Reads are plain reads:
the pages of a mapped file would count towards the process's memory, on top of the packed copy of the weights.

A *view* is made from stored tensors as it is read: some of their rows, a transpose, or two parts joined. A *stack* is a
tensor whose first dimension counts experts. Views read it as one long matrix, the result of `unstacked`.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from specrace import _native
from specrace.checkpoints.gguf.blocks import BLOCK_DECODERS, Bytes, QuantizedRows, mxfp4_rows
from specrace.checkpoints.layout import reporting_unreadable
from specrace.errors import SpecraceError

NUMPY_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LENGTH_BYTES = 8
_LFS_POINTER_START = b"version https://git-lfs"
_Value = TypeVar("_Value")
RowReader = Callable[[int, int], NDArray[Any]]


@dataclass(frozen=True)
class StoredTensor:
    """The place of a tensor on disk. It keeps no file open, so any number of threads may read at once."""

    name: str
    dtype: str  # The dtype is spelt as in safetensors, such as "BF16".
    shape: tuple[int, ...]
    path: Path
    offset_bytes: int

    @property
    def has_supported_type(self) -> bool:
        return self.dtype in NUMPY_DTYPES or self.dtype in BLOCK_DECODERS

    @property
    def loaded_dtype(self) -> str:
        """The dtype of a matrix in memory. A GGUF type that the kernels lack is converted."""
        return self.dtype if self.has_supported_type else "Q8_0"

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        """Return a new C-contiguous copy of `tensor[start:stop]`, as float32, float16, or bfloat16's bits in uint16."""
        if self.dtype not in NUMPY_DTYPES:
            raise SpecraceError(
                f"{self.name} in {self.path} is stored as {self.dtype}; use a model with BF16, F16 or F32 weights"
            )
        return self._read(start, stop, self.shape[1:], NUMPY_DTYPES[self.dtype])

    def read_floats(self) -> NDArray[np.float32]:
        """Return the whole tensor as float32, which holds every stored value exactly."""
        tensor = self if self.shape else self.reshaped((1,))
        return to_floats(tensor.read_rows(0, tensor.shape[0])).reshape(self.shape)

    def row_reader(self) -> RowReader:
        """Return `read_rows`, for calling many times. A subclass may prepare here what those calls share."""
        return self.read_rows

    def read_quantized(self, start: int, stop: int) -> QuantizedRows:
        """Return rows of a quantised dtype without converting them. The quants are [row, input]."""
        raise NotImplementedError("only subclasses have quantised dtypes")

    def read_bytes(self, start: int, stop: int) -> Bytes:
        """Return rows of the dtype U8."""
        return self._read(start, stop, self.shape[1:], "u1")

    def read_integers(self) -> NDArray[np.intp]:
        if self.dtype not in ("I32", "I64"):
            raise SpecraceError(f"{self.name} in {self.path} is stored as {self.dtype}, and not as integers")
        return self._read(0, self.shape[0], self.shape[1:], "<i4" if self.dtype == "I32" else "<i8").astype(np.intp)

    def reshaped(self, shape: tuple[int, ...]) -> "StoredTensor":
        return replace(self, shape=shape)

    def _read(self, start: int, stop: int, row_shape: tuple[int, ...], numpy_dtype: str) -> NDArray[Any]:
        rows = range(self.shape[0])[start:stop]
        array = np.empty((len(rows), *row_shape), numpy_dtype)
        self._read_into(array, rows.start * math.prod(row_shape) * array.itemsize)
        return array

    def _read_into(self, array: NDArray[Any], first_byte: int) -> None:
        with reporting_unreadable(self.path), self.path.open("rb") as file:
            file.seek(self.offset_bytes + first_byte)
            num_bytes = file.readinto(array.reshape(-1).data)
        if num_bytes != array.nbytes:
            raise damaged(self.path, f"it ends inside {self.name}")


def to_floats(stored: NDArray[Any]) -> NDArray[np.float32]:
    """Convert what `read_rows` returns to float32."""
    if stored.dtype != np.uint16:
        return stored.astype(np.float32, copy=False)
    bits = stored.astype(np.uint32)
    bits <<= 16  # A bfloat16 is the upper half of a float32.
    return bits.view(np.float32)


def from_floats(values: NDArray[np.float32], dtype: str) -> NDArray[Any]:
    """Round to the nearest values of `dtype`, with ties to even, in the form that `read_rows` returns."""
    if dtype != "BF16":
        return values.astype(NUMPY_DTYPES[dtype], copy=False)
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Check a safetensors file's header against its size, and say where each tensor lies."""
    try:
        with reporting_unreadable(path), path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(len(_LFS_POINTER_START)))
            # Opening is the check: the tensors must match their shapes and fill the file with no gap or overlap.
            with safe_open(path, framework="numpy"):
                file.seek(0)
                header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
                header = json.loads(file.read(header_bytes), object_pairs_hook=unique_keys)
    except (SafetensorError, ValueError) as error:
        raise damaged(path, str(error)) from None
    data_start = _LENGTH_BYTES + header_bytes
    return {
        name: StoredTensor(name, entry["dtype"], tuple(entry["shape"]), path, data_start + entry["data_offsets"][0])
        for name, entry in header.items()
        if name != "__metadata__"
    }


def unique_keys(pairs: Iterable[tuple[str, _Value]]) -> dict[str, _Value]:
    """Return a dict of the pairs. Raise ValueError if a name repeats, as readers disagree on which entry counts."""
    found: dict[str, _Value] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"two keys or two tensors have the same name, {name}")
        found[name] = value
    return found


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER_START):
        raise SpecraceError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")


def damaged(path: Path, detail: str) -> SpecraceError:
    return SpecraceError(
        f"{path} is truncated or corrupt ({detail}); "
        "download it again (for a hub model: `hf download --force-download MODEL`)"
    )


@dataclass(frozen=True)
class View(StoredTensor):
    """A subclass gives its rows through `row_reader`."""

    source: StoredTensor

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        return self.row_reader()(start, stop)

    def reshaped(self, shape: tuple[int, ...]) -> StoredTensor:
        """A view that changes only values is reshaped with its source."""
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
    """Like `rows_of`, for floats whose wanted rows lie far apart, so that the tensor is best read whole."""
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


def bytes_of(num_weights: int, format: _native.Format) -> int:
    """Return the memory that weights take in the kernels' layout, whose blocks are 32 by 32."""
    return num_weights * _native.block_bytes(format) // (32 * 32)
