"""Reads one GGUF file: its header at once, and its tensors a few rows at a time.

The header is parsed here because the gguf package's reader makes two NumPy arrays for each item of a list, which takes
seconds for a vocabulary.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from specrace.checkpoints.gguf.blocks import BLOCK_DECODERS, Bytes, QuantizedRows
from specrace.checkpoints.gguf.file_names import MAGIC
from specrace.checkpoints.layout import unreadable
from specrace.checkpoints.tensors import NUMPY_DTYPES, StoredTensor, damaged, refuse_lfs_pointer
from specrace.errors import SpecraceError

_VERSIONS = (2, 3)
_STRUCT_CODES = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # The keys are GGUFValueType's numbers.


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    """A tensor in a GGUF file.

    Some files interleave the two halves of each query and key head, because llama.cpp rotates adjacent pairs. For such
    a tensor `interleaved_rows` is the size of a head, and reading puts the rows back in order.
    """

    interleaved_rows: int = 0

    @property
    def is_readable(self) -> bool:
        return self.dtype in NUMPY_DTYPES or (self.dtype in BLOCK_DECODERS and len(self.shape) == 2)

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        """Return float rows as they are stored, and quantised rows as float32."""
        data = self._row_bytes(start, stop)
        values = data.view(NUMPY_DTYPES[self.dtype]) if self.dtype in NUMPY_DTYPES else self._as_floats(data)
        return values.reshape(len(data), *self.shape[1:])

    def read_floats(self) -> NDArray[np.float32]:
        return self._as_floats(self._row_bytes(0, self.shape[0])).reshape(self.shape)

    def read_quantized(self, start: int, stop: int) -> QuantizedRows:
        """Return quantised rows without converting them. The quants are [row, input]."""
        data, (_, block_bytes) = self._row_bytes(start, stop), gguf.GGML_QUANT_SIZES[GGMLQuantizationType[self.dtype]]
        rows = BLOCK_DECODERS[self.dtype](data.reshape(-1, block_bytes))
        return rows._replace(quants=rows.quants.reshape(len(data), -1))

    def _as_floats(self, data: Bytes) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):  # A non-finite weight is reported when it reaches the logits.
            return gguf.dequantize(data, GGMLQuantizationType[self.dtype])

    def _row_bytes(self, start: int, stop: int) -> Bytes:
        [row_bytes] = gguf.quant_shape_to_byte_shape(self.shape[1:] or (1,), GGMLQuantizationType[self.dtype])
        rows, head = range(self.shape[0])[start:stop], self.interleaved_rows or 1
        first, end = rows.start // head * head, -(-rows.stop // head) * head
        data = np.empty((end - first, row_bytes), np.uint8)
        self._read_into(data, first * row_bytes)
        if self.interleaved_rows:
            data = data.reshape(-1, head // 2, 2, row_bytes).swapaxes(1, 2).reshape(data.shape)
        return data[rows.start - first : rows.stop - first]


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


def read_header(path: Path) -> Header:
    """Return a file's metadata as plain Python values, and its tensors, all of which lie within the file."""
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise unreadable(path, error) from None
    except (EOFError, struct.error):
        raise damaged(path, "it is shorter than its header says") from None
    except ValueError as error:
        raise damaged(path, str(error)) from None


def _check_start(path: Path, start: bytes) -> None:
    refuse_lfs_pointer(path, start)
    if not MAGIC.startswith(start[:4]):
        raise SpecraceError(f"{path} is not a GGUF file (it starts with {start[:12]!r}); download the model again")
    [version] = struct.unpack_from("<I", start, len(MAGIC))
    if version not in _VERSIONS:
        kind = "big-endian" if int.from_bytes(start[4:8], "big") in _VERSIONS else f"of GGUF version {version}"
        raise SpecraceError(f"{path} is {kind}; use a little-endian file of version 2 or 3")


class _Parser:
    """Reads the fields that follow the magic and the version. Damage raises EOFError, struct.error or ValueError."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._offset = path, data, len(MAGIC) + 4

    def header(self) -> Header:
        num_tensors, num_keys = self._numbers("QQ")
        metadata = {self._strings(1)[0]: self._value() for _ in range(num_keys)}
        entries = {self._strings(1)[0]: self._tensor_entry() for _ in range(num_tensors)}
        if len(metadata) < num_keys or len(entries) < num_tensors:
            raise ValueError("two keys or two tensors have the same name")
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() > 1:
            raise ValueError("general.alignment is not a power of two")
        start, tensors = self._offset + -self._offset % alignment, []
        for name, (shape, kind, offset) in entries.items():
            if start + offset + math.prod(gguf.quant_shape_to_byte_shape(shape or (1,), kind)) > len(self._data):
                raise EOFError
            tensors.append(GgufTensor(name, kind.name, shape, self._path, start + offset))
        return Header(metadata, tensors)

    def _tensor_entry(self) -> tuple[tuple[int, ...], GGMLQuantizationType, int]:
        [num_dimensions] = self._numbers("I")
        if num_dimensions > 4:
            raise ValueError(f"a tensor has {num_dimensions} dimensions")
        *sizes, kind, offset = self._numbers(f"{num_dimensions}QIQ")
        if kind not in gguf.GGML_QUANT_SIZES:
            raise SpecraceError(f"{self._path} has a tensor of the unknown type {kind}; use a file such as Q4_K_M")
        return tuple(reversed(sizes)), GGMLQuantizationType(kind), offset

    def _value(self) -> Any:
        [kind] = self._numbers("I")
        if kind == GGUFValueType.ARRAY:
            return self._values(*self._numbers("IQ"))
        [value] = self._values(kind, 1)
        # Through its shortest decimal form, a float32 gives back the 0.6 that was written, not 0.6000000238.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind not in (*_STRUCT_CODES, GGUFValueType.STRING):
            raise ValueError(f"a value has the unsupported type {kind}")
        return self._numbers(f"{count}{_STRUCT_CODES[kind]}") if kind in _STRUCT_CODES else self._strings(count)

    def _numbers(self, codes: str) -> list[Any]:
        values = struct.unpack_from(f"<{codes}", self._data, self._offset)
        self._offset += struct.calcsize(f"<{codes}")
        return list(values)

    def _strings(self, count: int) -> list[str]:
        data, read_length, strings = self._data, struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            start = self._offset + 8
            self._offset = start + read_length(data, self._offset)[0]
            if self._offset > len(data):
                raise EOFError
            strings.append(data[start : self._offset].decode("utf-8", "replace"))
        return strings
