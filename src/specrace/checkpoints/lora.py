"""The arithmetic of merging LoRA (Hu et al. 2021) and DoRA (Liu et al. 2024) into a weight matrix.

LoRA adds `scale * B @ A` to the matrix. DoRA then rescales each row to a learnt length. Both work row by row, so a
back end merges a few rows at a time and never holds a second copy of a matrix.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from specrace.checkpoints.tensors import StoredTensor
from specrace.errors import SpecraceError

# This takes the index of a row and the rows from there on, and returns them merged, as a new array.
MergeRows = Callable[[int, NDArray[np.float32]], NDArray[np.float32]]
_FLOAT64_BITS = 53


@dataclass(frozen=True)
class Lora:
    """The factors for one matrix. `a` is [rank, inputs], `b` is [outputs, rank], and `magnitude` is DoRA's row lengths.

    An embedding has a row for each input, where a linear layer has one for each output.
    """

    a: StoredTensor
    b: StoredTensor
    scale: float
    magnitude: StoredTensor | None
    is_embedding: bool

    @property
    def shape(self) -> tuple[int, int]:
        """This is the shape of the matrix that the factors fit."""
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (inputs, outputs) if self.is_embedding else (outputs, inputs)

    def read(self) -> MergeRows:
        """Read the factors from disk. They stay in memory for as long as the result is kept."""
        a, b = _finite_values(self.a), _finite_values(self.b)
        left, right = (a.T, b.T) if self.is_embedding else (b, a)
        # A seed's text must be the same on every machine, but each BLAS sums in its own order. With this few bits
        # in each factor, every partial sum is exact in float64, so the order cannot matter.
        num_bits = (_FLOAT64_BITS - len(right).bit_length()) // 2
        left, right = _to_fixed_point(left, num_bits), _to_fixed_point(right.T, num_bits).T
        lengths = None if self.magnitude is None else _finite_values(self.magnitude).reshape(-1, 1)

        def merge_rows(start: int, rows: NDArray[np.float32]) -> NDArray[np.float32]:
            span = slice(start, start + len(rows))
            merged = left[span] @ right
            merged *= self.scale
            merged += rows
            if lengths is not None:
                merged *= lengths[span] / np.sqrt(np.square(merged).sum(axis=1, keepdims=True))
            return merged.astype(np.float32)

        return merge_rows


def _finite_values(tensor: StoredTensor) -> NDArray[np.float64]:
    values = tensor.read_floats()
    if not np.isfinite(values).all():
        raise SpecraceError(f"{tensor.name} in {tensor.path} holds NaN or infinity; use an earlier checkpoint")
    return values.astype(np.float64)


def _to_fixed_point(matrix: NDArray[np.float64], num_bits: int) -> NDArray[np.float64]:
    """Round each row to whole multiples of a power of two, so that its largest value has `num_bits` bits."""
    _, exponents = np.frexp(np.abs(matrix).max(axis=1, keepdims=True))
    steps = np.ldexp(1.0, exponents - num_bits)
    rounded: NDArray[np.float64] = np.rint(matrix / steps) * steps
    return rounded
