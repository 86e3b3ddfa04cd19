"""GGUF's quantised blocks, taken apart into the numbers that they hold. No value is changed.

In every type a weight is (level - zero) * step, plus a minimum in some; the zero is fixed for the type. Q4_0 to Q8_0
store step and minimum as fp16 factors for each 32 weights. The K-quants store them for each 256, with small whole
multipliers for each run of 16 or 32.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Parts(NamedTuple):
    levels: Bytes  # one per weight
    factors: NDArray[np.uint16]  # per block, the bits of fp16: the step's, then the minimum's
    multipliers: NDArray[np.int8]  # per block: the steps' of every run, then the minimums'


def _fields(data: Bytes, num_bits: int, stride: int) -> Bytes:
    """The fields in each row of bytes. Each `stride` bytes yield their lowest fields, then their next, and so on."""
    flat = np.ascontiguousarray(data).reshape(-1)
    piece = np.dtype((np.void, stride))  # lets NumPy move `stride` bytes at a time
    planes = [(flat >> shift & (1 << num_bits) - 1).view(piece) for shift in range(0, 8, num_bits)]
    return np.stack(planes, axis=1).view(np.uint8).reshape(len(data), -1)


def _joined(low: Bytes, num_low_bits: int, high: Bytes) -> Bytes:
    return low | high * np.uint8(1 << num_low_bits)  # NumPy multiplies bytes faster than it shifts them


def _parts(levels: Bytes, factors: Bytes, steps: Bytes | None = None, minimums: Bytes | None = None) -> Parts:
    multipliers = np.empty(0, np.uint8) if steps is None else steps
    if minimums is not None:
        multipliers = np.hstack([multipliers, -minimums])  # the file subtracts them
    return Parts(levels, factors.copy().view(np.uint16), multipliers.copy().view(np.int8))


def _q8_0(blocks: Bytes) -> Parts:
    return _parts(blocks[:, 2:] ^ np.uint8(128), blocks[:, :2])


def _q4_0_or_1(blocks: Bytes) -> Parts:
    return _parts(_fields(blocks[:, -16:], 4, 16), blocks[:, :-16])


def _q5_0_or_1(blocks: Bytes) -> Parts:
    high = np.unpackbits(blocks[:, -20:-16], bitorder="little").reshape(-1, 32)
    return _parts(_joined(_fields(blocks[:, -16:], 4, 16), 4, high), blocks[:, :-20])


def _q2_k(blocks: Bytes) -> Parts:
    multipliers, levels, factors = np.hsplit(blocks, [16, 80])
    return _parts(_fields(levels, 2, 32), factors, *np.hsplit(_fields(multipliers, 4, 16), 2))


def _q3_k(blocks: Bytes) -> Parts:
    high, low, low_steps, high_steps, factors = np.hsplit(blocks, [32, 96, 104, 108])
    steps = _joined(_fields(low_steps, 4, 8), 4, _fields(high_steps, 2, 4)) - np.uint8(32)
    return _parts(_joined(_fields(low, 2, 32), 2, _fields(high, 1, 32)), factors, steps)


def _six_bit_multipliers(data: Bytes) -> list[Bytes]:
    """Of eight steps and eight minimums, the first four have a byte each. Its top bits extend a nibble of the rest."""
    steps, minimums, nibbles = np.hsplit(data, 3)
    pairs = zip((steps, minimums), np.hsplit(_fields(nibbles, 4, 4), 2), strict=True)
    return [np.hstack([first & np.uint8(63), _joined(rest, 4, first >> np.uint8(6))]) for first, rest in pairs]


def _q4_k(blocks: Bytes) -> Parts:
    factors, multipliers, levels = np.hsplit(blocks, [4, 16])
    return _parts(_fields(levels, 4, 32), factors, *_six_bit_multipliers(multipliers))


def _q5_k(blocks: Bytes) -> Parts:
    factors, multipliers, high, low = np.hsplit(blocks, [4, 16, 48])
    return _parts(_joined(_fields(low, 4, 32), 4, _fields(high, 1, 32)), factors, *_six_bit_multipliers(multipliers))


def _q6_k(blocks: Bytes) -> Parts:
    low, high, steps, factors = np.hsplit(blocks, [128, 192, 208])
    return _parts(_joined(_fields(low, 4, 64), 4, _fields(high, 2, 32)), factors, steps)


# Each takes blocks as rows of bytes.
UNPACKERS: dict[str, Callable[[Bytes], Parts]] = {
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
}
