"""Floats: binary32 operations that round once and flush denormals, which NumPy's own do not.

Each is computed in doubles. Those have more than twice the bits, so rounding again does no harm, except in `fma`.
No result is ever denormal, so only stored values need flushing as operands, which `single` does as they are read.
"""

import functools

import numpy as np

LEAST_KEPT = 2.0**-126 - 2.0**-151  # This is the least result that rounds up to 2^-126, which x86 keeps.


def single(values):
    """Floats: the nearest float, or a zero of the same sign in place of a denormal."""
    values = np.asarray(values, np.float64)
    return (values * (np.abs(values) >= LEAST_KEPT)).astype(np.float32)


def _double(operand):
    """Floats: a constant is the nearest float."""
    return np.asarray(operand, np.float32).astype(np.float64)


def _from_left_to_right(operation):
    return lambda *operands: functools.reduce(lambda a, b: single(operation(_double(a), _double(b))), operands)


add, sub, mul, div = map(_from_left_to_right, (np.add, np.subtract, np.multiply, np.divide))


def sqrt(x):
    return single(np.sqrt(_double(x)))


def fma(a, b, c):
    """Floats: a * b + c, rounded once. The operands must be finite.

    The product is exact in a double. An inexact sum is rounded to the neighbour whose last bit is odd, so that it
    cannot pass for a tie between two floats.
    """
    product, c = _double(a) * _double(b), _double(c)
    total = np.asarray(product + c)
    share = total - product
    error = (product - (total - share)) + (c - share)  # Knuth's two-sum gives exactly what the sum lost.
    if error.any():
        bits, is_too_large = total.view(np.int64), error * total < 0
        total = np.asarray((bits - is_too_large) | (error != 0)).view(np.float64)
    return single(total)


def fp16(x):
    return x.astype(np.float16).astype(np.float32)


def bf16(x):
    """Floats: the nearest value with 8 significant bits."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)
