"""Functions: exp, log, sums over lanes and the norm. Sums run along the last axis."""

import numpy as np
from support.twin.floats import add, div, fma, mul, single, sqrt, sub

LANES = 32
HIGH, LOW, LOG2_E = map(float.fromhex, ("0x1.63p-1", "-0x1.bd0106p-13", "0x1.715476p0"))
ROUNDER = float.fromhex("0x1.8p23")


def in_blocks(x, size=32):
    """Pad the last axis with +0, and cut it into [block, size]."""
    padding = np.zeros((*x.shape[:-1], -x.shape[-1] % size), x.dtype)
    return np.concatenate([x, padding], -1).reshape(*x.shape[:-1], -1, size)


def padded(x):
    return in_blocks(x).reshape(*x.shape[:-1], -1)


def along(x, axis=-1):
    """Return what a loop over the axis goes through."""
    return np.ascontiguousarray(np.moveaxis(x, axis, 0))


def poly(x, result, *coefficients):
    for coefficient in coefficients:
        result = fma(result, x, coefficient)
    return result


def exp(x):
    """Functions: `exp`. The lower bound only keeps the results that are not used finite."""
    capped = np.clip(x, -87, 88)
    n = sub(fma(capped, LOG2_E, ROUNDER), ROUNDER)
    r = fma(n, -LOW, fma(n, -HIGH, capped))
    series = poly(r, 1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1)
    return single(np.where(x < -87, 0, mul(series, np.ldexp(1.0, n.astype(np.int32)))))


def log_ratio(s):
    """Functions: `log_ratio`."""
    return mul(poly(mul(s, s), 2 / 15, 2 / 13, 2 / 11, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2), s)


def log(x):
    """Functions: `log`."""
    x = np.asarray(x, np.float32)
    n = (x.view(np.int32) - 0x3F3504F3) // 2**23
    m = np.ldexp(x, -n.astype(np.int32))
    return fma(n, HIGH, fma(n, LOW, log_ratio(div(sub(m, 1), add(m, 1)))))


def gated(a, x):
    """Functions: `gated`."""
    return div(a, add(1, exp(-x)))


def fold(lanes):
    """Functions: `fold`. The result keeps an axis of size 1."""
    while lanes.shape[-1] > 1:
        lanes = add(*np.split(lanes, 2, -1))
    return lanes


def lane_sum(x):
    """Functions: `lane_sum`."""
    return fold(add(0, *along(in_blocks(x, LANES), -2)))


def norm(x, weight, epsilon):
    """Functions: `norm`. Its weight is None if the model lacks it."""
    if weight is None:
        return x
    lanes = 0
    for block in along(in_blocks(x, LANES), -2):
        lanes = fma(block, block, lanes)
    return mul(x, div(1, sqrt(add(div(fold(lanes), x.shape[-1]), epsilon))), weight)
