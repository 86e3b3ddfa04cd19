"""Tensors in a GGUF file, read a few rows at a time like those in a safetensors file."""

from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from specrace.checkpoints.gguf.blocks import UNPACKERS, Bytes, Parts
from specrace.checkpoints.tensors import NUMPY_DTYPES, StoredTensor


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    # Llama files interleave the two halves of each query and key head, as llama.cpp rotates adjacent pairs.
    # If this is such a tensor, the size of a head. Reading puts the rows back.
    interleaved_rows: int = 0

    @property
    def is_readable(self) -> bool:
        return self.dtype in NUMPY_DTYPES or (self.dtype in UNPACKERS and len(self.shape) == 2)

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        """Quantised rows come as float32."""
        data = self._row_bytes(start, stop)
        values = data.view(NUMPY_DTYPES[self.dtype]) if self.dtype in NUMPY_DTYPES else self._as_floats(data)
        return values.reshape(len(data), *self.shape[1:])

    def read_floats(self) -> NDArray[np.float32]:
        return self._as_floats(self._row_bytes(0, self.shape[0])).reshape(self.shape)

    def read_parts(self, start: int, stop: int) -> Parts:
        """Quantised rows as they are."""
        data, (_, block_bytes) = self._row_bytes(start, stop), gguf.GGML_QUANT_SIZES[self._type]
        parts = UNPACKERS[self.dtype](data.reshape(-1, block_bytes))
        return parts._replace(levels=parts.levels.reshape(len(data), -1))

    @property
    def _type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.dtype]

    def _as_floats(self, data: Bytes) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):  # a non-finite weight is reported when it reaches the logits
            return gguf.dequantize(data, self._type)

    def _row_bytes(self, start: int, stop: int) -> Bytes:
        [row_bytes] = gguf.quant_shape_to_byte_shape(self.shape[1:] or (1,), self._type)
        rows, head = range(self.shape[0])[start:stop], self.interleaved_rows or 1
        first, end = rows.start // head * head, -(-rows.stop // head) * head
        data = np.empty((end - first, row_bytes), np.uint8)
        self._read_into(data, first * row_bytes)
        if self.interleaved_rows:
            data = data.reshape(-1, head // 2, 2, row_bytes).swapaxes(1, 2).reshape(data.shape)
        return data[rows.start - first : rows.stop - first]
