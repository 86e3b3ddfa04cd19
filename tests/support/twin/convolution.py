"""Convolutions. Values lie as [position, channel]."""

import numpy as np
from support.twin.floats import add, fma, mul
from support.twin.functions import along


def convolve(y, taps):
    """Convolutions: `convolve`."""
    c = np.zeros_like(y)
    for back, tap in enumerate(along(taps)[::-1][: len(y)]):
        c[back:] = fma(y[: len(y) - back], tap, c[back:])
    return c


def short_convolution(parts, spec, x, total):
    """Convolutions: `short convolution`."""
    inner, outer, v = np.split(parts.times("short_input", x), 3, -1)
    out = mul(outer, convolve(mul(inner, v), parts.vector("short_convolution")))
    return add(total, parts.times("short_output", out))
