"""Tensors in a safetensors file, read a few rows at a time.

The file is an 8-byte length, a JSON header of that length, then the tensors' bytes. The safetensors library checks
it, but can't hand bfloat16 to NumPy, so we take the offsets from the header ourselves. Reads are plain reads: the
pages of a mapped file would count towards the process's memory, on top of the packed copy of the weights.
"""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from specrace.checkpoints.gguf.blocks import BLOCK_DECODERS, Bytes, QuantizedRows
from specrace.checkpoints.layout import unreadable
from specrace.errors import SpecraceError

NUMPY_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LENGTH_BYTES = 8
_LFS_POINTER_START = b"version https://git-lfs"
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class StoredTensor:
    """The place of a tensor on disk. It keeps no file open, so any number of threads may read at once."""

    name: str
    dtype: str  # It is spelt as in safetensors, such as "BF16".
    shape: tuple[int, ...]
    path: Path
    offset_bytes: int

    @property
    def has_supported_type(self) -> bool:
        return self.dtype in NUMPY_DTYPES or self.dtype in BLOCK_DECODERS

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        """Return a new C-contiguous copy of `tensor[start:stop]`, as float32, float16, or bfloat16's bits in uint16."""
        rows = range(self.shape[0])[start:stop]
        row_shape = self.shape[1:]
        return self._read(rows.start * math.prod(row_shape), (len(rows), *row_shape))

    def read_floats(self) -> NDArray[np.float32]:
        """Return the whole tensor as float32, which holds every stored value exactly."""
        return to_floats(self._read(0, self.shape))

    def row_reader(self) -> Callable[[int, int], NDArray[Any]]:
        """Return `read_rows`, for calling many times. A subclass may prepare here what those calls share."""
        return self.read_rows

    def read_quantized(self, start: int, stop: int) -> QuantizedRows:
        """Return rows of a quantised dtype without converting them. The quants are [row, input]."""
        raise NotImplementedError("only subclasses have quantised dtypes")

    def read_bytes(self, start: int, stop: int) -> Bytes:
        """This is `read_rows` for the dtype U8."""
        rows = range(self.shape[0])[start:stop]
        array = np.empty((len(rows), *self.shape[1:]), np.uint8)
        self._read_into(array, rows.start * math.prod(self.shape[1:]))
        return array

    def read_integers(self) -> NDArray[np.intp]:
        if self.dtype not in ("I32", "I64"):
            raise SpecraceError(f"{self.name} in {self.path} is stored as {self.dtype}, and not as integers")
        array = np.empty(self.shape, "<i4" if self.dtype == "I32" else "<i8")
        self._read_into(array, 0)
        return array.astype(np.intp)

    def reshaped(self, shape: tuple[int, ...]) -> "StoredTensor":
        return replace(self, shape=shape)

    def _read(self, first_element: int, shape: tuple[int, ...]) -> NDArray[Any]:
        if self.dtype not in NUMPY_DTYPES:
            raise SpecraceError(
                f"{self.name} in {self.path} is stored as {self.dtype}; use a model with BF16, F16 or F32 weights"
            )
        array = np.empty(shape, NUMPY_DTYPES[self.dtype])
        self._read_into(array, first_element * array.itemsize)
        return array

    def _read_into(self, array: NDArray[Any], first_byte: int) -> None:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset_bytes + first_byte)
                num_bytes = file.readinto(array.reshape(-1).data)
        except OSError as error:
            raise unreadable(self.path, error) from None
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
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(len(_LFS_POINTER_START)))
            # Opening is the check: the tensors must match their shapes and fill the file with no gap or overlap.
            with safe_open(path, framework="numpy"):
                file.seek(0)
                header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
                header = json.loads(file.read(header_bytes), object_pairs_hook=unique_keys)
    except (SafetensorError, ValueError) as error:
        raise damaged(path, str(error)) from None
    except OSError as error:
        raise unreadable(path, error) from None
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
