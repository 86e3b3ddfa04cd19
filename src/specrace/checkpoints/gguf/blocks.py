"""Takes GGUF's quantised blocks apart into the numbers that they hold. No value is changed.

In every type a weight is (quant - zero) * scale, plus a minimum in some, and the zero is fixed for the type. Q4_0 to
Q8_0 store the scale and the minimum as fp16 factors for each 32 weights. The K-quants store them for each 256, with
small integer multipliers for each run of 16 or 32. In IQ4_NL, IQ4_XS and MXFP4, a quant is instead an index into a
table of 16 values, which the kernels hold.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class QuantizedRows(NamedTuple):
    """The parts of quantised weights, in the order in which `Matrix.fill_quantized` takes them.

    There is one of `quants` for each weight. For each block, `factors` has the fp16 bits of the scale and then of the
    minimum, and `multipliers` has those of every run's scale and then those of every run's minimum. MXFP4's factors
    are bf16, because fp16 lacks their range.
    """

    quants: Bytes
    factors: NDArray[np.uint16]
    multipliers: NDArray[np.int8]


def _fields(data: Bytes, num_bits: int, stride: int) -> Bytes:
    """Split each row of bytes into fields. Each `stride` bytes yield their lowest fields first, then their next."""
    flat = np.ascontiguousarray(data).reshape(-1)
    piece = np.dtype((np.void, stride))  # This lets NumPy move `stride` bytes at a time.
    planes = [(flat >> shift & (1 << num_bits) - 1).view(piece) for shift in range(0, 8, num_bits)]
    return np.stack(planes, axis=1).view(np.uint8).reshape(len(data), -1)


def _joined(low: Bytes, num_low_bits: int, high: Bytes) -> Bytes:
    return low | high * np.uint8(1 << num_low_bits)  # NumPy multiplies bytes faster than it shifts them.


def _rows(quants: Bytes, factors: Bytes, scales: Bytes | None = None, minimums: Bytes | None = None) -> QuantizedRows:
    multipliers = np.empty(0, np.uint8) if scales is None else scales
    if minimums is not None:
        multipliers = np.hstack([multipliers, -minimums])  # The file's minimums are to be subtracted.
    return QuantizedRows(quants, factors.copy().view(np.uint16), multipliers.copy().view(np.int8))


def _q8_0(blocks: Bytes) -> QuantizedRows:
    return _rows(blocks[:, 2:] ^ np.uint8(128), blocks[:, :2])


def _q4_0_or_1(blocks: Bytes) -> QuantizedRows:
    return _rows(_fields(blocks[:, -16:], 4, 16), blocks[:, :-16])


def _q5_0_or_1(blocks: Bytes) -> QuantizedRows:
    high = np.unpackbits(blocks[:, -20:-16], bitorder="little").reshape(-1, 32)
    return _rows(_joined(_fields(blocks[:, -16:], 4, 16), 4, high), blocks[:, :-20])


def _q2_k(blocks: Bytes) -> QuantizedRows:
    multipliers, quants, factors = np.hsplit(blocks, [16, 80])
    return _rows(_fields(quants, 2, 32), factors, *np.hsplit(_fields(multipliers, 4, 16), 2))


def _q3_k(blocks: Bytes) -> QuantizedRows:
    high, low, low_scales, high_scales, factors = np.hsplit(blocks, [32, 96, 104, 108])
    scales = _joined(_fields(low_scales, 4, 8), 4, _fields(high_scales, 2, 4)) - np.uint8(32)
    return _rows(_joined(_fields(low, 2, 32), 2, _fields(high, 1, 32)), factors, scales)


def _six_bit_multipliers(data: Bytes) -> list[Bytes]:
    """Return 8 scales and 8 minimums. The first four have a byte each, whose top bits extend the others' nibbles."""
    scales, minimums, nibbles = np.hsplit(data, 3)
    pairs = zip((scales, minimums), np.hsplit(_fields(nibbles, 4, 4), 2), strict=True)
    return [np.hstack([first & np.uint8(63), _joined(rest, 4, first >> np.uint8(6))]) for first, rest in pairs]


def _q4_k(blocks: Bytes) -> QuantizedRows:
    factors, multipliers, quants = np.hsplit(blocks, [4, 16])
    return _rows(_fields(quants, 4, 32), factors, *_six_bit_multipliers(multipliers))


def _q5_k(blocks: Bytes) -> QuantizedRows:
    factors, multipliers, high, low = np.hsplit(blocks, [4, 16, 48])
    return _rows(_joined(_fields(low, 4, 32), 4, _fields(high, 1, 32)), factors, *_six_bit_multipliers(multipliers))


def _q6_k(blocks: Bytes) -> QuantizedRows:
    low, high, scales, factors = np.hsplit(blocks, [128, 192, 208])
    return _rows(_joined(_fields(low, 4, 64), 4, _fields(high, 2, 32)), factors, scales)


def _iq4_xs(blocks: Bytes) -> QuantizedRows:
    factors, high_scales, low_scales, quants = np.hsplit(blocks, [2, 4, 8])
    scales = _joined(_fields(low_scales, 4, 1), 4, _fields(high_scales, 2, 1)) - np.uint8(32)
    return _rows(_fields(quants, 4, 16), factors, scales)


def mxfp4_rows(quants: Bytes, exponents: Bytes) -> QuantizedRows:
    """Return MXFP4 blocks, given their E2M1 codes as [block, 32] and their E8M0 scales as [block, 1].

    The kernels' table doubles the values to make them whole, so the factor is 2^(exponent - 128).
    """
    wide = exponents.astype(np.uint16)
    factors = np.where(wide < 2, (wide + 1) << 5, (wide - 1) << 7)  # The two smallest are denormals.
    return QuantizedRows(quants, factors, np.empty(0, np.int8))


def _mxfp4(blocks: Bytes) -> QuantizedRows:
    return mxfp4_rows(_fields(blocks[:, 1:], 4, 16), blocks[:, :1])


# Each takes blocks as [block, byte]. Its name must have a row in csrc/kernels/weight_formats.h.
BLOCK_DECODERS: dict[str, Callable[[Bytes], QuantizedRows]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0_or_1,
    "Q4_1": _q4_0_or_1,
    "Q5_0": _q5_0_or_1,
    "Q5_1": _q5_0_or_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _q4_0_or_1,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
