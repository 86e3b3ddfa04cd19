"""Takes GGUF's quantised blocks apart into the numbers that they hold. No value is changed.

In every type a weight is (quant - zero) * scale, plus a minimum in some, and the zero is fixed for the type. Q4_0 to
Q8_0 store the scale and the minimum as fp16 factors for each 32 weights. The K-quants store them for each 256, with
small integer multipliers for each run of 16 or 32. In IQ4_NL, IQ4_XS and MXFP4, a quant is instead an index into a
table of 16 values, which the kernels hold.

IQ2 and IQ3 store signs, and for every 8 or 4 weights one index into a grid of magnitudes. A type has only 3 or 8
magnitudes, so each weight becomes an index into a table too: the rank of its magnitude, with its sign above that.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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


@functools.cache
def _grid(dtype: str) -> NDArray[Any]:
    """Return the gguf package's grid with ranks for its magnitudes, and with the bytes of each point as one integer."""
    from gguf import quants  # Models in safetensors do without this import.

    kind = getattr(quants, dtype)
    kind.init_grid()
    ranks: Bytes = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    return ranks.view(f"u{ranks.shape[1]}").ravel()


@functools.cache
def _sign_bytes(bit: int, has_parity: bool) -> NDArray[np.uint64]:
    """Return for each byte of signs the eight bytes that have them at `bit`. Parity replaces the eighth sign."""
    signs = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    if has_parity:
        signs[:, 7] = signs[:, :7].sum(axis=1) % 2
    return (signs << np.uint8(bit)).view(np.uint64).ravel()


def _grid_rows(dtype: str, blocks: Bytes, points: NDArray[Any], signs: NDArray[Any], scales: Bytes) -> QuantizedRows:
    """A block starts with its factor, and a nibble n of `scales` stands for the multiplier 2n + 1."""
    quants = _grid(dtype).take(points).view(np.uint64)
    quants |= _sign_bytes(3 if dtype.startswith("IQ3") else 2, has_parity=dtype.endswith("XS")).take(signs)
    return _rows(quants.view(np.uint8), blocks[:, :2], scales * np.uint8(2) + np.uint8(1))


def _signs_and_scales(data: Bytes) -> tuple[Bytes, Bytes]:
    """Every four bytes have four fields of seven signs, and then a nibble. The signs come with a stray eighth bit."""
    words = np.ascontiguousarray(data).view("<u4")
    signs = np.stack([(words >> shift).astype(np.uint8) for shift in range(0, 28, 7)], axis=-1)
    return signs.reshape(len(data), -1), (words >> 28).astype(np.uint8)


def _iq3_s(blocks: Bytes) -> QuantizedRows:
    _, low, high, signs, scales = np.hsplit(blocks, [2, 66, 74, 106])
    points = np.unpackbits(high, axis=1, bitorder="little") * np.uint16(256) | low
    return _grid_rows("IQ3_S", blocks, points, signs, _fields(scales, 4, 1))


def _iq3_xxs(blocks: Bytes) -> QuantizedRows:
    return _grid_rows("IQ3_XXS", blocks, blocks[:, 2:66], *_signs_and_scales(blocks[:, 66:]))


def _iq2_s(blocks: Bytes) -> QuantizedRows:
    _, low, signs, high, scales = np.hsplit(blocks, [2, 34, 66, 74])
    return _grid_rows("IQ2_S", blocks, _fields(high, 2, 1) * np.uint16(256) | low, signs, _fields(scales, 4, 1))


def _iq2_xs(blocks: Bytes) -> QuantizedRows:
    codes = np.ascontiguousarray(blocks[:, 2:66]).view("<u2")
    return _grid_rows("IQ2_XS", blocks, codes & 511, codes >> 9, _fields(blocks[:, 66:], 4, 1))


def _iq2_xxs(blocks: Bytes) -> QuantizedRows:
    words = np.ascontiguousarray(blocks[:, 2:]).view("<u4")
    points, rest = (np.ascontiguousarray(words[:, first::2]).view(np.uint8) for first in (0, 1))
    return _grid_rows("IQ2_XXS", blocks, points, *_signs_and_scales(rest))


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
    "IQ3_S": _iq3_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ2_S": _iq2_s,
    "IQ2_XS": _iq2_xs,
    "IQ2_XXS": _iq2_xxs,
}
