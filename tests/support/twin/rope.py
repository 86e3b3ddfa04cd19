"""RoPE: the angles, and the rotation of a head."""

import numpy as np
from support.twin.floats import add, mul, single, sub

A, B = float.fromhex("0x1.921fb5p2"), float.fromhex("0x1.110b4611a6263p-24")


def _cosine_and_sine(angle):
    """RoPE: the lines that are in doubles."""
    turns = np.rint(angle / (A + B))
    x = (angle - turns * A - turns * B) / 4
    c = s = 1
    for n in range(12, 0, -2):
        c = 1 - c * (x * x) * (1 / (n * (n - 1)))
        s = 1 - s * (x * x) * (1 / (n * (n + 1)))
    s = s * x
    for _ in range(2):
        c, s = 1 - 2 * s * s, 2 * s * c
    return c, s


def rotated(heads, frequencies, scale):
    """RoPE: `heads` are [position, head, dimension]."""
    angle = mul(np.arange(len(heads))[:, None, None], single(frequencies))
    cos, sin = (mul(single(each), scale) for each in _cosine_and_sine(angle.astype(np.float64)))
    first, second, rest = np.split(heads, [len(frequencies), 2 * len(frequencies)], -1)
    return np.concatenate([sub(mul(first, cos), mul(second, sin)), add(mul(second, cos), mul(first, sin)), rest], -1)
